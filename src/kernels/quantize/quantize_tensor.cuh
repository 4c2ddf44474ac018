// Passes over whole batches: measuring an amax, and casting to FP8 with one scale.
//
// A measuring pass has at most kMaxAmaxParts blocks for a batch, which take its tiles in turn. Each writes one part of
// the amax, so the workspace needs no clearing. Under delayed scaling that pass only writes zeros, once a batch has a
// scale, and the cast raises them.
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
};

template <class Chunk>
struct MeasureAmax : Sweep<Chunk> {
  static MATMILL_DEVICE void run(const QuantizeParams& params) {
    const Walk& walk = params.walk;
    const int64_t batch = walk.batch_of(block_index());
    begin_streaming();
    const int64_t tiles = params.delayed.has_scale(batch) ? 0 : walk.tiles;
    uint32_t amax = 0;
    MATMILL_ROLLED
    for (int64_t tile = walk.place_in_batch(block_index()); tile < tiles; tile += walk.blocks) {
      amax = greater(amax, Sweep<Chunk>::visit_tile(params, batch, tile, [](Cursor, const Chunk&) {}));
    }
    amax = team_max(amax, Sweep<Chunk>::kThreads / kWarpSize);
    if (thread_index() == 0) params.recipe.amax.data[block_index()] = bits_float(amax);
  }
};

MATMILL_DEVICE Fp8Scaling scaling_of_batch(const QuantizeParams& params, int64_t batch) {
  return Fp8Codec::batch_scaling(params.recipe.target.values.type, params.delayed, batch,
                                 [&] { return amax_bits_in_warp(params.recipe.amax, batch); });
}

/// For UpdateDelayedScale. Other blocks read the parts only after a full measurement, whose greatest this cannot pass.
MATMILL_DEVICE void report_amax(const QuantizeParams& params, int64_t batch, int64_t place, uint32_t amax) {
  const AmaxParts& parts = params.recipe.amax;
  float* part = parts.data + batch * parts.count + static_cast<uint32_t>(place) % parts.count;
  if (thread_index() == 0) atomic_max(reinterpret_cast<uint32_t*>(part), amax);
}

template <class Chunk>
struct CastToFp8 : Sweep<Chunk> {
  static MATMILL_DEVICE void run(const QuantizeParams& params) {
    const Walk& walk = params.walk;
    const Tensor& target = params.recipe.target;
    const int64_t block = block_from_the_end();
    const int64_t batch = walk.batch_of(block);
    const int64_t place = walk.place_in_batch(block);
    begin_streaming();
    const Fp8Scaling scaling = scaling_of_batch(params, batch);
    if (place == 0 && thread_index() == 0) Fp8Codec::store_scale(target, batch, 0, 0, scaling);
    const auto cast = [&](Cursor at, const Chunk& chunk) { encode_chunk<Fp8Codec>(target, at, chunk, scaling); };
    uint32_t amax = 0;
    MATMILL_ROLLED
    for (int64_t tile = walk.tiles - 1 - place; tile >= 0; tile -= walk.blocks) {
      amax = greater(amax, Sweep<Chunk>::visit_tile(params, batch, tile, cast));
    }
    if (params.delayed.scale == nullptr) return;
    report_amax(params, batch, place, team_max(amax, Sweep<Chunk>::kThreads / kWarpSize));
  }
};

/// What follows a cast with delayed scaling.
struct DelayedUpdate {
  DelayedState state;
  AmaxParts amax;
  DType type;
  View scales[2];  ///< of the cast, and of its transpose or null

  /// Inf or NaN would hold the scale still for the whole length of the history.
  static MATMILL_HD uint32_t as_record(uint32_t amax_bits) { return amax_bits < kInfinityBits ? amax_bits : 0; }

  /// The cast has saturated Inf, which a loss scaler must see: the scale passes it on, as with current scaling.
  MATMILL_HD void finish(int64_t batch, uint32_t newest, uint32_t greatest_record) const {
    state.scale[batch] = Fp8Codec::next_delayed_scale(type, state, batch, greatest_record);
    if (newest < kInfinityBits) return;
    MATMILL_UNROLL
    for (const View& view : scales) {
      if (view.data != nullptr) static_cast<float*>(view.data)[batch * view.batch_stride] = bits_float(kNanBits);
    }
  }
};

/// One block per batch.
struct UpdateDelayedScale {
  using Params = DelayedUpdate;
  static constexpr int kThreads = 1024;
  static constexpr int kMinBlocks = 1;

  static MATMILL_DEVICE void run(const Params& params) {
    const DelayedState& state = params.state;
    const int64_t batch = block_index();
    float* history = state.history + batch * state.history_length;
    begin_streaming();
    const uint32_t newest = amax_bits_in_warp(params.amax, batch);
    uint32_t amax = Params::as_record(newest);
    // Oldest records first, so that each has moved on before its place is taken.
    for (int first = (state.history_length - 1) / kThreads * kThreads; first >= 0; first -= kThreads) {
      const int age = first + thread_index();
      const bool exists = age < state.history_length;
      const uint32_t record = Params::as_record(exists && age > 0 ? magnitude_bits(history[age - 1]) : newest);
      sync_block();
      if (exists) history[age] = bits_float(record);
      if (!state.most_recent) amax = greater(amax, record);
    }
    amax = team_max(amax, kThreads / kWarpSize);
    if (thread_index() == 0) params.finish(batch, newest, amax);
  }
};

}  // namespace matmill::kernels
