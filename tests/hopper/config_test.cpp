// Listing and ranking the Hopper kernels' configurations, which needs no GPU.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <random>
#include <set>

#include "backends/hopper/cost.hpp"
#include "backends/hopper/hopper.hpp"
#include "backends/hopper/stream_config.hpp"
#include "backends/hopper/tiled_config.hpp"
#include "core/text.hpp"
#include "kernels/codecs.cuh"
#include "matmill/quantize.hpp"

namespace matmill::hopper {
namespace {

using kernels::Finish;
using testing::HasSubstr;
using testing::StartsWith;

GpuInfo h100() {
  GpuInfo gpu;
  gpu.compute_capability = 90;
  gpu.sm_count = 132;
  return gpu;
}

Sizes random_sizes(std::minstd_rand& random) {
  const auto up_to = [&](int bits) { return 1 + static_cast<int64_t>(random() % (1U << (1 + random() % bits))); };
  const std::vector<kernels::Operands> operands = common_operands();
  return {operands[random() % operands.size()],
          static_cast<Finish>(random() % 3),
          up_to(10),
          up_to(15),
          up_to(16),
          up_to(2),
          random() % 4 == 0 ? static_cast<int>(up_to(7)) : 132};
}

std::string summary(const Sizes& sizes) {
  return text("{} {}x{}x{} on {} SMs", spelled(sizes.operands), sizes.m, sizes.n, sizes.k, sizes.sm_count);
}

Problem bf16_problem(int64_t m, int64_t n, int64_t k) {
  Problem problem;
  problem.device = Device::cuda();
  problem.x = describe({}, 1, m, k);
  problem.w = describe({}, 1, n, k);
  problem.out = describe({}, 1, m, n);
  return problem;
}

std::string default_config(const Problem& problem, const GpuInfo& gpu = h100()) {
  const Offer offered = offer(problem, gpu, Breadth::default_only);
  return offered.candidates.empty() ? offered.refusal : offered.candidates.front()->config();
}

TEST(HopperConfigs, EveryStreamConfigKeepsTheKernelsRules) {
  std::minstd_rand random(1);
  for (int round = 0; round < 2000; ++round) {
    Sizes sizes = random_sizes(random);
    if (round % 8 == 0) sizes.operands = {DType::e4m3, DType::e2m1, Encoding::mxfp4};
    std::vector<StreamConfig> configs = all_stream_configs(sizes);
    configs.push_back(sequential_stream_config(sizes));
    for (const StreamConfig& config : configs) {
      SCOPED_TRACE(summary(sizes) + " " + config.name());
      const kernels::StreamShape& shape = config.shape;
      const int64_t total = ceil_div(sizes.k, shape.operands.block_depth() * shape.depth);
      ASSERT_LE(config.layout().bytes, kernels::kSharedLimit);
      ASSERT_LE(config.stages, kernels::kMaxStreamStages);
      ASSERT_GT(config.stages, 0);
      ASSERT_EQ(config.stages % shape.k_groups, 0);
      // A warpgroup may hold one stage while it waits for its next.
      ASSERT_GE(config.stages, std::min<int64_t>(2 * shape.k_groups, ceil_div(total, config.split)));
      ASSERT_LE(config.split, total);
      ASSERT_GE(shape.blocks_per_sm, 1);
      const int64_t token_tiles = stream_launch(config, sizes).grid[1];
      const auto tile_tokens = static_cast<int>(ceil_div(sizes.m, token_tiles));
      ASSERT_LT((token_tiles - 1) * tile_tokens, sizes.m);
      ASSERT_GE(shape.height_for(tile_tokens), tile_tokens);
      ASSERT_LE(shape.height_for(tile_tokens), shape.tokens);
      ASSERT_TRUE(shape.finish == Finish::direct || shape.row_groups == 2);
    }
    ASSERT_EQ(configs.back().split * configs.back().shape.k_groups, 1);
  }
}

TEST(HopperConfigs, TheDefaultStreamKernelsAreAmongThoseThatShip) {
  const std::vector<KernelSpec> listed = default_kernels();
  const std::set<KernelSpec> shipped(listed.begin(), listed.end());
  std::minstd_rand random(2);
  for (int round = 0; round < 2000; ++round) {
    Sizes sizes = random_sizes(random);
    sizes.finish = Finish::direct;
    sizes.sm_count = 132;
    ASSERT_TRUE(shipped.contains(stream_kernel(default_stream_config(sizes).shape))) << summary(sizes);
    ASSERT_TRUE(shipped.contains(tiled_kernel(default_tiled_config(sizes).shape))) << summary(sizes);
  }
}

TEST(HopperConfigs, TiledSchedulesCoverEveryBoxOnce) {
  std::minstd_rand random(3);
  for (int round = 0; round < 300; ++round) {
    Sizes sizes = random_sizes(random);
    sizes.m *= 5;
    for (const TiledConfig& config : all_tiled_configs(sizes)) {
      SCOPED_TRACE(summary(sizes) + " " + config.name());
      ASSERT_LE(config.layout().bytes, kernels::kSharedLimit);
      ASSERT_GE(config.layout().stages, 3);
      const kernels::TiledSchedule schedule = tiled_schedule(config, sizes);
      const int64_t boxes = ceil_div(sizes.m, kernels::kBoxTokens);
      const int64_t pairs = ceil_div(sizes.n, 128);
      std::vector<int> visits(sizes.batches * pairs * boxes);
      for (int block = 0; block < schedule.pieces * schedule.cluster(); ++block) {
        const kernels::Piece piece = schedule.piece(block / schedule.cluster(), block % schedule.cluster());
        ASSERT_EQ(piece.boxes, schedule.piece(block / schedule.cluster(), 0).boxes);
        const int64_t first = piece.first_token / kernels::kBoxTokens;
        // Only the second block of a pair may reach past the end, and only along the axis that the pair spans.
        ASSERT_LT(piece.pair, round_up(pairs, config.sharing == kernels::Sharing::tokens ? 2 : 1));
        if (piece.boxes > 0) {
          ASSERT_LE(first + piece.boxes, round_up(boxes, config.sharing == kernels::Sharing::weights ? 2 : 1));
        }
        for (int64_t box = first; piece.pair < pairs && box < std::min(first + piece.boxes, boxes); ++box)
          ++visits.at((piece.batch * pairs + piece.pair) * boxes + box);
      }
      ASSERT_EQ(visits, std::vector<int>(visits.size(), 1));
    }
  }
}

TEST(HopperConfigs, AHalfEmptyLastWaveIsCutInTwo) {
  const Sizes sizes = {{}, Finish::direct, 33 * 256, 31 * 256, 4096, 1, 132};  // 15.5 waves
  const kernels::TiledSchedule schedule = tiled_schedule(default_tiled_config(sizes), sizes);
  EXPECT_EQ(schedule.whole_tiles, 15 * 66);
  EXPECT_GT(schedule.pieces - schedule.whole_tiles, 60);
}

TEST(HopperConfigs, AnOddSplitIsListedWhereItIsTheGreatestThatFitsOneWave) {
  std::set<int> splits;
  for (const StreamConfig& config : stream_shortlist({{}, Finish::direct, 8, 20 * 64, 8192, 1, 132})) {
    if (config.shape.row_groups == 1) splits.insert(config.split);
  }
  EXPECT_THAT(splits, testing::ElementsAre(4, 5, 8));  // the card holds 22 clusters of five, and 17 of six
}

TEST(HopperConfigs, IdleSmsMayShareTheTokensInShorterTiles) {
  const Sizes sizes = {{DType::bf16, DType::e2m1, Encoding::nvfp4}, Finish::direct, 250, 41 * 128, 4096, 1, 132};
  std::set<unsigned> token_tiles;
  for (const StreamConfig& config : stream_shortlist(sizes)) {
    if (config.shape.tokens == 128) token_tiles.insert(stream_launch(config, sizes).grid[1]);
  }
  EXPECT_THAT(token_tiles, testing::ElementsAre(2, 3));
}

TEST(HopperConfigs, FewTokensStayInL2AndManyDoNot) {
  EXPECT_TRUE(default_tiled_config({{}, Finish::direct, 4096, 7168, 2048, 1, 132}).streams_weights);
  EXPECT_FALSE(default_tiled_config({{}, Finish::direct, 4096, 7168, 8192, 1, 132}).streams_weights);
}

TEST(HopperConfigs, OnlySmallWeightsArePrefetchedBeyondTheFirstStage) {
  const auto bytes = [](int64_t k) {
    const StreamConfig config = default_stream_config({{}, Finish::direct, 4, 4096, k, 1, 132});
    return config.prefetch_stages * config.shape.weight_stage_bytes();
  };
  EXPECT_GT(bytes(1024), 16 << 10);
  EXPECT_EQ(bytes(16384), 16 << 10);
}

TEST(HopperConfigs, ShortTilesOfFourBitWeightsPrefetchMostAndLateBlocksLeast) {
  const auto kib = [](int64_t m, int64_t n) {
    const std::vector<kernels::Operands> all = common_operands();
    const kernels::Operands mxfp4 = *std::ranges::find(all, Encoding::mxfp4, &kernels::Operands::encoding);
    const Sizes sizes = {mxfp4, Finish::direct, m, n, 8192, 1, 132};
    const StreamConfig config = stream_shortlist(sizes).front();
    return config.prefetch_stages * config.shape.weight_stage_bytes() / 1024;
  };
  EXPECT_THAT(kib(16, 8192), testing::AllOf(testing::Ge(32), testing::Lt(40)));
  EXPECT_THAT(kib(32, 8192), testing::AllOf(testing::Ge(16), testing::Lt(24)));
  EXPECT_THAT(kib(16, 1 << 17), testing::AllOf(testing::Ge(8), testing::Lt(16)));
}

TEST(HopperConfigs, ASplitDividesExactlyUpToItsLimit) {
  constexpr uint32_t kLimit = 1U << 28;
  for (uint32_t split = 1; split <= 8; ++split) {
    const kernels::SplitDivisor divisor(static_cast<int>(split));
    for (uint32_t step = 0; step < 1000; ++step) {
      for (const uint32_t dividend : {step, step * (kLimit / 1000), kLimit - 1 - step})
        ASSERT_EQ(divisor.quotient(dividend), dividend / split) << dividend << " / " << split;
    }
  }
}

// The same config adds in the same order, so the bits are those of quantizing first.
TEST(HopperConfigs, QuantizingXLeavesTheDefaultAsItIs) {
  std::minstd_rand random(4);
  for (int round = 0; round < 500; ++round) {
    Sizes sizes = random_sizes(random);
    sizes.operands = {DType::e4m3, DType::e4m3, round % 2 == 0 ? Encoding::fp8_row : Encoding::fp8_block};
    sizes.m = 1 + round % 16;
    const StreamConfig apart = default_stream_config(sizes);
    sizes.quantizes_x = true;
    const StreamConfig fused = default_stream_config(sizes);
    ASSERT_EQ(std::tuple(fused.split, fused.shape.k_groups, fused.shape.depth),
              std::tuple(apart.split, apart.shape.k_groups, apart.shape.depth))
        << summary(sizes);
  }
}

TEST(HopperConfigs, NoSlabPastKIsPrefetched) {
  for (const int blocks : {5, 9, 11}) {
    for (const StreamConfig& config : stream_shortlist({{}, Finish::direct, 4, 2688, blocks * 64, 1, 132})) {
      const int stages = ceil_div(blocks, config.shape.depth);
      const int last_rank_start = stages * (config.split - 1) / config.split;
      if (stages - last_rank_start == 1) continue;  // a lone stage gains all the same
      EXPECT_LE((last_rank_start + config.prefetch_stages) * config.shape.depth, blocks) << config.name();
    }
  }
}

TEST(HopperConfigs, BlocksThatShareWeightsPrefetchLittle) {
  std::set<int> bytes[2];
  for (const StreamConfig& config : stream_shortlist({{}, Finish::direct, 60, 1536, 2560, 1, 132}))
    bytes[config.shape.tokens < 60].insert(config.prefetch_stages * config.shape.weight_stage_bytes());
  EXPECT_THAT(bytes[0], testing::Contains(32 * 1024));
  EXPECT_THAT(bytes[1], testing::AllOf(testing::Contains(16 * 1024), testing::Each(testing::Le(16 * 1024))));
}

TEST(HopperConfigs, PrefetchingShortensTheExpectedTimeOfSmallWeightsOnly) {
  const auto gain = [](int64_t k) {
    const Sizes sizes = {{}, Finish::direct, 4, 2688, k, 1, 132};
    StreamConfig config = default_stream_config(sizes);
    config.prefetch_stages = 0;
    const double without = expected_ns(config, sizes);
    config.prefetch_stages = 2;
    return without - expected_ns(config, sizes);
  };
  EXPECT_GT(gain(1024), 0);
  EXPECT_EQ(gain(16384), 0);
}

TEST(HopperChoice, ANarrowWeightWithALongKIsSplitRatherThanLeftToCublasLt) {
  CostModel rival_always_wins = shipped_costs();
  rival_always_wins.rivals.fill({1, 1e9, 1e9, 1, 1, 1});
  const auto is_ours = [&](int64_t m, int64_t n, int64_t k) {
    return favour_ours(Format::bf16, {{}, Finish::direct, m, n, k, 1, 132}, rival_always_wins);
  };
  EXPECT_TRUE(is_ours(112, 3584, 9216));
  EXPECT_TRUE(is_ours(180, 1792, 9216));
  EXPECT_FALSE(is_ours(180, 3584, 9216));
  EXPECT_FALSE(is_ours(112, 3584, 3072));
  EXPECT_FALSE(is_ours(250, 1792, 9216));
  const StreamConfig config = default_stream_config({{}, Finish::direct, 112, 3584, 9216, 1, 132});
  EXPECT_GT(config.split, 1);
}

TEST(HopperChoice, RowScaledTilesThatPartFillTheCardGoToCublasLt) {
  const auto is_ours = [](Format format, int64_t m, int64_t n) {
    return favour_ours(format, {{DType::e4m3, DType::e4m3}, Finish::direct, m, n, 3072, 1, 132}, shipped_costs());
  };
  EXPECT_FALSE(is_ours(Format::fp8_row, 256, 44 * 128));
  EXPECT_TRUE(is_ours(Format::fp8_row, 250, 44 * 128));
  EXPECT_TRUE(is_ours(Format::fp8_row, 256, 33 * 128));
  EXPECT_TRUE(is_ours(Format::fp8_row, 256, 50 * 128));
  EXPECT_TRUE(is_ours(Format::fp8_block, 256, 44 * 128));
}

TEST(HopperChoice, BlockScaledRowsThatCublasLtWouldPadAreOurs) {
  const auto ruled = [](Format format, int64_t m) {
    return favoured_by_rule(format, {{DType::e4m3, DType::e4m3}, Finish::direct, m, 2048, 3072, 1, 132});
  };
  EXPECT_EQ(ruled(Format::fp8_block, 3002), true);
  EXPECT_EQ(ruled(Format::fp8_block, 3004), std::nullopt);
  EXPECT_EQ(ruled(Format::fp8_row, 3002), std::nullopt);
}

TEST(HopperOffers, FewRowsStreamAndManyAreTiled) {
  EXPECT_THAT(default_config(bf16_problem(3, 464, 232)), StartsWith("stream 8x"));
  EXPECT_THAT(default_config(bf16_problem(3000, 5120, 2880)), StartsWith("tiled"));
  Problem gradient = bf16_problem(16, 512, 1024);
  gradient.w = transposed(describe({}, 1, 1024, 512));
  EXPECT_THAT(default_config(gradient), StartsWith("tiled"));
}

TEST(HopperOffers, ALimitOnSmsRulesOutALargerGrid) {
  GpuInfo gpu = h100();
  Problem problem = bf16_problem(1, 8192, 1024);
  problem.options.max_sms = gpu.sm_count = 7;
  for (const auto& candidate : offer(problem, gpu, Breadth::all).candidates)
    EXPECT_THAT(candidate->config(), StartsWith("tiled"));
  EXPECT_THAT(default_config(problem, gpu), StartsWith("tiled"));
}

TEST(HopperOffers, ARefusalNamesItsCause) {
  EXPECT_THAT(default_config(bf16_problem(4, 64, 4100)), HasSubstr("8200 bytes"));
  Problem unpacked = bf16_problem(4, 64, 256);
  unpacked.w = describe({.encoding = Encoding::int4}, 1, 64, 256);
  EXPECT_THAT(default_config(unpacked), HasSubstr("packed"));
  unpacked.w = describe_packed(unpacked.w);
  EXPECT_THAT(default_config(unpacked), StartsWith("stream"));
}

TEST(PackedLayout, ShiftsAndMasksDecodeEveryE2m1Code) {
  for (int reg = 0; reg < 4; ++reg) {
    for (int half = 0; half < 2; ++half) {
      for (uint8_t code = 0; code < 16; ++code) {
        const packed::CodePlace place = {0, reg, half};
        const uint32_t neighbours = ~packed::deposit_code(Encoding::nvfp4, place, 15);
        const uint32_t pair = packed::e2m1_pair(neighbours | packed::deposit_code(Encoding::nvfp4, place, code), reg);
        EXPECT_EQ(std::ldexp(decode_half<DType::bf16>(pair, half), 126), decode_e2m1(code));
      }
    }
  }
}

}  // namespace
}  // namespace matmill::hopper
