// An epilogue as a step of its own: from float32 sums, bias included, to the output.
#pragma once

#include "kernels/activations.cuh"
#include "kernels/elements.cuh"
#include "kernels/fp8_scaling.cuh"
#include "kernels/groups.cuh"
#include "kernels/simt.cuh"

namespace matmill::kernels {

/// It goes by rows of the output and not by experts, so a row that two experts claim is still finished once.
struct FinishStep {
  View sums;  ///< f32, with contiguous rows
  Tensor out;
  Activator activator;
  bool accumulate;
  GroupIndex groups;

  /// Finishes the 128 columns from `first_col`, shared between kWorkers, whose amaxes `greatest` combines.
  template <int kWorkers, class Greatest>
  MATMILL_DEVICE void finish_group(int64_t batch, int64_t row, int64_t first_col, int worker, Greatest greatest) const {
    constexpr int kEach = kFp8GroupCols / kWorkers;
    const int64_t own_col = first_col + worker;
    float values[kEach];
    uint32_t amax = 0;
    MATMILL_UNROLL
    for (int i = 0; i < kEach; ++i) {
      values[i] = result(batch, row, lesser(own_col + i * kWorkers, out.cols - 1));
      amax = greater(amax, magnitude_bits(values[i]));
    }
    float multiplier = 1;
    if (out.encoding == Encoding::fp8_group) {
      const Fp8Scaling scaling = default_fp8_scaling(greatest(amax));
      multiplier = scaling.multiplier;
      if (worker == 0)
        store_float(out.scales, batch, row, first_col / kFp8GroupCols, with_canonical_nan(scaling.scale));
    }
    MATMILL_UNROLL
    for (int i = 0; i < kEach; ++i) {
      const int64_t col = own_col + i * kWorkers;
      if (col >= out.cols) continue;
      const float value = exact_mul(values[i], multiplier);
      store_float(out.values, batch, row, col,
                  accumulate ? exact_add(value, load_float(out.values, batch, row, col)) : value);
    }
  }

 private:
  [[nodiscard]] MATMILL_HD float result(int64_t batch, int64_t row, int64_t col) const {
    const float* sum = static_cast<const float*>(sums.data) + element_offset(sums, batch, row, col);
    return activator(sum[0], activator.gated() ? sum[out.cols] : 0);
  }
};

/// A warp for each 128 columns of a row.
struct FinishSums {
  using Params = FinishStep;
  static constexpr int kThreads = 128;
  static constexpr int kMinBlocks = 8;
  static constexpr int kCols = kThreads / kWarpSize * kFp8GroupCols;

  static MATMILL_HD int64_t blocks(const Params& p) { return p.out.batches * p.out.rows * ceil_div(p.out.cols, kCols); }

  static MATMILL_DEVICE void run(const Params& p) {
    const auto number = static_cast<uint32_t>(block_index());
    const auto across = static_cast<uint32_t>(ceil_div(p.out.cols, kCols));
    const auto down = static_cast<uint32_t>(p.out.rows);
    const int64_t batch = number / across / down;
    const int64_t row = number / across % down;
    const int64_t col = int64_t{number % across} * kCols + int64_t{warp_index()} * kFp8GroupCols;
    wait_for_previous_kernel();
    if (col >= p.out.cols || ballot(p.groups.has_row(batch, row, lane_index(), kWarpSize)) == 0) return;
    p.finish_group<kWarpSize>(batch, row, col, lane_index(), [](uint32_t bits) { return warp_max(bits); });
  }
};

}  // namespace matmill::kernels
