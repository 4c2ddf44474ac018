// The fast layout of 4-bit and MXFP8 weights.
//
// A weight is cut into slabs of 64 rows by 128 columns, stored as [batch][row block][column block], so any tile is a
// few contiguous copies. A slab holds its codes in the order in which wgmma takes its A operand from
// registers, then its scales, then its zero points. Padding has code 0 and scale byte 0.
//
// Thread t of a warpgroup feeds rows r = t / 32 * 16 + t % 32 / 4 and r + 8. For each step of 16 columns it needs
// four registers of two neighbouring columns, which one 32-bit word holds: a register's even column in the word's
// low half, its odd column in the high half. FP8 codes take two words, and simply follow each other.
#pragma once

#include "kernels/formats.cuh"

namespace matmill::packed {

constexpr int kSlabRows = 64;
constexpr int kSlabCols = 128;
constexpr int kCodeBytes = kSlabRows * kSlabCols / 2;  ///< of 4-bit codes

struct SlabLayout {
  int scales_per_row;  ///< an int4 scale that covers a whole row is repeated in each slab
  int scale_size;      ///< bytes
  bool zero_points;    ///< one byte each
  int code_bytes = kCodeBytes;

  [[nodiscard]] MATMILL_HD constexpr int zero_points_start() const {
    return code_bytes + kSlabRows * scales_per_row * scale_size;
  }
  [[nodiscard]] MATMILL_HD constexpr int bytes() const {
    return zero_points_start() + (zero_points ? kSlabRows * scales_per_row : 0);
  }
  /// The index of a scale or zero point among the slab's: those of rows r and r + 8 alternate.
  [[nodiscard]] MATMILL_HD constexpr int scale_index(int row, int col) const {
    const int row_pair = row / 16 * 8 + row % 8;
    return (row_pair * scales_per_row + col * scales_per_row / kSlabCols) * 2 + row / 8 % 2;
  }
};

MATMILL_HD constexpr SlabLayout slab_layout(Encoding encoding, int group_size, bool asymmetric) {
  const int fixed =
      look_up(encoding, [](EncodingTraits row) { return row.packs && !row.grouped ? kSlabCols / row.block.cols : 0; });
  if (fixed != 0) return {fixed, 1, false, is_fp8(encoding) ? 2 * kCodeBytes : kCodeBytes};
  return {group_size == 0 ? 1 : kSlabCols / group_size, 2, asymmetric};
}

MATMILL_HD constexpr SlabLayout slab_layout(const Tensor& weight) {
  return slab_layout(weight.encoding, weight.group_size, weight.asymmetric);
}

/// Bytes from values.data to the slab that holds an element.
MATMILL_HD constexpr int64_t slab_offset(const Tensor& weight, int64_t batch, int64_t row, int64_t col) {
  const int64_t row_block = batch * ceil_div(weight.rows, kSlabRows) + row / kSlabRows;
  return (row_block * ceil_div(weight.cols, kSlabCols) + col / kSlabCols) * slab_layout(weight).bytes();
}

MATMILL_HD constexpr int64_t total_bytes(const Tensor& weight) { return slab_offset(weight, weight.batches, 0, 0); }

/// Where a slab keeps the 4-bit code of (row, col).
struct CodePlace {
  int word;  ///< a thread's words for four steps lie together, so that it reads them with one 16-byte load
  int reg;   ///< 0 to 3
  int half;  ///< 0 or 1
};

MATMILL_HD constexpr CodePlace code_place(int row, int col) {
  const int thread = row / 16 * 32 + row % 8 * 4 + col % 8 / 2;
  const int step = col / 16;
  return {(step / 4 * 128 + thread) * 4 + step % 4, col / 8 % 2 * 2 + row / 8 % 2, col % 2};
}

/// The byte of a slab that holds an FP8 code. A thread's 16 for two steps, which share its scales, lie together.
MATMILL_HD constexpr int fp8_place(int row, int col) {
  const CodePlace place = code_place(row, col % 16);
  return col / 32 * kSlabRows * 32 + place.word * 4 + col / 16 % 2 * 8 + place.reg * 2 + place.half;
}

/// The bit of its word that holds bit `bit` of a code. int4 codes are plain nibbles.
///
/// An E2M1 sign lies nine bits above its magnitude, round the word's end, so that a rotation and a mask leave both
/// where a bf16 has them. Four such patterns cannot fill 16 bits, so one bit of register 3 lies apart. The magnitudes
/// of one row's two registers lie a nibble apart within a byte, which suits the lookups of fp8_decoders.cuh.
MATMILL_HD constexpr int code_bit(Encoding encoding, CodePlace place, int bit) {
  const int half = 16 * place.half;
  if (is_integer(encoding)) return half + place.reg * 4 + bit;
  if (place.reg == 3 && bit == 2) return half;
  const int magnitude = (place.reg % 2 == 0 ? 8 : 2) + place.reg / 2 * 4;
  return (half + magnitude + (bit == 3 ? 9 : bit)) % 32;
}

/// A code's share of its word.
MATMILL_HD constexpr uint32_t deposit_code(Encoding encoding, CodePlace place, uint32_t code) {
  uint32_t word = 0;
  for (int bit = 0; bit < 4; ++bit) word |= (code >> bit & 1U) << code_bit(encoding, place, bit);
  return word;
}

MATMILL_HD constexpr uint32_t extract_code(Encoding encoding, CodePlace place, uint32_t word) {
  uint32_t code = 0;
  for (int bit = 0; bit < 4; ++bit) code |= (word >> code_bit(encoding, place, bit) & 1U) << bit;
  return code;
}

/// Register `reg` of a word of E2M1 codes, as two bf16 that equal the codes' values times 2^-126.
MATMILL_HD constexpr uint32_t e2m1_pair(uint32_t word, int reg) {
  if (reg == 3) return (word & 0x80C080C0U) | (word << 8 & 0x01000100U);
  const int down = 2 + 2 * reg;
  return (reg == 1 ? word << 4 : word >> down | word << (32 - down)) & 0x81C081C0U;
}

}  // namespace matmill::packed
