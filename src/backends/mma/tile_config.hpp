// The tile kernel's configurations, and the rule that picks one. Pure functions of sizes.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "backends/candidate.hpp"
#include "kernels/mma/tile_params.cuh"
#include "runtime/gpu.hpp"

namespace matmill::mma {

/// What the choice for one product depends on.
struct TileSizes {
  kernels::Operands operands;
  int64_t segments = 1;     ///< batches, or the experts that are expected to have rows
  int64_t rows = 0;         ///< of each
  bool rows_vary = false;   ///< so `rows` is a mean
  int64_t buffer_rows = 0;  ///< of the whole output, with or without an expert
  int64_t n = 0;
  int64_t k = 0;
  int least_fused_columns = 0;  ///< a narrower tile leaves the epilogue to a second launch
  bool invariant = false;
  bool may_split = true;
  bool limits_sms = false;
};

struct TileConfig {
  kernels::TileShape shape;
  int splits = 1;  ///< of k, between blocks

  [[nodiscard]] std::string name() const;
  /// Whether the sums go to the workspace, for a second launch to finish.
  [[nodiscard]] bool ends_apart(const TileSizes& sizes) const {
    return splits > 1 || shape.columns < sizes.least_fused_columns;
  }
};

KernelSpec tile_kernel(const kernels::TileShape& shape);

/// With as many stages as a block of `shared_bytes` has room for.
std::vector<kernels::TileShape> tile_shapes(const kernels::Operands& operands, int shared_bytes);

/// The default first. All are each shape with the whole of k, and with its best split.
std::vector<TileConfig> tile_configs(const TileSizes& sizes, const GpuInfo& gpu, Breadth breadth);

}  // namespace matmill::mma
