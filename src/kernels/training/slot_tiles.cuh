// The frame of every step that writes a row for each slot, in the forms that training's products read.
//
// A block takes 128 columns of a tile of one expert's slots. Sixteen lanes share a row, which they write in 16 bits or
// cast as one FP8 group. For the transposed cast, whose groups are the tile's columns, the rows meet in shared memory.
#pragma once

#include "kernels/quantize/block_codecs.cuh"
#include "kernels/training/sort.cuh"

namespace matmill::kernels {

/// Gradients are far smaller than the quantizer's usual floor.
constexpr float kLeastTrainingAmax = 0x1p-60F;

/// What Rule::ue8m0 gives for e4m3, without dividing: the least power of two that brings the amax down to 1.75 * 2^8.
MATMILL_HD Fp8Scaling training_scaling(uint32_t amax_bits) {
  const uint32_t amax = greater(amax_bits, float_bits(kLeastTrainingAmax));
  const uint32_t power = ((amax + 0x1FFFFFU) & kInfinityBits) - (8U << 23);
  Fp8Scaling scaling = {bits_float(power), bits_float((254U << 23) - power)};
  if (amax == kInfinityBits) scaling = {bits_float(kInfinityBits), 0};
  if (amax > kInfinityBits) scaling = {bits_float(kNanBits), bits_float(kNanBits)};
  return scaling;
}

/// An fp8_group tensor of e4m3, with contiguous rows that are aligned to 16 bytes.
struct CastTarget {
  View codes;
  View scales;
};

/// Forms that are null are not written.
struct SlotTarget {
  View plain;
  CastTarget rows;
  CastTarget columns;  ///< the transpose, with a whole group for each tile; missing slots are zeros
};

struct SlotGrid {
  const Segment* tiles;
  int32_t tile_count;
  int64_t cols;
  DType type;  ///< of every plain matrix

  [[nodiscard]] MATMILL_HD int64_t across() const { return ceil_div(cols, kSlotTile); }
};

/// Up to eight neighbouring values of a slot.
struct SlotSpot {
  int32_t slot;
  int64_t col;
  int count;  ///< 0 outside the tile or the matrix

  static MATMILL_HD SlotSpot in(Segment tile, int row, int64_t col, int64_t cols) {
    const int64_t left = row < tile.rows ? greater<int64_t>(cols - col, 0) : 0;
    return {tile.first_row + lesser(row, tile.rows - 1), col, static_cast<int>(lesser<int64_t>(left, kChunk))};
  }
};

/// Eight 16-bit values.
using Halves = Words<4>;

/// Whether all rows are whole, aligned Halves, and row_of() can find them.
template <class... Views>
bool has_whole_halves(int64_t cols, const Views&... views) {
  return cols % kChunk == 0 &&
         (... && (reinterpret_cast<uint64_t>(views.data) % sizeof(Halves) == 0 && views.col_stride == 1 &&
                  views.row_stride % kChunk == 0 && views.row_stride >> 30 == 0));
}

/// With kNarrow, the rows are less than 2 GiB apart, and finding one takes a single instruction.
template <class Element, bool kNarrow>
MATMILL_HD Element* row_of(const View& view, int32_t row, int64_t col) {
  if constexpr (!kNarrow) return static_cast<Element*>(view.data) + element_offset(view, 0, row, col);
  const auto bytes = static_cast<uint32_t>(view.row_stride * sizeof(Element));
  return reinterpret_cast<Element*>(static_cast<uint8_t*>(view.data) + col * sizeof(Element) +
                                    uint64_t{static_cast<uint32_t>(row)} * bytes);
}

/// Missing values are zeros. kVectors needs has_whole_halves().
template <bool kVectors>
MATMILL_DEVICE Halves load_halves(const View& view, int32_t row, SlotSpot at) {
  Halves halves = {};
  if (at.count == 0 || view.data == nullptr) return halves;
  const uint16_t* first = row_of<uint16_t, kVectors>(view, row, at.col);
  if constexpr (kVectors) {
    return load_words<4>(first);
  } else {
    MATMILL_UNROLL
    for (int i = 0; i < kChunk; ++i) {
      if (i < at.count) halves.word[i / 2] |= uint32_t{first[i * view.col_stride]} << i % 2 * 16;
    }
    return halves;
  }
}

template <bool kVectors>
MATMILL_DEVICE void store_halves(const View& view, SlotSpot at, Halves halves) {
  if (at.count == 0 || view.data == nullptr) return;
  uint16_t* first = row_of<uint16_t, kVectors>(view, at.slot, at.col);
  if constexpr (kVectors) {
    store_words(first, halves);
  } else {
    MATMILL_UNROLL
    for (int i = 0; i < kChunk; ++i) {
      if (i < at.count) first[i * view.col_stride] = static_cast<uint16_t>(halves.word[i / 2] >> i % 2 * 16);
    }
  }
}

template <DType kType>
MATMILL_DEVICE Halves rounded(const float (&values)[kChunk]) {
  return {{encode_pair<kType>(values[0], values[1]), encode_pair<kType>(values[2], values[3]),
           encode_pair<kType>(values[4], values[5]), encode_pair<kType>(values[6], values[7])}};
}

/// The dynamic shared memory of a step's kernel.
template <class Step>
unsigned stash_bytes(const Step& step) {
  bool transposes = false;
  for (const SlotTarget& target : step.targets) transposes = transposes || target.columns.codes.data != nullptr;
  return transposes ? Step::kOutputs * kSlotTile * kSlotTile * sizeof(uint16_t) : 0;
}

/// A Step has a `grid`, kOutputs `targets`, load<kVectors>(spot), and compute<kType>(loaded, outputs), which gives
/// zeros for zeros. If it has `dots`, [slots, grid.across()], they get each row's sum of what compute() returns.
template <class Step, DType kType, bool kVectors>
struct SlotTiles {
  using Params = Step;
  static constexpr int kThreads = 256;
  static constexpr int kMinBlocks = Step::kOutputs == 1 ? 3 : 2;

