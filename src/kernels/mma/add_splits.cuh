// What follows a tile kernel that left its sums in the workspace: the splits of k are added in a fixed order, and the
// epilogue applied.
#pragma once

#include "kernels/mma/tile_output.cuh"

namespace matmill::kernels {

/// A warp for each 128 columns of a row.
struct AddSplits {
  struct Params {
    View sums;  ///< f32 [batch][split][row], with contiguous columns
    Epilogue epilogue;
    GroupIndex groups;  ///< of the output's rows
    int32_t splits;
    int32_t batches;
  };
  static constexpr int kThreads = 64;
  static constexpr int kMinBlocks = 8;
  static constexpr int kColumns = kThreads / kWarpSize * kWriterColumns;

  static MATMILL_HD int64_t blocks(const Params& p) {
    return int64_t{p.batches} * p.groups.rows * ceil_div(p.epilogue.out_columns, kColumns);
  }

  static MATMILL_DEVICE void run(const Params& p) {
    const int width = p.epilogue.out_columns;
    const auto number = static_cast<uint32_t>(block_index());
    const auto across = static_cast<uint32_t>(ceil_div(width, kColumns));
    const auto batch = static_cast<int>(number / across / p.groups.rows);
    const auto row = static_cast<int>(number / across % p.groups.rows);
    const int first_column = static_cast<int>(number % across) * kColumns + warp_index() * kWriterColumns;
    wait_for_previous_kernel();
    release_next_kernel();
    if (first_column >= width || ballot(p.groups.has_row(batch, row, lane_index(), kWarpSize)) == 0) return;
    float values[1][4];
    read_activated(values, p.epilogue.activator, [&](auto& totals, bool is_up) {
      add(totals[0], p, static_cast<const float*>(p.sums.data) + element_offset(p.sums, batch, row, is_up ? width : 0),
          first_column + 4 * lane_index());
    });
    RowWriter<RowContent::activated>{{p.epilogue, batch, row, 1}, first_column, kWriterColumns}.write(values, 0, 1);
  }

 private:
  static MATMILL_DEVICE void add(float (&totals)[4], const Params& p, const float* row, int column) {
    constexpr int kAtOnce = 8;
    MATMILL_UNROLL
    for (float& total : totals) total = 0;
    MATMILL_ROLLED
    for (int first = 0; first < p.splits; first += kAtOnce) {
      float shares[kAtOnce][4];
      MATMILL_UNROLL
      for (int i = 0; i < 4 * kAtOnce; ++i) {
        const int split = first + i / 4;
        const float* const share = row + split * p.groups.rows * p.sums.row_stride;
        shares[i / 4][i % 4] = split < p.splits ? share[lesser(column + i % 4, p.epilogue.out_columns - 1)] : 0;
      }
      MATMILL_UNROLL
      for (int i = 0; i < 4 * kAtOnce; ++i) totals[i % 4] = exact_add(totals[i % 4], shares[i / 4][i % 4]);
    }
  }
};

}  // namespace matmill::kernels
