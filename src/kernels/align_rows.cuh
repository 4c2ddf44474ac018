// Copies contiguous rows of any alignment to rows that start on multiples of 16 bytes, in whole vectors.
#pragma once

#include "kernels/simt.cuh"

namespace matmill::kernels {

/// A warp for each stretch of a row. The last vector of a row ends in zeros.
struct AlignRows {
  static constexpr int kThreads = 128;
  static constexpr int kMinBlocks = 6;
  static constexpr int kVector = 16;
  static constexpr int kInFlight = 4;
  static constexpr int kStretch = kInFlight * kWarpSize * kVector;

  /// Sizes and strides are in bytes. The target's rows follow each other, and each has room for whole vectors.
  struct Params {
    const uint8_t* source;
    int64_t batch_stride;
    int64_t row_stride;
    uint8_t* target;
    int64_t batches;
    int64_t rows;
    int64_t row_bytes;
  };

  static MATMILL_HD int64_t blocks(const Params& p) {
    return ceil_div(p.batches * p.rows * ceil_div(p.row_bytes, kStretch), kThreads / kWarpSize);
  }

  static MATMILL_DEVICE void run(const Params& p) {
    const int64_t stretch = block_index() * (kThreads / kWarpSize) + warp_index();
    const int64_t per_row = ceil_div(p.row_bytes, kStretch);
    const int64_t line = stretch / per_row;
    const int64_t batch = line / p.rows;
    const int64_t first = (stretch - line * per_row) * kStretch + int64_t{lane_index()} * kVector;
    const uint8_t* row = p.source + batch * p.batch_stride + (line - batch * p.rows) * p.row_stride;
    const auto shift = static_cast<int>(reinterpret_cast<uint64_t>(row) % kVector);
    const auto place = [first](int i) { return first + int64_t{i} * kWarpSize * kVector; };
    // Whether the two aligned vectors that hold those bytes lie within the row.
    const auto is_inner = [&](int64_t at) { return at >= shift && at - shift + 2 * kVector <= p.row_bytes; };
    wait_for_previous_kernel();
    release_next_kernel();
    if (batch >= p.batches) return;

    Words<4> low[kInFlight] = {};
    Words<4> high[kInFlight] = {};
    MATMILL_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      if (!is_inner(place(i))) continue;
      low[i] = load_words<4>(row + place(i) - shift);
      high[i] = load_words<4>(row + place(i) - shift + kVector);
    }
    uint8_t* target = p.target + line * round_up(p.row_bytes, kVector);
    MATMILL_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      const int64_t at = place(i);
      if (at >= p.row_bytes) continue;
      store_words(target + at,
                  is_inner(at) ? shifted(low[i], high[i], shift) : load_ragged_end(row + at, p.row_bytes - at));
    }
  }

 private:
  /// The 16 bytes that start `shift` bytes into `low`.
  static MATMILL_DEVICE Words<4> shifted(const Words<4>& low, const Words<4>& high, int shift) {
    uint32_t words[8];
    MATMILL_UNROLL
    for (int i = 0; i < 8; ++i) words[i] = i < 4 ? low.word[i % 4] : high.word[i % 4];
    MATMILL_UNROLL
    for (int i = 0; i < 6; ++i) words[i] = (shift & 8) != 0 ? words[i + 2] : words[i];
    MATMILL_UNROLL
    for (int i = 0; i < 5; ++i) words[i] = (shift & 4) != 0 ? words[i + 1] : words[i];
    Words<4> vector;
    MATMILL_UNROLL
    for (int i = 0; i < 4; ++i) {
      vector.word[i] = static_cast<uint32_t>((uint64_t{words[i + 1]} << 32 | words[i]) >> (shift & 3) * 8);
    }
    return vector;
  }
};

}  // namespace matmill::kernels
