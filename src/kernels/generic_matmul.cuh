// Any product on any card: tiles are decoded to float32 in shared memory and multiplied with FMA.
// Every output is one chain of additions in the order of k, so its bits depend on its own row and column alone.
#pragma once

#include "kernels/elements.cuh"
#include "kernels/k_range.cuh"
#include "kernels/simt.cuh"

namespace matmill::kernels {

struct GenericMatmul {
  struct Params {
    Tensor x;
    Tensor w;
    Tensor out;
    View bias;
    GroupIndex groups;
  };

  static constexpr int kThreads = 256;
  static constexpr int kMinBlocks = 2;
  static constexpr int kTileRows = 64;
  static constexpr int kTileCols = 128;

  /// Any number of blocks does all the work; more than this have none.
  static MATMILL_HD int64_t most_tiles(const Params& p) {
    const int64_t ragged = p.groups.kind == IndexKind::none ? 0 : p.groups.experts;
    return (p.out.batches * ceil_div(p.out.rows, kTileRows) + ragged) * ceil_div(p.out.cols, kTileCols);
  }

  static MATMILL_DEVICE void run(const Params& p) {
    wait_for_previous_kernel();
    Cursor cursor;
    Tile tile;
    for (int64_t index = block_index(); find_tile(p, index, cursor, tile); index += block_count()) multiply(p, tile);
  }

 protected:
  static constexpr int kDepth = 32;
  static constexpr int kRun = 8;  ///< values along k that one thread decodes; they share a scale in every format
  static constexpr int kRunsPerRow = kDepth / kRun;
  static constexpr int kPanelRows = kThreads / kRunsPerRow;
  static constexpr int kPanels = 1 + kTileCols / kPanelRows;  ///< x's, then w's
  static constexpr int kPatch = 4;                            ///< a thread's rows of each panel
  static_assert(kPanelRows == kTileRows && kThreads == (kPanelRows / kPatch) * (kPanelRows / kPatch));

  using Panel = Words<kPatch>[kDepth][kPanelRows / kPatch + 1];

  struct Tile {
    int64_t batch;   ///< of out
    int64_t expert;  ///< the batch of the bias
    int64_t row;
    int64_t row_end;
    int64_t col;
  };

  struct Cursor {
    int32_t segment = 0;
    int64_t first_tile = 0;
  };

  /// Tiles are numbered through the batches or segments in turn. `index` never falls between calls.
  static MATMILL_DEVICE bool find_tile(const Params& p, int64_t index, Cursor& cursor, Tile& tile) {
    const int64_t col_tiles = ceil_div(p.out.cols, kTileCols);
    if (p.groups.kind == IndexKind::none) {
      const int64_t per_batch = ceil_div(p.out.rows, kTileRows) * col_tiles;
      const int64_t batch = index / per_batch;
      const int64_t local = index % per_batch;
      tile = {batch, batch, local / col_tiles * kTileRows, p.out.rows, local % col_tiles * kTileCols};
      return batch < p.out.batches;
    }
    for (; cursor.segment < p.groups.segments(); ++cursor.segment) {
      const Segment segment = p.groups.segment(cursor.segment);
      const int64_t tiles = ceil_div(int64_t{segment.rows}, kTileRows) * col_tiles;
      const int64_t local = index - cursor.first_tile;
      if (local < tiles) {
        tile = {p.groups.batch_of(segment), segment.expert, segment.first_row + local / col_tiles * kTileRows,
                int64_t{segment.first_row} + segment.rows, local % col_tiles * kTileCols};
        return true;
      }
      cursor.first_tile += tiles;
    }
    return false;
  }

  static MATMILL_DEVICE int64_t own_batch(const Tensor& tensor, int64_t batch) {
    return tensor.batches == 1 ? 0 : batch;
  }

  /// With the type fixed, a run's loads are in flight together.
  template <DType kType>
  static MATMILL_DEVICE void load_run(const View& view, int64_t offset, int count, float (&values)[kRun]) {
    MATMILL_UNROLL
    for (int i = 0; i < kRun; ++i) {
      values[i] = load_float(view.data, kType, offset + lesser(i, count - 1) * view.col_stride);
    }
  }

  /// Places past `count` hold anything.
  static MATMILL_DEVICE void load_values(const Tensor& tensor, int64_t batch, int64_t row, int64_t col, int count,
                                         float (&values)[kRun]) {
    if (tensor.packed && is_fp8(tensor.encoding)) {
      const Place first = value_place(tensor, batch, row, col);  // a slab's padding exists, so `count` is no limit
      MATMILL_UNROLL
      for (int i = 0; i < kRun; ++i) {
        const uint8_t code = static_cast<const uint8_t*>(first.data)[first.offset + packed::fp8_place(0, i)];
        values[i] = tensor.values.type == DType::e4m3 ? decode_e4m3(code) : decode_e5m2(code);
      }
      return;
    }
    const int64_t offset = element_offset(tensor.values, batch, row, col);
    switch (tensor.values.type) {
      case DType::f32: return load_run<DType::f32>(tensor.values, offset, count, values);
      case DType::f16: return load_run<DType::f16>(tensor.values, offset, count, values);
      case DType::bf16: return load_run<DType::bf16>(tensor.values, offset, count, values);
      case DType::e4m3: return load_run<DType::e4m3>(tensor.values, offset, count, values);
      case DType::e5m2: return load_run<DType::e5m2>(tensor.values, offset, count, values);
      case DType::e2m1:
      case DType::u4:
      case DType::e8m0:
      case DType::u8:
      case DType::i32:
      case DType::i64: break;
    }
    const int zero = is_integer(tensor.encoding) ? zero_point(tensor, batch, row, col) : 0;
    MATMILL_UNROLL
    for (int i = 0; i < kRun; ++i) {
      const uint8_t code = load_code(tensor, batch, row, col + lesser(i, count - 1));
      values[i] = is_integer(tensor.encoding) ? static_cast<float>(code - zero) : decode_e2m1(code);
    }
  }

