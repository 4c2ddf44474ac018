// FP8 with the operands in their usual roles, where a thread needs two of the tokens' block scales rather than 32.
#pragma once

#include "kernels/hopper/accumulator.cuh"
#include "kernels/hopper/epilogue.cuh"

namespace matmill::kernels {

/// A warpgroup's sums for 64 tokens by two slabs. Sums 4f to 4f + 3 belong to columns 8f + lane % 4 * 2 + {0, 1, 0, 1}
/// and to tokens warp * 16 + lane / 4 + {0, 0, 8, 8}.
using FlippedSums = float[kSlabRows];

/// The first of a thread's two tokens among its warpgroup's.
MATMILL_DEVICE int flipped_token() { return warp_index() % 4 * 16 + lane_index() / 4; }

/// Of a thread's two tokens.
struct TokenScales {
  float values[2];
};

/// The product of one block, on its way from the tensor cores to the float32 sums.
template <Operands kOperands>
class FlippedBlock {
 public:
  /// Takes panel descriptors.
  MATMILL_DEVICE void start(uint64_t tokens, uint64_t weights) {
    multiply_panels<kOperands.x, kOperands.w>(block_, tokens, weights, false);
  }

  /// start(), for the first of two slabs whose block scales are in the ring too. Returns those.
  MATMILL_DEVICE TokenScales start_staged(const Slab& slab, int first_token) {
    start(panel_descriptor(slab.tokens + first_token * kPanelBytes), panel_descriptor(slab.weights));
    const float* const tokens = &shared_at<float>(slab.token_scales) + first_token + flipped_token();
    const float weight = shared_at<float>(slab.weight_scale);
    return {{tokens[0] * weight, tokens[8] * weight}};
  }

  /// After wgmma_wait(). The scales include the weights'.
  MATMILL_DEVICE void add_to(FlippedSums& sums, TokenScales scales, bool wanted = true) {
    pin(block_);
    MATMILL_UNROLL
    for (int i = 0; i < kSlabRows; ++i) add_product_if(wanted, sums[i], block_[i], scales.values[i / 2 % 2]);
    pin(sums);
  }

 private:
  FlippedSums block_ = {};
};

/// A number for each of a tile's columns; lane l keeps those of columns l, l + 32 and so on.
struct ColumnValues {
  float values[4] = {};

  /// For a whole warp. Calls `use(sum, its column's value, which of the thread's two tokens)`.
  template <class Use>
  MATMILL_DEVICE void for_each(FlippedSums& sums, Use use) const {
    MATMILL_UNROLL
    for (int i = 0; i < kSlabRows; ++i) {
      if (i % 4 >= 2) continue;
      const float value = shuffle(values[i / 16], i / 4 % 4 * 8 + lane_index() % 4 * 2 + i % 2);
      use(sums[i], value, 0);
      use(sums[i + 2], value, 1);
    }
  }
};

MATMILL_DEVICE void add_flipped_bias(FlippedSums& sums, const Epilogue& epilogue, int batch, int first_column) {
  ColumnValues bias;
  read_bias(bias.values, epilogue, batch, first_column + lane_index(), kWarpSize);
  bias.for_each(sums, [](float& sum, float value, int /*token*/) { sum += value; });
}

}  // namespace matmill::kernels
