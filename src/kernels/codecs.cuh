// Element types to and from float, with the same bits on the host and on every card.
// Encoders round to nearest, ties to even, and turn every NaN into the positive one with all mantissa bits set.
#pragma once

#include "kernels/formats.cuh"

#ifdef __CUDA_ARCH__
#define MATMILL_ARCH __CUDA_ARCH__
#else
#define MATMILL_ARCH 0
#endif

namespace matmill {

constexpr uint32_t kSignBit = 0x80000000U;
constexpr uint32_t kInfinityBits = 0x7F800000U;
constexpr uint32_t kNanBits = 0x7FFFFFFFU;

#if MATMILL_ARCH
MATMILL_HD uint32_t float_bits(float value) { return __float_as_uint(value); }
MATMILL_HD float bits_float(uint32_t bits) { return __uint_as_float(bits); }

// One IEEE operation each, which the compiler may not fuse with its neighbours.
MATMILL_HD float exact_add(float a, float b) { return __fadd_rn(a, b); }
MATMILL_HD float exact_mul(float a, float b) { return __fmul_rn(a, b); }
MATMILL_HD float exact_div(float a, float b) { return __fdiv_rn(a, b); }
MATMILL_HD float exact_fma(float a, float b, float c) { return __fmaf_rn(a, b, c); }
MATMILL_HD float exact_reciprocal(float a) { return __frcp_rn(a); }
MATMILL_HD float magnitude(float value) { return fabsf(value); }
#else
MATMILL_HD uint32_t float_bits(float value) { return __builtin_bit_cast(uint32_t, value); }
MATMILL_HD float bits_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }

// The host is compiled with -ffp-contract=off.
MATMILL_HD float exact_add(float a, float b) { return a + b; }
MATMILL_HD float exact_mul(float a, float b) { return a * b; }
MATMILL_HD float exact_div(float a, float b) { return a / b; }
MATMILL_HD float exact_fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
MATMILL_HD float exact_reciprocal(float a) { return 1.0F / a; }
MATMILL_HD float magnitude(float value) { return __builtin_fabsf(value); }
#endif

/// These order like magnitudes, with NaN above infinity, so their maximum is an amax that keeps NaN.
MATMILL_HD uint32_t magnitude_bits(float value) { return float_bits(value) & ~kSignBit; }
MATMILL_HD bool is_nan(float value) { return magnitude_bits(value) > kInfinityBits; }
MATMILL_HD bool is_finite(float value) { return magnitude_bits(value) < kInfinityBits; }

/// 2^exponent, for exponents from -126 to 127.
MATMILL_HD float power_of_two(int exponent) { return bits_float(static_cast<uint32_t>(exponent + 127) << 23); }

/// The magnitudes of a binary format with subnormals, whose codes above kLimit are out of reach.
template <int kMantissa, int kBias, uint32_t kLimit>
struct SmallFloat {
  static constexpr int kDropped = 23 - kMantissa;
  static constexpr uint32_t kRebias = static_cast<uint32_t>(127 - kBias) << 23;

  static MATMILL_HD float decode(uint32_t code) {
    if (code >> kMantissa == 0) return static_cast<float>(code) * power_of_two(1 - kBias - kMantissa);
    return bits_float((code << kDropped) + kRebias);
  }

  static MATMILL_HD uint32_t encode(float value) {
    const uint32_t bits = magnitude_bits(value);
    if (bits < kRebias + (1U << 23)) {
      // The last bit of this sum is worth one subnormal step, so the addition does the rounding.
      const float anchor = power_of_two(24 - kBias - kMantissa);
      return float_bits(exact_add(bits_float(bits), anchor)) - float_bits(anchor);
    }
    const uint32_t just_under_half = (1U << (kDropped - 1)) - 1;
    return lesser((bits - kRebias + just_under_half + (bits >> kDropped & 1U)) >> kDropped, kLimit);
  }
};

using F16Magnitudes = SmallFloat<10, 15, 0x7C00>;
using E4m3Magnitudes = SmallFloat<3, 7, 0x7E>;
using E5m2Magnitudes = SmallFloat<2, 15, 0x7B>;
using E2m1Magnitudes = SmallFloat<1, 1, 7>;

MATMILL_HD float decode_bf16(uint16_t code) { return bits_float(static_cast<uint32_t>(code) << 16); }

MATMILL_HD float decode_f16(uint16_t code) {
#if MATMILL_ARCH
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(code));
  return value;
#else
  const uint32_t rest = code & 0x7FFFU;
  const uint32_t bits = rest >= 0x7C00U ? kInfinityBits | rest << 13 : float_bits(F16Magnitudes::decode(rest));
  return bits_float(bits | (code & 0x8000U) << 16);
#endif
}

