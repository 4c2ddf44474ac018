// Casting a matrix and its transpose to FP8 in one pass, as training needs them.
//
// A block takes a square of 128x128 values, of which each thread holds 8x8. The thread encodes its rows for the one
// target and its columns for the other; those change threads in shared memory, so that both stores fill whole lines.
#pragma once

#include "kernels/quantize/block_codecs.cuh"
#include "kernels/quantize/quantize_tensor.cuh"
#include "kernels/quantize/walk.cuh"

namespace matmill::kernels {

/// DenseChunk for float32, the type of weights under mixed precision.
struct DenseFloats {
  static constexpr int kWidth = kChunk;
  static constexpr int kInFlight = 2;
  Words<4> halves[2];

  static MATMILL_DEVICE DenseFloats load(const View& source, Cursor at) {
    const float* first = static_cast<const float*>(source.data) + at.source;
    return {{load_words<4>(first), load_words<4>(first + 4)}};
  }

  static MATMILL_DEVICE void store(const View& target, Cursor at, Words<2> codes) {
    DenseChunk<DType::bf16>::store(target, at, codes);
  }

  MATMILL_DEVICE float operator[](int i) const { return bits_float(halves[i / 4].word[i % 4]); }

  [[nodiscard]] MATMILL_DEVICE uint32_t amax_bits() const {
    uint32_t amax = 0;
    MATMILL_UNROLL
    for (int i = 0; i < kChunk; ++i) amax = greater(amax, magnitude_bits((*this)[i]));
    return amax;
  }
};

struct BothWaysParams {
  QuantizeParams straight;  ///< its walk's units count the squares
  Recipe transposed;
};

/// For fp8_tensor, fp8_group or fp8_block. A dense Chunk also needs the transposed rows aligned, but of any length.
template <Encoding kEncoding, class Chunk>
struct CastBothWays {
  using Params = BothWaysParams;
  static constexpr int kSide = 128;
  static constexpr int kAcross = kSide / kChunk;  ///< threads along either side
  static constexpr int kThreads = kAcross * kAcross;
  static constexpr int kMinBlocks = sizeof(Chunk) <= 16 ? 3 : 2;

  static MATMILL_DEVICE void run(const Params& params) {
    // The multiplier of each of the square's rows, and then of each of its columns.
    MATMILL_SHARED float multipliers[2 * kSide];
    // [column][8 rows], where thread (down, across) has the place down ^ across: no two of a half-warp share a bank.
    MATMILL_SHARED Words<2> columns[kSide][kAcross];
    const Recipe& recipe = params.straight.recipe;
    const Recipe& transposed = params.transposed;
    const Square square = Square::of_block(params.straight.walk);
    const int down = thread_index() / kAcross;
    const int across = thread_index() % kAcross;
    const Cursor top =
        Cursor::at(recipe, square.batch, square.row * kSide + down * kChunk, square.col * kSide + across * kChunk);
    begin_streaming();

    Chunk chunks[kChunk];
    MATMILL_UNROLL
    for (int i = 0; i < kChunk; ++i) chunks[i] = load_or_zeros<Chunk>(recipe, top.moved(recipe, i, 0));
    if constexpr (kEncoding == Encoding::fp8_group) {
      multipliers[thread_index()] = scale_own_line(params, square, chunks);
    } else {
      multipliers[thread_index()] = scale_square(params, square, chunks);
    }
    sync_block();

    MATMILL_UNROLL
    for (int i = 0; i < kChunk; ++i) {
      encode_chunk<Fp8Codec>(recipe.target, top.moved(recipe, i, 0), chunks[i], {0, multipliers[down * kChunk + i]});
    }
    MATMILL_UNROLL
    for (int i = 0; i < kChunk; ++i) {
      const int col = across * kChunk + i;
      columns[col][down ^ across] = Fp8Codec::encode(recipe.target, Column{chunks, i}, {0, multipliers[kSide + col]});
    }
    sync_block();

    const Cursor corner =
        Cursor::at(transposed, square.batch, square.col * kSide + down * kChunk, square.row * kSide + across * kChunk);
    MATMILL_UNROLL
    for (int i = 0; i < kChunk; ++i) {
      const Cursor at = corner.moved(transposed, i, 0);
      if (!at.exists()) continue;
      const Words<2> codes = columns[down * kChunk + i][across ^ down];
      if (at.cols >= kChunk) {
        Chunk::store(transposed.target.values, at, codes);
      } else {
        store_codes_bytewise(transposed.target.values, at, codes);
      }
    }
  }

