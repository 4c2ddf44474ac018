// The format policies of the strip kernel: how a warp loads one step of 16 rows of weights, and multiplies it.
#pragma once

#include "kernels/decoders.cuh"
#include "kernels/mma/instructions.cuh"
#include "kernels/mma/strip_params.cuh"

namespace matmill::kernels {

/// A lane's share of one step of tokens: two registers for each product. FP8 is multiplied as f16, which holds it.
template <Operands kOperands>
struct TokenStep {
  static constexpr bool kFp8 = bits_of(staged_type(kOperands)) == 8;
  static constexpr DType kType = kFp8 ? DType::f16 : staged_type(kOperands);
  static constexpr int kProducts = kOperands.block_depth() / 16;

  uint32_t pairs[2 * kProducts];
  float scales[2] = {1, 1};  ///< of the two tokens of the lane's sums

  MATMILL_DEVICE explicit TokenStep(const uint8_t* staged) {
    MATMILL_UNROLL
    for (int i = 0; i < 2 * kProducts; ++i) {
      const int word = kFp8 ? i / 2 : i;
      pairs[i] = load_words<4>(staged + word / 4 * 64).word[word % 4];
      if constexpr (kFp8) pairs[i] = widen_fp8<kOperands.x>(half_of(pairs[i], i % 2));
    }
  }

  MATMILL_DEVICE void multiply(float (&sums)[4], const uint32_t (&weights)[4], int product) const {
    add_product<kType>(sums, weights, pairs[2 * product], pairs[2 * product + 1]);
  }
};

/// Packed weights: a strip is one warp's quarter of each slab.
template <Operands kOperands>
class PackedStrip {
  static constexpr Operands kDecoded = kOperands.w4a8() ? kOperands.with_widened_x() : kOperands;

 public:
  using Step = PackedShare<kDecoded>;

  MATMILL_DEVICE void locate(const StripWeights& weights, int row, int /*second_row*/) {
    const auto unsigned_row = static_cast<uint32_t>(row);
    first_ = weights.data + uint64_t{unsigned_row / packed::kSlabRows} * static_cast<uint32_t>(weights.row_bytes);
    thread_ = unsigned_row % packed::kSlabRows / kStripRows * kWarpSize + lane_index();
  }

  MATMILL_DEVICE void move_to_expert(const StripWeights& weights, int expert) {
    first_ += expert * weights.batch_bytes;
  }

  MATMILL_DEVICE void load(Step& loaded, const StripParams& p, int step) const {
    if (step >= p.weights.steps) return;
    const uint8_t* const slab = first_ + static_cast<uint32_t>(step) * kSlabBytes;
    loaded.read(thread_, [slab, policy = p.weights.policy]<class T>(T& part, uint32_t offset) {
      part = load_streamed<T>(slab + offset, policy);
    });
  }

  MATMILL_DEVICE void prefetch(const StripParams& /*p*/, int step) const {
    Step unread;
    const uint8_t* const slab = first_ + static_cast<uint32_t>(step) * kSlabBytes;
    unread.read(thread_, [slab](auto& /*part*/, uint32_t offset) { prefetch_line(slab + offset); });
  }

  static MATMILL_DEVICE void multiply(float (&sums)[4], const Step& loaded, const TokenStep<kOperands>& tokens) {
    constexpr bool kScalesSums = kDecoded.scales_slab_sums(kMostStripTokens);
    constexpr int kAtOnce = 2;
    const auto decoder = packed_decoder<kDecoded, kMostStripTokens>(loaded);
    float unscaled[4] = {};
    MATMILL_UNROLL
    for (int first = 0; first < kStepsPerSlab; first += kAtOnce) {
      uint32_t weights[kAtOnce][4];
      decode_steps<false>(weights, decoder, first);
      MATMILL_UNROLL
      for (int i = 0; i < kAtOnce; ++i) tokens.multiply(kScalesSums ? unscaled : sums, weights[i], first + i);
      if constexpr (kScalesSums) {
        if (Step::group_of(first + kAtOnce) == Step::group_of(first)) continue;
        MATMILL_UNROLL
        for (int i = 0; i < 4; ++i) {
          sums[i] = exact_fma(unscaled[i], decoder.scale(i / 2, first), sums[i]);
          unscaled[i] = 0;
        }
      }
    }
  }

 private:
  static constexpr int kSlabBytes = kOperands.slab_layout().bytes();

