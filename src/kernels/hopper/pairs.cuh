// Arithmetic on two f16 or bf16 numbers in one register.
#pragma once

#include "kernels/codecs.cuh"

namespace matmill::kernels {

template <DType kType>
struct Pair {
  static_assert(kType == DType::f16 || kType == DType::bf16);
  static constexpr bool kHalf = kType == DType::f16;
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
    uint32_t result;
    if (half == 0) {
      asm("{.reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {low, low};}" : "=r"(result) : "r"(pair));
    } else {
      asm("{.reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {high, high};}" : "=r"(result) : "r"(pair));
    }
    return result;
  }

  static MATMILL_DEVICE uint32_t multiply(uint32_t a, uint32_t b) {
    uint32_t result;
    if constexpr (kHalf) {
      asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
    } else {
      asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
    }
    return result;
  }

  static MATMILL_DEVICE uint32_t multiply_add(uint32_t a, uint32_t b, uint32_t c) requires(!kHalf) {
    uint32_t result;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
    return result;
  }

  static MATMILL_DEVICE uint32_t subtract(uint32_t a, uint32_t b) {
    uint32_t result;
    if constexpr (kHalf) {
      asm("sub.rn.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
    } else {
      asm("sub.rn.bf16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
    }
    return result;
  }
};

/// (value & mask) | bits, in one instruction even where both are constants.
MATMILL_DEVICE uint32_t mask_and_set(uint32_t value, uint32_t mask, uint32_t bits) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(result) : "r"(value), "r"(mask), "r"(bits));
  return result;
}

MATMILL_DEVICE uint16_t half_of(uint32_t word, int half) {
  uint16_t low, high;
  asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(word));
  return half == 0 ? low : high;
}

/// Two FP8 codes as f16, which holds every one of them.
template <DType kType>
MATMILL_DEVICE uint32_t widen_fp8(uint16_t codes) {
  uint32_t pair;
  if constexpr (kType == DType::e4m3) {
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(codes));
  } else {
    asm("cvt.rn.f16x2.e5m2x2 %0, %1;" : "=r"(pair) : "h"(codes));
  }
  return pair;
}

}  // namespace matmill::kernels
