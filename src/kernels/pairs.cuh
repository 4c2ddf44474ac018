// Arithmetic on two f16 or bf16 numbers in one register. The host imitates it, for the tests' emulator.
#pragma once

#include "kernels/codecs.cuh"

namespace matmill::kernels {

template <DType kType>
struct Pair {
  static_assert(kType == DType::f16 || kType == DType::bf16);
  static constexpr bool kHalf = kType == DType::f16;
  static constexpr uint32_t kSigns = 0x80008000U;
  static constexpr int kMantissaBits = kHalf ? 10 : 7;

  static MATMILL_DEVICE constexpr uint32_t power_of_two(int exponent) {
    return 0x00010001U * ((exponent + (kHalf ? 15 : 127)) << kMantissaBits);
  }

  template <DType kFrom>
  static MATMILL_DEVICE uint32_t from(uint32_t pair) {
    return kFrom == kType ? pair : encode_pair<kType>(decode_half<kFrom>(pair, 0), decode_half<kFrom>(pair, 1));
  }

  /// One half in both places. The assembler folds this into the instruction that uses it.
  static MATMILL_DEVICE uint32_t spread(uint32_t pair, int half) {
#if MATMILL_ARCH
    uint32_t result;
    if (half == 0) {
      asm("{.reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {low, low};}" : "=r"(result) : "r"(pair));
    } else {
      asm("{.reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {high, high};}" : "=r"(result) : "r"(pair));
    }
    return result;
#else
    return 0x00010001U * (pair >> 16 * half & 0xFFFFU);
#endif
  }

  static MATMILL_DEVICE uint32_t multiply(uint32_t a, uint32_t b) {
#if MATMILL_ARCH >= 900
    uint32_t result;
    if constexpr (kHalf) {
      asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
    } else {
      asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
    }
    return result;
#else
    return multiply_add(a, b, kSigns);
#endif
  }

  static MATMILL_DEVICE uint32_t subtract(uint32_t a, uint32_t b) {
#if MATMILL_ARCH >= 900
    uint32_t result;
    if constexpr (kHalf) {
      asm("sub.rn.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
    } else {
      asm("sub.rn.bf16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
    }
    return result;
#else
    return multiply_add(b, power_of_two(0) | kSigns, a);
#endif
  }

  /// The only arithmetic on bf16 that cards before Hopper have.
  static MATMILL_DEVICE uint32_t multiply_add(uint32_t a, uint32_t b, uint32_t c) {
#if MATMILL_ARCH
    if constexpr (kHalf) {
      asm("fma.rn.f16x2 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
    } else {
      asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
    }
    return c;
#else
    const auto of = [&](int half) {
      return exact_fma(decode_half<kType>(a, half), decode_half<kType>(b, half), decode_half<kType>(c, half));
    };
    return encode_pair<kType>(of(0), of(1));
#endif
  }
};

/// (value & mask) | bits, in one instruction even where both are constants.
MATMILL_DEVICE uint32_t mask_and_set(uint32_t value, uint32_t mask, uint32_t bits) {
#if MATMILL_ARCH
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(result) : "r"(value), "r"(mask), "r"(bits));
  return result;
#else
  return (value & mask) | bits;
#endif
}

/// Byte i of the result is the one of `low`'s four and `high`'s that nibble i of `choices` names.
MATMILL_DEVICE uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t choices) {
#if MATMILL_ARCH
  return __byte_perm(low, high, choices);
#else
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i)
    result |= uint32_t{static_cast<uint8_t>((uint64_t{high} << 32 | low) >> (choices >> 4 * i & 7) * 8)} << 8 * i;
  return result;
#endif
}

/// pick_bytes() for choices that are not constant. Their nibbles are below 8, which spares a mask.
MATMILL_DEVICE uint32_t look_up_bytes(uint32_t low, uint32_t high, uint32_t choices) {
#if MATMILL_ARCH
  asm("prmt.b32 %0, %1, %2, %0;" : "+r"(choices) : "r"(low), "r"(high));
  return choices;
#else
  return pick_bytes(low, high, choices);
#endif
}

/// |a - b| in each unsigned byte.
MATMILL_DEVICE uint32_t byte_distances(uint32_t a, uint32_t b) {
#if MATMILL_ARCH
  return __vabsdiffu4(a, b);
#else
  uint32_t result = 0;
  for (uint32_t byte = 0xFF; byte != 0; byte <<= 8) result |= greater(a & byte, b & byte) - lesser(a & byte, b & byte);
  return result;
#endif
}

/// All ones in each half where the two agree.
MATMILL_DEVICE uint32_t equal_halves(uint32_t a, uint32_t b) {
#if MATMILL_ARCH
  return __vcmpeq2(a, b);
#else
  return ((a ^ b) << 16 == 0 ? 0xFFFFU : 0) | ((a ^ b) >> 16 == 0 ? 0xFFFF0000U : 0);
#endif
}

/// As unsigned integers.
MATMILL_DEVICE uint32_t greater_halves(uint32_t a, uint32_t b) {
#if MATMILL_ARCH
  return __vmaxu2(a, b);
#else
  return greater(a & 0xFFFFU, b & 0xFFFFU) | greater(a & 0xFFFF0000U, b & 0xFFFF0000U);
#endif
}

/// The assembler folds this into the instruction that uses it.
MATMILL_DEVICE uint16_t half_of(uint32_t word, int half) {
#if MATMILL_ARCH
  uint16_t low, high;
  asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(word));
  return half == 0 ? low : high;
#else
  return static_cast<uint16_t>(word >> 16 * half);
#endif
}

/// Two FP8 codes as f16, which holds every one of them.
template <DType kType>
MATMILL_DEVICE uint32_t widen_fp8(uint16_t codes) {
#if MATMILL_ARCH >= 890
  uint32_t pair;
  if constexpr (kType == DType::e4m3) {
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(codes));
  } else {
    asm("cvt.rn.f16x2.e5m2x2 %0, %1;" : "=r"(pair) : "h"(codes));
  }
  return pair;
#else
  const uint32_t high_bytes = (codes << 8 | uint32_t{codes} << 16) & 0xFF00FF00U;
  if constexpr (kType == DType::e5m2) return high_bytes;
  const uint32_t magnitudes = high_bytes >> 1 & 0x3F803F80U;  // times 2^-8
  const uint32_t nans = (magnitudes + 0x00800080U) & 0x40004000U;
  return Pair<DType::f16>::multiply(magnitudes | nans | (high_bytes & 0x80008000U), Pair<DType::f16>::power_of_two(8));
#endif
}

}  // namespace matmill::kernels
