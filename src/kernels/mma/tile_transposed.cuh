// 16-bit operands whose contiguous axis is not k, as in training. ldmatrix turns them on their way into the registers.
// That axis is whole chunks long, and a range of k may start anywhere.
#pragma once

#include "kernels/mma/tile_tokens.cuh"
#include "kernels/mma/tile_weights.cuh"

namespace matmill::kernels {

constexpr int kChunkHalves = kChunkBytes / 2;

/// A thread's walk down k, in which it copies one chunk of some rows of each stage.
template <TileShape kShape>
class ChunkColumn {
 public:
  MATMILL_DEVICE ChunkColumn(const TileOperand& operand, const Tile& tile, int stage, int row, int column)
      : next_(operand.row(tile.segment.expert, tile.first_k + stage * kShape.run_depth() + row) + 2 * column),
        rows_(tile.k - stage * kShape.run_depth() - row) {}

  /// `row` counts from the thread's first. Only the first stage is padded.
  template <bool kPadded>
  MATMILL_DEVICE void copy(const TileOperand& operand, uint32_t to, int row, bool wanted) const {
    start_copy<kChunkBytes, kPadded>(to, next_ + row * operand.row_bytes, wanted, row < rows_ ? kChunkBytes : 0);
  }

  MATMILL_DEVICE void step_back(const TileOperand& operand) { next_ -= kShape.run_depth() * operand.row_bytes; }

 private:
  const uint8_t* next_;
  int rows_;  ///< of the first stage, from the thread's first on
};

/// A line holds 64 tokens of one k. All lines of those come before the next 64.
template <TileShape kShape>
class TransposedTokens {
 public:
  MATMILL_DEVICE TransposedTokens(const TileParams& p, const Tile& tile, int stage)
      : column_(p.tokens, tile, stage, own_row(), tile.segment.first_row + own_chunk() * kChunkHalves),
        is_real_(own_chunk() * kChunkHalves < tile.segment.rows),
        to_(settled(first_place() + swizzled(own_chunk() / 8 * kShape.run_depth() + own_row(), own_chunk() % 8))),
        from_(settled(first_place() + swizzled(lane_index() % 16, lane_index() / 16))) {}

  template <bool kPadded>
  MATMILL_DEVICE void fetch(const TileParams& p, uint32_t slot, int /*stage*/, bool wanted) {
    MATMILL_UNROLL
    for (int row = 0; row < kShape.run_depth(); row += kAtOnce)
      column_.template copy<kPadded>(p.tokens, slot + to_ + row * kLineBytes, row, wanted && is_real_);
    column_.step_back(p.tokens);
  }

  MATMILL_DEVICE void load(TokenFragments<kShape>& fragments, uint32_t slot, int step, int first_fragment) const {
    MATMILL_UNROLL
    for (int i = 0; i < fragments.kCount / 2; ++i) {
      const int chunk = first_fragment + 2 * i;
      load_matrices<true>(fragments.words[i], slot + (from_ ^ chunk % 8 * kChunkBytes) +
                                                  (chunk / 8 * kShape.run_depth() + 16 * step) * kLineBytes);
    }
  }

 private:
  static constexpr int kRowChunks = kShape.tokens / kChunkHalves;
  static constexpr int kAtOnce = kShape.threads() / kRowChunks;
  static_assert(kShape.teams() == 1 && kRowChunks % 8 == 0 && kAtOnce % 8 == 0);

  static MATMILL_DEVICE int own_chunk() { return thread_index() % kRowChunks; }
  static MATMILL_DEVICE int own_row() { return thread_index() / kRowChunks; }

  ChunkColumn<kShape> column_;
  bool is_real_;
  uint32_t to_;  ///< in the first slot, like from_
  uint32_t from_;
};

/// A line holds a warp's 32 rows of the weight at some k, and then at k + 8.
template <TileShape kShape>
class TransposedWeights {
 public:
  MATMILL_DEVICE TransposedWeights(const TileParams& p, const Tile& tile, int stage)
      : column_(p.weights, tile, stage, lane_index() / 8 + lane_index() / 4 % 2 * 8,
                lesser(tile.first_column + TileWarp<kShape>::first_column() + lane_index() % 4 * kChunkHalves,
                       p.epilogue.columns - kChunkHalves)) {
    const int lane = lane_index();
    const uint32_t first = first_place() + kShape.codes_at(warp_index());
    to_ = settled(first + swizzled(lane / 8, lane % 8));
    from_ = settled(first + swizzled(lane % 8, lane / 16 * 4 + lane / 8 % 2));
  }

  template <bool kPadded>
  MATMILL_DEVICE void fetch(const TileParams& p, uint32_t slot, int /*stage*/, bool wanted) {
    MATMILL_UNROLL
    for (int line = 0; line < 8 * kRunSteps; line += 4)
      column_.template copy<kPadded>(p.weights, slot + lines_later(to_, line), line / 8 * 16 + line % 8, wanted);
    column_.step_back(p.weights);
  }

  MATMILL_DEVICE void open(uint32_t /*slot*/, int /*stage*/) const {}

  MATMILL_DEVICE void decode(WeightFragments& fragments, uint32_t slot, int step) const {
    MATMILL_UNROLL
    for (int strip = 0; strip < kWarpStrips; ++strip)
      load_matrices<true>(fragments.words[strip][0], slot + (from_ ^ 2 * strip * kChunkBytes) + 8 * step * kLineBytes);
  }

 private:
  ChunkColumn<kShape> column_;
  uint32_t to_;  ///< in the first slot, like from_
  uint32_t from_;
};

}  // namespace matmill::kernels
