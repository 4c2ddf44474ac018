// What code needs to compile both for the GPU and for the host, which shares its arithmetic and parameter structs.
#pragma once

#include <cstdint>

#include "matmill/tensor.hpp"

#ifdef __CUDACC__
#define MATMILL_HD __host__ __device__ __forceinline__
#define MATMILL_DEVICE __device__ __forceinline__
#define MATMILL_UNROLL _Pragma("unroll")
#define MATMILL_ROLLED _Pragma("unroll 1")
#else
#define MATMILL_HD inline
#define MATMILL_DEVICE inline
#define MATMILL_UNROLL
#define MATMILL_ROLLED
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
    case DType::e4m3:
    case DType::e5m2:
    case DType::e8m0:
    case DType::u8: break;
  }
  return 8;
}

MATMILL_HD constexpr int64_t element_offset(const View& view, int64_t batch, int64_t row, int64_t col) {
  return batch * view.batch_stride + row * view.row_stride + col * view.col_stride;
}

}  // namespace matmill