  /// Decodes all but the outer scale. What lies outside the tensor is zero.
  static MATMILL_DEVICE void fill(Panel& panel, const Tensor& tensor, int64_t batch, int64_t first_row, int64_t row_end,
                                  int64_t first_col) {
    const bool column_major = !tensor.packed && tensor.values.row_stride < tensor.values.col_stride;
    const int row = column_major ? thread_index() % kPanelRows : thread_index() / kRunsPerRow;
    const int col = (column_major ? thread_index() / kPanelRows : thread_index() % kRunsPerRow) * kRun;
    const int64_t left = first_row + row < row_end ? tensor.cols - first_col - col : 0;
    const int count = static_cast<int>(lesser<int64_t>(left, kRun));
    float values[kRun] = {};
    float scale = 0;
    if (count > 0) {
      scale = block_scale(tensor, batch, first_row + row, first_col + col);
      load_values(tensor, batch, first_row + row, first_col + col, count, values);
    }
    MATMILL_UNROLL
    for (int i = 0; i < kRun; ++i) {
      panel[col + i][row / kPatch].word[row % kPatch] = i < count ? float_bits(values[i] * scale) : 0;
    }
  }

  static MATMILL_DEVICE void multiply(const Params& p, const Tile& tile) {
    MATMILL_SHARED Panel panels[kPanels];
    const int row_patch = thread_index() / (kPanelRows / kPatch);
    const int col_patch = thread_index() % (kPanelRows / kPatch);
    const bool has_rows = tile.row + row_patch * kPatch < tile.row_end;
    const int64_t x_batch = own_batch(p.x, tile.batch);
    const int64_t w_batch = own_batch(p.w, tile.expert);
    float sums[kPanels - 1][kPatch][kPatch] = {};
    for (int64_t k = 0; k < p.x.cols; k += kDepth) {
      fill(panels[0], p.x, x_batch, tile.row, tile.row_end, k);
      for (int i = 1; i < kPanels; ++i) fill(panels[i], p.w, w_batch, tile.col + (i - 1) * kPanelRows, p.w.rows, k);
      sync_block();
      for (int depth = 0; has_rows && depth < kDepth; ++depth) {
        const Words<kPatch> x = panels[0][depth][row_patch];
        MATMILL_UNROLL
        for (int i = 1; i < kPanels; ++i) add_products(x, panels[i][depth][col_patch], sums[i - 1]);
      }
      sync_block();
    }
    MATMILL_UNROLL
    for (int i = 0; i < kPanels - 1; ++i) {
      store(p, tile, tile.row + row_patch * kPatch, tile.col + i * kPanelRows + col_patch * kPatch, sums[i]);
    }
  }

  static MATMILL_DEVICE void add_products(Words<kPatch> x, Words<kPatch> w, float (&sums)[kPatch][kPatch]) {
    MATMILL_UNROLL
    for (int i = 0; i < kPatch * kPatch; ++i) {
      float& sum = sums[i / kPatch][i % kPatch];
      sum = exact_fma(bits_float(x.word[i / kPatch]), bits_float(w.word[i % kPatch]), sum);
    }
  }

  static MATMILL_DEVICE void store(const Params& p, const Tile& tile, int64_t row, int64_t col,
                                   const float (&sums)[kPatch][kPatch]) {
    float row_scales[kPatch];
    MATMILL_UNROLL
    for (int r = 0; r < kPatch; ++r) {
      row_scales[r] = row + r < tile.row_end ? outer_scale(p.x, own_batch(p.x, tile.batch), row + r) : 0.0F;
    }
    MATMILL_UNROLL
    for (int c = 0; c < kPatch; ++c) {
      if (col + c >= p.out.cols) continue;
      const float scale = outer_scale(p.w, own_batch(p.w, tile.expert), col + c);
      const float bias = p.bias.data != nullptr ? load_float(p.bias, tile.expert, 0, col + c) : 0.0F;
      MATMILL_UNROLL
      for (int r = 0; r < kPatch; ++r) {
        const float value = exact_fma(exact_mul(sums[r][c], row_scales[r]), scale, bias);
        if (row + r < tile.row_end) store_float(p.out.values, tile.batch, row + r, col + c, value);
      }
    }
  }
};

/// For groups that divide k: each batch of out is the product of that expert's columns.
struct GenericOverRanges : GenericMatmul {
  struct Params {
    GenericMatmul::Params whole;  ///< without groups
    KRanges ranges;
  };

  static constexpr int kMinBlocks = 1;

  static MATMILL_DEVICE void run(const Params& p) {
    wait_for_previous_kernel();
    Cursor cursor;
    Tile tile;
    for (int64_t index = block_index(); find_tile(p.whole, index, cursor, tile); index += block_count()) {
      const Segment range = p.ranges.range(static_cast<int32_t>(tile.batch));
      multiply({columns_in(p.whole.x, range), columns_in(p.whole.w, range), p.whole.out, {}, {}}, tile);
    }
  }
};

}  // namespace matmill::kernels
