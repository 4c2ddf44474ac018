// Passes that tell the rows of a grouped product's experts from its padding.
#pragma once

#include "kernels/groups.cuh"
#include "kernels/quantize/block_codecs.cuh"
#include "kernels/quantize/walk.cuh"

namespace matmill::kernels {

/// The whole warp asks about one row.
MATMILL_DEVICE bool is_owned(const GroupIndex& groups, int64_t batch, int64_t row) {
  return ballot(groups.has_row(batch, row, lane_index(), kWarpSize)) != 0;
}

struct OwnedAmaxParams {
  Recipe recipe;
  Walk walk;
  GroupIndex groups;
};

/// MeasureAmax without the padding. The walk's units are stretches of a row, and each goes to a warp.
template <class Chunk>
struct MeasureOwnedAmax {
  using Params = OwnedAmaxParams;
  static constexpr int kThreads = 1024;
  static constexpr int kMinBlocks = 1;
  static constexpr int kWarps = kThreads / kWarpSize;
  static constexpr int kWarpCols = kWarpSize * kChunk;
  static constexpr int kUnitCols = Chunk::kInFlight * kWarpCols;

  static MATMILL_DEVICE void run(const Params& params) {
    const Recipe& recipe = params.recipe;
    const Walk& walk = params.walk;
    const int64_t batch = walk.batch_of(block_index());
    begin_streaming();
    uint32_t amax = 0;
    MATMILL_ROLLED
    for (int64_t tile = walk.place_in_batch(block_index()); tile < walk.tiles; tile += walk.blocks) {
      const Spot spot = walk.spot(tile, kWarps, warp_index());
      if (spot.band >= recipe.target.rows || !is_owned(params.groups, batch, spot.band)) continue;
      const Cursor first = Cursor::at(recipe, batch, spot.band, spot.unit * kUnitCols + lane_index() * kChunk);
      Chunk chunks[Chunk::kInFlight];
      MATMILL_UNROLL
      for (int i = 0; i < Chunk::kInFlight; ++i) {
        chunks[i] = load_or_zeros<Chunk>(recipe, first.moved(recipe, 0, i * kWarpCols));
      }
      MATMILL_UNROLL
      for (const Chunk& chunk : chunks) amax = greater(amax, chunk.amax_bits());
    }
    amax = team_max(amax, kWarps);
    if (thread_index() == 0) recipe.amax.data[block_index()] = bits_float(amax);
  }
};

struct UnownedRows {
  Tensor out;  ///< plain or fp8_group
  GroupIndex groups;

  /// Zeroes this worker's share of a row, from the given column on.
  MATMILL_HD void clear(int64_t batch, int64_t row, int64_t first_col, int worker, int workers) const {
    for (int64_t col = first_col + worker; col < out.cols; col += workers) store_float(out.values, batch, row, col, 0);
    if (out.encoding == Encoding::plain) return;
    for (int64_t col = worker; col < scale_cols(out); col += workers) store_float(out.scales, batch, row, col, 0);
  }
};

/// A warp for each row.
struct ClearUnownedRows {
  using Params = UnownedRows;
  static constexpr int kThreads = 256;
  static constexpr int kMinBlocks = 1;
  static constexpr int kWarps = kThreads / kWarpSize;
  static constexpr int kVectorBytes = 16;

  static MATMILL_DEVICE void run(const Params& params) {
    const Tensor& out = params.out;
    const int64_t line = block_index() * kWarps + warp_index();
    const int64_t batch = line / out.rows;
    const int64_t row = line - batch * out.rows;
    wait_for_previous_kernel();
    release_next_kernel();
    if (batch >= out.batches || is_owned(params.groups, batch, row)) return;
    const int bytes = bits_of(out.values.type) / 8;
    uint8_t* first = static_cast<uint8_t*>(out.values.data) + element_offset(out.values, batch, row, 0) * bytes;
    const bool in_vectors = out.values.col_stride == 1 && reinterpret_cast<uint64_t>(first) % kVectorBytes == 0;
    const int64_t vectors = in_vectors ? out.cols * bytes / kVectorBytes : 0;
    for (int64_t i = lane_index(); i < vectors; i += kWarpSize) store_words(first + i * kVectorBytes, Words<4>{});
    params.clear(batch, row, vectors * kVectorBytes / bytes, lane_index(), kWarpSize);
  }
};

}  // namespace matmill::kernels
