// Eight neighbouring values of a row, the unit in which quantizers read. A kernel takes the chunk type as a
// parameter: DenseChunk moves aligned vectors, and AnyChunk takes any type, stride and ragged edge.
#pragma once

#include "kernels/quantize/recipe.cuh"
#include "kernels/simt.cuh"

namespace matmill {

constexpr int kChunk = 8;
constexpr int kRun = 16;  ///< the values of one Hadamard transform, or of one nvfp4 block

/// A place in the source and the target. Moving on from one costs less than finding another.
struct Cursor {
  int64_t source;
  int64_t target;
  int rows;  ///< that exist from here on, as far as a move can reach
  int cols;

  static MATMILL_HD Cursor at(const Recipe& recipe, int64_t batch, int64_t row, int64_t col) {
    constexpr int64_t kReach = 1 << 20;
    return {element_offset(recipe.source, batch, row, col), element_offset(recipe.target.values, batch, row, col),
            static_cast<int>(lesser(recipe.target.rows - row, kReach)),
            static_cast<int>(lesser(recipe.target.cols - col, kReach))};
  }

  [[nodiscard]] MATMILL_HD Cursor moved(const Recipe& recipe, int down, int right) const {
    return {source + element_offset(recipe.source, 0, down, right),
            target + element_offset(recipe.target.values, 0, down, right), rows - down, cols - right};
  }

  [[nodiscard]] MATMILL_HD bool exists() const { return rows > 0 && cols > 0; }
};

/// Missing values read as 0.
template <int kWidth>
MATMILL_HD void load_values(const View& source, Cursor at, float (&values)[kWidth]) {
  const auto load_as = [&](DType type) {
    MATMILL_UNROLL
    for (int i = 0; i < kWidth; ++i) {
      values[i] = i < at.cols ? load_float(source.data, type, at.source + i * source.col_stride) : 0.0F;
    }
  };
  switch (source.type) {
    case DType::bf16: return load_as(DType::bf16);
    case DType::f16: return load_as(DType::f16);
    case DType::f32:
    case DType::e4m3:
    case DType::e5m2:
    case DType::e2m1:
    case DType::u4:
    case DType::e8m0:
    case DType::u8:
    case DType::i32:
    case DType::i64: break;
  }
  load_as(DType::f32);
}

/// Multiplies by T[i][j] = sign[i] * (-1)^popcount(i & j) / 4 and rounds to `type`.
MATMILL_HD void rotate(float (&values)[kRun], DType type) {
  constexpr uint32_t kNegated = 0xD7E8;
  MATMILL_UNROLL
  for (int i = 0; i < kRun; ++i) values[i] = exact_mul(values[i], (kNegated >> i & 1U) != 0 ? -0.25F : 0.25F);
  MATMILL_UNROLL
  for (int stage = 0; stage < 4; ++stage) {
    MATMILL_UNROLL
    for (int i = 0; i < kRun; ++i) {
      const int partner = i | 1 << stage;
      if (partner == i) continue;
      const float sum = exact_add(values[i], values[partner]);
      values[partner] = exact_add(values[i], -values[partner]);
      values[i] = sum;
    }
  }
  MATMILL_UNROLL
  for (float& value : values) value = round_to(type, value);
}

template <int kWidth>
MATMILL_HD uint32_t amax_bits_of(const float (&values)[kWidth]) {
  uint32_t amax = 0;
  MATMILL_UNROLL
  for (const float value : values) amax = greater(amax, magnitude_bits(value));
  return amax;
}

/// Writes those elements of little-endian words of FP8 or 4-bit codes that exist. An odd 4-bit row ends with code 0.
template <int kWords>
MATMILL_HD void store_codes_bytewise(const View& view, Cursor at, kernels::Words<kWords> codes) {
  const bool nibbles = bits_of(view.type) == 4;
  uint8_t* first = static_cast<uint8_t*>(view.data) + (nibbles ? at.target >> 1 : at.target);
  MATMILL_UNROLL
  for (int i = 0; i < 4 * kWords; ++i) {
    const int left = at.cols - (nibbles ? 2 * i : i);
    const uint32_t mask = nibbles && left == 1 ? 0xFU : 0xFFU;
    if (left > 0) first[i * view.col_stride] = static_cast<uint8_t>(codes.word[i / 4] >> i % 4 * 8 & mask);
  }
}

struct AnyChunk {
  static constexpr int kWidth = kChunk;
  static constexpr int kInFlight = 1;  ///< chunks that a thread loads before it uses the first
  float values[kChunk];

