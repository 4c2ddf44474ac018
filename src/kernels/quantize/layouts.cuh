// Jobs that move codes and scales between layouts, bit for bit.
#pragma once

#include "kernels/elements.cuh"
#include "kernels/quantize/for_each.cuh"

namespace matmill::kernels {

MATMILL_HD void copy_element(Place to, Place from, int bytes) {
  if (bytes == 4) static_cast<uint32_t*>(to.data)[to.offset] = static_cast<const uint32_t*>(from.data)[from.offset];
  if (bytes == 2) static_cast<uint16_t*>(to.data)[to.offset] = static_cast<const uint16_t*>(from.data)[from.offset];
  if (bytes == 1) static_cast<uint8_t*>(to.data)[to.offset] = static_cast<const uint8_t*>(from.data)[from.offset];
}

/// Elements of 8, 16 or 32 bits.
struct CopyView {
  View source;
  View target;
  JobSize extents;

  [[nodiscard]] MATMILL_HD JobSize size() const { return extents; }

  MATMILL_HD void operator()(int64_t batch, int64_t row, int64_t col) const {
    copy_element({target.data, element_offset(target, batch, row, col)},
                 {source.data, element_offset(source, batch, row, col)}, bits_of(source.type) / 8);
  }
};

struct ClearView {
  View target;
  JobSize extents;

  [[nodiscard]] MATMILL_HD JobSize size() const { return extents; }
  MATMILL_HD void operator()(int64_t batch, int64_t row, int64_t col) const { store_float(target, batch, row, col, 0); }
};

/// From any 4-bit layout to the canonical one. An item is a byte of codes, and the scale that starts there.
struct Unpack {
  Tensor source;
  Tensor target;

  [[nodiscard]] MATMILL_HD JobSize size() const { return {source.batches, source.rows, ceil_div(source.cols, 2)}; }

  MATMILL_HD void operator()(int64_t batch, int64_t row, int64_t byte) const {
    const int64_t col = 2 * byte;
    const int high = col + 1 < source.cols ? load_code(source, batch, row, col + 1) : 0;
    static_cast<uint8_t*>(target.values.data)[element_offset(target.values, batch, row, col) >> 1] =
        static_cast<uint8_t>(load_code(source, batch, row, col) | high << 4);
    // For a block of 0, a whole row, the mask keeps every bit.
    if ((col & (scale_block(source).cols - 1)) != 0) return;
    copy_element(scale_place(target, batch, row, col), scale_place(source, batch, row, col),
                 bits_of(source.scales.type) / 8);
    if (!has_zero_points(source)) return;
    copy_element(zero_point_place(target, batch, row, col), zero_point_place(source, batch, row, col), 1);
  }
};

/// From any 4-bit layout to the packed one. An item is a word of codes, and the scales that start there.
///
/// The kernels that read packed weights take an E4M3 scale as unsigned and finite. So its sign moves into its codes,
/// and a NaN into the tensor scale.
struct Pack {
  Tensor source;
  Tensor target;

  static constexpr int kWordsPerSlab = packed::kCodeBytes / 4;

  [[nodiscard]] MATMILL_HD JobSize size() const {
    return {source.batches, ceil_div(source.rows, packed::kSlabRows),
            ceil_div(source.cols, packed::kSlabCols) * kWordsPerSlab};
  }

  MATMILL_HD void operator()(int64_t batch, int64_t row_block, int64_t item) const {
    // A word starts in the first 8 of 16 rows, at an even column among the first 8 of 16.
    const int in_slab = static_cast<int>(item & (kWordsPerSlab - 1));
    const int pair = in_slab / 32;
    const int64_t row = row_block * packed::kSlabRows + pair / 8 * 16 + pair % 8;
    const int64_t col = item / kWordsPerSlab * packed::kSlabCols + in_slab / 4 % 8 * 16 + in_slab % 4 * 2;
    const uint32_t word = is_integer(source.encoding) ? gather<Encoding::int4>(batch, row, col)
                                                      : gather<Encoding::nvfp4>(batch, row, col);
    const int place = packed::code_place(row_in_slab(row), col_in_slab(col)).word;
    reinterpret_cast<uint32_t*>(slab_of(target, batch, row, col))[place] = word;
    if (((scale_block(source).cols - 1) & col_in_slab(col)) != 0) return;
    pack_scale(batch, row, col);
    pack_scale(batch, row + 8, col);
  }

 private:
  [[nodiscard]] MATMILL_HD bool exists(int64_t row, int64_t col) const {
    return row < source.rows && col < source.cols;
  }

