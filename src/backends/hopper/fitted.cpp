// The heuristics for the NVIDIA H100 and H200. `scripts/refit` replaces this file.
#include "backends/hopper/heuristics.hpp"

namespace matmill::hopper {

const Heuristics& shipped_heuristics() {
  static constexpr CostModel kCosts = {
      .memory_share = 0.98,
      .reread = 0.283,
      .prefetched = 0.5,
      .l2_rate = 16600,
      .sm_rate = 124,
      .latency = 940,
      .issue_stage = 20.9,
      .issue_copy = 8.68,
      .tensor_per_token = 0.971,
      .promote_per_token = 0.47,
      .block_scale_per_token = 0.99,
      .decode_int4 = 184,
      .decode_unscaled = 163,
      .decode_fp4 = 194,
      .decode_fp8 = 218,
      .slab_latency = 2.55,
      .stage_latency = 152,
      .lone_stage_latency = 30,
      .launch = 664,
      .alone = 1240,
      .crowded = 2070,
      .bunching = 0.0402,
      .odd_bunching = 0.734,
      .decoded_bunching = 1.05,
      .last_wave = 0.801,
      .crowded_split = 182,
      .wave = 1060,
      .exchange = 257,
      .per_part = 20.8,
      .inbox_rate = 26.4,
      .store_rate = 17.5,
      .tiled_launch = 2050,
      .tiled_pair = 1430,
      .tiled_block = 36.7,
      .tiled_tensor = 0.851,
      .tiled_flipped = 0.864,
      .tiled_decode = 1.77,
      .tiled_box = 189,
      .power = 0.339,
      .sharpness = 4.23,
  };
  static constexpr std::array kCrossovers = {
      Crossover{
          64,
          32,
          RivalModel{
              .launch = 2040,
              .memory_share = 1.02,
              .products_per_sm = 3310,
              .block = 111,
              .split = 21100,
              .ragged = 0.111,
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
              .launch = 3020,
              .memory_share = 0.523,
              .products_per_sm = 4160,
              .block = 324,
              .split = 33600,
              .ragged = 0.0319,
              .decode_share = 0.5,
          },
      },
      Crossover{
          1024,
          1024,
          RivalModel{
              .launch = 10900,
              .memory_share = 0.779,
              .products_per_sm = 3870,
              .block = 152,
              .split = 6950,
              .ragged = 1.42,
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
