// The numbers behind the default choice for a dense product. `matmill fit` derives them from timings.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "backends/hopper/operands.hpp"

namespace matmill::hopper {

/// Times are in nanoseconds, and rates in bytes per nanosecond.
struct CostModel {
  double memory_share;  ///< of the card's peak
  double reread;        ///< the share of memory's time that is added when two clusters read the same weights
  double prefetched;    ///< the share of memory's time that is saved for the prefetched part of a small weight
  double l2_rate;
  double sm_rate;      ///< of one SM's fetches
  double latency;      ///< of a trip around the ring
  double issue_stage;  ///< a producer's own time
  double issue_copy;
  double tensor_per_token;       ///< for a slab and a panel
  double flipped_per_token;      ///< the same, where the tokens are wgmma's rows
  double promote_per_token;      ///< for a slab of FP8
  double block_scale_per_token;  ///< more, for fp8-block that is not flipped
  double decode_int4;            ///< for a slab
  double decode_unscaled;        ///< int4 whose sums are scaled
  double decode_fp4;
  double decode_fp8;
  double three_warpgroups;  ///< a factor on those times, when that many take turns at an SM's lanes
  double slab_latency;
  double stage_latency;
  double lone_stage_latency;  ///< the same, for a tall tile of one 16-bit slab that has an SM to itself
  double launch;
  double alone;          ///< more, when the next kernel's set-up finds no room on the SM
  double crowded;        ///< more, when this kernel's second block takes that room
  double spread;         ///< more, when the idle warps that keep twins apart take some of that room
  double last_wave;      ///< the part of a partial wave's idle share that is lost
  double crowded_split;  ///< more for each block of a cluster, when two share an SM
  double wave;
  double exchange;  ///< of partial sums within a cluster
  double per_part;
  double inbox_rate;
  double store_rate;
  double tiled_launch;
  double tiled_pair;  ///< more, for a cluster that shares tokens
  double tiled_block;
  double tiled_tensor;   ///< for a token, a slab and a panel
  double tiled_flipped;  ///< the same, for FP8
  double tiled_decode;   ///< over the streaming kernel's time for a slab
  double tiled_box;      ///< storing a box of tokens
  double power;          ///< the share by which a full card's tensor cores are slowed
  double sharpness;      ///< the exponent of the norm that combines limits
};

/// cuBLASLt's time. It has so many tile shapes that none leaves much of the card idle.
struct RivalModel {
  double launch;
  double memory_share;
  double products_per_sm;  ///< in a nanosecond
  double block;            ///< the least time for a block of k
  double split;            ///< beyond which it splits k instead
  double ragged;           ///< the share that is added for as many rows as are missing from a multiple of 128
  double decode_share;     ///< of memory's peak, at which it first writes quantized weights as 16-bit ones
};

/// Where our kernels are faster than cuBLASLt, for one kind of operands: with few rows, and where the models say so.
struct Crossover {
  int64_t narrow_rows;  ///< the most, for a weight with at most 32 columns per SM, which needs a split of k
  int64_t wide_rows;
  RivalModel rival;

  [[nodiscard]] bool has_few_rows(const Sizes& sizes) const;
};

struct Heuristics {
  CostModel costs;
  std::array<Crossover, 5> crossovers;

  /// Over cuBLASLt, for a product with no transposed operand or activation.
  [[nodiscard]] bool favour_ours(Format format, const Sizes& sizes) const;
};

/// A format's place in `crossovers`. Those of float32 have none.
std::optional<std::size_t> crossover_index(Format format);

const Heuristics& shipped_heuristics();

}  // namespace matmill::hopper
