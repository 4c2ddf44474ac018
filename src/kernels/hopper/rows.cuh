// The general epilogue works on whole rows of a tile, which the sums reach through shared memory.
#pragma once

#include "kernels/hopper/epilogue.cuh"
#include "kernels/row_writer.cuh"

namespace matmill::kernels {

/// For two warpgroups that hold a slab each: passes their sums through `staging`, kRowsAtOnce tokens at a time.
template <int kTokens, RowContent kContent>
MATMILL_DEVICE void write_rows(const float (&sums)[kTokens / 2], const RowWriter<kContent>& writer,
                               SharedAddress staging) {
  constexpr int kWarps = 2 * kWarpgroupSize / kWarpSize;
  constexpr int kBarrier = 3;
  auto& rows = shared_at<StagedRows>(staging).sums;
  const int warp = warp_index();
  const int lane = lane_index();
  MATMILL_ROLLED
  for (int first = 0; first < writer.tile.tokens; first += StagedRows::kRows) {
    sync_threads(kBarrier, kWarps * kWarpSize);
    MATMILL_UNROLL
    for (int start = 0; start < kTokens; start += StagedRows::kRows) {
      if (start != first) continue;
      MATMILL_UNROLL
      for (int i = 0; i < lesser(StagedRows::kRows, kTokens) / 2; ++i) {
        rows[i / 4 * 8 + lane % 4 * 2 + i % 2][warp * 16 + lane / 4 + i / 2 % 2 * 8] = sums[start / 2 + i];
      }
    }
    sync_threads(kBarrier, kWarps * kWarpSize);
    float mine[StagedRows::kRows / kWarps][4];
    MATMILL_UNROLL
    for (int row = 0; row < StagedRows::kRows / kWarps; ++row) {
      const auto four = *reinterpret_cast<const Words<4>*>(&rows[row * kWarps + warp][4 * lane]);
      MATMILL_UNROLL
      for (int i = 0; i < 4; ++i) mine[row][i] = bits_float(four.word[i]);
    }
    writer.write(mine, first + warp, kWarps);
  }
}

/// The writer for a tile of two neighbouring slabs.
MATMILL_DEVICE RowWriter<RowContent::sums> pair_writer(const OutputTile& tile, int pair) {
  return {tile, 2 * pair * kSlabRows, 2 * kSlabRows};
}

}  // namespace matmill::kernels
