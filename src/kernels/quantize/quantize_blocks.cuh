// One-pass quantizers for FP8 and int4: a block of values stays in registers between measuring and encoding.
#pragma once

#include "kernels/quantize/block_codecs.cuh"
#include "kernels/quantize/walk.cuh"

namespace matmill::kernels {

template <class Codec>
MATMILL_DEVICE Range team_range(Range range, int warps) {
  return {team_max<0>(range.above, warps), Codec::kTwoSided ? team_max<1>(range.below, warps) : 0};
}

/// A scale for each 32, 64 or 128 columns. The walk's units are chunks, padded to whole groups.
template <class Codec, class Chunk>
struct QuantizeGroups {
  using Params = QuantizeParams;
  static constexpr int kThreads = 256;
  static constexpr int kMinBlocks = 4;
  static constexpr int kBandRows = Chunk::kInFlight;

  static MATMILL_DEVICE void run(const Params& params) {
    const Recipe& recipe = params.recipe;
    const Walk& walk = params.walk;
    const int64_t batch = walk.batch_of(block_index());
    const Spot spot = walk.spot(walk.place_in_batch(block_index()), kThreads, thread_index());
    const int64_t col = spot.unit * kChunk;
    const int group = Codec::group_size(recipe.target);
    const Cursor top = Cursor::at(recipe, batch, spot.band * kBandRows, col);
    begin_streaming(params.releases_early);

    Chunk chunks[kBandRows];
    MATMILL_UNROLL
    for (int i = 0; i < kBandRows; ++i) chunks[i] = load_or_zeros<Chunk>(recipe, top.moved(recipe, i, 0));
    // The lanes of a group share out its rows, so that each works out one scaling and not all of them.
    const int own_row = lane_index() % kBandRows;
    const auto own = Codec::scaling(recipe, own_range(chunks, group / kChunk));
    MATMILL_UNROLL
    for (int i = 0; i < kBandRows; ++i) {
      encode_chunk<Codec>(recipe.target, top.moved(recipe, i, 0), chunks[i],
                          from_lane(own, lane_index() - own_row + i));
    }
    if ((lane_index() & (group / kChunk - 1)) == own_row && own_row < top.rows) {
      Codec::store_scale(recipe.target, batch, spot.band * kBandRows + own_row, block_of(col, group), own);
    }
  }

 private:
  static MATMILL_DEVICE Range from_partner(Range range, int mask) {
    return {shuffle_xor_bits(range.above, mask), Codec::kTwoSided ? shuffle_xor_bits(range.below, mask) : 0};
  }

  /// Only what encoding needs.
  static MATMILL_DEVICE typename Codec::Scaling from_lane(typename Codec::Scaling scaling, int lane) {
    scaling.multiplier = shuffle(scaling.multiplier, lane);
    if constexpr (Codec::kTwoSided) scaling.zero_point = static_cast<int32_t>(shuffle_bits(scaling.zero_point, lane));
    return scaling;
  }

  /// The range of this lane's own row over the `lanes` of its group.
  static MATMILL_DEVICE Range own_range(const Chunk (&chunks)[kBandRows], int lanes) {
    Range ranges[kBandRows];
    MATMILL_UNROLL
    for (int i = 0; i < kBandRows; ++i) ranges[i] = Codec::measure(chunks[i]);
    MATMILL_UNROLL
    for (int step = 0; step < 4; ++step) {
      const int mask = 1 << step;
      const bool odd = (lane_index() & mask) != 0;
      // While it has several rows, a lane keeps every other one and hands the rest to its partner.
      MATMILL_UNROLL
      for (int i = 0; i < kBandRows / 2 >> step; ++i) {
        const Range first = ranges[2 * i];
        const Range second = ranges[2 * i + 1];
        ranges[i] = odd ? second : first;
        ranges[i].include(from_partner(odd ? first : second, mask));
      }
      if (mask >= kBandRows && mask < lanes) ranges[0].include(from_partner(ranges[0], mask));
    }
    return ranges[0];
  }
};

/// A scale for each row. The walk's units are the threads of a row, 1, 2, 4 or 8 warps. What does not fit in their
/// registers is read twice.
template <class Codec, class Chunk>
struct QuantizeRows {
  using Params = QuantizeParams;
  static constexpr int kThreads = 256;
  static constexpr int kMinBlocks = 4;
  static constexpr int kHeld = Chunk::kInFlight;

