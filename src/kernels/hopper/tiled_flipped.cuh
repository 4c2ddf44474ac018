// The tiled kernel's consumers for FP8. While one warpgroup promotes a block, the other must keep the tensor cores
// busy, which leaves each about 100 cycles per product for anything else. So a lap around the ring is unrolled, with
// constant addresses, and a warpgroup reads scales and stores sums while its own product runs.
#pragma once

#include "kernels/hopper/flipped_scales.cuh"
#include "kernels/hopper/tiled_fetch.cuh"

namespace matmill::kernels {

/// The warpgroups take turns at a tile's boxes of tokens, so each has one part of a short tile and two of a tall one.
/// A box past the tile's is multiplied, but never stored.
template <TiledShape kShape>
class FlippedConsumer {
  using Tile = BlockTile<kShape>;

 public:
  MATMILL_DEVICE FlippedConsumer(const TiledParams& params, int warp)
      : p_(params), warp_(warp), stages_(Tile::at(kLayout.barriers), kLapBlocks) {
    find_next(cluster_index());
    scales_.read_first_lap(p_, lane_tile(next_));
    begin_next();
  }

  MATMILL_DEVICE void multiply_all() {
    MATMILL_ROLLED
    while (piece_.boxes > 0) piece_.boxes > 2 ? multiply_tiles<2>() : multiply_tiles<1>();
    if (lane_index() == 0) wait_for_stores<0>();
    sync_warp();
  }

 private:
  static constexpr TiledLayout kLayout = tiled_layout(kShape, kMostBoxes);
  static constexpr int kWarpBoxBytes = kWarpTokens * kPanelBytes;
  static constexpr int kOutBoxes = kShape.finish == Finish::gated ? 1 : 2;
  static_assert(kLayout.stages == kLapBlocks && kShape.staged_boxes == 2);

  const TiledParams& p_;
  int warp_;
  Ring stages_;
  FlippedScales<kShape.operands.scales_slabs(), kShape.finish> scales_;
  Piece piece_;
  Piece next_ = {};  ///< without boxes after the last
  int next_number_;

  MATMILL_DEVICE void find_next(int number) {
    next_.boxes = 0;
    MATMILL_ROLLED
    for (; number < p_.schedule.pieces && next_.boxes == 0; number += cluster_count())
      next_ = Tile::piece_of(p_, number);
    next_number_ = number;
  }

  MATMILL_DEVICE void begin_next() {
    piece_ = next_;
    find_next(next_number_);
  }

  [[nodiscard]] MATMILL_DEVICE int box_of(int part) const { return 2 * part + warp_ / 4; }

  [[nodiscard]] MATMILL_DEVICE int first_token(const Piece& piece, int part) const {
    return piece.first_token + box_of(part) * kBoxTokens + warp_ % 4 * kWarpTokens;
  }

  [[nodiscard]] MATMILL_DEVICE LaneTile lane_tile(const Piece& piece) const {
    return {piece, first_token(piece, piece.boxes > 2 ? lane_index() / kWarpTokens : 0) + lane_index() % kWarpTokens};
  }

  /// Where a warp's sums go. Branching around a store would make the assembler keep the sums twice, so those of no real
  /// box are sent past the output's end.
  struct Target {
    int batch;
    int pair;
    int token;
  };

  [[nodiscard]] MATMILL_DEVICE Target target_of(int part) const {
    return {piece_.batch, piece_.pair, box_of(part) < piece_.boxes ? first_token(piece_, part) : p_.m};
  }

  /// Runs until a tile of the other height comes. A part's sums are stored during the product that follows their last.
  template <int kParts>
  MATMILL_DEVICE void multiply_tiles() {
    const uint64_t tokens = panel_descriptor(Tile::at(kLayout.tokens + warp_ / 4 * kBoxBytes));
    const uint64_t weights = panel_descriptor(Tile::at(kLayout.weights));
    FlippedSums sums[kParts] = {};
    FlippedBlock<kShape.operands, kShape.finish> product;
    Target finished = {.pair = -1};  // none yet
    int blocks_left = p_.weights.blocks;
    stages_.wait_until_full();
    MATMILL_ROLLED
    do {
      __builtin_assume(stages_.slot() == 0);
      const int lap_blocks = blocks_left;  // any further stages hold nothing; their products are dropped
      MATMILL_UNROLL
      for (int i = 0; i < kLapBlocks * kParts; ++i) {
        const int slot = i / kParts;
        const int part = i % kParts;
        product.start(moved(tokens, (slot * kMostBoxes + 2 * part) * kBoxBytes), moved(weights, slot * 2 * kBoxBytes));
        if (i == 0) scales_.begin_lap();
        const BlockScales block_scales = scales_.of_block(slot, part);
        if (i == 0) {
          if (lap_blocks == p_.weights.blocks && finished.pair >= 0)
            store_and_clear(sums[kParts - 1], finished, kParts - 1);
        } else if (i == 1) {
          blocks_left -= kLapBlocks;
          scales_.read_ahead(p_, blocks_left, lane_tile(piece_), lane_tile(next_));
        } else if (i == kLapBlocks * kParts - 1 && blocks_left <= 0) {
          if constexpr (kParts == 2) store_and_clear(sums[0], target_of(0), 0);
          finished = target_of(kParts - 1);
          blocks_left = p_.weights.blocks;
          begin_next();
        }
        wgmma_wait<0>();
        if (part == kParts - 1) {
          Tile::release(p_, stages_);
          stages_.advance();
        }
        product.add_to(sums[part], block_scales, slot == 0 || slot < lap_blocks);
        if (part == kParts - 1) stages_.wait_until_full();
      }
    } while (ceil_div(piece_.boxes, 2) == kParts);
    store_and_clear(sums[kParts - 1], finished, kParts - 1);
  }

  /// Each warp passes its tokens to the copy engine by itself, a box for each slab of the output.
  MATMILL_DEVICE void store_and_clear(FlippedSums& sums, const Target& target, int part) {
    const SlabColumns columns = paired_columns<kShape.finish>(p_.weights, target.pair);
    scales_.apply(p_, sums, part);
    if (p_.epilogue.bias.data) add_flipped_bias(sums, p_.epilogue, target.batch, columns);
    if constexpr (kShape.finish == Finish::gated) apply_flipped_gate(sums, p_.epilogue);
    const SharedAddress staging = Tile::at(2 * warp_ * kWarpBoxBytes);
    if (lane_index() == 0) wait_for_stores<0>();
    sync_warp();
    p_.epilogue.out.type == DType::bf16 ? stage<DType::bf16>(sums, staging) : stage<DType::f16>(sums, staging);
    fence_for_async_reads();
    sync_warp();
    if (lane_index() == 0) {
      MATMILL_UNROLL
      for (int i = 0; i < kOutBoxes; ++i)
        store_box(p_.out, {2 * columns.first[i], target.token, target.batch}, staging + i * kWarpBoxBytes);
    }
    sync_warp();
    MATMILL_UNROLL
    for (float& sum : sums) sum = 0;
  }

  template <DType kType>
  static MATMILL_DEVICE void stage(const FlippedSums& sums, SharedAddress staging) {
    const int lane = lane_index();
    MATMILL_UNROLL
    for (int step = 0; step < 4 * kOutBoxes; ++step) {
      store_matrices(
          staging + step / 4 * kWarpBoxBytes + lane % 16 * kPanelBytes + ((step % 4 * 2 + lane / 16) ^ lane % 8) * 16,
          round_two_fragments(kType, sums + 8 * step));
    }
  }
};

}  // namespace matmill::kernels
