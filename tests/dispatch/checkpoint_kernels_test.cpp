#include "dispatch/checkpoint_kernels.hpp"

#include <gmock/gmock.h>

#include <set>

#include "backends/cases.hpp"
#include "dispatch/dispatch.hpp"
#include "runtime/device.hpp"
#include "runtime/kernel_cache.hpp"

namespace matmill {
namespace {

using measure::Case;
using test::with;

std::vector<KernelSpec> chosen_kernels(const Case& spec, Device card = kAbsentH100) {
  measure::Memory memory(card, measure::Memory::Kind::pretend);
  if (spec.task == measure::Task::layer)
    return choose(measure::LayerWorkload(spec, memory).problem())->candidate->kernels();
  return choose(measure::ProductWorkload(spec, memory).problem())->candidate->kernels();
}

/// Sizes of real models, none of them on the grid that lists the kernels.
std::vector<Case> calls_of_models(Format format) {
  std::vector<Case> cases;
  for (const int64_t m : {1, 3, 13, 24, 50, 100, 300, 2000}) {
    cases.push_back(measure::dense_case(format, m, 4608, 3584));
    cases.push_back(measure::dense_case(format, m, 896, 4864));
    cases.push_back(
        with(measure::dense_case(format, m, 22016, 2048), [](Case& c) { c.epilogue = {Activation::geglu_tanh}; }));
    cases.push_back(measure::layer_case(format, 128, 2048, 768, measure::random_routing(m, 8, 128, 1)));
  }
  return cases;
}

TEST(CheckpointKernels, ServeTheModelsOfOrdinaryCheckpoints) {
  std::vector<Case> cases = {measure::dense_case(Format::bf16, 64, 50257, 768)};
  const auto add = [&](Format format, auto change) {
    for (const Case& spec : calls_of_models(format)) cases.push_back(with(spec, change));
  };
  add(Format::int4, [](Case& c) { c.activation_type = DType::f16, c.asymmetric = true; });
  add(Format::int4, [](Case& c) { c.activation_type = DType::f16, c.group_size = 64; });
  add(Format::int4, [](Case& c) { c.group_size = 32; });
  add(Format::nvfp4_a16, [](Case& c) { c.activation_type = DType::f16; });
  add(Format::fp8_block, [](Case& c) { c.activation_type = DType::f16, c.quantizes_x = true; });

  std::set<KernelSpec> shipped;
  for (const auto& list : {default_kernels(90), checkpoint_kernels()}) shipped.insert(list.begin(), list.end());
  for (const Case& spec : cases) {
    for (const KernelSpec& kernel : chosen_kernels(spec)) {
      EXPECT_TRUE(shipped.contains(kernel)) << summary(spec) << " needs " << kernel.type;
    }
  }
}

TEST(CheckpointKernels, OtherCardsShipThoseForOneTokenFirst) {
  const std::vector<KernelSpec> ordered = default_kernels_by_need(89);
  EXPECT_TRUE(std::ranges::is_permutation(ordered, default_kernels(89)));
  const auto place_for = [&](int64_t m) {
    return std::ranges::find(ordered,
                             chosen_kernels(measure::dense_case(Format::int4, m, 4096, 4096), absent_card(89)).back());
  };
  EXPECT_LT(place_for(1), place_for(4096));
  EXPECT_LT(place_for(4096), ordered.end());
}

TEST(CheckpointKernels, ACardTakesThoseOfAnEarlierOneOfItsMajorVersion) {
  for (const auto& [card, shipped] : {std::pair{86, 80}, {89, 89}, {90, 90}, {103, 100}, {110, 110}, {121, 120}}) {
    EXPECT_EQ(shipped_capability(card), shipped);
  }
}

}  // namespace
}  // namespace matmill
