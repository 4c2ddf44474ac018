// NVFP4 and MXFP8 operands as cuBLASLt reads them on Blackwell: plain rows of codes, and scales in tiles of 128 rows by
// 4. Like the kernels of staging.cuh, it does not release its successor early.
#pragma once

#include "kernels/elements.cuh"
#include "kernels/groups.cuh"
#include "kernels/simt.cuh"

namespace matmill::kernels {

/// A grid over a matrix whose segments are each cut into tiles of 128 rows, counted from the segment's own first row.
struct SegmentTiles {
  static constexpr int kRows = 128;
  static constexpr int kCols = 256;

  GroupIndex groups;
  int32_t across;  ///< blocks along a row
  int32_t ways;    ///< blocks that take a segment's tiles in turn

  struct Share {
    int32_t index;  ///< of the segment
    Segment segment;
    int64_t batch;
    int32_t way;
    int64_t col;
  };

  static MATMILL_HD SegmentTiles of(const GroupIndex& groups, int64_t cols) {
    SegmentTiles grid = {groups, static_cast<int32_t>(ceil_div(cols, kCols)), 1};
    const int64_t ample = grid.has_batches() ? groups.rows : ceil_div(int64_t{4} * groups.rows, groups.segments());
    if (groups.kind != IndexKind::aligned) grid.ways = ceil_div(lesser<int64_t>(ample, groups.rows), kRows);
    return grid;
  }

  [[nodiscard]] MATMILL_HD int64_t blocks() const { return int64_t{groups.segments()} * ways * across; }

  [[nodiscard]] MATMILL_HD Share share(int64_t block) const {
    const auto number = static_cast<uint32_t>(block);
    const auto index = static_cast<int32_t>(number / across / ways);
    return {index, groups.segment(index), has_batches() ? index : 0, static_cast<int32_t>(number / across % ways),
            int64_t{number % across} * kCols};
  }

  /// Numbers the tiles of all segments, with gaps, so that a segment needs to know nothing of the others.
  [[nodiscard]] MATMILL_HD int64_t first_tile(int32_t index, int32_t first_row) const {
    if (has_batches()) return index * ceil_div(int64_t{groups.rows}, kRows);
    return groups.kind == IndexKind::aligned ? index : int64_t{index} + first_row / kRows;
  }
  [[nodiscard]] MATMILL_HD int64_t tiles() const { return first_tile(groups.segments(), groups.rows); }

  [[nodiscard]] MATMILL_HD bool has_batches() const {
    return groups.kind == IndexKind::none || groups.kind == IndexKind::masked;
  }
};

/// A thread takes 64 columns of rows r and r + 8, which lie together in the packed layout.
struct StageBlocks {
  static constexpr int kThreads = 256;
  static constexpr int kMinBlocks = 3;

  struct Params {
    Tensor source;  ///< packed, or in rows of aligned 16-byte vectors; its columns are a multiple of 32
    SegmentTiles grid;
    View values;  ///< null if the library can read the source's
    uint8_t* scales;
  };

  /// Of the scales of 128 rows.
  static MATMILL_HD int64_t tile_bytes(const Tensor& tensor) {
    return SegmentTiles::kRows * round_up(scale_cols(tensor), 4);
  }

  static MATMILL_DEVICE void run(const Params& p) {
    wait_for_previous_kernel();
    if (p.source.encoding == Encoding::nvfp4) return stage<Encoding::nvfp4>(p);
    stage<Encoding::mxfp8>(p);
  }

 private:
  static constexpr int kCols = 64;

  template <Encoding kEncoding>
  struct Rows {
    static constexpr int kBits = is_fp8(kEncoding) ? 8 : 4;
    static constexpr int kBlock = traits(kEncoding).block.cols;
    static constexpr int kVectors = kCols * kBits / 128;
    static constexpr int kVectorCols = kCols / kVectors;

    Words<4> codes[2][kVectors] = {};
  };

