// The numbers behind the default choice for a dense product. `matmill fit` derives them from timings.
#pragma once

#include <array>
#include <cstdint>
#include <limits>
#include <optional>

#include "backends/hopper/operands.hpp"

namespace matmill::hopper {

/// Times are in nanoseconds, and rates in bytes per nanosecond.
struct CostModel {
  double memory_share;  ///< of the card's peak
  double l2_rate;
  double sm_rate;            ///< of one SM's fetches
  double latency;            ///< of a trip around the ring
  double tensor_per_token;   ///< for a slab and a panel
  double promote_per_token;  ///< for a slab of FP8
  double decode;             ///< for a slab
  double slab_latency;
  double stage_latency;
  double launch;
  double alone;  ///< more, when the next kernel's set-up finds no room on the SM
  double wave;
  double exchange;  ///< of partial sums within a cluster
  double per_part;
  double inbox_rate;
  double store_rate;
  double tiled_launch;
  double tiled_block;
  double tiled_tensor;   ///< for a token, a slab and a panel
  double tiled_promote;  ///< for a token and a slab of FP8
  double tiled_box;      ///< storing a box of tokens
  double sharpness;      ///< the exponent of the norm that combines limits
};

/// Where our kernels are faster than cuBLASLt, for one kind of operands: with few rows, and in large products.
struct Crossover {
  static constexpr int64_t kNever = std::numeric_limits<int64_t>::max();

  int64_t narrow_rows;  ///< the most, for a weight with at most 32 columns per SM, which needs a split of k
  int64_t wide_rows;
  int64_t large_outputs;  ///< the fewest, in a product with over 1024 rows and no bias or general epilogue

  [[nodiscard]] bool favours_ours(const Sizes& sizes) const;
};

struct Heuristics {
  CostModel costs;
  std::array<Crossover, 4> crossovers;

  /// Over cuBLASLt, for a product with no transposed operand or activation.
  [[nodiscard]] bool favour_ours(Format format, const Sizes& sizes) const;
};

/// A format's place in `crossovers`. Formats that cuBLASLt would first have to decode have none.
std::optional<std::size_t> crossover_index(Format format);

const Heuristics& shipped_heuristics();

}  // namespace matmill::hopper
