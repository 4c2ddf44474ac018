// From a warp's sums to the output: scales, bias, rounding and stores.
#pragma once

#include "kernels/epilogue.cuh"
#include "kernels/hopper/ptx.cuh"

namespace matmill::kernels {

/// The two columns of a thread's sums, given its warp's first, clamped so that they can always be read.
MATMILL_DEVICE int readable_column(const Epilogue& epilogue, int warp_column, int which) {
  return lesser(warp_column + lane_index() / 4 + 8 * which, epilogue.columns - 1);
}

/// The scales of a finished sum. Building this before the main loop hides the loads' latency.
template <Operands kOperands, int kTokens>
class ResultScales {
 public:
  /// `row_of` maps each of the tile's tokens, real or not, to a row of x.
  template <class RowOf>
  MATMILL_DEVICE ResultScales(const Epilogue& epilogue, int x_batch, int w_batch, int warp_column, RowOf row_of) {
    if constexpr (kScales) {
      MATMILL_UNROLL
      for (int i = 0; i < 2; ++i) {
        column_[i] = kOperands.w4a8()
                         ? kW4a8Deficit
                         : read_row_scale(epilogue.column_scale, w_batch, readable_column(epilogue, warp_column, i));
      }
      MATMILL_UNROLL
      for (int i = 0; i < kPerLane; ++i) {
        token_[i] = 1;
        if (epilogue.token_scale.data)
          token_[i] = read_row_scale(epilogue.token_scale, x_batch, row_of(i * kWarpSize + lane_index()));
      }
    }
  }

  /// Each lane gives that of the token with its number.
  MATMILL_DEVICE void set_token_scale(float scale) { token_[0] = scale; }

  MATMILL_DEVICE void apply(const Epilogue& epilogue, float (&sums)[kTokens / 2]) const {
    if constexpr (kScales) {
      MATMILL_UNROLL
      for (int i = 0; i < kTokens / 2; ++i) {
        if (i % 4 >= 2) continue;
        const int token = i / 4 * 8 + i % 2;
        const float scale = shuffle(token_[token / kWarpSize], token % kWarpSize + lane_index() % 4 * 2);
        sums[i] = __fmul_rn(sums[i] * (column_[0] * epilogue.factor), scale);
        sums[i + 2] = __fmul_rn(sums[i + 2] * (column_[1] * epilogue.factor), scale);
      }
    }
  }

 private:
  static constexpr bool kScales = kOperands.scales_result() || kOperands.w4a8();
  static constexpr float kW4a8Deficit = is_integer(kOperands.encoding) ? 512 : 1;  ///< see Int4AsFp8
  static constexpr int kPerLane = ceil_div(kTokens, kWarpSize);

  float column_[2];
  float token_[kPerLane];
};

/// The bias of a thread's two columns.
class Bias {
 public:
  Bias() = default;

  MATMILL_DEVICE Bias(const Epilogue& epilogue, int batch, int warp_column) {
    read_bias(column_, epilogue, batch, [warp_column](int i) { return warp_column + lane_index() / 4 + 8 * i; });
  }

  template <int kCount>
  MATMILL_DEVICE void apply(float (&sums)[kCount]) const {
    MATMILL_UNROLL
    for (int i = 0; i < kCount; ++i) sums[i] += column_[i / 2 % 2];
  }

 private:
  float column_[2] = {};
};

/// Replaces the gate's sums by the gated activation's result.
template <int kCount>
MATMILL_DEVICE void apply_gate(const Epilogue& epilogue, float* gate, const float* up) {
  epilogue.activator.with_gated_function([gate, up](auto function) {
    MATMILL_UNROLL
    for (int i = 0; i < kCount; ++i) gate[i] = function(gate[i], up[i]);
  });
}

MATMILL_DEVICE Words<4> round_two_fragments(DType type, const float* sums) {
  Words<4> pairs;
  MATMILL_UNROLL
  for (int i = 0; i < 4; ++i) pairs.word[i] = round_pair(type, sums[2 * i], sums[2 * i + 1]);
  return pairs;
}

/// A lane's part of a fragment, on its way through shared memory.
struct alignas(16) FragmentSums {
  float sums[4];
};

struct OutputTile : OutputRows {
  /// For a direct output, like all below.
  template <class Element = uint16_t>
  [[nodiscard]] MATMILL_DEVICE Element* address(int token, int column) const {
    return static_cast<Element*>(epilogue.out.data) + element_offset(epilogue.out, batch, first_token + token, 0) +
           column;
  }

  /// Stores a warp's fragment of 8 tokens by 16 columns, so that four lanes write one token's 32 bytes. In a flipped
  /// fragment, those four already hold that token.
  template <bool kFlipped = false>
  MATMILL_DEVICE void store_fragment(const float* sums, int fragment_token, int first_column) const {
    const int lane = lane_index();
    const bool odd = lane % 2 != 0;
    const auto by_token = [](uint32_t pair) { return kFlipped ? pair : transpose_8x8(pair); };
    const uint32_t left = by_token(round_pair(epilogue.out.type, sums[0], sums[1]));
    const uint32_t right = by_token(round_pair(epilogue.out.type, sums[2], sums[3]));
    const uint32_t other = shuffle_xor_bits(odd ? left : right, 1);
    const int token = fragment_token + lane / 4;
    const int column = first_column + lane % 2 * 8 + lane / 2 % 2 * 4;
    if (token < tokens && column < epilogue.out_columns) {
      *reinterpret_cast<Words<2>*>(address(token, column)) = {{odd ? other : left, odd ? right : other}};
    }
  }
};

}  // namespace matmill::kernels
