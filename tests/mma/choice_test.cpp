// The rules that choose the strip kernel and its configuration.
#include <gmock/gmock.h>

#include "backends/mma/mma.hpp"
#include "backends/mma/strip_layer.hpp"
#include "backends/operands.hpp"
#include "core/problem.hpp"
#include "matmill/matmill.hpp"

namespace matmill::mma {
namespace {

using kernels::StripRole;

GpuInfo card(int compute_capability) {
  return {.name = "a card", .compute_capability = compute_capability, .sm_count = 132, .pci_bus_id = ""};
}

MoeProblem layer_of(int64_t tokens, int64_t experts, int64_t intermediate, int32_t top_k) {
  constexpr int64_t kHidden = 2048;
  MoeProblem layer;
  layer.x = layer.out = describe({}, 1, tokens, kHidden);
  layer.w_gate_up = describe({}, experts, 2 * intermediate, kHidden);
  layer.w_down = describe({}, experts, kHidden, intermediate);
  layer.top_k = top_k;
  layer.topk_ids = {.type = DType::i32, .row_stride = top_k};
  return layer;
}

void expect_launchable(const StripSizes& sizes) {
  const std::vector<StripConfig> configs = strip_configs(sizes, /*all=*/true);
  if (sizes.k <= 2048 && sizes.top_k <= 8) {
    ASSERT_FALSE(configs.empty());
  }
  for (const StripConfig& config : configs) {
    EXPECT_LE(strip_layout(config, sizes).bytes, sizes.most_shared_bytes) << config.name();
    EXPECT_LE(config.teams * config.parts, config.shape.most_warps()) << config.name();
    EXPECT_GE(std::min({config.capacity, config.teams, config.parts}), 1) << config.name();
    const std::vector<kernels::StripShape> listed = default_strip_shapes(sizes.operands, sizes.role);
    EXPECT_EQ(std::ranges::count(listed, strip_kernel(config.shape), strip_kernel), 1) << config.name();
  }
}

TEST(StripChoice, EveryConfigFitsTheCardAndHasAListedKernel) {
  for (const kernels::Operands& operands : common_operands()) {
    for (const StripRole role : {StripRole::dense, StripRole::by_expert, StripRole::by_token}) {
      for (const int64_t k : {16, 384, 2048, 14336, 53248}) {
        for (const auto& [tokens, top_k] : {std::pair{1, 8}, {3, 1}, {16, 10}, {32, 6}})
          expect_launchable({operands, role, false, tokens, top_k, 64, 4096, k, 128, 98 << 10});
      }
    }
  }
}

TEST(StripChoice, LeadsOnHopperOnlyWhileALayerIsBrief) {
  EXPECT_TRUE(leads(layer_of(1, 128, 768, 8), card(90)));
  EXPECT_FALSE(leads(layer_of(16, 128, 768, 8), card(90)));
  EXPECT_FALSE(leads(layer_of(1, 8, 28672, 2), card(90)));
  EXPECT_TRUE(leads(layer_of(16, 128, 768, 8), card(89)));
}

TEST(StripChoice, ReadsAnExpertOnceWhenMostHaveSeveralTokens) {
  const auto config_at = [](int64_t tokens) {
    return offer(layer_of(tokens, 32, 768, 4), card(80), Breadth::default_only).candidates.at(0)->config();
  };
  EXPECT_THAT(config_at(2), testing::HasSubstr("down by token"));
  EXPECT_THAT(config_at(16), testing::HasSubstr("down by expert"));
}

}  // namespace
}  // namespace matmill::mma
