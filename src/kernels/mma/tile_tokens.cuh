// A tile's tokens: from global memory into the ring, and from there into the tensor cores' B operand.
#pragma once

#include "kernels/mma/tile_order.cuh"

namespace matmill::kernels {

/// A lane's share of a few fragments of 8 tokens, for one step.
template <TileShape kShape>
struct TokenFragments {
  static constexpr int kCount = lesser(kShape.tokens / kFragmentTokens, 4);

  uint32_t words[kCount / 2][4];  ///< two for each fragment
  Words<2> scales[kCount];        ///< FP8, in a run's last step: of the two tokens of the lane's sums
};

/// Like the weights, it fetches the stage that it was built for, and then each one before.
template <TileShape kShape>
class TileTokens {
 public:
  MATMILL_DEVICE TileTokens(const TileParams& p, const Tile& tile, int stage)
      : next_(p.tokens.row(tile.segment.expert, first_row(p, tile)) + own_byte(stage)),
        own_tokens_(tile.segment.rows - own_token()),
        to_(settled(first_place() + swizzled(own_chunk() / 8 * kShape.tokens + own_token(), own_chunk() % 8))),
        from_(settled(first_place() + TileWarp<kShape>::team() * kShape.tokens * kLineBytes + first_read())) {
    MATMILL_UNROLL
    for (int i = 0; i < kCopies; ++i)
      rows_[i] = settled((p.row_of(tile.segment, own_token() + i * kAtOnce) - first_row(p, tile)) * p.tokens.row_bytes);
    if constexpr (kShape.in_fp8()) {
      const View& scales = p.tokens.scales;
      scales_ = static_cast<const float*>(scales.data) +
                element_offset(scales, tile.segment.expert, p.row_of(tile.segment, thread_index()), stage);
      scales_from_ = settled(first_place() + kShape.token_scales_at() + lane_index() % 4 * 8);
    }
  }

  /// Tokens past the tile's last are not fetched: whatever lies in their place reaches only their own sums.
  template <bool kPadded>
  MATMILL_DEVICE void fetch(const TileParams& p, uint32_t slot, int stage, bool wanted) {
    const int real = p.k * (bits_of(kShape.operands.x) / 8) - own_byte(stage);
    const auto tokens = static_cast<int>(settled(wanted ? own_tokens_ : 0));
    MATMILL_UNROLL
    for (int i = 0; i < kCopies; ++i) {
      start_copy<kChunkBytes, kPadded>(slot + to_ + i * kAtOnce * kLineBytes, next_ + rows_[i], i * kAtOnce < tokens,
                                       real);
    }
    next_ -= kRowChunks * kChunkBytes;
    if constexpr (kShape.in_fp8()) {
      start_copy<4, false>(slot + first_place() + kShape.token_scales_at() + 4 * thread_index(), scales_,
                           wanted && thread_index() < kShape.tokens, 4);
      scales_ -= p.tokens.scales.col_stride;
    }
  }

  MATMILL_DEVICE void load(TokenFragments<kShape>& fragments, uint32_t slot, int step, int first_fragment) const {
    MATMILL_UNROLL
    for (int i = 0; i < fragments.kCount / 2; ++i) {
      const uint32_t place =
          slot + (from_ ^ 2 * step * kChunkBytes) + (first_fragment + 2 * i) * kFragmentTokens * kLineBytes;
      if constexpr (kShape.widens_rows()) {
        MATMILL_UNROLL
        for (int j = 0; j < 4; j += 2) {
          const auto words = load_shared<2>(place + j / 2 * kFragmentTokens * kLineBytes);
          fragments.words[i][j] = words.word[0];
          fragments.words[i][j + 1] = words.word[1];
        }
      } else {
        load_matrices(fragments.words[i], place);
      }
    }
    if (kShape.in_fp8() && step == kRunSteps - 1) {
      MATMILL_UNROLL
      for (int i = 0; i < fragments.kCount; ++i)
        fragments.scales[i] = load_shared<2>(slot + scales_from_ + 4 * (first_fragment + i) * kFragmentTokens);
    }
  }

 private:
  static constexpr int kRowChunks = kShape.teams() * kLineBytes / kChunkBytes;
  static constexpr int kAtOnce = kShape.threads() / kRowChunks;
  static constexpr int kCopies = ceil_div(kShape.tokens, kAtOnce);
  static_assert(kAtOnce % 8 == 0 && kShape.threads() >= kShape.tokens);

  static MATMILL_DEVICE uint32_t first_read() {
    const int lane = lane_index();
    if (kShape.widens_rows()) return swizzled(lane / 4, lane / 2 % 2) + lane % 2 * 8;
    return swizzled(lane / 16 * 8 + lane % 8, lane / 8 % 2);
  }
  static MATMILL_DEVICE int first_row(const TileParams& p, const Tile& tile) {
    return p.gather != nullptr ? 0 : tile.segment.first_row;
  }
  static MATMILL_DEVICE int own_chunk() { return thread_index() % kRowChunks; }
  static MATMILL_DEVICE int own_token() { return thread_index() / kRowChunks; }
  static MATMILL_DEVICE int own_byte(int stage) { return (stage * kRowChunks + own_chunk()) * kChunkBytes; }

  const uint8_t* next_;
  int own_tokens_;  ///< the tile's, from this thread's first on
  uint32_t to_;     ///< in the first slot, like from_
  uint32_t from_;
  uint32_t rows_[kCopies];  ///< in bytes from next_
  const float* scales_;
  uint32_t scales_from_;
};

}  // namespace matmill::kernels
