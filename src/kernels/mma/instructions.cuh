// The instructions of the mma kernels, each wrapped once. The host imitates them, so the tests' emulator runs those.
#pragma once

#include "kernels/operands.cuh"
#include "kernels/simt.cuh"

namespace matmill::kernels {

/// A warp's product of 16 rows by 16 columns of weights with 8 tokens. With r = lane / 4 and c = lane % 4 * 2,
///   weights[i] holds columns c + i / 2 * 8 and the next of row r + i % 2 * 8,
///   `low` and `high` hold columns c and c + 8, each with the next, of token r,
///   sums[i] belongs to row r + i / 2 * 8 and token c + i % 2.
template <DType kType>
MATMILL_DEVICE void add_product(float (&sums)[4], const uint32_t (&weights)[4], uint32_t low, uint32_t high) {
#if MATMILL_ARCH
#define MATMILL_MMA(type)                                                    \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]), "r"(low), "r"(high))
  if constexpr (kType == DType::bf16) {
    MATMILL_MMA("bf16");
  } else {
    MATMILL_MMA("f16");
  }
#undef MATMILL_MMA
#else
  const int lane = lane_index();
  const auto at = [](const auto& lanes, int first, int column) {
    return decode_half<kType>(lanes[first + column / 2], column % 2);
  };
  for (int half = 0; half < 2; ++half) {
    const auto tokens = words_of_warp(half == 0 ? low : high);
    for (int row = 0; row < 2; ++row) {
      const auto rows = words_of_warp(weights[2 * half + row]);
      for (int i = 0; i < 16; ++i)
        sums[2 * row + i / 8] += at(rows.word, lane / 4 * 4, i % 8) * at(tokens.word, lane % 4 * 8 + i / 8 * 4, i % 8);
    }
  }
#endif
}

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
