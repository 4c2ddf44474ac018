// How the tiled kernel's FP8 consumers get their scales: from global memory, a lap before they need them. Lanes 0 to 15
// keep those of the warp's tokens in its first part, and the others those in its second.
#pragma once

#include "kernels/hopper/flipped.cuh"
#include "kernels/hopper/tiled_scales.cuh"

namespace matmill::kernels {

MATMILL_DEVICE TokenScales scales_of_part(float lane_scale, int part) {
  const int lane = part * kWarpTokens + lane_index() / 4;
  return {{shuffle(lane_scale, lane), shuffle(lane_scale, lane + 8)}};
}

/// A piece, and the token in it whose scales this lane keeps.
struct LaneTile {
  Piece piece;
  int token;
};

template <bool kScalesBlocks, Finish kFinish>
class FlippedScales;

/// fp8-block.
template <Finish kFinish>
class FlippedScales<true, kFinish> {
 public:
  MATMILL_DEVICE void read_first_lap(const TiledParams& p, const LaneTile& tile) {
    move_to(p, tile);
    read(p, p.weights.blocks);
  }

  [[nodiscard]] MATMILL_DEVICE BlockScales of_block(int slot, int part) const {
    const TokenScales tokens = scales_of_part(lap_[slot], part);
    if constexpr (!kGated) return {{tokens, tokens}};
    return {{tokens * shuffle(lap_weight_, slot), tokens * shuffle(lap_weight_, kLapBlocks + slot)}};
  }

  /// All ways end in one read. The results of several would be merged by a move, which waits for them.
  MATMILL_DEVICE void read_ahead(const TiledParams& p, int blocks_left, LaneTile tile, const LaneTile& next) {
    if constexpr (kGated) {  // whose second scale leaves no registers to keep the rows in
      if (blocks_left <= 0 && next.piece.boxes > 0) tile = next;
      move_to(p, tile);
      if (blocks_left <= 0) blocks_left = p.weights.blocks;
      skip(p.weights.blocks - blocks_left);
    } else if (blocks_left > 0) {
      skip(kLapBlocks);
    } else if (next.piece.boxes > 0) {
      move_to(p, next);
      blocks_left = p.weights.blocks;
    }
    read(p, blocks_left);
  }

  MATMILL_DEVICE void begin_lap() {
    MATMILL_UNROLL
    for (int i = 0; i < kLapBlocks; ++i) lap_[i] = bits_float(tokens_.word[i]) * (kGated ? 1 : shuffle(weight_, i));
    lap_weight_ = weight_;
  }

  MATMILL_DEVICE void apply(const TiledParams& /*p*/, FlippedSums& /*sums*/, int /*part*/) const {}

 private:
  static constexpr bool kGated = kFinish == Finish::gated;

  MATMILL_DEVICE void move_to(const TiledParams& p, const LaneTile& tile) {
    weight_row_ = weight_scales<kFinish>(p, tile.piece).from(lane_index() % kLapBlocks);
    token_row_ = token_scales(p, tile.piece, tile.token);
  }

  MATMILL_DEVICE void skip(int blocks) {
    weight_row_ = weight_row_.from(blocks);
    token_row_ = token_row_.from(blocks);
  }

  MATMILL_DEVICE void read(const TiledParams& p, int blocks_left) {
    weight_ = lane_index() % kLapBlocks < blocks_left ? *weight_row_.at(0) : 0;
    tokens_ = read_four_scales(p, token_row_, blocks_left);
  }

  ScaleRow token_row_;
  ScaleRow weight_row_;
  Words<kLapBlocks> tokens_;  ///< the next lap's
  float weight_;              ///< the same, of one block
  float lap_[kLapBlocks];     ///< times the weights', unless those differ between gate and up
  float lap_weight_;
};

/// fp8-row and fp8-tensor. Rounds as ResultScales does.
template <Finish kFinish>
class FlippedScales<false, kFinish> {
 public:
  MATMILL_DEVICE void read_first_lap(const TiledParams& /*p*/, const LaneTile& /*tile*/) {}
  [[nodiscard]] MATMILL_DEVICE BlockScales of_block(int /*slot*/, int /*part*/) const { return {{{{1, 1}}, {{1, 1}}}}; }

  MATMILL_DEVICE void read_ahead(const TiledParams& p, int blocks_left, const LaneTile& tile,
                                 const LaneTile& /*next*/) {
    if (blocks_left > 0) return;
    const auto [piece, token] = tile;
    const Epilogue& epilogue = p.epilogue;
    token_ = read_row_scale(epilogue.token_scale, piece.batch, lesser(token, p.m - 1));
    MATMILL_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int column = paired_columns<kFinish>(p.weights, piece.pair).of_lane(i);
      columns_.values[i] = read_row_scale(epilogue.column_scale, piece.batch, lesser(column, epilogue.columns - 1));
    }
  }

  MATMILL_DEVICE void begin_lap() {}

  MATMILL_DEVICE void apply(const TiledParams& p, FlippedSums& sums, int part) const {
    const TokenScales tokens = scales_of_part(token_, part);
    columns_.for_each(sums, [&](float& sum, float column, int which) {
      sum = __fmul_rn(sum * (column * p.epilogue.factor), tokens.values[which]);
    });
  }

 private:
  float token_ = 0;
  ColumnValues columns_;
};

}  // namespace matmill::kernels
