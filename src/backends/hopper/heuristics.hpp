// The numbers behind the default choice for a dense product, which `matmill fit` derives from timings, and the rules
// that come before them.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "backends/hopper/operands.hpp"

namespace matmill::hopper {

/// cuBLASLt's time. It has so many tile shapes that none leaves much of the card idle.
struct RivalModel {
  double launch;
  double memory_share;  ///< of the card's peak
  double tensor_share;  ///< of their peak
  double block;         ///< the least time for a block of k
  double split;         ///< beyond which it splits k instead
  double ragged;        ///< the share that is added for as many rows as are missing from a multiple of 128
};

/// cuBLASLt's families of kernels. It multiplies other weights in 16 bits, after a step that decodes them.
enum class Rival { sixteen_bit, fp8_tensor, fp8_row, fp8_block };

/// Times are in nanoseconds, and rates in bytes per nanosecond.
struct CostModel {
  double memory_share;  ///< of the card's peak
  double reread;        ///< the share of the weights' time that is added when two tiles of tokens read them
  double prefetched;    ///< the share of the weights' time that is saved for the prefetched part of a small one
  double l2_rate;
  double twin_reads;   ///< the share that is added to L2's time when blocks share SMs
  double sm_rate;      ///< of one SM's fetches
  double token_reads;  ///< what a byte of tokens costs L2 and an SM, beside one of weights
  double latency;      ///< of a fetch
  double slot_held;    ///< the multiple of a stage's arithmetic for which it keeps its slot from the next fetch
  double issue_stage;  ///< a producer's own time
  double issue_copy;
  double tensor_per_token;       ///< for a slab and a panel
  double flipped_per_token;      ///< the same, where the tokens are wgmma's rows
  double tensor_in_lanes;        ///< the share of that time which the warps cannot use to decode or promote
  double promote_per_token;      ///< for a slab of FP8
  double block_scale_per_token;  ///< more, for fp8-block that is not flipped
  double decode_int4;            ///< for a slab
  double decode_unscaled;        ///< int4 whose sums are scaled
  double decode_fp4;
  double decode_fp8;
  double slab_latency;
  double stage_latency;
  double lone_stage_latency;  ///< the same, for a tall tile of one 16-bit slab that has an SM to itself
  double launch;
  double wide;           ///< more, for a tile of two slabs
  double spread;         ///< more, when the idle warps that keep twins apart take room from the next kernel's set-up
  double twins;          ///< more, when blocks share SMs
  double crowded_split;  ///< more for each further block of a cluster, when they also fill those SMs
  double alone;          ///< more, when one block fills an SM
  double wave;
  double exchange;       ///< of partial sums within a cluster
  double late_exchange;  ///< more, when their inbox must wait for the ring
  double per_part;
  double inbox_rate;
  double tiled_launch;
  double tiled_pair;  ///< more, for a cluster that shares tokens
  double tiled_reread;
  double tiled_latency;
  double tiled_tensor;           ///< for a token, a slab and a panel
  double tiled_flipped;          ///< the same, for FP8
  double tiled_tensor_in_lanes;  ///< as in the streaming kernel
  double tiled_decode;           ///< over the streaming kernel's time for a slab
  double tiled_box;              ///< storing a box of tokens
  double tiled_epilogue;         ///< more, if that is no plain store
  double power;                  ///< the share by which a full card's tensor cores are slowed
  std::array<RivalModel, 4> rivals;
};

const CostModel& shipped_costs();

/// The kernels with which cuBLASLt runs a format.
Rival rival_of(Format format);

/// Whether our kernels take a product from cuBLASLt, where that does not depend on the models.
std::optional<bool> favoured_by_rule(Format format, const Sizes& sizes);

/// Over cuBLASLt, for a product with no transposed operand or activation.
bool favour_ours(Format format, const Sizes& sizes, const CostModel& model);

}  // namespace matmill::hopper