 private:
  struct Square {
    int64_t batch;
    int64_t place;  ///< in its batch
    int64_t row;    ///< counted in squares
    int64_t col;

    static MATMILL_DEVICE Square of_block(const Walk& walk) {
      const int64_t block = block_from_the_end();
      const int64_t place = walk.place_in_batch(block);
      const Spot spot = walk.spot(place, 1, 0);
      return {walk.batch_of(block), place, spot.band, spot.unit};
    }
  };

  struct Column {
    const Chunk (&chunks)[kChunk];
    int col;

    MATMILL_DEVICE float operator[](int row) const { return chunks[row][col]; }

    [[nodiscard]] MATMILL_DEVICE uint32_t amax_bits() const {
      uint32_t amax = 0;
      MATMILL_UNROLL
      for (const Chunk& chunk : chunks) amax = greater(amax, magnitude_bits(chunk[col]));
      return amax;
    }
  };

  static MATMILL_DEVICE uint32_t amax_of_square(const Chunk (&chunks)[kChunk]) {
    uint32_t amax = 0;
    MATMILL_UNROLL
    for (const Chunk& chunk : chunks) amax = greater(amax, chunk.amax_bits());
    return team_max(amax, kThreads / kWarpSize);
  }

  /// Gives the multiplier of the whole square, and stores its scale.
  static MATMILL_DEVICE float scale_square(const Params& params, Square square, const Chunk (&chunks)[kChunk]) {
    const QuantizeParams& straight = params.straight;
    Fp8Scaling scaling = {};
    if constexpr (kEncoding == Encoding::fp8_block) {
      scaling = Fp8Codec::scaling(straight.recipe, {amax_of_square(chunks), 0});
    } else {
      scaling = scaling_of_batch(straight, square.batch);
      if (straight.delayed.scale != nullptr) report_amax(straight, square.batch, square.place, amax_of_square(chunks));
    }
    if (thread_index() == 0 && (kEncoding == Encoding::fp8_block || square.place == 0)) {
      Fp8Codec::store_scale(straight.recipe.target, square.batch, square.row, square.col, scaling);
      Fp8Codec::store_scale(params.transposed.target, square.batch, square.col, square.row, scaling);
    }
    return scaling.multiplier;
  }

  /// Gives the multiplier of one row or, from thread 128 on, of one column, and stores its scale.
  static MATMILL_DEVICE float scale_own_line(const Params& params, Square square, const Chunk (&chunks)[kChunk]) {
    MATMILL_SHARED uint32_t parts[kAcross][2 * kSide + 1];  // the odd length spreads a warp's stores over the banks
    const int down = thread_index() / kAcross;
    const int across = thread_index() % kAcross;
    MATMILL_UNROLL
    for (int i = 0; i < kChunk; ++i) {
      parts[across][down * kChunk + i] = chunks[i].amax_bits();
      parts[down][kSide + across * kChunk + i] = Column{chunks, i}.amax_bits();
    }
    sync_block();
    uint32_t amax = 0;
    MATMILL_UNROLL
    for (const auto& part : parts) amax = greater(amax, part[thread_index()]);
    const Fp8Scaling scaling = Fp8Codec::scaling(params.straight.recipe, {amax, 0});
    const auto store = [&](const Tensor& target, int64_t row_square, int64_t group) {
      const int64_t row = row_square * kSide + thread_index() % kSide;
      if (row < target.rows) Fp8Codec::store_scale(target, square.batch, row, group, scaling);
    };
    if (thread_index() < kSide) {
      store(params.straight.recipe.target, square.row, square.col);
    } else {
      store(params.transposed.target, square.col, square.row);
    }
    return scaling.multiplier;
  }
};

}  // namespace matmill::kernels
