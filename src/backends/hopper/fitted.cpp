// Fitted to timings of the NVIDIA H100 80GB HBM3. `scripts/refit` replaces this file.
#include "backends/hopper/heuristics.hpp"

namespace matmill::hopper {

const CostModel& shipped_costs() {
  static constexpr std::array kRivals = {
      RivalModel{
          .launch = 2436,
          .memory_share = 0.8957,
          .tensor_share = 0.7912,
          .block = 128.1,
          .split = 13250,
          .ragged = 0.8346,
      },
      RivalModel{
          .launch = 2821,
          .memory_share = 0.8836,
          .tensor_share = 0.6112,
          .block = 148.4,
          .split = 17000,
          .ragged = 0.5554,
      },
      RivalModel{
          .launch = 4596,
          .memory_share = 0.9792,
          .tensor_share = 0.5313,
          .block = 225.3,
          .split = 24860,
          .ragged = 1,
      },
      RivalModel{
          .launch = 10350,
          .memory_share = 0.9752,
          .tensor_share = 0.4672,
          .block = 90.21,
          .split = 14950,
          .ragged = 1,
      },
  };
  static constexpr CostModel kCosts = {
      .memory_share = 0.9872,
      .reread = 0.3913,
      .prefetched = 0.09749,
      .l2_rate = 15360,
      .twin_reads = 0.8181,
      .sm_rate = 113.4,
      .token_reads = 0.6437,
      .latency = 789.7,
      .slot_held = 0.7505,
      .issue_stage = 120.5,
      .issue_copy = 19.67,
      .tensor_per_token = 1.01,
      .flipped_per_token = 1.01,
      .tensor_in_lanes = 0.5516,
      .promote_per_token = 0.5988,
      .block_scale_per_token = 1.214,
      .decode_int4 = 115,
      .decode_unscaled = 91.33,
      .decode_fp4 = 120.4,
      .decode_fp8 = 141.6,
      .slab_latency = 38.84,
      .stage_latency = 142.7,
      .lone_stage_latency = 13.87,
      .launch = 1085,
      .wide = 213.9,
      .spread = 555.8,
      .twins = 1115,
      .crowded_split = 156.6,
      .alone = 1404,
      .wave = 1866,
      .exchange = 329.1,
      .late_exchange = 208.9,
      .per_part = 25.63,
      .inbox_rate = 48.95,
      .tiled_launch = 1878,
      .tiled_pair = 1264,
      .tiled_reread = 0.1995,
      .tiled_latency = 806.5,
      .tiled_tensor = 1.01,
      .tiled_flipped = 1.224,
      .tiled_tensor_in_lanes = 0.2687,
      .tiled_decode = 2.279,
      .tiled_box = 301.8,
      .tiled_epilogue = 276.4,
      .power = 0.1285,
      .rivals = kRivals,
  };
  return kCosts;
}

}  // namespace matmill::hopper