  /// As a code's sign bit.
  [[nodiscard]] MATMILL_HD int scale_sign(int64_t batch, int64_t row, int64_t col) const {
    if (source.scales.type != DType::e4m3 || !exists(row, col)) return 0;
    const Place place = scale_place(source, batch, row, col);
    return static_cast<const uint8_t*>(place.data)[place.offset] >> 4 & 8;
  }

  MATMILL_HD void make_unsigned(int64_t batch, int64_t row, int64_t col) const {
    const Place place = scale_place(target, batch, row, col);
    uint8_t& scale = static_cast<uint8_t*>(place.data)[place.offset];
    scale &= 0x7FU;
    if (scale == 0x7F) store_float(target.tensor_scale, batch, has_row_scales(target) ? row : 0, 0, decode_e4m3(scale));
  }

  template <Encoding kEncoding>
  [[nodiscard]] MATMILL_HD uint32_t gather(int64_t batch, int64_t row, int64_t col) const {
    const int signs[2] = {scale_sign(batch, row, col), scale_sign(batch, row + 8, col)};
    uint32_t word = 0;
    MATMILL_UNROLL
    for (int i = 0; i < 8; ++i) {
      const int down = i / 4 * 8;
      const int right = i / 2 % 2 * 8 + i % 2;
      if (!exists(row + down, col + right)) continue;
      word |= packed::deposit_code(kEncoding, packed::code_place(down, right),
                                   load_code(source, batch, row + down, col + right) ^ signs[i / 4]);
    }
    return word;
  }

  MATMILL_HD void pack_scale(int64_t batch, int64_t row, int64_t col) const {
    const auto copy_or_clear = [&](Place to, Place from, int bytes) {
      if (exists(row, col)) return copy_element(to, from, bytes);
      for (int i = 0; i < bytes; ++i) static_cast<uint8_t*>(to.data)[to.offset * bytes + i] = 0;
    };
    copy_or_clear(scale_place(target, batch, row, col), scale_place(source, batch, row, col),
                  bits_of(source.scales.type) / 8);
    if (source.scales.type == DType::e4m3) make_unsigned(batch, row, col);
    if (!has_zero_points(source)) return;
    copy_or_clear(zero_point_place(target, batch, row, col), zero_point_place(source, batch, row, col), 1);
  }
};

/// Between any two layouts of one-byte codes and scales. An item is a code of the target, padding included, and the
/// scale that starts there.
struct MoveFp8 {
  Tensor source;
  Tensor target;

  [[nodiscard]] MATMILL_HD JobSize size() const {
    if (!target.packed) return {target.batches, target.rows, target.cols};
    return {target.batches, round_up(target.rows, packed::kSlabRows), round_up(target.cols, packed::kSlabCols)};
  }

  MATMILL_HD void operator()(int64_t batch, int64_t row, int64_t col) const {
    const auto move = [&](Place to, Place from) {
      const bool exists = row < source.rows && col < source.cols;
      static_cast<uint8_t*>(to.data)[to.offset] = exists ? static_cast<const uint8_t*>(from.data)[from.offset] : 0;
    };
    move(value_place(target, batch, row, col), value_place(source, batch, row, col));
    if ((col & (scale_block(source).cols - 1)) != 0) return;
    move(scale_place(target, batch, row, col), scale_place(source, batch, row, col));
  }
};

/// Between a tensor's one-byte scales and tiles of 128 rows by 4 scales. An item is a byte of the padded matrix.
struct Swizzle {
  Tensor tensor;
  uint8_t* tiles;
  bool into_tiles;

  [[nodiscard]] MATMILL_HD JobSize size() const {
    return {tensor.batches, round_up(tensor.rows, 128), round_up(scale_cols(tensor), 4)};
  }

  MATMILL_HD void operator()(int64_t batch, int64_t row, int64_t block) const {
    const JobSize padded = size();
    const int64_t tile = (batch * padded.rows + row) / 128 * (padded.cols / 4) + block / 4;
    const Place tiled = {tiles, tile * 512 + row % 32 * 16 + row % 128 / 32 * 4 + block % 4};
    const int64_t col = block * scale_block(tensor).cols;
    if (row < tensor.rows && col < tensor.cols) {
      const Place own = scale_place(tensor, batch, row, col);
      copy_element(into_tiles ? tiled : own, into_tiles ? own : tiled, 1);
    } else if (into_tiles) {
      tiles[tiled.offset] = 0;
    }
  }
};

}  // namespace matmill::kernels