  template <Encoding kEncoding>
  static MATMILL_DEVICE void stage(const Params& p) {
    using R = Rows<kEncoding>;
    Tensor source = p.source;
    source.encoding = kEncoding;  // so that its layout is known at compile time
    const SegmentTiles::Share share = p.grid.share(block_index());
    const int pair = thread_index() / 4;
    const int in_tile = pair / 8 * 16 + pair % 8;
    const int64_t col = share.col + thread_index() % 4 * kCols;
    if (col >= round_up(source.cols, 4 * R::kBlock)) return;
    const int64_t first_tile = p.grid.first_tile(share.index, share.segment.first_row);

    for (int64_t tile = share.way; tile * SegmentTiles::kRows < share.segment.rows; tile += p.grid.ways) {
      const int64_t rows_left = share.segment.rows - tile * SegmentTiles::kRows - in_tile;
      const int64_t row = share.segment.first_row + tile * SegmentTiles::kRows + in_tile;
      R rows;
      const bool copies = p.values.data != nullptr && rows_left > 0 && col < source.cols;
      if (copies && source.packed) unpack(source, share.batch, row, col, rows);
      MATMILL_UNROLL
      for (int down = 0; down < 2; ++down) {
        const bool exists = 8 * down < rows_left;
        const uint32_t scales = exists ? load_scales<R>(source, share.batch, row + 8 * down, col) : 0;
        const int tile_row = in_tile + 8 * down;
        uint8_t* target = p.scales + (first_tile + tile) * tile_bytes(source) + col / (4 * R::kBlock) * 512 +
                          tile_row % 32 * 16 + tile_row / 32 * 4 + col / R::kBlock % 4;
        if constexpr (R::kBits == 4) {
          *reinterpret_cast<uint32_t*>(target) = scales & 0x7F7F7F7FU;
        } else {
          *reinterpret_cast<uint16_t*>(target) = static_cast<uint16_t>(scales);
        }
        if (copies && exists) copy_row<R>(source, p.values, share.batch, row + 8 * down, col, scales, rows.codes[down]);
      }
    }
  }

  template <class R>
  static MATMILL_DEVICE uint32_t load_scales(const Tensor& source, int64_t batch, int64_t row, int64_t col) {
    uint32_t scales = 0;
    MATMILL_UNROLL
    for (int i = 0; i < kCols / R::kBlock; ++i) {
      if (col + i * R::kBlock >= source.cols) continue;
      const Place place = scale_place(source, batch, row, col + i * R::kBlock);
      scales |= uint32_t{static_cast<const uint8_t*>(place.data)[place.offset]} << 8 * i;
    }
    return scales;
  }

  /// The library ignores the sign of an E4M3 scale, so that moves into the block's codes.
  template <class R>
  static MATMILL_DEVICE void copy_row(const Tensor& source, const View& target, int64_t batch, int64_t row, int64_t col,
                                      uint32_t scales, Words<4> (&codes)[R::kVectors]) {
    const auto address = [&](const View& view, int vector) {
      return static_cast<uint8_t*>(view.data) + element_offset(view, batch, row, col) / (8 / R::kBits) + 16 * vector;
    };
    MATMILL_UNROLL
    for (int i = 0; i < R::kVectors; ++i) {
      if (!source.packed && col + i * R::kVectorCols < source.cols) codes[i] = load_words<4>(address(source.values, i));
    }
    MATMILL_UNROLL
    for (int i = 0; i < R::kVectors; ++i) {
      if constexpr (R::kBits == 4) {
        MATMILL_UNROLL
        for (int j = 0; j < 4; ++j) codes[i].word[j] ^= (scales >> (8 * (2 * i + j / 2) + 7) & 1U) * 0x88888888U;
      }
      if (col + i * R::kVectorCols < source.cols) store_words(address(target, i), codes[i]);
    }
  }

  /// Four neighbouring threads of a warpgroup hold these rows: thread q has columns 2q and 2q + 1 of every eight.
  static MATMILL_DEVICE void unpack(const Tensor& source, int64_t batch, int64_t row, int64_t col,
                                    Rows<Encoding::nvfp4>& rows) {
    const uint8_t* first =
        slab_of(source, batch, row, col) + 4 * packed::code_place(row_in_slab(row), col_in_slab(col)).word;
    MATMILL_UNROLL
    for (int q = 0; q < 4; ++q) {
      const Words<4> steps = load_words<4>(first + 16 * q);
      MATMILL_UNROLL
      for (int i = 0; i < 16; ++i) {
        const int step = i / 4;
        const int reg = i % 4;
        const uint32_t pair = packed::e2m1_pair(steps.word[step], reg);
        const uint32_t codes = (pair >> 12 & 0x00080008U) | (pair >> 6 & 0x00070007U);
        rows.codes[reg % 2][step / 2].word[step % 2 * 2 + reg / 2] |= ((codes | codes >> 12) & 0xFFU) << 8 * q;
      }
    }
  }

  static MATMILL_DEVICE void unpack(const Tensor& source, int64_t batch, int64_t row, int64_t col,
                                    Rows<Encoding::mxfp8>& rows) {
    const uint8_t* slab = slab_of(source, batch, row, col);
    MATMILL_UNROLL
    for (int i = 0; i < 8; ++i) {
      const int block = i / 4;
      const int q = i % 4;
      const Words<4> steps =
          load_words<4>(slab + packed::fp8_place(row_in_slab(row), col_in_slab(col) + 32 * block) + 16 * q);
      MATMILL_UNROLL
      for (int j = 0; j < 8; ++j) {
        const int step = j / 4;
        const int reg = j % 4;
        const uint32_t pair = steps.word[2 * step + reg / 2] >> 16 * (reg % 2) & 0xFFFFU;
        rows.codes[reg % 2][2 * block + step].word[reg / 2 * 2 + q / 2] |= pair << 16 * (q % 2);
      }
    }
  }
};

}  // namespace matmill::kernels
