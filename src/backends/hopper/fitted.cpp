// The heuristics for the NVIDIA H100 80GB HBM3. `scripts/refit` replaces this file.
#include "backends/hopper/heuristics.hpp"

namespace matmill::hopper {

const Heuristics& shipped_heuristics() {
  static constexpr CostModel kCosts = {
      .memory_share = 0.88,
      .l2_rate = 11800,
      .sm_rate = 90.4,
      .latency = 322,
      .tensor_per_token = 0.979,
      .promote_per_token = 0.398,
      .decode = 194,
      .slab_latency = 71.1,
      .stage_latency = 9.24,
      .launch = 529,
      .alone = 884,
      .wave = 82.3,
      .exchange = 622,
      .per_part = 58.4,
      .inbox_rate = 24.7,
      .store_rate = 11.9,
      .tiled_launch = 3110,
      .tiled_block = 14.4,
      .tiled_tensor = 1,
      .tiled_promote = 0.255,
      .tiled_box = 222,
      .sharpness = 3.72,
  };
  static constexpr std::array kCrossovers = {
      Crossover{.narrow_rows = 128, .wide_rows = 32, .large_outputs = Crossover::kNever},
      Crossover{.narrow_rows = 128, .wide_rows = 64, .large_outputs = Crossover::kNever},
      Crossover{.narrow_rows = 256, .wide_rows = 64, .large_outputs = Crossover::kNever},
      Crossover{.narrow_rows = 256, .wide_rows = 128, .large_outputs = 16777216},
  };
  static constexpr Heuristics kHeuristics = {kCosts, kCrossovers};
  return kHeuristics;
}

}  // namespace matmill::hopper
