// The grouped kernel's direct finish. The copy engine cannot stop at an expert's last row, so threads do the storing.
#pragma once

#include "kernels/hopper/flipped.cuh"
#include "kernels/hopper/grouped_params.cuh"

namespace matmill::kernels {

/// Stores a warpgroup's sums in whole 128-byte lines, passing them through its `staging` 64 columns at a time.
struct LineWriter {
  OutputTile output;
  SharedAddress staging;

  template <int kTokens>
  MATMILL_DEVICE void write(const float (&sums)[kTokens / 2], int first_column) const {
    const int lane = lane_index();
    const SharedAddress row =
        staging + (lane / 16 * 8 + lane % 8) * kStagedRowBytes + warp_index() % 4 * 32 + lane / 8 % 2 * 16;
    MATMILL_UNROLL
    for (int first = 0; first < kTokens; first += kStagedTokens) {
      pass_on(first, lesser(kStagedTokens, kTokens - first), first_column, [&](int step) {
        store_transposed(row + 16 * step * kStagedRowBytes, rounded(sums + first / 2 + 8 * step));
      });
    }
  }

  MATMILL_DEVICE void write_flipped(const FlippedSums& sums, int first_token, int first_column) const {
    const SharedAddress row =
        staging + (warp_index() % 4 * 16 + lane_index() % 16) * kStagedRowBytes + lane_index() / 16 * 16;
    MATMILL_UNROLL
    for (int slab = 0; slab < 2; ++slab) {
      pass_on(first_token, kStagedTokens, first_column + slab * kSlabRows,
              [&](int step) { store_matrices(row + 32 * step, rounded(sums + 32 * slab + 8 * step)); });
    }
  }

 private:
  [[nodiscard]] MATMILL_DEVICE Words<4> rounded(const float* sums) const {
    return round_two_fragments(output.epilogue.out.type, sums);
  }

  /// `stage(step)` is called once for every 16 tokens, and fills the staging area between those calls.
  template <class Stage>
  MATMILL_DEVICE void pass_on(int first_token, int tokens, int first_column, Stage stage) const {
    const int barrier = 1 + warp_index() / 4;
    sync_threads(barrier, kWarpgroupSize);
    MATMILL_UNROLL
    for (int step = 0; step < tokens / 16; ++step) stage(step);
    sync_threads(barrier, kWarpgroupSize);

    const int row = thread_index() % kWarpgroupSize / 8;
    const int column = first_column + thread_index() % 8 * 8;
    const int tokens_left = column < output.epilogue.columns ? output.tokens - first_token - row : 0;
    const SharedAddress source = staging + row * kStagedRowBytes + thread_index() % 8 * sizeof(Words<4>);
    uint16_t* const target = output.address(first_token + row, column);
    MATMILL_UNROLL
    for (int token = 0; token < tokens; token += 16) {
      const Words<4> line = shared_at<Words<4>>(source + token * kStagedRowBytes);
      if (token < tokens_left) *reinterpret_cast<Words<4>*>(target + token * output.epilogue.out.row_stride) = line;
    }
  }
};

}  // namespace matmill::kernels