  static MATMILL_DEVICE void run(const Params& params) {
    const Recipe& recipe = params.recipe;
    const Walk& walk = params.walk;
    const int64_t batch = walk.batch_of(block_index());
    const auto [row, unit] = walk.spot(walk.place_in_batch(block_index()), kThreads, thread_index());
    const int stride = static_cast<int>(walk.units) * kChunk;
    begin_streaming(params.releases_early);

    Chunk chunks[kHeld];
    Cursor at = {};
    const auto load = [&, row = row](int64_t col) {
      at = Cursor::at(recipe, batch, row, col);
      MATMILL_UNROLL
      for (int i = 0; i < kHeld; ++i) chunks[i] = load_or_zeros<Chunk>(recipe, at.moved(recipe, 0, i * stride));
    };
    Range range = {};
    int64_t col = unit * kChunk;
    MATMILL_ROLLED
    for (;; col += kHeld * stride) {
      load(col);
      MATMILL_UNROLL
      for (const Chunk& chunk : chunks) range.include(Codec::measure(chunk));
      if (col + kHeld * stride >= recipe.target.cols) break;
    }
    const auto scaling = Codec::scaling(recipe, team_range<Codec>(range, static_cast<int>(walk.units) / kWarpSize));
    if (unit == 0 && row < recipe.target.rows) Codec::store_scale(recipe.target, batch, row, 0, scaling);
    MATMILL_ROLLED
    while (true) {
      MATMILL_UNROLL
      for (int i = 0; i < kHeld; ++i) {
        encode_chunk<Codec>(recipe.target, at.moved(recipe, 0, i * stride), chunks[i], scaling);
      }
      col -= kHeld * stride;
      if (col < 0) break;
      load(col);
    }
  }
};

/// fp8-block. A tile is one block of 128x128, and the walk's units count them.
template <class Chunk>
struct QuantizeSquares {
  using Params = QuantizeParams;
  static constexpr int kSide = 128;
  static constexpr int kThreads = 256;
  static constexpr int kMinBlocks = Chunk::kInFlight > 1 ? 3 : 2;
  static constexpr int kRowThreads = kSide / kChunk;
  static constexpr int kRowStep = kThreads / kRowThreads;
  static constexpr int kHeld = kSide / kRowStep;

  static MATMILL_DEVICE void run(const Params& params) {
    const Recipe& recipe = params.recipe;
    const int64_t batch = params.walk.batch_of(block_index());
    const Spot square = params.walk.spot(params.walk.place_in_batch(block_index()), 1, 0);
    const int64_t row = square.band * kSide + thread_index() / kRowThreads;
    const int64_t col = square.unit * kSide + thread_index() % kRowThreads * kChunk;
    const Cursor top = Cursor::at(recipe, batch, row, col);
    begin_streaming();

    Chunk chunks[kHeld];
    MATMILL_UNROLL
    for (int i = 0; i < kHeld; ++i) chunks[i] = load_or_zeros<Chunk>(recipe, top.moved(recipe, i * kRowStep, 0));
    Range range = {};
    MATMILL_UNROLL
    for (const Chunk& chunk : chunks) range.include(Fp8Codec::measure(chunk));
    const auto scaling = Fp8Codec::scaling(recipe, team_range<Fp8Codec>(range, kThreads / kWarpSize));
    if (thread_index() == 0) Fp8Codec::store_scale(recipe.target, batch, square.band, square.unit, scaling);
    MATMILL_UNROLL
    for (int i = 0; i < kHeld; ++i) {
      encode_chunk<Fp8Codec>(recipe.target, top.moved(recipe, i * kRowStep, 0), chunks[i], scaling);
    }
  }
};

}  // namespace matmill::kernels
