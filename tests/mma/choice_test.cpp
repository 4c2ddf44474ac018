// The rules that choose between strips and tiles, and their configurations.
#include <gmock/gmock.h>

#include <set>

#include "backends/mma/mma.hpp"
#include "backends/mma/strip_layer.hpp"
#include "backends/mma/tile_launch.hpp"
#include "backends/operands.hpp"
#include "core/problem.hpp"
#include "matmill/matmill.hpp"

namespace matmill::mma {
namespace {

using kernels::StripRole;

GpuInfo card(int compute_capability) {
  return {.name = "a card",
          .compute_capability = compute_capability,
          .sm_count = 132,
          .l2_bytes = 40 << 20,
          .pci_bus_id = ""};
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
    const std::vector<kernels::StripShape> listed =
        default_strip_shapes(sizes.operands, sizes.role, sizes.compute_capability);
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
  MoeProblem invariant = layer_of(1, 128, 768, 8);
  invariant.options.batch_invariant = true;
  EXPECT_FALSE(leads(invariant, card(90)));
}

TEST(StripChoice, ReadsAnExpertOnceWhenMostHaveSeveralTokens) {
  const auto config_at = [](int64_t tokens) {
    return offer(layer_of(tokens, 32, 768, 4), card(80), Breadth::default_only).candidates.at(0)->config();
  };
  EXPECT_THAT(config_at(2), testing::HasSubstr("down by token"));
  EXPECT_THAT(config_at(16), testing::HasSubstr("down by expert"));
  EXPECT_THAT(config_at(17), testing::HasSubstr("gate_up: tiles 16x"));
  EXPECT_THAT(config_at(8192), testing::HasSubstr("gate_up: tiles 128x256"));
}

Problem int4_product(int64_t m, int64_t n, int64_t k) {
  Problem problem;
  problem.x = describe({}, 1, m, k);
  problem.w = describe({.encoding = Encoding::int4}, 1, n, k);
  problem.w.packed = true;
  problem.out = describe({}, 1, m, n);
  return problem;
}

TileConfig default_tile(const Problem& problem, const GpuInfo& gpu) {
  return tile_configs(tile_sizes_of(problem), gpu, Breadth::default_only).at(0);
}

TEST(TileChoice, EveryShapeFitsEveryCard) {
  std::vector<kernels::Operands> formats = common_operands();
  formats.push_back({DType::f16, DType::u4, Encoding::int4, DType::f16, 32, true});
  formats.push_back({.x_transposed = true, .w_transposed = true});
  for (const int shared_bytes : {shared_bytes_of(80), shared_bytes_of(89), shared_bytes_of(100)}) {
    for (const kernels::Operands& operands : formats) {
      for (const kernels::TileShape& shape : tile_shapes(operands, shared_bytes))
        EXPECT_LE(shape.shared_bytes(), shared_bytes) << tile_kernel(shape).type;
    }
  }
}

TEST(TileChoice, SplitsKOnlyWhereTilesLeaveTheCardIdle) {
  for (const int compute_capability : {80, 89, 90}) {
    const GpuInfo gpu = card(compute_capability);
    EXPECT_GT(default_tile(int4_product(16, 1280, 8192), gpu).splits, 1);
    const TileConfig prefill = default_tile(int4_product(8192, 8192, 8192), gpu);
    EXPECT_EQ(std::tuple(prefill.shape.tokens, prefill.shape.columns, prefill.splits), std::tuple(128, 256, 1));
  }
}

TEST(TileChoice, StripsComeFirstForTheFewestTokens) {
  const auto config_at = [](int64_t m) {
    return offer(int4_product(m, 4096, 4096), card(80), Breadth::default_only).candidates.at(0)->config();
  };
  EXPECT_THAT(config_at(4), testing::StartsWith("strips"));
  EXPECT_THAT(config_at(5), testing::StartsWith("tiles 16x"));
}

TEST(TileChoice, TheCheckerGetsEveryShapeWithAndWithoutASplit) {
  const TileSizes sizes = tile_sizes_of(int4_product(40, 256, 1024));
  std::set<std::pair<KernelSpec, bool>> variants;
  for (const TileConfig& config : tile_configs(sizes, card(90), Breadth::all))
    variants.emplace(tile_kernel(config.shape), config.splits > 1);
  EXPECT_EQ(variants.size(), 2 * tile_shapes(sizes.operands, card(90).shared_bytes).size());
}

TEST(TileChoice, KeepsToALimitOnSms) {
  GpuInfo gpu = card(89);
  gpu.sm_count = 12;
  for (Problem problem : {int4_product(4, 256, 8192), int4_product(2000, 4096, 512)}) {
    problem.options.max_sms = gpu.sm_count;
    for (const TileConfig& config : tile_configs(tile_sizes_of(problem), gpu, Breadth::all)) {
      const auto grid = TileProduct(problem, gpu, config).shape().grid;
      EXPECT_THAT(grid[0] * grid[1], testing::AllOf(testing::Ge(1), testing::Le(12))) << config.name();
    }
  }
}

TEST(TileChoice, LeavesCublasLtWhatItDoesBetter) {
  Problem plain = int4_product(16, 4096, 4096);
  plain.w = describe({}, 1, 4096, 4096);
  EXPECT_FALSE(beats_cublaslt(plain, card(80)));
  EXPECT_TRUE(beats_cublaslt(int4_product(2048, 4096, 4096), card(89)));
  EXPECT_FALSE(beats_cublaslt(int4_product(2048, 4096, 4096), card(100)));
  EXPECT_FALSE(beats_cublaslt(int4_product(8192, 4096, 4096), card(89)));
}

}  // namespace
}  // namespace matmill::mma
