// Turning a slab of 4-bit weights into the FP8 tensor cores' A operand, exactly.
//
// A step is 32 columns, and so two words of the packed layout. Each word becomes a register for row r and one for row
// r + 8, whose bytes are the thread's columns c, c + 8, c + 1 and c + 9 of 16. The tokens are interleaved to match:
// see quantize/interleave.cuh.
#pragma once

#include "kernels/pairs.cuh"
#include "kernels/simt.cuh"

namespace matmill::kernels {

using Fp8Step = uint32_t[4];

constexpr uint32_t kEachByte = 0x01010101U;
constexpr uint32_t kByteSigns = 0x80 * kEachByte;

/// A code's distance from its zero point is its own E4M3 byte, times 2^-9. That leaves the scale for the sums.
struct Int4AsFp8 {
  /// `zero_points` has a byte for each row.
  template <bool kAsymmetric>
  static MATMILL_DEVICE void decode(Fp8Step& step, Words<2> words, uint32_t zero_points) {
    constexpr uint32_t kNibbles = 0x0F * kEachByte;
    MATMILL_UNROLL
    for (int reg = 0; reg < 4; ++reg) {
      const int row = reg % 2;
      const uint32_t word = words.word[reg / 2];
      const uint32_t codes = word >> 4 * row & kNibbles;
      const uint32_t zeros = kAsymmetric ? pick_bytes(zero_points & kNibbles, 0, 0x1111 * row) : 8 * kEachByte;
      const uint32_t is_below = kAsymmetric ? zeros + 0x7F * kEachByte - codes : ~(word << 4 * (1 - row));
      step[reg] = byte_distances(codes, zeros) | (is_below & kByteSigns);
    }
  }
};

/// Magnitudes are looked up in a table of E5M2 bytes, whose exponents take in how far the group's scale lies below a
/// ceiling. That is left for the sums.
class Mxfp4AsFp8 {
 public:
  /// The most binades that E5M2's normal numbers have to spare.
  static constexpr uint32_t kWidestGap = 26;
  /// With this gap, codes keep their own values.
  static constexpr uint32_t kNeutralGap = 13;

  Mxfp4AsFp8() = default;

  /// With a fixed ceiling of 2^6, which suits trained weights. In `scales`, the bytes of rows r and r + 8 alternate.
  static MATMILL_DEVICE Mxfp4AsFp8 usual(Words<2> scales) { return {133 * kEachByte, scales}; }

  /// With each row's greatest scale as its ceiling.
  static MATMILL_DEVICE Mxfp4AsFp8 fitted(Words<2> scales) {
    const auto [first, second] = scales.word;
    const uint32_t of_rows[2] = {greater_halves(first << 8, second << 8), greater_halves(first, second)};
    const uint32_t both =
        greater_halves(pick_bytes(of_rows[0], of_rows[1], 0x5511), pick_bytes(of_rows[0], of_rows[1], 0x7733));
    return {pick_bytes(greater_halves(both, kEachByte), 0, 0x2020), scales};  // the byte 0 is no float's exponent
  }

  /// Whether a scale lies above usual()'s ceiling, or too far below.
  [[nodiscard]] MATMILL_DEVICE bool misses_a_scale() const {
    constexpr uint32_t kSpare = (31 - kWidestGap) * kEachByte;
    const auto [first, second] = gaps_.word;
    return ((first | second | (first + kSpare) | (second + kSpare)) & 0xE0 * kEachByte) != 0;
  }

  /// Whether fitted() would decode anything but the weights. Codes of zero, as in padding, are right with any gap.
  [[nodiscard]] MATMILL_DEVICE bool is_too_wide(Words<2> words, int index) const {
    return (words.word[0] | words.word[1]) != 0 && greater(gap(index, 0), gap(index, 1)) > kWidestGap;
  }

  /// What decode() leaves out of row r or r + 8.
  [[nodiscard]] MATMILL_DEVICE float scale(int row) const {
    const float power = bits_float((row == 0 ? ceilings_ << 23 : ceilings_ >> 1) & kInfinityBits);
    return exact_fma(power, power_of_two(-int{kNeutralGap}), exact_mul(power, 0));  // the byte 255 is NaN
  }

  MATMILL_DEVICE void decode(Fp8Step& step, Words<2> words, int index) const {
    decode(step, words, {gap(index, 0), gap(index, 1)});
  }

  /// See packed::code_bit() for where the bits lie.
  static MATMILL_DEVICE void decode(Fp8Step& step, Words<2> words, const uint32_t (&gaps)[2]) {
    const uint32_t low = pick_bytes(words.word[0], words.word[1], 0x6420);
    const uint32_t high = pick_bytes(words.word[0], words.word[1], 0x7531);
    const uint32_t magnitudes[2] = {high & 0x77 * kEachByte,
                                    mask_and_set(low >> 2, 0x37 * kEachByte, low << 6 & 0x40 * kEachByte)};
    const uint32_t signs[2][2] = {{low << 6, low << 2}, {high << 4, high}};
    MATMILL_UNROLL
    for (int reg = 0; reg < 4; ++reg) {
      const int row = reg % 2;
      const uint32_t large = 0x7A787674U - gaps[row] * (4 * kEachByte);       // 2, 3, 4 and 6, times 2^13
      const uint32_t small = 0x72706C00U - gaps[row] * (4 * kEachByte << 8);  // 0, 0.5, 1 and 1.5
      const uint32_t sign_bytes = (row == 0 ? 0x4051 : 0x5140) + reg / 2 * 0x2222;
      step[reg] = mask_and_set(pick_bytes(signs[row][0], signs[row][1], sign_bytes), kByteSigns,
                               look_up_bytes(small, large, magnitudes[row] >> reg / 2 * 16));
    }
  }

 private:
  MATMILL_DEVICE Mxfp4AsFp8(uint32_t ceilings, Words<2> scales)
      : ceilings_(ceilings), gaps_{{ceilings - scales.word[0], ceilings - scales.word[1]}} {}

  [[nodiscard]] MATMILL_DEVICE uint32_t gap(int index, int row) const {
    return pick_bytes(index < 2 ? gaps_.word[0] : gaps_.word[1], 0, 0x4440 + index % 2 * 2 + row);
  }

  uint32_t ceilings_;
  Words<2> gaps_;
};

}  // namespace matmill::kernels
