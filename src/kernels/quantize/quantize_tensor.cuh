// Passes over whole batches: measuring an amax, and casting to FP8 with one scale.
//
// A batch has at most kMaxAmaxParts blocks, which take its tiles in turn. Each writes one part of the amax, so the
// workspace needs no clearing and the reader no atomics.
#pragma once

#include "kernels/quantize/block_codecs.cuh"
#include "kernels/quantize/walk.cuh"

namespace matmill::kernels {

template <class Chunk>
struct Sweep {
  using Params = QuantizeParams;
  static constexpr int kThreads = 1024;
  static constexpr int kMinBlocks = 1;
  static constexpr int kUnitCols = Chunk::kWidth;
  static constexpr int kBandRows = Chunk::kInFlight;

 protected:
  /// Calls visit(cursor, chunk) for this thread's share of a tile, and returns its amax.
  template <class Visit>
  static MATMILL_DEVICE uint32_t visit_tile(const Params& params, int64_t batch, int64_t tile, Visit visit) {
    const Spot spot = params.walk.spot(tile, kThreads, thread_index());
    const Recipe& recipe = params.recipe;
    const Cursor top = Cursor::at(recipe, batch, spot.band * kBandRows, spot.unit * Chunk::kWidth);
    Chunk chunks[kBandRows];
    MATMILL_UNROLL
    for (int i = 0; i < kBandRows; ++i) chunks[i] = load_or_zeros<Chunk>(recipe, top.moved(recipe, i, 0));
    uint32_t amax = 0;
    MATMILL_UNROLL
    for (int i = 0; i < kBandRows; ++i) {
      amax = greater(amax, chunks[i].amax_bits());
      visit(top.moved(recipe, i, 0), chunks[i]);
    }
    return amax;
  }

  static MATMILL_DEVICE void store_amax_part(const Params& params, int64_t block, uint32_t amax) {
    amax = team_max(amax, kThreads / kWarpSize);
    if (thread_index() == 0) params.recipe.amax.data[block] = bits_float(amax);
  }
};

template <class Chunk>
struct MeasureAmax : Sweep<Chunk> {
  static MATMILL_DEVICE void run(const QuantizeParams& params) {
    const Walk& walk = params.walk;
    const int64_t batch = walk.batch_of(block_index());
    begin_streaming();
    uint32_t amax = 0;
    MATMILL_ROLLED
    for (int64_t tile = walk.place_in_batch(block_index()); tile < walk.tiles; tile += walk.blocks) {
      amax = greater(amax, Sweep<Chunk>::visit_tile(params, batch, tile, [](Cursor, const Chunk&) {}));
    }
    Sweep<Chunk>::store_amax_part(params, block_index(), amax);
  }
};

/// Current scaling reads the amax parts. Delayed scaling writes them, for UpdateDelayedScale.
template <class Chunk>
struct CastToFp8 : Sweep<Chunk> {
  static MATMILL_DEVICE void run(const QuantizeParams& params) {
    const Walk& walk = params.walk;
    const Tensor& target = params.recipe.target;
    const int64_t block = block_from_the_end();
    const int64_t batch = walk.batch_of(block);
    const int64_t place = walk.place_in_batch(block);
    const bool delayed = params.delayed.scale != nullptr;
    begin_streaming();
    const auto scaling =
        delayed ? Fp8Codec::delayed_scaling(params.delayed.scale[batch])
                : Fp8Codec::current_scaling(target.values.type, amax_bits_in_warp(params.recipe.amax, batch));
    if (place == 0 && thread_index() == 0) Fp8Codec::store_scale(target, batch, 0, 0, scaling);
    const auto cast = [&](Cursor at, const Chunk& chunk) { encode_chunk<Fp8Codec>(target, at, chunk, scaling); };
    uint32_t amax = 0;
    MATMILL_ROLLED
    for (int64_t tile = walk.tiles - 1 - place; tile >= 0; tile -= walk.blocks) {
      amax = greater(amax, Sweep<Chunk>::visit_tile(params, batch, tile, cast));
    }
    if (delayed) Sweep<Chunk>::store_amax_part(params, block, amax);
  }
};

/// One block per batch.
struct UpdateDelayedScale {
  using Params = QuantizeParams;
  static constexpr int kThreads = 1024;
  static constexpr int kMinBlocks = 1;

  static MATMILL_DEVICE void run(const Params& params) {
    const DelayedState& state = params.delayed;
    const int64_t batch = block_index();
    float* history = state.history + batch * state.history_length;
    begin_streaming();
    const float newest = with_canonical_nan(bits_float(amax_bits_in_warp(params.recipe.amax, batch)));
    uint32_t amax = float_bits(newest);
    // Oldest records first, so that each has moved on before its place is taken.
    for (int first = (state.history_length - 1) / kThreads * kThreads; first >= 0; first -= kThreads) {
      const int age = first + thread_index();
      const bool exists = age < state.history_length;
      const float record = exists && age > 0 ? history[age - 1] : newest;
      sync_block();
      if (exists) history[age] = record;
      if (!state.most_recent) amax = greater(amax, magnitude_bits(record));
    }
    amax = team_max(amax, kThreads / kWarpSize);
    if (thread_index() != 0) return;
    state.scale[batch] =
        Fp8Codec::next_delayed_scale(params.recipe.target.values.type, state.scale[batch], amax, state.margin);
  }
};

}  // namespace matmill::kernels
