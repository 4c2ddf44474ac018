// The general epilogue, shared by all tiles: activations, adding to the output, quantizing, and any output type or
// strides.
#pragma once

#include "kernels/epilogue.cuh"
#include "kernels/fp8_scaling.cuh"
#include "kernels/simt.cuh"

namespace matmill::kernels {

/// What the sums in a row of a tile are.
enum class RowContent {
  sums,
  activated,
};

/// A warp finishes up to 128 columns of a token; each lane holds four of them.
template <RowContent kContent>
struct RowWriter {
  OutputRows tile;
  int first_column;
  int width;

  /// Row i is token `first_token + i * step`. Several at once keep several loads in flight. Old values that
  /// are not loaded stay unset unless kClears, and the assembler then keeps registers for them in every outer loop.
  template <bool kClears = false, int kRows>
  MATMILL_DEVICE void write(float (&rows)[kRows][4], int first_token, int step) const {
    const Epilogue& epilogue = tile.epilogue;
    const int column = first_column + 4 * lane_index();
    const int count = lesser(first_column + width, epilogue.out_columns) - column;
    const auto real = [&](int row) { return first_token + row * step < tile.tokens ? count : 0; };
    const auto offset = [&](int row) {
      return element_offset(epilogue.out, tile.batch, tile.first_token + first_token + row * step, column);
    };
    activate_all(rows);
    if (epilogue.accumulate) {
      float old[kRows][4];
      MATMILL_UNROLL
      for (int i = 0; i < (kClears ? 4 * kRows : 0); ++i) old[i / 4][i % 4] = 0;
      MATMILL_UNROLL
      for (int row = 0; row < kRows; ++row) load(old[row], offset(row), real(row));
      MATMILL_UNROLL
      for (int i = 0; i < 4 * kRows; ++i) rows[i / 4][i % 4] = exact_add(rows[i / 4][i % 4], old[i / 4][i % 4]);
    }
    if (epilogue.out.type == DType::e4m3) {
      MATMILL_UNROLL
      for (int row = 0; row < kRows; ++row) scale_to_fp8(rows[row], first_token + row * step, real(row));
    }
    MATMILL_UNROLL
    for (int row = 0; row < kRows; ++row) store(rows[row], offset(row), real(row));
  }

 private:
  template <int kRows>
  MATMILL_DEVICE void activate_all(float (&rows)[kRows][4]) const {
    const auto each = [&rows](auto function) {
      MATMILL_UNROLL
      for (int i = 0; i < 4 * kRows; ++i) rows[i / 4][i % 4] = function(rows[i / 4][i % 4]);
    };
    if constexpr (kContent == RowContent::sums) tile.epilogue.activator.with_function(each);
  }

  MATMILL_DEVICE void scale_to_fp8(float (&values)[4], int token, int count) const {
    uint32_t amax = 0;
    MATMILL_UNROLL
    for (int i = 0; i < 4; ++i) amax = greater(amax, i < count ? magnitude_bits(values[i]) : 0);
    const Fp8Scaling scaling = default_fp8_scaling(warp_max(amax));
    MATMILL_UNROLL
    for (float& value : values) value = exact_mul(value, scaling.multiplier);
    if (lane_index() > 0 || count <= 0) return;
    const View& scales = tile.epilogue.out_scales;
    static_cast<float*>(
        scales.data)[element_offset(scales, tile.batch, tile.first_token + token, first_column / kFp8GroupCols)] =
        with_canonical_nan(scaling.scale);
  }

  template <class T>
  [[nodiscard]] MATMILL_DEVICE T* at(int64_t offset) const {
    return static_cast<T*>(tile.epilogue.out.data) + offset;
  }

  /// Calls `access(type)` with the output's type as a constant.
  template <class Access>
  MATMILL_DEVICE void with_type(Access access) const {
    switch (tile.epilogue.out.type) {
      case DType::f32: return access.template operator()<DType::f32>();
      case DType::f16: return access.template operator()<DType::f16>();
      case DType::bf16: return access.template operator()<DType::bf16>();
      case DType::e4m3:
      case DType::e5m2:
      case DType::e2m1:
      case DType::u4:
      case DType::e8m0:
      case DType::u8:
      case DType::i32:
      case DType::i64: break;
    }
    access.template operator()<DType::e4m3>();
  }

  template <DType kType>
  using Four = Words<bits_of(kType) / 8>;

  template <DType kType>
  [[nodiscard]] MATMILL_DEVICE Four<kType>& four_at(int64_t offset) const {
    return *reinterpret_cast<Four<kType>*>(at<uint8_t>(offset * (bits_of(kType) / 8)));
  }

  MATMILL_DEVICE void load(float (&values)[4], int64_t offset, int count) const {
    const View& out = tile.epilogue.out;
    with_type([&]<DType kType> {
      if (kType == DType::e4m3 || count <= 0) return;
      if (tile.epilogue.aligned_fours) {
        const Four<kType> four = four_at<kType>(offset);
        MATMILL_UNROLL
        for (int i = 0; i < 4; ++i) {
          if constexpr (kType == DType::f32) values[i] = bits_float(four.word[i]);
          if constexpr (bits_of(kType) == 16) values[i] = decode_half<kType>(four.word[i / 2], i % 2);
        }
        return;
      }
      MATMILL_UNROLL
      for (int i = 0; i < 4; ++i) values[i] = i < count ? load_float(out.data, kType, offset + i * out.col_stride) : 0;
    });
  }

  MATMILL_DEVICE void store(const float (&values)[4], int64_t offset, int count) const {
    const View& out = tile.epilogue.out;
    with_type([&]<DType kType> {
      if (count <= 0) return;
      if (!tile.epilogue.aligned_fours) {
        MATMILL_UNROLL
        for (int i = 0; i < 4; ++i) {
          if (i < count) store_float(out.data, kType, offset + i * out.col_stride, values[i]);
        }
      } else if constexpr (kType == DType::f32) {
        four_at<kType>(offset) = {
            {float_bits(values[0]), float_bits(values[1]), float_bits(values[2]), float_bits(values[3])}};
      } else if constexpr (kType == DType::e4m3) {
        four_at<kType>(offset) = {
            {encode_pair<kType>(values[0], values[1]) | encode_pair<kType>(values[2], values[3]) << 16}};
      } else {
        four_at<kType>(offset) = {{encode_pair<kType>(values[0], values[1]), encode_pair<kType>(values[2], values[3])}};
      }
    });
  }
};

}  // namespace matmill::kernels
