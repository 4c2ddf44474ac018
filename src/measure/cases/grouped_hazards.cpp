#include <algorithm>
#include <array>
#include <limits>

#include "measure/cases/hazards.hpp"
#include "measure/cases/routing.hpp"

namespace matmill::measure {
namespace {

using enum Format;
using Cases = std::vector<Case>;
using Counts = std::vector<int32_t>;

constexpr std::array kGroupings = {Grouping::offsets, Grouping::starts, Grouping::ends, Grouping::aligned,
                                   Grouping::masked};

Case grouped(Format format, Grouping grouping, const Counts& rows, int64_t n, int64_t k, int64_t spare_rows = 0) {
  return varied(grouped_case(format, grouping, rows, n, k, spare_rows));
}

Case layer(Format format, int32_t experts, LayerRouting routing, int64_t hidden = 256, int64_t intermediate = 128) {
  return varied(layer_case(format, experts, hidden, intermediate, std::move(routing)));
}

Cases groupings(bool /*small*/) {
  const Counts rows = {3, 0, 17, 130, 1, 64, 40};
  Cases cases;
  for (const Grouping grouping : kGroupings) {
    for (const Format format : {bf16, fp8_tensor, fp8_row, fp8_block, int4}) {
      cases.push_back(grouped(format, grouping, rows, 256, 384));
    }
    cases.push_back(with(grouped(fp8_block, grouping, rows, 200, 336), [](Case& c) {
      c.x.column_major_scales = true;
      c.bias_type = DType::f32;
    }));
  }
  return cases;
}

Cases grouped_formats(bool /*small*/) {
  const Counts rows = {9, 33, 0, 70};
  Cases cases;
  for (const Format format : all_formats()) {
    const Case base = grouped(format, Grouping::offsets, rows, 200, 336);
    cases.push_back(with(base, [](Case& c) { c.bias_type = DType::bf16; }));
    cases.push_back(with(base, [](Case& c) {
      c.out_type = DType::f32;
      c.out.padding = 8;
    }));
    cases.push_back(with(grouped(format, Grouping::offsets, rows, 64, 192), [](Case& c) {
      c.out_type = DType::f16;
      if (is_weight_only(c.format)) c.activation_type = DType::f16;
      c.asymmetric = true;
      c.group_size = 64;
      c.w_encoding = Encoding::fp8_block;
    }));
  }
  cases.push_back(grouped(bf16, Grouping::offsets, rows, 37, 51));
  cases.push_back(with(grouped(int4, Grouping::offsets, rows, 128, 256), [](Case& c) { c.packed = false; }));
  return cases;
}

Cases skewed_routing(bool small) {
  Cases cases;
  for (const Format format : {bf16, fp8_block, nvfp4_a16}) {
    cases.push_back(grouped(format, Grouping::offsets, recorded_rows(small ? 18 : 128), small ? 128 : 768, 640));
    cases.push_back(grouped(format, Grouping::offsets, {8, 16, 24, 32, 48, 96, 128, 129, 256, 257, 300}, 128, 128));
    cases.push_back(with(grouped(format, Grouping::offsets, {97, 3, 128, 250}, 328, 384), [](Case& c) {
      c.bias_type = DType::f32;
      c.out_type = DType::f16;
    }));
  }
  return cases;
}

Cases empty_experts(bool /*small*/) {
  Cases cases;
  for (const Grouping grouping : kGroupings) {
    for (const Format format : {bf16, fp8_block}) {
      cases.push_back(grouped(format, grouping, {0, 0, 5, 0, 0}, 128, 256));
      cases.push_back(grouped(format, grouping, {0, 0, 0}, 128, 256, 16));
    }
    cases.push_back(grouped(fp8_block, grouping, {0, 0}, 128, 256));
  }
  return cases;
}

Cases short_masked_groups(bool /*small*/) {
  Cases cases;
  for (const int32_t capacity : {8, 16, 32}) {
    for (const Format format : {bf16, fp8_row, fp8_block, mxfp4_a16}) {
      cases.push_back(grouped(format, Grouping::masked, {capacity, 1, 0, capacity - 1, capacity}, 256, 256));
    }
  }
  return cases;
}

/// Every grouped case has NaN in the rows of x that no expert owns; these have many such rows.
Cases poisoned_padding(bool /*small*/) {
  Cases cases;
  for (const Grouping grouping : {Grouping::offsets, Grouping::aligned, Grouping::masked}) {
    for (const Format format : {bf16, fp8_row, fp8_block, int4}) {
      cases.push_back(grouped(format, grouping, {5, 0, 21, 1}, 128, 384, 139));
    }
    cases.push_back(with(grouped(fp8_block, grouping, {5, 0, 21, 1}, 256, 384, 139), [](Case& c) {
      c.epilogue.activation = Activation::swiglu;
      c.quantized_out = true;
    }));
  }
  return cases;
}

Cases bad_offsets(bool /*small*/) {
  constexpr int32_t kMost = std::numeric_limits<int32_t>::max();
  Cases cases;
  for (const Format format : {bf16, fp8_block, int4}) {
    const auto add = [&](Grouping grouping, const Counts& index, const char* label) {
      cases.push_back(grouped(format, grouping, {25, 25, 25, 25}, 128, 256));
      cases.back().index = index;
      cases.back().label = label;
    };
    add(Grouping::offsets, {0, 50, 20, 80, 70}, "falling");
    add(Grouping::offsets, {0, 100, 0, 100, 100}, "more rows than the buffer has");
    add(Grouping::offsets, {-7, 30, 90, 4000, kMost}, "outside the buffer");
    add(Grouping::starts, {10, 60, -kMost - 1, 500}, "falling and outside");
    add(Grouping::ends, {40, 10, kMost, 5}, "falling and outside");
    add(Grouping::masked, {-3, 26, kMost, 7}, "counts outside the capacity");
    Case aligned = grouped(format, Grouping::aligned, {25, 25, 25, 25}, 128, 256);
    std::ranges::replace(aligned.index, 1, 4);
    std::ranges::replace(aligned.index, 2, -kMost);
    aligned.label = "ids outside the stack";
    cases.push_back(aligned);
  }
  return cases;
}

Cases many_experts(bool small) {
  const Counts rows = draw_rows("random", 1024, 2, 1);
  const int64_t n = small ? 16 : 128;
  return {grouped(bf16, Grouping::offsets, rows, n, 128), grouped(fp8_block, Grouping::ends, rows, n, 128),
          grouped(fp8_block, Grouping::masked, rows, n, 128), grouped(int4, Grouping::starts, rows, n, 128),
          layer(fp8_block, 1024, random_routing(9, 8, 1024, 1), n, n)};
}

Cases layers(bool small) {
  Cases cases;
  for (const Format format : all_formats()) {
    if (!has_layers(format)) continue;
    cases.push_back(layer(format, 8, random_routing(1, 2, 8, 1)));
    cases.push_back(layer(format, 6, random_routing(70, 4, 6, 2), 384, 256));
    cases.push_back(with(layer(format, 4, random_routing(10, 3, 4, 3), 208, 80), [](Case& c) {
      if (c.format != bf16 && c.format != fp16) c.activation_type = DType::f16;
      c.routing.id_type = DType::i64;
      c.routing.weight_type = DType::bf16;
      c.out_type = DType::f32;
    }));
  }
  for (const Format format : {bf16, fp8_block}) {
    const int32_t experts = small ? 18 : 64;
    cases.push_back(layer(format, experts, routing_with_rows(recorded_rows(experts), 8), small ? 128 : 1024, 128));
    cases.push_back(layer(format, 8, random_routing(33, 8, 8, 4), 128, 384));
    cases.push_back(with(layer(format, 4, random_routing(9, 2, 4, 5)), [](Case& c) { c.nan_row = 3; }));
    cases.push_back(
        with(layer(format, 4, random_routing(9, 2, 4, 6)), [](Case& c) { c.x.padding = c.out.padding = 64; }));
  }
  return cases;
}

/// FP8 layers in which no code of the intermediate can flip, so that they are held to the products' bounds.
Cases exact_layers(bool /*small*/) {
  Cases cases;
  for (const Format format : all_formats()) {
    if (!is_fp8(traits(format).x) || is_integer(traits(format).w)) continue;  // int4 scales are no powers of two
    cases.push_back(layer(format, 8, random_routing(2, 2, 8, 1)));
    cases.push_back(layer(format, 3, random_routing(150, 2, 3, 2), 384, 256));
    cases.push_back(layer(format, 4, random_routing(10, 1, 4, 3), 208, 80));
  }
  for (Case& spec : cases) spec.data = Data::exact_gates;
  return cases;
}

Cases padded_routing(bool /*small*/) {
  Cases cases;
  for (const Format format : {bf16, fp8_row, fp8_block, int4}) {
    const auto add = [&](const LayerRouting& routing, const char* label) {
      cases.push_back(layer(format, 4, routing));
      cases.back().label = label;
    };
    LayerRouting routing = random_routing(12, 4, 4, 7);
    std::fill_n(routing.ids.begin(), 4, 0);
    std::fill_n(routing.ids.begin() + 8, 6, -1);
    routing.ids.back() = 4;
    add(routing, "a token of all 0, one of all -1, an id past the stack");
    std::ranges::fill(routing.ids, 0);
    add(routing, "every id 0");
    std::ranges::fill(routing.ids, -1);
    add(routing, "every id -1");
    routing.ids.clear();
    add(routing, "no tokens");
    routing = random_routing(40, 4, 10, 8);
    routing.expert_map = {-1, 2, -1, 0, -1, -1, 3, 1, -1};
    add(routing, "an expert map, and ids past its end");
  }
  return cases;
}

Cases large_offsets(bool small) {
  if (small) return {};
  Cases cases = {dense_case(bf16, 448000, 7168, 32),
                 grouped_case(fp8_block, Grouping::offsets, Counts(8, 37500), 7168, 128),
                 grouped_case(bf16, Grouping::offsets, Counts(64, 2), 14336, 4096),
                 grouped_case(fp8_block, Grouping::masked, Counts(64, 2), 14336, 4096),
                 grouped_case(int4, Grouping::offsets, Counts(80, 1), 14336, 4096),
                 dense_case(fp8_row, 2, 540000, 4096),
                 grouped_case(fp8_block, Grouping::masked, Counts(64, 3), 16, 4096, 8400)};
  for (Case& spec : cases) spec.defaults_only = true;
  return cases;
}

}  // namespace

std::span<const HazardKind> grouped_hazards() {
  static constexpr auto kKinds = std::to_array<HazardKind>({{"groupings", groupings},
                                                            {"grouped-formats", grouped_formats},
                                                            {"skewed-routing", skewed_routing},
                                                            {"empty-experts", empty_experts},
                                                            {"short-masked-groups", short_masked_groups},
                                                            {"poisoned-padding", poisoned_padding},
                                                            {"bad-offsets", bad_offsets},
                                                            {"many-experts", many_experts},
                                                            {"layers", layers},
                                                            {"exact-layers", exact_layers},
                                                            {"padded-routing", padded_routing},
                                                            {kLargeOffsetsKind, large_offsets}});
  return kKinds;
}

}  // namespace matmill::measure