MATMILL_HD float decode_e4m3(uint8_t code) {
#if MATMILL_ARCH >= 890
  uint32_t pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(static_cast<uint16_t>(code)));
  return decode_f16(static_cast<uint16_t>(pair));
#else
  const uint32_t rest = code & 0x7FU;
  return bits_float(rest == 0x7FU ? kNanBits : float_bits(E4m3Magnitudes::decode(rest)) | (code & 0x80U) << 24);
#endif
}

MATMILL_HD float decode_e5m2(uint8_t code) { return decode_f16(static_cast<uint16_t>(code << 8)); }

/// Reads the low nibble.
MATMILL_HD float decode_e2m1(uint8_t code) {
  constexpr uint32_t kDoubledMagnitudes = 0xC8643210U;
  const float value = static_cast<float>(kDoubledMagnitudes >> (code & 7U) * 4 & 0xFU) * 0.5F;
  return bits_float(float_bits(value) | (code & 8U) << 28);
}

MATMILL_HD float decode_e8m0(uint8_t code) {
  return bits_float(code == 0 ? 1U << 22 : code == 0xFF ? kNanBits : static_cast<uint32_t>(code) << 23);
}

MATMILL_HD uint16_t encode_bf16(float value) {
#if MATMILL_ARCH
  uint16_t code;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(code) : "f"(value));
  return code;
#else
  const uint32_t bits = float_bits(value);
  return static_cast<uint16_t>(is_nan(value) ? 0x7FFFU : (bits + 0x7FFFU + (bits >> 16 & 1U)) >> 16);
#endif
}

/// Overflows to infinity.
MATMILL_HD uint16_t encode_f16(float value) {
#if MATMILL_ARCH
  uint16_t code;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(code) : "f"(value));
  return code;
#else
  const uint32_t sign = float_bits(value) >> 16 & 0x8000U;
  return static_cast<uint16_t>(is_nan(value) ? 0x7FFFU : F16Magnitudes::encode(value) | sign);
#endif
}

template <class Magnitudes>
MATMILL_HD uint32_t encode_fp8_in_software(float value) {
  return is_nan(value) ? 0x7FU : Magnitudes::encode(value) | (float_bits(value) >> 24 & 0x80U);
}

/// Two codes of bf16, f16, e4m3 or e5m2, with `low` in the low bits. FP8 saturates, infinities too.
template <DType kType>
MATMILL_HD uint32_t encode_pair(float low, float high) {
  if constexpr (bits_of(kType) == 16) {
#if MATMILL_ARCH
    uint32_t pair;
    if constexpr (kType == DType::bf16) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    if constexpr (kType == DType::f16) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
#else
    const auto encode = kType == DType::bf16 ? encode_bf16 : encode_f16;
    return encode(low) | static_cast<uint32_t>(encode(high)) << 16;
#endif
  } else {
#if MATMILL_ARCH >= 890
    uint16_t pair;
    if constexpr (kType == DType::e4m3) {
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    } else {
      asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    }
    return pair;
#else
    if constexpr (kType == DType::e4m3) {
      return encode_fp8_in_software<E4m3Magnitudes>(low) | encode_fp8_in_software<E4m3Magnitudes>(high) << 8;
    } else {
      return encode_fp8_in_software<E5m2Magnitudes>(low) | encode_fp8_in_software<E5m2Magnitudes>(high) << 8;
    }
#endif
  }
}

/// Element `half` (0 is the low one) of two bf16 or f16 codes.
template <DType kType>
MATMILL_HD float decode_half(uint32_t pair, int half) {
  if constexpr (kType == DType::bf16) {
    return bits_float(half == 0 ? pair << 16 : pair & 0xFFFF0000U);
  } else {
    return decode_f16(static_cast<uint16_t>(pair >> 16 * half));
  }
}

MATMILL_HD uint8_t encode_e4m3(float value) { return static_cast<uint8_t>(encode_pair<DType::e4m3>(value, 0.0F)); }
MATMILL_HD uint8_t encode_e5m2(float value) { return static_cast<uint8_t>(encode_pair<DType::e5m2>(value, 0.0F)); }

/// Saturates. The sign is set only below zero, so -0 gives code 0; so does NaN.
MATMILL_HD uint8_t encode_e2m1(float value) {
  return static_cast<uint8_t>(is_nan(value) ? 0U : E2m1Magnitudes::encode(value) | (value < 0 ? 8U : 0U));
}

/// The least power of two that is not below the magnitude, except that 0 stays code 0 and any subnormal gives code 1.
/// Magnitudes above 2^127 give NaN.
MATMILL_HD uint8_t encode_e8m0(float value) {
  return static_cast<uint8_t>(lesser((magnitude_bits(value) + 0x7FFFFFU) >> 23, 0xFFU));
}

}  // namespace matmill
