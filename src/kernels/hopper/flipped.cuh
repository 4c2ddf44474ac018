// FP8 with the operands in their usual roles, where a thread needs two of the tokens' block scales rather than 32.
#pragma once

#include "kernels/hopper/accumulator.cuh"
#include "kernels/hopper/epilogue.cuh"
#include "kernels/hopper/weights.cuh"

namespace matmill::kernels {

/// A warpgroup's sums for 64 tokens by two slabs. Sums 4f to 4f + 3 belong to columns 8f + lane % 4 * 2 + {0, 1, 0, 1}
/// and to tokens warp * 16 + lane / 4 + {0, 0, 8, 8}.
using FlippedSums = float[kSlabRows];

/// The first of a thread's two tokens among its warpgroup's.
MATMILL_DEVICE int flipped_token() { return warp_index() % 4 * 16 + lane_index() / 4; }

/// Of a thread's two tokens.
struct TokenScales {
  float values[2];

  MATMILL_DEVICE TokenScales operator*(float factor) const { return {{values[0] * factor, values[1] * factor}}; }
};

/// The tokens' times each slab's. Neighbouring slabs have the same, but gate and up do not.
struct BlockScales {
  TokenScales of_slab[2];
};

/// The product of one block, on its way from the tensor cores to the float32 sums.
template <Operands kOperands, Finish kFinish>
class FlippedBlock {
 public:
  /// Takes panel descriptors.
  MATMILL_DEVICE void start(uint64_t tokens, uint64_t weights) {
    multiply_panels<kOperands.x, kOperands.w>(block_, tokens, weights, false);
  }

  /// start(), for the first of two slabs whose block scales are in the ring too. Returns those.
  template <bool kStaggered>
  MATMILL_DEVICE BlockScales start_staged(const Slab& slab, int first_token, Stagger<kStaggered> stagger) {
    stagger([&]() MATMILL_INLINED {
      start(panel_descriptor(slab.tokens + first_token * kPanelBytes), panel_descriptor(slab.weights));
    });
    const float* const tokens = &shared_at<float>(slab.token_scales) + first_token + flipped_token();
    const float* const weights = &shared_at<float>(slab.weight_scale);
    const TokenScales own = {{tokens[0], tokens[8]}};
    return {{own * weights[0], own * weights[kFinish == Finish::gated ? 1 : 0]}};
  }

  /// After wgmma_wait().
  MATMILL_DEVICE void add_to(FlippedSums& sums, const BlockScales& scales, bool wanted = true) {
    pin(block_);
    MATMILL_UNROLL
    for (int i = 0; i < kSlabRows; ++i)
      add_product_if(wanted, sums[i], block_[i], scales.of_slab[i / 32].values[i / 2 % 2]);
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

/// The first weight row of each of a tile's two slabs.
struct SlabColumns {
  int first[2];

  /// The column of ColumnValues::values[i].
  [[nodiscard]] MATMILL_DEVICE int of_lane(int i) const { return first[i / 2] + i % 2 * kWarpSize + lane_index(); }
};

template <Finish kFinish>
MATMILL_DEVICE SlabColumns paired_columns(const WeightSource& source, int pair) {
  return {
      {paired_row_block<kFinish>(source, pair, 0) * kSlabRows, paired_row_block<kFinish>(source, pair, 1) * kSlabRows}};
}

MATMILL_DEVICE void add_flipped_bias(FlippedSums& sums, const Epilogue& epilogue, int batch, SlabColumns columns) {
  ColumnValues bias;
  read_bias(bias.values, epilogue, batch, [columns](int i) { return columns.of_lane(i); });
  bias.for_each(sums, [](float& sum, float value, int /*token*/) { sum += value; });
}

/// Leaves the result in the gate's half of the sums.
MATMILL_DEVICE void apply_flipped_gate(FlippedSums& sums, const Epilogue& epilogue) {
  apply_gate<kSlabRows / 2>(epilogue, sums, sums + kSlabRows / 2);
}

}  // namespace matmill::kernels