  static MATMILL_DEVICE void run(const Params& step) {
    const auto [number, band] = place_of_block(step.grid);
    wait_for_previous_kernel();
    release_next_kernel();
    const Segment tile = step.grid.tiles[number];
    if (tile.rows == 0) return;

    const int64_t col = band * kSlotTile + thread_index() % kRowLanes * kChunk;
    Rows rows = {tile, 0, SlotSpot::in(tile, 0, col, step.grid.cols)};
    typename Step::Loaded loaded[kInFlight];
    load(loaded, step, rows);
    MATMILL_ROLLED
    for (; rows.top < kSlotTile; rows = rows.next()) {
      Halves outputs[kInFlight][Step::kOutputs];
      MATMILL_UNROLL
      for (int i = 0; i < kInFlight; ++i) compute(outputs[i], step, loaded[i], rows.spot(i), band);
      if (rows.next().top < kSlotTile) load(loaded, step, rows.next());
      MATMILL_UNROLL
      for (int output = 0; output < Step::kOutputs; ++output) write(step.targets[output], outputs, output, rows, band);
    }
    sync_block();
    MATMILL_ROLLED
    for (int output = 0; output < Step::kOutputs; ++output) {
      const CastTarget& target = step.targets[output].columns;
      if (target.codes.data != nullptr) cast_columns(target, output, number, band, step.grid.cols);
    }
  }

 private:
  static constexpr int kRowLanes = kSlotTile / kChunk;
  static constexpr int kRowsAtOnce = kThreads / kRowLanes;
  static constexpr int kInFlight = kVectors ? Step::kInFlight : 1;
  static constexpr int kColumnLanes = 8;
  static constexpr int kRun = kSlotTile / kColumnLanes;  ///< a lane's rows of each of its four columns

  struct Place {
    int64_t tile;
    int64_t band;
  };

  /// The kInFlight rows that a thread works on at once.
  struct Rows {
    Segment tile;
    int top;
    SlotSpot first;  ///< in the tile's first row

    [[nodiscard]] MATMILL_DEVICE Rows next() const { return {tile, top + kInFlight * kRowsAtOnce, first}; }
    [[nodiscard]] MATMILL_DEVICE int row(int i) const { return top + i * kRowsAtOnce + thread_index() / kRowLanes; }
    [[nodiscard]] MATMILL_DEVICE SlotSpot spot(int i) const {
      return {first.slot + lesser(row(i), tile.rows - 1), first.col, row(i) < tile.rows ? first.count : 0};
    }
  };

  /// The swizzle gives the lanes that share a column different banks.
  static MATMILL_DEVICE Halves& stash(int output, int row, int chunk) {
    return reinterpret_cast<Halves*>(shared_memory())[(output * kSlotTile + row) * kRowLanes + (chunk ^ row / kRun)];
  }

  /// Over each kLanes neighbours, in each half.
  template <int kLanes>
  static MATMILL_DEVICE uint32_t largest(uint32_t pair) {
    MATMILL_UNROLL
    for (int mask = 1; mask < kLanes; mask *= 2) pair = larger_halves<kType>(pair, shuffle_xor_bits(pair, mask));
    return pair;
  }

  template <int kCount, class Value>
  static MATMILL_DEVICE Words<kCount> encode(Value value, Fp8Scaling scaling) {
    const auto pair = [&](int i) {
      return encode_pair<DType::e4m3>(exact_mul(value(i), scaling.multiplier),
                                      exact_mul(value(i + 1), scaling.multiplier));
    };
    Words<kCount> codes;
    MATMILL_UNROLL
    for (int i = 0; i < kCount; ++i) codes.word[i] = pair(4 * i) | pair(4 * i + 2) << 16;
    return codes;
  }

