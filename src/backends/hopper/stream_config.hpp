// The streaming kernel's configurations, and the rules that pick one. Pure functions of sizes.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "backends/hopper/operands.hpp"
#include "kernels/hopper/stream_params.cuh"

namespace matmill::hopper {

/// The most shared memory that leaves room for a second block on the SM.
constexpr int kHalfOfShared = 113 * 1024;

struct StreamConfig {
  kernels::StreamShape shape;
  int split = 1;  ///< blocks that share a tile's k
  int stages = 0;
  int prefetch_stages = 0;
  bool reads_ahead = true;
  bool inbox_in_ring = false;
  int extra_token_tiles = 0;  ///< beyond those that m needs; all then have fewer tokens

  /// Whether a second block fits on the SM, be it of this kernel or of the next.
  [[nodiscard]] bool shares_sm() const { return shape.blocks_per_sm > 1 && layout().bytes <= kHalfOfShared; }
  [[nodiscard]] kernels::StreamLayout layout() const { return stream_layout(shape, stages, split, inbox_in_ring); }
  [[nodiscard]] std::string name() const;
};

/// Whether the blocks find room on the card while the previous kernel still runs.
bool starts_early(const StreamConfig& config, const Sizes& sizes);

/// Whether the weight is so small that much of it can be in L2 by the time the previous kernel ends.
bool prefetches_deeply(const Sizes& sizes);

/// Whether the quantizing warps keep pace with the weights, or have too few stages to fall far behind.
bool quantizes_in_time(const StreamConfig& config, const Sizes& sizes);

KernelSpec stream_kernel(const kernels::StreamShape& shape);

LaunchShape stream_launch(const StreamConfig& config, const Sizes& sizes);

/// The configurations that the default is picked from, whose kernels ship compiled.
std::vector<StreamConfig> stream_shortlist(const Sizes& sizes);

StreamConfig default_stream_config(const Sizes& sizes);

/// One that adds the blocks in order, as the other kernels do, so that a row has the same bits at any m.
StreamConfig sequential_stream_config(const Sizes& sizes);

/// Every sensible configuration, the default first.
std::vector<StreamConfig> all_stream_configs(const Sizes& sizes);

/// Every shape that default_stream_config() can return for these operands.
std::vector<kernels::StreamShape> default_stream_shapes(const kernels::Operands& operands);

}  // namespace matmill::hopper
