// The instructions of the mma kernels, each wrapped once. The host imitates them, so the tests' emulator runs those.
#pragma once

#include "kernels/operands.cuh"
#include "kernels/pairs.cuh"
#include "kernels/simt.cuh"

namespace matmill::kernels {

#define MATMILL_MMA(qualifier, depth, types)                                           \
  asm qualifier("mma.sync.aligned.m16n8" depth ".row.col.f32." types                   \
                ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
                : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
                : "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]), "r"(low), "r"(high))

/// A warp's product of 16 rows by 16 columns of weights with 8 tokens. With r = lane / 4 and c = lane % 4 * 2,
///   weights[i] holds columns c + i / 2 * 8 and the next of row r + i % 2 * 8,
///   `low` and `high` hold columns c and c + 8, each with the next, of token r,
///   sums[i] belongs to row r + i / 2 * 8 and token c + i % 2.
/// kPinned keeps it in its place among loads. The compiler would otherwise put all of those first, and spill.
template <DType kType, bool kPinned = false>
MATMILL_DEVICE void add_product(float (&sums)[4], const uint32_t (&weights)[4], uint32_t low, uint32_t high) {
#if MATMILL_ARCH
  if constexpr (kType == DType::bf16 && kPinned) MATMILL_MMA(volatile, "k16", "bf16.bf16");
  if constexpr (kType == DType::bf16 && !kPinned) MATMILL_MMA(, "k16", "bf16.bf16");
  if constexpr (kType == DType::f16 && kPinned) MATMILL_MMA(volatile, "k16", "f16.f16");
  if constexpr (kType == DType::f16 && !kPinned) MATMILL_MMA(, "k16", "f16.f16");
#else
  const int lane = lane_index();
  const Words<8>* const lanes = words_of_warp({{weights[0], weights[1], weights[2], weights[3], low, high}});
  const auto at = [lanes](int line, int word, int column) {
    return decode_half<kType>(lanes[4 * line + column % 8 / 2].word[word], column % 2);
  };
  for (int i = 0; i < 4; ++i) {
    for (int column = 0; column < 16; ++column)
      sums[i] += at(lane / 4, column / 8 * 2 + i / 2, column) * at(lane % 4 * 2 + i % 2, 4 + column / 8, column);
  }
#endif
}

/// Four FP8 codes as two pairs of f16 or bf16, which hold every one of them.
template <DType kFrom, DType kTo>
MATMILL_DEVICE Words<2> widen_four(uint32_t codes) {
  using P = Pair<kTo>;
  Words<2> pairs;
  MATMILL_UNROLL
  for (int half = 0; half < 2; ++half) {
    if constexpr (kFrom == DType::e4m3 && MATMILL_ARCH < 890) {
      // A magnitude at the low end of a wider exponent is the value times a power of two. A NaN fills that exponent.
      const uint32_t magnitudes = codes & 0x7F7F7F7FU;
      const uint32_t nans = (magnitudes + 0x01010101U) & 0x80808080U;
      const uint32_t tops = mask_and_set(codes, 0x80808080U, P::kHalf ? nans >> 1 : nans - (nans >> 4));
      const uint32_t tiny = pick_bytes(magnitudes, 0, half == 0 ? 0x4140 : 0x4342) * (1U << (P::kMantissaBits - 3)) +
                            pick_bytes(tops, 0, half == 0 ? 0x1404 : 0x3424);
      pairs.word[half] = P::multiply(tiny, P::power_of_two(P::kHalf ? 8 : 120));
    } else {
      const uint32_t wide = widen_fp8<kFrom>(half_of(codes, half));
      const auto bits = [wide](int i) { return float_bits(decode_half<DType::f16>(wide, i)); };
      pairs.word[half] = P::kHalf ? wide : pick_bytes(bits(0), bits(1), 0x7632);
    }
  }
  return pairs;
}

/// Like add_product(), for 32 columns of FP8, four to a register. Cards without that instruction multiply the codes as
/// f16. On 9.0 and 10.0 the assembler would do the same, with more instructions.
template <DType kWeights, DType kTokens>
MATMILL_DEVICE void add_fp8_product(float (&sums)[4], const uint32_t (&weights)[4], uint32_t low, uint32_t high) {
#if MATMILL_ARCH == 890 || MATMILL_ARCH >= 1200
  if constexpr (kWeights == DType::e4m3 && kTokens == DType::e4m3) MATMILL_MMA(volatile, "k32", "e4m3.e4m3");
  if constexpr (kWeights == DType::e4m3 && kTokens == DType::e5m2) MATMILL_MMA(volatile, "k32", "e4m3.e5m2");
  if constexpr (kWeights == DType::e5m2 && kTokens == DType::e4m3) MATMILL_MMA(volatile, "k32", "e5m2.e4m3");
  if constexpr (kWeights == DType::e5m2 && kTokens == DType::e5m2) MATMILL_MMA(volatile, "k32", "e5m2.e5m2");
#else
  MATMILL_UNROLL
  for (int half = 0; half < 2; ++half) {
    const Words<2> upper = widen_four<kWeights, DType::f16>(weights[2 * half]);
    const Words<2> lower = widen_four<kWeights, DType::f16>(weights[2 * half + 1]);
    const Words<2> tokens = widen_four<kTokens, DType::f16>(half == 0 ? low : high);
    add_product<DType::f16, true>(sums, {upper.word[0], lower.word[0], upper.word[1], lower.word[1]}, tokens.word[0],
                                  tokens.word[1]);
  }
#endif
}

#undef MATMILL_MMA

/// A load that stays where it is written, and so in flight while the code after it runs.
template <class T>
MATMILL_DEVICE T load_here(const T* address) {
  static_assert(sizeof(T) == 4);
#if MATMILL_ARCH
  uint32_t bits;
  asm volatile("ld.global.b32 %0, [%1];" : "=r"(bits) : "l"(address));
  return reinterpret_cast<const T&>(bits);
#else
  return *address;
#endif
}

/// The same for weights, which L1 does not keep.
template <class T>
MATMILL_DEVICE T load_streamed(const void* address, [[maybe_unused]] Eviction eviction) {
  T value;
#if MATMILL_ARCH
  const auto policy = static_cast<uint64_t>(eviction);
#define MATMILL_LOAD "ld.global.L1::no_allocate.L2::cache_hint.L2::128B"
  if constexpr (sizeof(T) == 16) {
    asm volatile(MATMILL_LOAD ".v4.b32 {%0, %1, %2, %3}, [%4], %5;"
                 : "=r"(value.word[0]), "=r"(value.word[1]), "=r"(value.word[2]), "=r"(value.word[3])
                 : "l"(address), "l"(policy));
  } else if constexpr (sizeof(T) == 8) {
    asm volatile(MATMILL_LOAD ".v2.b32 {%0, %1}, [%2], %3;"
                 : "=r"(value.word[0]), "=r"(value.word[1])
                 : "l"(address), "l"(policy));
  } else if constexpr (sizeof(T) == 4) {
    asm volatile(MATMILL_LOAD ".b32 %0, [%1], %2;" : "=r"(value.word[0]) : "l"(address), "l"(policy));
  } else {
    asm volatile(MATMILL_LOAD ".u16 %0, [%1], %2;" : "=h"(value) : "l"(address), "l"(policy));
  }
#undef MATMILL_LOAD
#else
  expect_aligned(address, sizeof(T));
  __builtin_memcpy(&value, address, sizeof(T));
#endif
  return value;
}

/// Pulls the line into L2. That reads no value, so it is right even while another kernel writes there.
MATMILL_DEVICE void prefetch_line([[maybe_unused]] const void* address) {
#if MATMILL_ARCH
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

}  // namespace matmill::kernels