  /// All tiles take a few bands before any takes the next few, so that gathered tokens are found in L2.
  static MATMILL_DEVICE Place place_of_block(const SlotGrid& grid) {
    constexpr uint32_t kBands = 8;
    const auto across = static_cast<uint32_t>(grid.across());
    const uint32_t first = static_cast<uint32_t>(block_index()) / grid.tile_count / kBands * kBands;
    const uint32_t rest = static_cast<uint32_t>(block_index()) - first * grid.tile_count;
    const uint32_t bands = lesser(kBands, across - first);
    return {rest / bands, first + rest % bands};
  }

  /// Vectors outside the tile are read from within it, since a load under a condition waits for the one before it.
  static MATMILL_DEVICE void load(typename Step::Loaded (&loaded)[kInFlight], const Step& step, const Rows& rows) {
    MATMILL_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      const SlotSpot at = rows.spot(i);
      loaded[i] =
          step.template load<kVectors>(kVectors ? SlotSpot{at.slot, rows.first.count > 0 ? at.col : 0, kChunk} : at);
    }
  }

  static MATMILL_DEVICE void compute(Halves (&outputs)[Step::kOutputs], const Step& step,
                                     const typename Step::Loaded& loaded, SlotSpot at, int64_t band) {
    float dot = step.template compute<kType>(at.count > 0 ? loaded : typename Step::Loaded{}, outputs);
    if constexpr (requires { step.dots; }) {
      MATMILL_UNROLL
      for (int mask = 1; mask < kRowLanes; mask *= 2) dot = exact_add(dot, shuffle_xor(dot, mask));
      if (leads(at)) step.dots[at.slot * step.grid.across() + band] = dot;
    }
  }

  static MATMILL_DEVICE bool leads(SlotSpot at) { return thread_index() % kRowLanes == 0 && at.count > 0; }

  static MATMILL_DEVICE void write(const SlotTarget& target, const Halves (&outputs)[kInFlight][Step::kOutputs],
                                   int output, const Rows& rows, int64_t band) {
    if (target.plain.data != nullptr) {
      MATMILL_UNROLL
      for (int i = 0; i < kInFlight; ++i) store_halves<kVectors>(target.plain, rows.spot(i), outputs[i][output]);
    }
    if (target.columns.codes.data != nullptr) {
      MATMILL_UNROLL
      for (int i = 0; i < kInFlight; ++i) stash(output, rows.row(i), thread_index() % kRowLanes) = outputs[i][output];
    }
    if (target.rows.codes.data == nullptr) return;
    uint32_t amaxes[kInFlight];
    MATMILL_UNROLL
    for (int i = 0; i < kInFlight; ++i)
      amaxes[i] = largest<kRowLanes>(DenseChunk<kType>{outputs[i][output]}.largest_pair());
    MATMILL_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      const SlotSpot at = rows.spot(i);
      const Fp8Scaling scaling = training_scaling(amax_bits_of_pair<kType>(amaxes[i]));
      const Words<2> codes = encode<2>([&](int j) { return DenseChunk<kType>{outputs[i][output]}[j]; }, scaling);
      float* const scale = row_of<float, kVectors>(target.rows.scales, at.slot, band);
      uint8_t* const first = row_of<uint8_t, kVectors>(target.rows.codes, at.slot, at.col);
      if (leads(at)) *scale = scaling.scale;
      if (at.count > 0) store_words(first, codes);
    }
  }

  static MATMILL_DEVICE void cast_columns(const CastTarget& target, int output, int64_t number, int64_t band,
                                          int64_t cols) {
    const int run = thread_index() % kColumnLanes;
    const int quad = thread_index() / kColumnLanes;
    Words<2> values[kRun];
    uint32_t amaxes[2] = {};
    MATMILL_UNROLL
    for (int i = 0; i < kRun; ++i) {
      values[i] = load_words<2>(&stash(output, run * kRun + i, quad / 2).word[quad % 2 * 2]);
      amaxes[0] = larger_halves<kType>(amaxes[0], values[i].word[0]);
      amaxes[1] = larger_halves<kType>(amaxes[1], values[i].word[1]);
    }
    amaxes[0] = largest<kColumnLanes>(amaxes[0]);
    amaxes[1] = largest<kColumnLanes>(amaxes[1]);
    MATMILL_UNROLL
    for (int j = 0; j < 4; ++j) {
      const int64_t col = band * kSlotTile + quad * 4 + j;
      if (col >= cols) continue;
      const Fp8Scaling scaling = training_scaling(magnitude_bits(decode_half<kType>(amaxes[j / 2], j % 2)));
      if (run == 0)
        static_cast<float*>(target.scales.data)[element_offset(target.scales, 0, col, number)] = scaling.scale;
      store_words(
          static_cast<uint8_t*>(target.codes.data) + col * target.codes.row_stride + number * kSlotTile + run * kRun,
          encode<4>([&](int i) { return decode_half<kType>(values[i].word[j / 2], j % 2); }, scaling));
    }
  }
};

}  // namespace matmill::kernels
