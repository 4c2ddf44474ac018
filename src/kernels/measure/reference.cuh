// The float64 product of decoded operands, with each element's radius.
#pragma once

#include "kernels/measure/expected.cuh"
#include "kernels/measure/specified.cuh"
#include "kernels/simt.cuh"

namespace matmill::kernels {

/// Consecutive rows of x that meet one batch of w.
struct RowRun {
  int64_t x_batch;
  int64_t w_batch;
  int64_t bias_batch;
  int64_t x_row;
  int64_t out_row;  ///< counted through all batches
  int64_t rows;
};

struct ReferenceOperands {
  Tensor x;  ///< neither is packed
  Tensor w;
  View bias;
  const int32_t* gather;  ///< optional: the row of x that stands for each row of a run
  Expected out;

  [[nodiscard]] MATMILL_HD int64_t x_row(const RowRun& run, int64_t row) const {
    return gather == nullptr ? run.x_row + row : gather[run.x_row + row];
  }

  MATMILL_DEVICE void store(const RowRun& run, int64_t row, int64_t col, double sum, float squares) const {
    const float term =
        bias.data == nullptr ? 0.0F : static_cast<float>(specified::element(bias, run.bias_batch, 0, col));
    const int64_t at = (run.out_row + row) * w.rows + col;
    out.values[at] = sum + term;
    out.radii[at] = square_root(squares + term * term);
  }
};

/// A block takes a run of at most 64 rows and 64 columns of the output; a thread takes 8 by 4 of them.
struct ReferenceProduct {
  struct Params {
    ReferenceOperands operands;
    const RowRun* runs;
  };
  static constexpr int kThreads = 128;
  static constexpr int kMinBlocks = 2;
  static constexpr int kTile = 64;
  static constexpr int kDepth = 16;
  static constexpr int kPiece = 8;  // the values that a thread decodes at once, which share a scale
  static constexpr int kRows = 8;
  static constexpr int kCols = 4;

  struct alignas(16) Panel {
    double values[kDepth][kTile];
    float squares[kDepth][kTile];
  };

  /// The row of an operand that this thread decodes.
  struct Source {
    bool exists;
    int64_t batch;
    int64_t row;
  };

  static MATMILL_DEVICE void stage(const Tensor& tensor, const Source& from, int64_t first_col, Panel& panel) {
    const int line = thread_index() % kTile;
    const int depth = thread_index() / kTile * kPiece;
    const int64_t col = first_col + depth;
    const int count = from.exists ? static_cast<int>(lesser<int64_t>(kPiece, tensor.cols - col)) : 0;
    double piece[kPiece] = {};
    specified::Scaling scaling;
    if (count > 0) {
      const View& codes = tensor.values;
      const int64_t start = element_offset(codes, from.batch, from.row, col);
      scaling = specified::scaling(tensor, from.batch, from.row, col);
      specified::with_elements(codes, [&](auto at) {
        MATMILL_UNROLL
        for (int i = 0; i < kPiece; ++i) piece[i] = at(start + lesser(i, count - 1) * codes.col_stride);
      });
    }
    MATMILL_UNROLL
    for (int i = 0; i < kPiece; ++i) {
      const double value = i < count ? scaling(piece[i]) : 0.0;
      panel.values[depth + i][line] = value;
      panel.squares[depth + i][line] = static_cast<float>(value * value);
    }
  }

  static MATMILL_DEVICE int row_of(int i) { return thread_index() / 16 * kRows + i; }
  /// Two pairs, half a tile apart, so that a warp's 16-byte reads meet no bank twice.
  static MATMILL_DEVICE int col_of(int j) { return thread_index() % 16 * 2 + j % 2 + j / 2 * (kTile / 2); }

  struct Sums {
    double values[kRows][kCols];
    float squares[kRows][kCols];

    MATMILL_DEVICE void add(const Panel& x, const Panel& w, int depth) {
      MATMILL_UNROLL
      for (int i = 0; i < kRows; ++i) {
        MATMILL_UNROLL
        for (int j = 0; j < kCols; ++j) {
          values[i][j] = multiply_add(x.values[depth][row_of(i)], w.values[depth][col_of(j)], values[i][j]);
          squares[i][j] = exact_fma(x.squares[depth][row_of(i)], w.squares[depth][col_of(j)], squares[i][j]);
        }
      }
    }
  };

  static MATMILL_DEVICE void run(const Params& params) {
    MATMILL_SHARED Panel x_panel;
    MATMILL_SHARED Panel w_panel;
    wait_for_previous_kernel();
    const ReferenceOperands& operands = params.operands;
    const int64_t col_tiles = ceil_div(operands.w.rows, kTile);
    const RowRun& run = params.runs[block_index() / col_tiles];
    const int64_t first_col = block_index() % col_tiles * kTile;
    const int line = thread_index() % kTile;
    const Source x = {line < run.rows, run.x_batch, line < run.rows ? operands.x_row(run, line) : 0};
    const Source w = {first_col + line < operands.w.rows, run.w_batch, first_col + line};
    const bool has_rows = row_of(0) < run.rows;

    Sums sums{};
    for (int64_t col = 0; col < operands.x.cols; col += kDepth) {
      stage(operands.x, x, col, x_panel);
      stage(operands.w, w, col, w_panel);
      sync_block();
      if (has_rows) {
        MATMILL_UNROLL
        for (int depth = 0; depth < kDepth; ++depth) sums.add(x_panel, w_panel, depth);
      }
      sync_block();
    }
    MATMILL_UNROLL
    for (int i = 0; i < kRows; ++i) {
      MATMILL_UNROLL
      for (int j = 0; j < kCols; ++j) {
        if (row_of(i) < run.rows && first_col + col_of(j) < operands.w.rows) {
          operands.store(run, row_of(i), first_col + col_of(j), sums.values[i][j], sums.squares[i][j]);
        }
      }
    }
  }
};

}  // namespace matmill::kernels
