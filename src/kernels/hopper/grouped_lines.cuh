// The grouped kernel's direct finish. The copy engine cannot stop at an expert's last row, so threads do the storing.
#pragma once

#include "kernels/fp8_scaling.cuh"
#include "kernels/hopper/flipped.cuh"
#include "kernels/hopper/grouped_params.cuh"

namespace matmill::kernels {

/// Stores a warpgroup's sums in whole 128-byte lines, passing them through its `staging` a line at a time.
template <bool kKeepsInL2 = false>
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

  /// The 128 columns are one group of an fp8-group output, and four lanes hold all of a token's.
  MATMILL_DEVICE void write_quantized(const FlippedSums& sums, int first_token, int group) const {
    const Epilogue& epilogue = output.epilogue;
    const int lane = lane_index();
    const int real_sums = (epilogue.out_columns - group * kFp8GroupCols) / 2;
    float multipliers[2];
    MATMILL_UNROLL
    for (int which = 0; which < 2; ++which) {
      uint32_t of_slab[2] = {};
      MATMILL_UNROLL
      for (int i = 0; i < kSlabRows / 2; ++i)
        of_slab[i / 16] = greater(of_slab[i / 16], magnitude_bits(sums[i / 2 * 4 + which * 2 + i % 2]));
      uint32_t amax = greater(of_slab[0], real_sums > kSlabRows / 2 ? of_slab[1] : 0);
      amax = greater(amax, shuffle_xor_bits(amax, 1));
      const Fp8Scaling scaling = default_fp8_scaling(greater(amax, shuffle_xor_bits(amax, 2)));
      multipliers[which] = scaling.multiplier;
      const int token = first_token + flipped_token() + 8 * which;
      if (lane % 4 == 0 && token < output.tokens) {
        static_cast<float*>(epilogue.out_scales.data)[element_offset(
            epilogue.out_scales, output.batch, output.first_token + token, group)] = with_canonical_nan(scaling.scale);
      }
    }
    const SharedAddress codes = staging + flipped_token() * kStagedRowBytes + lane % 4 * 2;
    pass_on<uint8_t>(first_token, kStagedTokens, group * kFp8GroupCols, [&](int step) {
      MATMILL_UNROLL
      for (int i = 16 * step; i < 16 * step + 16; i += 2) {
        const float multiplier = multipliers[i / 2 % 2];
        shared_at<uint16_t>(codes + i / 2 % 2 * 8 * kStagedRowBytes + i / 4 * 8) = static_cast<uint16_t>(
            encode_pair<DType::e4m3>(exact_mul(sums[i], multiplier), exact_mul(sums[i + 1], multiplier)));
      }
    });
  }

 private:
  [[nodiscard]] MATMILL_DEVICE Words<4> rounded(const float* sums) const {
    return round_two_fragments(output.epilogue.out.type, sums);
  }

  /// `stage(step)` is called once for every 16 tokens, and fills the staging area between those calls.
  template <class Element = uint16_t, class Stage>
  MATMILL_DEVICE void pass_on(int first_token, int tokens, int first_column, Stage stage) const {
    const int barrier = 1 + warp_index() / 4;
    sync_threads(barrier, kWarpgroupSize);
    MATMILL_UNROLL
    for (int step = 0; step < tokens / 16; ++step) stage(step);
    sync_threads(barrier, kWarpgroupSize);

    const int row = thread_index() % kWarpgroupSize / 8;
    const int column = first_column + thread_index() % 8 * 16 / static_cast<int>(sizeof(Element));
    const int tokens_left = column < output.epilogue.out_columns ? output.tokens - first_token - row : 0;
    const SharedAddress source = staging + row * kStagedRowBytes + thread_index() % 8 * sizeof(Words<4>);
    Element* const target = output.template address<Element>(first_token + row, column);
    MATMILL_UNROLL
    for (int token = 0; token < tokens; token += 16) {
      const Words<4> line = shared_at<Words<4>>(source + token * kStagedRowBytes);
      if (token >= tokens_left) continue;
      auto* const to = reinterpret_cast<Words<4>*>(target + token * output.epilogue.out.row_stride);
      if constexpr (kKeepsInL2) {
        store_to_keep(to, line);
      } else {
        *to = line;
      }
    }
  }
};

}  // namespace matmill::kernels
