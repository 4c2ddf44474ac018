// Hard cases for 4-bit weights with FP8 activations, whose kernels have a main loop and an order of x of their own.
#include <array>

#include "measure/cases/hazards.hpp"
#include "measure/cases/routing.hpp"

namespace matmill::measure {
namespace {

using enum Format;
using Cases = std::vector<Case>;

/// For every height of the grouped kernel's tiles.
constexpr auto kRows = std::to_array<int32_t>({3, 0, 17, 140, 50, 90});

/// A k that wraps every ring, and ends within a slab.
int64_t long_k(bool small) { return small ? 144 : 1424; }

Case grouped(Format format, int64_t n, int64_t k) { return grouped_case(format, Grouping::offsets, kRows, n, k); }

Cases fp8_activations(bool small) {
  const int64_t k = long_k(small);
  Cases cases;
  for (const Format format : {int4_a8, mxfp4_a8}) {
    const auto add = [&](const Case& base, auto change) { cases.push_back(with(varied(base), change)); };
    for (const int64_t m : {9, 40, 104, 120, 190, 250})
      add(dense_case(format, m, 136, k), [](Case& c) { c.quantizes_x = c.m % 8 != 0; });
    add(dense_case(format, 70, 72, k + 8), [](Case& c) { c.quantizes_x = true; });  // too ragged to interleave at once
    add(dense_case(format, 70, 72, k), [](Case& c) { c.quantizes_x = c.static_scales = true; });
    add(dense_case(format, 70, 72, k), [](Case& c) { c.options.batch_invariant = true; });
    add(dense_case(format, 250, 256, k), [](Case& c) { c.epilogue.activation = Activation::swiglu; });
    add(dense_case(format, 250, 72, k), [](Case& c) { c.out_type = DType::f32, c.bias_type = DType::f32; });
    add(grouped(format, 264, k), [](Case& c) { c.quantizes_x = true; });
    add(layer_case(format, 3, k, 80, random_routing(150, 2, 3, 1)), [](Case& c) { c.bias_type = DType::bf16; });
  }
  for (const int32_t group_size : {32, 64}) {
    for (const Case& base : {dense_case(int4_a8, 250, 136, k), grouped(int4_a8, 136, k)})
      cases.push_back(with(varied(base), [=](Case& c) { c.group_size = group_size, c.asymmetric = group_size == 32; }));
  }
  return cases;
}

Cases far_scales(bool small) {
  const int64_t k = small ? 160 : 416;
  Cases cases = {grouped(mxfp4_a8, 200, k)};
  for (const int64_t m : {8, 120, 250}) cases.push_back(dense_case(mxfp4_a8, m, 200, k));
  for (Case& spec : cases) spec.data = Data::far_scales;
  return cases;
}

}  // namespace

std::span<const HazardKind> w4a8_hazards() {
  static constexpr auto kKinds =
      std::to_array<HazardKind>({{"fp8-activations", fp8_activations}, {"far-scales", far_scales}});
  return kKinds;
}

}  // namespace matmill::measure
