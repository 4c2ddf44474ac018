// How the streaming conversions share out a stack of matrices, and what they do to start and to reduce.
//
// A thread keeps to one unit of neighbouring columns and goes down a band of rows. Consecutive threads take
// consecutive units, so a warp reads contiguous memory, and a thread divides once for all of its values.
#pragma once

#include "kernels/quantize/for_each.cuh"
#include "kernels/quantize/recipe.cuh"

namespace matmill::kernels {

struct Spot {
  int64_t band;
  int64_t unit;
};

struct Walk {
  int64_t units;  ///< per row
  int64_t tiles;  ///< per batch; a tile is what a block's threads cover at once
  int32_t band_rows;
  uint32_t blocks;  ///< per batch

  [[nodiscard]] MATMILL_HD int64_t batch_of(int64_t block) const { return static_cast<uint32_t>(block) / blocks; }
  [[nodiscard]] MATMILL_HD int64_t place_in_batch(int64_t block) const { return static_cast<uint32_t>(block) % blocks; }

  /// In the last tile, the band can lie past the last row.
  [[nodiscard]] MATMILL_HD Spot spot(int64_t tile, int tile_threads, int thread) const {
    const int64_t index = tile * tile_threads + thread;
    const int64_t band = index / units;
    return {band, index - band * units};
  }
};

struct QuantizeParams {
  Recipe recipe;
  Walk walk;
  DelayedState delayed;
  bool releases_early = false;  ///< the next kernel may set itself up before this one starts to read
};

/// Waits for the previous kernel, in place of wait_for_previous_kernel().
MATMILL_DEVICE void begin_streaming(bool releases_early = false) {
  // Loads in flight take room in L1. The runtime shrinks L1 for a kernel without static shared memory.
  [[maybe_unused]] MATMILL_SHARED volatile int keeps_l1_large;
  if (thread_index() == 0) keeps_l1_large = 0;
  if (releases_early) release_next_kernel();
  wait_for_previous_kernel();
  release_next_kernel();
}

/// The second of two passes starts where the first ended, since that is what L2 still holds.
MATMILL_DEVICE int64_t block_from_the_end() { return block_count() - 1 - block_index(); }

/// The maximum over each aligned team of `warps` warps. Every thread of the block calls it, once for each kUse.
template <int kUse = 0>
MATMILL_DEVICE uint32_t team_max(uint32_t value, int warps) {
  MATMILL_SHARED uint32_t of_warp[kWarpSize];
  value = warp_max(value);
  if (lane_index() == 0) of_warp[warp_index()] = value;
  sync_block();
  return warp_max(of_warp[(warp_index() & -warps) + (lane_index() & (warps - 1))]);
}

constexpr int kMaxAmaxParts = 128;

MATMILL_DEVICE uint32_t amax_bits_in_warp(AmaxParts parts, int64_t batch) {
  uint32_t amax = 0;
  MATMILL_UNROLL
  for (int first = 0; first < kMaxAmaxParts; first += kWarpSize) {
    amax = greater(amax, parts.bits(batch, lesser(first + lane_index(), parts.count - 1)));
  }
  return warp_max(amax);
}

}  // namespace matmill::kernels
