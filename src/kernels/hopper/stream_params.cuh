// The streaming kernel's configuration, shared-memory layout and parameters. The host includes this too.
#pragma once

#include "kernels/hopper/params.cuh"
#include "kernels/quantize/input_scaling.cuh"

namespace matmill::kernels {

/// What the loop of w4a8.cuh needs beside its sums, and those that wait to be promoted.
constexpr int kW4a8Registers = 56;

/// What is compiled in. A block has row_groups * k_groups warpgroups that multiply, a warp that fetches, and one more
/// for block scales.
struct StreamShape {
  Operands operands;
  Finish finish = Finish::direct;  ///< the others need two row groups
  int tokens = 8;                  ///< per tile
  int row_groups = 1;              ///< slabs along n, per tile
  int k_groups = 1;                ///< warpgroups that take turns at the stages
  int depth = 1;                   ///< blocks per stage
  int blocks_per_sm = 1;           ///< how many must fit in the register file
  bool quantizes = false;  ///< x comes in 16 bits, as one tile of at most 16 tokens, and the block casts it to FP8

  /// Whether tokens are wgmma's rows, so that the warpgroups share the tokens rather than the slabs; see flipped.cuh.
  [[nodiscard]] MATMILL_HD constexpr bool flipped() const {
    return operands.scales_token_blocks() && finish != Finish::rows && tokens == 2 * kSlabRows && row_groups == 2;
  }
  /// Whether a warp that holds whole sums needs no others to store them.
  [[nodiscard]] MATMILL_HD constexpr bool finishes_in_registers() const {
    return finish == Finish::direct || flipped();
  }
  /// How many fragments, of 8 tokens by 16 columns, must end in the same block.
  [[nodiscard]] MATMILL_HD constexpr int fragments_per_share() const {
    return finish == Finish::rows ? 4 * row_groups : finish == Finish::gated ? 2 : 1;
  }
  /// How many tokens the tensor cores multiply for a tile of `count`. A shorter shape serves half as many as this.
  [[nodiscard]] MATMILL_HD constexpr int height_for(int count) const {
    return flipped() || tokens <= 16 ? tokens : greater(round_up(count, 8), tokens / 2 + 8);
  }
  [[nodiscard]] MATMILL_HD constexpr int consumer_warps() const { return 4 * row_groups * k_groups; }
  [[nodiscard]] MATMILL_HD constexpr int fetching_warps() const { return operands.scales_slabs() ? 2 : 1; }
  [[nodiscard]] MATMILL_HD constexpr int quantizing_warps() const {
    return !quantizes ? 0 : tokens * depth > 16 && consumer_warps() == 4 ? 8 : 4;
  }
  [[nodiscard]] MATMILL_HD constexpr int threads() const {
    return 32 * (consumer_warps() + fetching_warps() + quantizing_warps());
  }
  [[nodiscard]] MATMILL_HD constexpr int registers_per_thread() const {
    return 16384 / ceil_div(threads() / 32 * blocks_per_sm, 4) / 32 / 8 * 8;
  }
  /// With the idle warps of a block that keeps its twins off its SM; see the launch. It also bounds the registers.
  [[nodiscard]] MATMILL_HD constexpr int most_threads() const {
    if (blocks_per_sm == 1) return threads();
    const int wanted = (operands.multiplies_fp8() ? tokens : tokens / 2) + (operands.decodes_weights() ? 76 : 48);
    const int registers = greater(lesser(registers_per_thread(), round_up(wanted, 8)), 64);
    return 16384 / (32 * registers) * 4 * 32;
  }
  [[nodiscard]] MATMILL_HD constexpr int token_block_bytes() const { return operands.panels() * tokens * kPanelBytes; }
  [[nodiscard]] MATMILL_HD constexpr int token_stage_bytes() const { return depth * token_block_bytes(); }
  [[nodiscard]] MATMILL_HD constexpr int weight_stage_bytes() const {
    return depth * row_groups * operands.slab_bytes();
  }
  /// Per block: the tokens' scales, then the slabs'.
  [[nodiscard]] MATMILL_HD constexpr int scale_block_bytes() const {
    return operands.scales_slabs() ? 4 * (tokens + 4) : 0;
  }
  [[nodiscard]] MATMILL_HD constexpr int stage_bytes() const {
    return token_stage_bytes() + weight_stage_bytes() + depth * scale_block_bytes();
  }
};

constexpr int kMaxStreamStages = 48;
constexpr int kFragmentBytes = 32 * 4 * 4;

/// Offsets into shared memory. The barriers come first and the tokens follow them.
struct StreamLayout {
  static constexpr int kAmaxes = 960;  ///< of the rows, if the block quantizes them
  static constexpr int kTokens = 1024;
  int32_t weights;
  int32_t scales;
  int32_t inbox;  ///< where partial sums meet; kTokens if it reuses the ring
  int32_t bytes;
};

MATMILL_HD constexpr int inbox_bytes(const StreamShape& shape, int split) {
  const int parts = split * shape.k_groups;
  if (parts == 1 && shape.finishes_in_registers()) return 0;
  const int shares = shape.tokens / 8 * 4 * shape.row_groups / shape.fragments_per_share();
  return parts * ceil_div(shares, split) * shape.fragments_per_share() * kFragmentBytes;
}

MATMILL_HD constexpr StreamLayout stream_layout(const StreamShape& shape, int stages, int split, bool inbox_in_ring) {
  const int weights = StreamLayout::kTokens + stages * shape.token_stage_bytes();
  const int ring_end = StreamLayout::kTokens + stages * shape.stage_bytes();
  const int inbox = inbox_in_ring ? StreamLayout::kTokens : ring_end;
  return {weights, weights + stages * shape.weight_stage_bytes(), inbox,
          greater(ring_end, inbox + inbox_bytes(shape, split))};
}

/// An x that the kernel quantizes. Its rows are whole aligned chunks of 16 bytes.
struct PlainTokens {
  const uint16_t* data;
  int64_t row_stride;
  int32_t cols;
  DType type;
  InputScaling scaling;
};

/// Divides a number below 2^28 by one of at most 8, in two instructions. A true division would delay the prefetch.
class SplitDivisor {
 public:
  MATMILL_HD explicit SplitDivisor(int split) : inverse_(ceil_div(1U << 31, split)) {}
  [[nodiscard]] MATMILL_HD int quotient(uint32_t dividend) const {
    return static_cast<int>(uint64_t{2 * dividend} * inverse_ >> 32);
  }

 private:
  uint32_t inverse_;
};

/// The grid is [split * tiles along n, tiles along m, batches], in clusters of `split` that share a tile's k.
struct StreamParams {
  WeightSource weights;
  TensorMap tokens;          ///< [batch, token, byte], in boxes of one panel
  View token_scales;         ///< fp8_group
  PlainTokens plain_tokens;  ///< in place of those two
  Epilogue epilogue;
  StreamLayout layout;
  int32_t m;
  int32_t tile_tokens;  ///< the height of a box. A tile's further rows hold anything, and their sums are never stored
  int32_t x_batches;
  int32_t w_batches;
  int32_t split;
  SplitDivisor by_split;
  int32_t stages;           ///< slots in the ring; a multiple of k_groups
  int32_t prefetch_stages;  ///< how many stages of weights are pulled into L2 as the block starts
  bool constant_weights;
  bool releases_next;
  Eviction eviction;  ///< of the weights
};

}  // namespace matmill::kernels