  const uint8_t* first_;
  uint32_t thread_;
};

/// 16-bit and FP8 weights, in their canonical layout. A step is 128 bytes of each row. With kSplit, the two
/// halves of a strip may lie anywhere.
template <Operands kOperands, bool kSplit>
class PlainStrip {
 public:
  struct Step {
    Words<4> chunks[2][2];  ///< [which 64 bytes][row r or r + 8]
    float scales[2];
  };

  MATMILL_DEVICE void locate(const StripWeights& weights, int row, int second_row) {
    second_ = (kSplit ? second_row - row : 8) * weights.row_bytes;
    second_scale_ = ((second_row >> 7) - (row >> 7)) * static_cast<int32_t>(weights.block_scales.row_stride);
    first_ = weights.data + int64_t{row + lane_index() / 4} * weights.row_bytes + lane_index() % 4 * 16;
    if constexpr (kOperands.scales_slabs())
      scales_ = static_cast<const float*>(weights.block_scales.data) +
                (row >> 7) * static_cast<int32_t>(weights.block_scales.row_stride);
  }

  MATMILL_DEVICE void move_to_expert(const StripWeights& weights, int expert) {
    first_ += expert * weights.batch_bytes;
    if constexpr (kOperands.scales_slabs()) scales_ += expert * weights.block_scales.batch_stride;
  }

  /// Chunks past k are zeros, and a step past it holds anything.
  MATMILL_DEVICE void load(Step& loaded, const StripParams& p, int step) const {
    if (step >= p.weights.steps) return;
    loaded = {};
    for_each_chunk(p, step, [&](int half, int row, const uint8_t* address) {
      loaded.chunks[half][row] = load_streamed<Words<4>>(address, p.weights.policy);
    });
    if constexpr (kOperands.scales_slabs()) {
      const int offset = step * static_cast<int32_t>(p.weights.block_scales.col_stride);
      loaded.scales[0] = load_here(scales_ + offset);
      loaded.scales[1] = kSplit ? load_here(scales_ + (offset + second_scale_)) : loaded.scales[0];
    }
  }

  MATMILL_DEVICE void prefetch(const StripParams& p, int step) const {
    for_each_chunk(p, step, [](int /*half*/, int /*row*/, const uint8_t* address) { prefetch_line(address); });
  }

  static MATMILL_DEVICE void multiply(float (&sums)[4], const Step& loaded, const TokenStep<kOperands>& tokens) {
    constexpr int kProducts = TokenStep<kOperands>::kProducts;
    float unscaled[4] = {};
    MATMILL_UNROLL
    for (int product = 0; product < kProducts; ++product) {
      uint32_t weights[4];
      MATMILL_UNROLL
      for (int i = 0; i < 4; ++i)
        weights[i] = pair_of(loaded.chunks[product / (kProducts / 2)][i % 2], product % (kProducts / 2) * 2 + i / 2);
      tokens.multiply(kOperands.scales_slabs() ? unscaled : sums, weights, product);
    }
    if constexpr (kOperands.scales_slabs()) {
      MATMILL_UNROLL
      for (int i = 0; i < 4; ++i)
        sums[i] = exact_fma(unscaled[i], exact_mul(tokens.scales[i % 2], loaded.scales[i / 2]), sums[i]);
    }
  }

 private:
  const uint8_t* first_;
  const float* scales_;
  int second_;  ///< bytes from the first half to the second
  int second_scale_;

  template <class Visit>
  MATMILL_DEVICE void for_each_chunk(const StripParams& p, int step, Visit visit) const {
    const int bytes_left = p.tokens.cols * (bits_of(kOperands.w) / 8) - lane_index() % 4 * 16 - step * 128;
    MATMILL_UNROLL
    for (int i = 0; i < 4; ++i) {
      const uint32_t offset = step * 128 + i / 2 * second_;
      if (i % 2 * 64 < bytes_left) visit(i % 2, i / 2, first_ + offset + i % 2 * 64);
    }
  }

  static MATMILL_DEVICE uint32_t pair_of(const Words<4>& chunk, int index) {
    if constexpr (bits_of(kOperands.w) == 16) {
      return chunk.word[index];
    } else {
      const uint32_t wide = widen_fp8<kOperands.w>(half_of(chunk.word[index / 2], index % 2));
      return Pair<TokenStep<kOperands>::kType>::template from<DType::f16>(wide);
    }
  }
};

template <Operands kOperands, bool kSplit>
MATMILL_DEVICE auto strip_for() {
  if constexpr (kOperands.packed()) {
    return PackedStrip<kOperands>{};
  } else {
    return PlainStrip<kOperands, kSplit>{};
  }
}

}  // namespace matmill::kernels
