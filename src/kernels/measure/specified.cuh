// What a canonical tensor means, written out from the formats' specifications. The reference and the judges decode
// with this alone, so that a fault in the library's codecs or in its table of formats cannot hide in both.
#pragma once

#include "kernels/measure/math.cuh"

namespace matmill::kernels::specified {

/// What the codes with the highest exponent are.
enum class Top { numbers, last_is_nan, infinity_and_nans };

/// A sign, an exponent with the usual bias, and a mantissa; the lowest exponent holds the subnormals.
template <int kExponentBits, int kMantissaBits, Top kTop>
MATMILL_DEVICE double floating(uint32_t code) {
  constexpr uint32_t kHighestExponent = (1U << kExponentBits) - 1;
  constexpr uint32_t kOne = 1U << kMantissaBits;
  constexpr int kBias = (1 << (kExponentBits - 1)) - 1;
  const uint32_t exponent = code >> kMantissaBits & kHighestExponent;
  const uint32_t mantissa = code % kOne;
  double size =
      (exponent == 0 ? 2 * mantissa : kOne + mantissa) * two_to(static_cast<int>(exponent) - kBias - kMantissaBits);
  if (kTop == Top::last_is_nan && exponent == kHighestExponent && mantissa == kOne - 1) size = not_a_number();
  if (kTop == Top::infinity_and_nans && exponent == kHighestExponent)
    size = mantissa == 0 ? infinity() : not_a_number();
  return code >> (kExponentBits + kMantissaBits) != 0 ? -size : size;
}

/// Calls read(at), where at(offset) is an element of the view. The type is chosen once, outside any loop in `read`.
template <class Read>
MATMILL_DEVICE void with_elements(const View& view, Read read) {
  const auto byte = [&view](int64_t i) -> uint32_t { return static_cast<const uint8_t*>(view.data)[i]; };
  const auto nibble = [byte](int64_t i) { return i % 2 == 0 ? byte(i / 2) % 16 : byte(i / 2) / 16; };
  const auto half = [&view](int64_t i) -> uint32_t { return static_cast<const uint16_t*>(view.data)[i]; };
  switch (view.type) {
    case DType::f32: return read([&](int64_t i) -> double { return static_cast<const float*>(view.data)[i]; });
    case DType::f16: return read([&](int64_t i) { return floating<5, 10, Top::infinity_and_nans>(half(i)); });
    case DType::bf16: return read([&](int64_t i) { return floating<8, 7, Top::infinity_and_nans>(half(i)); });
    case DType::e4m3: return read([&](int64_t i) { return floating<4, 3, Top::last_is_nan>(byte(i)); });
    case DType::e5m2: return read([&](int64_t i) { return floating<5, 2, Top::infinity_and_nans>(byte(i)); });
    case DType::e2m1: return read([&](int64_t i) { return floating<2, 1, Top::numbers>(nibble(i)); });
    case DType::e8m0:
      return read([&](int64_t i) { return byte(i) == 255 ? not_a_number() : two_to(static_cast<int>(byte(i)) - 127); });
    case DType::u4: return read([&](int64_t i) -> double { return nibble(i); });
    case DType::u8: return read([&](int64_t i) -> double { return byte(i); });
    case DType::i32:
    case DType::i64: break;  // they hold indices
  }
  read([](int64_t /*i*/) { return not_a_number(); });
}

MATMILL_DEVICE double element(const View& view, int64_t batch, int64_t row, int64_t col) {
  double value = 0;
  with_elements(view, [&](auto at) { value = at(element_offset(view, batch, row, col)); });
  return value;
}

/// An element stands for (its code's value - zero) * scale. Each aligned run of kRunCols has one scaling.
struct Scaling {
  static constexpr int kRunCols = 16;
  double scale = 1;
  double zero = 0;

  [[nodiscard]] MATMILL_DEVICE double operator()(double code) const { return (code - zero) * scale; }
};

MATMILL_DEVICE Scaling scaling(const Tensor& tensor, int64_t batch, int64_t row, int64_t col) {
  int64_t block = 0;
  Scaling result;
  switch (tensor.encoding) {
    case Encoding::plain: return result;
    case Encoding::fp8_tensor: row = 0; break;
    case Encoding::fp8_row: break;
    case Encoding::fp8_block: row /= 128; [[fallthrough]];
    case Encoding::fp8_group: block = col / 128; break;
    case Encoding::int4:
      block = tensor.group_size == 0 ? 0 : col / tensor.group_size;
      result.zero = tensor.asymmetric ? element(tensor.zero_points, batch, row, block) : 8;
      break;
    case Encoding::nvfp4: {
      const auto* outer = static_cast<const float*>(tensor.tensor_scale.data);
      block = col / 16;
      result.scale = outer[element_offset(tensor.tensor_scale, batch, tensor.tensor_scale_per_row ? row : 0, 0)];
      result.scale /= tensor.tensor_divisor;
      break;
    }
    case Encoding::mxfp4:
    case Encoding::mxfp8: block = col / 32; break;
  }
  result.scale *= element(tensor.scales, batch, row, block);
  return result;
}

MATMILL_DEVICE double element(const Tensor& tensor, int64_t batch, int64_t row, int64_t col) {
  return scaling(tensor, batch, row, col)(element(tensor.values, batch, row, col));
}

}  // namespace matmill::kernels::specified
