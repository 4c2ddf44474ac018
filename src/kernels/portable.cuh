// What code needs to compile both for the GPU and for the host, which shares its arithmetic and parameter structs.
#pragma once

#include <cstdint>

#include "matmill/tensor.hpp"

#ifdef __CUDACC__
#define MATMILL_HD __host__ __device__ __forceinline__
#define MATMILL_DEVICE __device__ __forceinline__
#define MATMILL_UNROLL _Pragma("unroll")
#else
#define MATMILL_HD inline
#define MATMILL_DEVICE inline
#define MATMILL_UNROLL
#endif

namespace matmill {

using std::int32_t;
using std::int64_t;
using std::uint16_t;
using std::uint32_t;
using std::uint64_t;
using std::uint8_t;

template <class T, class U>
MATMILL_HD constexpr T ceil_div(T value, U divisor) {
  return static_cast<T>((value + divisor - 1) / divisor);
}

template <class T, class U>
MATMILL_HD constexpr T round_up(T value, U multiple) {
  return static_cast<T>(ceil_div(value, multiple) * multiple);
}

template <class T>
MATMILL_HD constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
MATMILL_HD constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

MATMILL_HD constexpr int bits_of(DType type) {
  switch (type) {
    case DType::i64: return 64;
    case DType::f32:
    case DType::i32: return 32;
    case DType::f16:
    case DType::bf16: return 16;
    case DType::e2m1:
    case DType::u4: return 4;
    default: return 8;
  }
}

MATMILL_HD constexpr bool is_fp8(Encoding encoding) {
  return encoding >= Encoding::fp8_tensor && encoding <= Encoding::fp8_block;
}

MATMILL_HD constexpr bool is_four_bit(Encoding encoding) {
  return encoding >= Encoding::int4 && encoding <= Encoding::mxfp4;
}

/// The rows and columns of values that share one scale. 0 stands for all of them.
struct ScaleBlock {
  int rows;
  int cols;
};

MATMILL_HD constexpr ScaleBlock scale_block(const Tensor& tensor) {
  switch (tensor.encoding) {
    case Encoding::fp8_row: return {1, 0};
    case Encoding::fp8_group: return {1, 128};
    case Encoding::fp8_block: return {128, 128};
    case Encoding::int4: return {1, tensor.group_size};
    case Encoding::nvfp4: return {1, 16};
    case Encoding::mxfp4: return {1, 32};
    default: return {0, 0};
  }
}

MATMILL_HD constexpr int64_t scale_rows(const Tensor& tensor) {
  return scale_block(tensor).rows == 0 ? 1 : ceil_div(tensor.rows, scale_block(tensor).rows);
}

MATMILL_HD constexpr int64_t scale_cols(const Tensor& tensor) {
  return scale_block(tensor).cols == 0 ? 1 : ceil_div(tensor.cols, scale_block(tensor).cols);
}

/// Whether the scale that is constant along a row differs between rows.
MATMILL_HD constexpr bool has_row_scales(const Tensor& tensor) {
  return tensor.encoding == Encoding::fp8_row || tensor.tensor_scale_per_row;
}

MATMILL_HD constexpr int64_t outer_scale_rows(const Tensor& tensor) { return has_row_scales(tensor) ? tensor.rows : 1; }

MATMILL_HD constexpr int64_t element_offset(const View& view, int64_t batch, int64_t row, int64_t col) {
  return batch * view.batch_stride + row * view.row_stride + col * view.col_stride;
}

}  // namespace matmill