  static MATMILL_HD AnyChunk load(const View& source, Cursor at) {
    AnyChunk chunk;
    load_values(source, at, chunk.values);
    return chunk;
  }

  template <int kWords>
  static MATMILL_HD void store(const View& target, Cursor at, kernels::Words<kWords> codes) {
    store_codes_bytewise(target, at, codes);
  }

  MATMILL_HD float operator[](int i) const { return values[i]; }
  [[nodiscard]] MATMILL_HD uint32_t amax_bits() const { return amax_bits_of(values); }
};

/// For measuring only: a whole run after the Hadamard transform.
struct RotatedChunk {
  static constexpr int kWidth = kRun;
  static constexpr int kInFlight = 1;
  uint32_t amax;

  static MATMILL_HD RotatedChunk load(const View& source, Cursor at) {
    float run[kRun];
    load_values(source, at, run);
    rotate(run, source.type);
    return {amax_bits_of(run)};
  }

  [[nodiscard]] MATMILL_HD uint32_t amax_bits() const { return amax; }
};

/// In each half, a code of the larger magnitude, or NaN; its sign bit means nothing.
template <DType kType>
MATMILL_DEVICE uint32_t larger_halves(uint32_t a, uint32_t b) {
#if MATMILL_ARCH >= 860
  uint32_t pair;
  if constexpr (kType == DType::bf16) asm("max.NaN.xorsign.abs.bf16x2 %0, %1, %2;" : "=r"(pair) : "r"(a), "r"(b));
  if constexpr (kType == DType::f16) asm("max.NaN.xorsign.abs.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(a), "r"(b));
  return pair;
#else
  return greater(a & 0x7FFFU, b & 0x7FFFU) | greater(a & 0x7FFF0000U, b & 0x7FFF0000U);
#endif
}

template <DType kType>
MATMILL_DEVICE uint32_t amax_bits_of_pair(uint32_t pair) {
  return magnitude_bits(decode_half<kType>(larger_halves<kType>(pair, pair << 16), 1));
}

/// Needs whole chunks, column strides of 1, and rows aligned to a chunk in the source and the target.
template <DType kType>
struct DenseChunk {
  static constexpr int kWidth = kChunk;
  static constexpr int kInFlight = 4;
  kernels::Words<4> pairs;

  static MATMILL_DEVICE DenseChunk load(const View& source, Cursor at) {
    return {kernels::load_words<4>(static_cast<const uint16_t*>(source.data) + at.source)};
  }

  template <int kWords>
  static MATMILL_DEVICE void store(const View& target, Cursor at, kernels::Words<kWords> codes) {
    kernels::store_words(static_cast<uint8_t*>(target.data) + (kWords == 1 ? at.target >> 1 : at.target), codes);
  }

  MATMILL_DEVICE float operator[](int i) const { return decode_half<kType>(pairs.word[i / 2], i % 2); }

  [[nodiscard]] MATMILL_DEVICE uint32_t largest_pair() const {
    return larger_halves<kType>(larger_halves<kType>(pairs.word[0], pairs.word[1]),
                                larger_halves<kType>(pairs.word[2], pairs.word[3]));
  }
  [[nodiscard]] MATMILL_DEVICE uint32_t amax_bits() const { return amax_bits_of_pair<kType>(largest_pair()); }
};

/// Zeros outside the tensor.
template <class Chunk>
MATMILL_HD Chunk load_or_zeros(const Recipe& recipe, Cursor at) {
  return at.exists() ? Chunk::load(recipe.source, at) : Chunk{};
}

}  // namespace matmill
