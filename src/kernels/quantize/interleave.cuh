// The order of FP8 tokens that meet 4-bit weights in Hopper's tensor cores: in each run of 16 columns, those of the
// first half alternate with those of the second. The packed weights' codes come out of their words in that order.
#pragma once

#include "kernels/pairs.cuh"
#include "kernels/quantize/chunks.cuh"
#include "kernels/quantize/for_each.cuh"

namespace matmill {

MATMILL_DEVICE kernels::Words<4> interleaved(const kernels::Words<4>& run) {
  kernels::Words<4> result;
  MATMILL_UNROLL
  for (int i = 0; i < 4; ++i)
    result.word[i] = kernels::pick_bytes(run.word[i / 2], run.word[2 + i / 2], i % 2 == 0 ? 0x5140 : 0x7362);
  return result;
}

/// Has a quantizer write that order. Rows are whole runs, and the target's start on multiples of 16 bytes.
template <DType kType>
struct InterleavedChunk : DenseChunk<kType> {
  static MATMILL_DEVICE InterleavedChunk load(const View& source, Cursor at) {
    const uint16_t* const first = static_cast<const uint16_t*>(source.data) + at.source - (at.target & kChunk) / 2;
    const kernels::Words<2> low = kernels::load_words<2>(first);
    const kernels::Words<2> high = kernels::load_words<2>(first + kChunk);
    return {{{{low.word[0], low.word[1], high.word[0], high.word[1]}}}};
  }

  MATMILL_DEVICE float operator[](int i) const { return DenseChunk<kType>::operator[](i / 2 + i % 2 * 4); }
};

namespace kernels {

/// Copies codes that are quantized already. The rows of both start on multiples of 16 bytes, and end in zeros in the
/// target, whose columns are whole runs.
struct InterleaveRuns {
  Tensor source;
  View target;

  [[nodiscard]] MATMILL_HD JobSize size() const { return {source.batches, source.rows, ceil_div(source.cols, kRun)}; }

  MATMILL_DEVICE void operator()(int64_t batch, int64_t row, int64_t run) const {
    const uint8_t* const from =
        static_cast<const uint8_t*>(source.values.data) + element_offset(source.values, batch, row, run * kRun);
    const int64_t left = source.cols - run * kRun;
    store_words(static_cast<uint8_t*>(target.data) + element_offset(target, batch, row, run * kRun),
                interleaved(left >= kRun ? load_words<4>(from) : load_ragged_end(from, left)));
  }
};

}  // namespace kernels
}  // namespace matmill
