// The heuristics for the NVIDIA H100 and H200. `scripts/refit` replaces this file.
#include "backends/hopper/heuristics.hpp"

namespace matmill::hopper {

const Heuristics& shipped_heuristics() {
  static constexpr CostModel kCosts = {
      .memory_share = 0.98,
      .reread = 0.463,
      .prefetched = 0.424,
      .l2_rate = 16600,
      .sm_rate = 164,
      .latency = 1080,
      .issue_stage = 20.9,
      .issue_copy = 8.68,
      .tensor_per_token = 0.865,
      .flipped_per_token = 0.907,
      .promote_per_token = 0.512,
      .block_scale_per_token = 1.37,
      .decode_int4 = 175,
      .decode_unscaled = 129,
      .decode_fp4 = 176,
      .decode_fp8 = 192,
      .three_warpgroups = 1.15,
      .slab_latency = 2.48,
      .stage_latency = 227,
      .lone_stage_latency = 30,
      .launch = 461,
      .alone = 1560,
      .crowded = 2320,
      .spread = 926,
      .last_wave = 1,
      .crowded_split = 182,
      .wave = 1580,
      .exchange = 204,
      .per_part = 40.1,
      .inbox_rate = 37.7,
      .store_rate = 23.5,
      .tiled_launch = 2460,
      .tiled_pair = 2050,
      .tiled_block = 39.6,
      .tiled_tensor = 0.758,
      .tiled_flipped = 0.823,
      .tiled_decode = 2.15,
      .tiled_box = 195,
      .power = 0.368,
      .sharpness = 3.85,
  };
  static constexpr std::array kCrossovers = {
      Crossover{
          64,
          64,
          RivalModel{
              .launch = 2410,
              .memory_share = 0.927,
              .products_per_sm = 3540,
              .block = 108,
              .split = 24800,
              .ragged = 0.439,
              .decode_share = 0.5,
          },
      },
      Crossover{
          128,
          64,
          RivalModel{
              .launch = 3050,
              .memory_share = 1.09,
              .products_per_sm = 5710,
              .block = 150,
              .split = 16800,
              .ragged = 0.446,
              .decode_share = 0.5,
          },
      },
      Crossover{
          1024,
          1024,
          RivalModel{
              .launch = 5210,
              .memory_share = 0.687,
              .products_per_sm = 4160,
              .block = 309,
              .split = 33600,
              .ragged = 0.0456,
              .decode_share = 0.5,
          },
      },
      Crossover{
          1024,
          1024,
          RivalModel{
              .launch = 8890,
              .memory_share = 0.779,
              .products_per_sm = 3490,
              .block = 267,
              .split = 9320,
              .ragged = 0.442,
              .decode_share = 0.5,
          },
      },
      Crossover{
          1024,
          1024,
          RivalModel{
              .launch = 6080,
              .memory_share = 1.73,
              .products_per_sm = 3300,
              .block = 345,
              .split = 2070,
              .ragged = 0.837,
              .decode_share = 0.515,
          },
      },
  };
  static constexpr Heuristics kHeuristics = {kCosts, kCrossovers};
  return kHeuristics;
}

}  // namespace matmill::hopper
