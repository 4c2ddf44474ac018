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

MATMILL_HD Fp8Scaling training_scaling(uint32_t amax_bits) {
  Recipe recipe = {};
  recipe.target.values.type = DType::e4m3;
  recipe.rule = Rule::ue8m0;
  recipe.least_amax = kLeastTrainingAmax;
  return Fp8Codec::scaling(recipe, {amax_bits, 0});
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
  int64_t slot;
  int64_t col;
  int count;  ///< 0 outside the tile or the matrix

  static MATMILL_HD SlotSpot in(Segment tile, int row, int64_t col, int64_t cols) {
    const int64_t left = row < tile.rows ? greater<int64_t>(cols - col, 0) : 0;
    return {int64_t{tile.first_row} + row, col, static_cast<int>(lesser<int64_t>(left, kChunk))};
  }
};

/// Eight 16-bit values.
using Halves = Words<4>;

/// Whether all rows are whole, aligned Halves.
template <class... Views>
bool has_whole_halves(int64_t cols, const Views&... views) {
  return cols % kChunk == 0 && (... && (reinterpret_cast<uint64_t>(views.data) % sizeof(Halves) == 0 &&
                                        views.col_stride == 1 && views.row_stride % kChunk == 0));
}

/// Missing values are zeros. kVectors needs has_whole_halves().
template <bool kVectors>
MATMILL_DEVICE Halves load_halves(const View& view, int64_t row, SlotSpot at) {
  Halves halves = {};
  if (at.count == 0 || view.data == nullptr) return halves;
  const uint16_t* first = static_cast<const uint16_t*>(view.data) + row * view.row_stride;
  if constexpr (kVectors) {
    return load_words<4>(first + at.col);
  } else {
    MATMILL_UNROLL
    for (int i = 0; i < kChunk; ++i) {
      if (i < at.count) halves.word[i / 2] |= uint32_t{first[(at.col + i) * view.col_stride]} << i % 2 * 16;
    }
    return halves;
  }
}

template <bool kVectors>
MATMILL_DEVICE void store_halves(const View& view, SlotSpot at, Halves halves) {
  if (at.count == 0 || view.data == nullptr) return;
  uint16_t* first = static_cast<uint16_t*>(view.data) + at.slot * view.row_stride;
  if constexpr (kVectors) {
    store_words(first + at.col, halves);
  } else {
    MATMILL_UNROLL
    for (int i = 0; i < kChunk; ++i) {
      if (i < at.count) first[(at.col + i) * view.col_stride] = static_cast<uint16_t>(halves.word[i / 2] >> i % 2 * 16);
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
    const auto across = static_cast<uint32_t>(step.grid.across());
    const uint32_t number = static_cast<uint32_t>(block_index()) / across;
    const int64_t band = static_cast<uint32_t>(block_index()) % across;
    wait_for_previous_kernel();
    release_next_kernel();
    const Segment tile = step.grid.tiles[number];
    if (tile.rows == 0) return;

    MATMILL_ROLLED
    for (int top = thread_index() / kRowLanes; top < kSlotTile; top += kInFlight * kRowsAtOnce) {
      const auto spot = [&](int i) {
        const int64_t col = band * kSlotTile + thread_index() % kRowLanes * kChunk;
        return SlotSpot::in(tile, top + i * kRowsAtOnce, col, step.grid.cols);
      };
      typename Step::Loaded loaded[kInFlight];
      MATMILL_UNROLL
      for (int i = 0; i < kInFlight; ++i) loaded[i] = step.template load<kVectors>(spot(i));
      MATMILL_UNROLL
      for (int i = 0; i < kInFlight; ++i) write_row(step, loaded[i], top + i * kRowsAtOnce, band, spot(i));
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

  static MATMILL_DEVICE void store_scale(const View& scales, int64_t row, int64_t group, Fp8Scaling scaling) {
    static_cast<float*>(scales.data)[element_offset(scales, 0, row, group)] = with_canonical_nan(scaling.scale);
  }

  static MATMILL_DEVICE void write_row(const Step& step, const typename Step::Loaded& loaded, int row, int64_t band,
                                       SlotSpot at) {
    const int lane = thread_index() % kRowLanes;
    const bool leads = lane == 0 && at.count > 0;
    Halves outputs[Step::kOutputs];
    float dot = step.template compute<kType>(loaded, outputs);
    if constexpr (requires { step.dots; }) {
      MATMILL_UNROLL
      for (int mask = 1; mask < kRowLanes; mask *= 2) dot = exact_add(dot, shuffle_xor(dot, mask));
      if (leads) step.dots[at.slot * step.grid.across() + band] = dot;
    }
    MATMILL_UNROLL
    for (int output = 0; output < Step::kOutputs; ++output) {
      const auto& [plain, rows, columns] = step.targets[output];
      const DenseChunk<kType> chunk = {outputs[output]};
      store_halves<kVectors>(plain, at, chunk.pairs);
      if (columns.codes.data != nullptr) stash(output, row, lane) = chunk.pairs;
      if (rows.codes.data == nullptr) continue;
      const Fp8Scaling scaling = training_scaling(amax_bits_of_pair<kType>(largest<kRowLanes>(chunk.largest_pair())));
      if (leads) store_scale(rows.scales, at.slot, band, scaling);
      if (at.count == 0) continue;
      store_words(static_cast<uint8_t*>(rows.codes.data) + at.slot * rows.codes.row_stride + at.col,
                  encode<2>([&](int i) { return chunk[i]; }, scaling));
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
      if (run == 0) store_scale(target.scales, col, number, scaling);
      store_words(
          static_cast<uint8_t*>(target.codes.data) + col * target.codes.row_stride + number * kSlotTile + run * kRun,
          encode<4>([&](int i) { return decode_half<kType>(values[i].word[j / 2], j % 2); }, scaling));
    }
  }
};

}  // namespace matmill::kernels
