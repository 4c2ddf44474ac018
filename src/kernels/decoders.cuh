// Turning a slab of quantized weights into the tensor cores' A operand, in registers and in the activations' type.
//
// A decoder is built once per slab. decode(step, reg) gives register `reg` of the step'th 16 columns: row r for even
// reg and r + 8 for odd (see packed_layout.cuh). The instructions spent here bound the speed of short tiles.
#pragma once

#include "kernels/operands.cuh"
#include "kernels/pairs.cuh"
#include "kernels/simt.cuh"

namespace matmill::kernels {

constexpr int kStepsPerSlab = 8;

/// A thread's share of a packed slab: its codes, and the scales of its two rows.
template <Operands kOperands>
struct PackedShare {
  static constexpr int kScalesPerRow = kOperands.slab_layout().scales_per_row;
  static constexpr int kScaleWords = kScalesPerRow * kOperands.slab_layout().scale_size / 2;

  using Scales = Words<kScaleWords>;

  static constexpr int kCodeBytes = kOperands.slab_layout().code_bytes;
  static constexpr int kRunBytes = 128 * sizeof(Words<4>);

  Words<4> codes[kCodeBytes / kRunBytes];
  Scales scales;
  uint16_t zero_points[kScalesPerRow];  ///< a byte for each row

  /// Calls `load(part, its offset in the slab)` for all that one of the slab's 128 threads takes.
  template <class Load>
  MATMILL_DEVICE void read(uint32_t thread, Load load) {
    MATMILL_UNROLL
    for (int i = 0; i < kCodeBytes / kRunBytes; ++i) load(codes[i], i * kRunBytes + thread * sizeof(Words<4>));
    load(scales, kCodeBytes + thread / 4 * sizeof(Scales));
    if constexpr (kOperands.asymmetric) {
      constexpr int kStart = kOperands.slab_layout().zero_points_start();
      MATMILL_UNROLL
      for (int group = 0; group < kScalesPerRow; ++group)
        load(zero_points[group], kStart + 2 * (thread / 4 * kScalesPerRow + group));
    }
  }

  [[nodiscard]] MATMILL_DEVICE uint32_t code_word(int step) const { return codes[step / 4].word[step % 4]; }
  static MATMILL_DEVICE constexpr int group_of(int step) { return step * kScalesPerRow / kStepsPerSlab; }
};

/// A nibble in the mantissa of 2^mantissa_bits is an exact integer, and so is its distance from the zero point.
template <Operands kOperands, bool kScaled>
class Int4Decoder {
  using P = Pair<kOperands.x>;
  using Share = PackedShare<kOperands>;
  static constexpr uint32_t kUnitStep = P::power_of_two(P::kMantissaBits);

 public:
  MATMILL_DEVICE explicit Int4Decoder(const Share& share) : share_(share) {
    MATMILL_UNROLL
    for (int group = 0; group < Share::kScalesPerRow; ++group) {
      scales_[group] = P::template from<kOperands.scale>(share_.scales.word[group]);
      zeros_[group] = kUnitStep | 0x00080008U;
      if constexpr (kOperands.asymmetric) {
        const uint32_t both = share_.zero_points[group];
        zeros_[group] = mask_and_set(both | both << 8, 0x000F000FU, kUnitStep);
      }
    }
  }

  [[nodiscard]] MATMILL_DEVICE uint32_t decode(int step, int reg) const {
    const int group = Share::group_of(step);
    const uint32_t biased = mask_and_set(share_.code_word(step) >> 4 * reg, 0x000F000FU, kUnitStep);
    const uint32_t integers = P::subtract(biased, P::spread(zeros_[group], reg % 2));
    return kScaled ? P::multiply(integers, P::spread(scales_[group], reg % 2)) : integers;
  }

  /// What an unscaled decoder leaves out of row r or r + 8.
  [[nodiscard]] MATMILL_DEVICE float scale(int row, int step = 0) const {
    return decode_half<kOperands.scale>(share_.scales.word[Share::group_of(step)], row);
  }

 private:
  Share share_;
  uint32_t scales_[Share::kScalesPerRow];
  uint32_t zeros_[Share::kScalesPerRow];
};

/// E2M1 bits moved to the low end of a wider exponent give the value times a power of two, subnormals included.
template <Operands kOperands, bool kMayBranch>
class Fp4Decoder {
  using P = Pair<kOperands.x>;
  using Share = PackedShare<kOperands>;
  static constexpr bool kNv = kOperands.encoding == Encoding::nvfp4;
  /// MXFP4 scales can take that power of two, which saves a multiplication per pair; large ones then need a branch.
  static constexpr bool kFoldsPower = kMayBranch && !kNv && !P::kHalf;

 public:
  MATMILL_DEVICE explicit Fp4Decoder(const Share& share) : share_(share) {}

  [[nodiscard]] MATMILL_DEVICE uint32_t decode(int step, int reg) const {
    uint32_t codes = packed::e2m1_pair(share_.code_word(step), reg);
    if constexpr (P::kHalf) codes += 7 * (codes & 0x01C001C0U);  // three places up: the values times 2^-14
    if constexpr (!kNv && !kFoldsPower) codes = P::multiply(codes, P::power_of_two(P::kHalf ? 14 : 126));
    const uint32_t bytes = scale_bytes(step);
    return scaled(codes, kNv ? e4m3_scales(bytes, reg % 2) : e8m0_scales(bytes, reg % 2), step);
  }

  /// For a whole warp. Trained weights seldom have an MXFP4 scale of 2 or more.
  [[nodiscard]] MATMILL_DEVICE bool has_large_scale() const requires(kFoldsPower) {
    return ballot(((share_.scales.word[0] | share_.scales.word[1]) & 0x80808080U) != 0) != 0;
  }

  /// Multiplies a result of decode() by the 2^128 that e8m0_scales() leaves out of such a scale.
  [[nodiscard]] MATMILL_DEVICE uint32_t with_large_scale(uint32_t weights, int step, int reg) const {
    const uint32_t bytes = scale_bytes(step);
    const uint32_t root = (P::power_of_two(0) + moved(bytes, reg % 2, 6, 0x80)) | nans(bytes, reg % 2);
    return scaled(scaled(weights, root, step), root, step);
  }

 private:
  /// Those of two groups, in both of the thread's rows.
  [[nodiscard]] MATMILL_DEVICE uint32_t scale_bytes(int step) const {
    return share_.scales.word[Share::group_of(step) / 2];
  }

  static MATMILL_DEVICE uint32_t scaled(uint32_t pair, uint32_t two_groups, int step) {
    return P::multiply(pair, P::spread(two_groups, Share::group_of(step) % 2));
  }

  /// Bytes `row` and `row` + 2, at bit `position` of each half.
  static MATMILL_DEVICE uint32_t moved(uint32_t bytes, int row, int position, uint32_t mask) {
    return (row == 0 ? bytes << position : bytes >> (8 - position)) & 0x00010001U * (mask << position);
  }

  /// The scales times 2^118 (bf16) or 2^7 (f16), the most that fits; Operands::decode_deficit() makes up the rest.
  static MATMILL_DEVICE uint32_t e4m3_scales(uint32_t bytes, int row) {
    const uint32_t tiny = moved(bytes, row, P::kMantissaBits - 3, 0x7F);
    if constexpr (P::kHalf) return P::multiply(tiny, P::power_of_two(15));
    return P::multiply(P::multiply(tiny, P::power_of_two(120)), P::power_of_two(118));
  }

  /// All ones in a half whose E8M0 byte is 255.
  static MATMILL_DEVICE uint32_t nans(uint32_t bytes, int row) {
    return equal_halves(moved(bytes, row, 0, 0xFF), 0x00FF00FFU);
  }

  /// With kFoldsPower, the scales without their top bit, times 2^126.
  static MATMILL_DEVICE uint32_t e8m0_scales(uint32_t bytes, int row) {
    if constexpr (kFoldsPower) return moved(bytes, row, 7, 0x7F) + 0x00010001U * (126 << 7);
    const uint32_t powers = greater_halves(moved(bytes, row, 7, 0xFF), 0x00400040U);  // byte 0 is the subnormal 2^-127
    return P::template from<DType::bf16>(powers | nans(bytes, row));
  }

  Share share_;
};

/// Packed FP8 codes, each widened by the hardware's conversion, which keeps a NaN, and multiplied by its power of two.
template <Operands kOperands>
class Mxfp8Decoder {
  static constexpr int kGroups = kOperands.slab_layout().scales_per_row;

 public:
  MATMILL_DEVICE explicit Mxfp8Decoder(const PackedShare<kOperands>& share) : share_(share) {
    MATMILL_UNROLL
    for (int group = 0; group < kGroups; ++group)
      scales_[group] = e8m0_as_bf16(share.scales.word[group / 2], group % 2);
  }

  [[nodiscard]] MATMILL_DEVICE uint32_t decode(int step, int reg) const {
    using P = Pair<DType::bf16>;
    const int group = step / 2;
    const uint32_t codes = share_.codes[group].word[step % 2 * 2 + reg / 2];
    const uint32_t wide = widen_fp8<kOperands.w>(half_of(codes, reg % 2));
    const float low = decode_half<DType::f16>(wide, 0);
    const float high = decode_half<DType::f16>(wide, 1);
    if constexpr (kOperands.x == DType::f16) {  // which cannot hold every scale of weights that it can
      const float scale = decode_half<DType::bf16>(scales_[group], reg % 2);
      return encode_pair<DType::f16>(low * scale, high * scale);
    } else {
      return P::multiply(pick_bytes(float_bits(low), float_bits(high), 0x7632), P::spread(scales_[group], reg % 2));
    }
  }

 private:
  /// The low or high two bytes.
  static MATMILL_DEVICE uint32_t e8m0_as_bf16(uint32_t bytes, int half) {
    const uint32_t powers =
        greater_halves(pick_bytes(bytes, 0, half == 0 ? 0x4140 : 0x4342) << 7, 0x00400040U);  // 0 is 2^-127
    return Pair<DType::bf16>::multiply_add(powers, 0, powers);  // 255 reads as infinity, and becomes NaN here
  }

  PackedShare<kOperands> share_;
  uint32_t scales_[kGroups];  ///< of rows r and r + 8
};

/// Fills the A operand for some steps in a row. kPinned has them written here, before a wgmma_begin().
template <bool kPinned = true, int kSteps, class Decoder>
MATMILL_DEVICE void decode_steps(uint32_t (&weights)[kSteps][4], const Decoder& decoder, int first_step) {
  const auto fill = [&](auto value_of) {
    MATMILL_UNROLL
    for (int i = 0; i < 4 * kSteps; ++i) {
      uint32_t& pair = weights[i / 4][i % 4];
      pair = value_of(pair, first_step + i / 4, i % 4);
      if constexpr (kPinned) asm volatile("" : "+r"(pair)::"memory");
    }
  };
  fill([&](uint32_t& /*unset*/, int step, int reg) { return decoder.decode(step, reg); });
  if constexpr (requires { decoder.has_large_scale(); }) {
    if (__builtin_expect(decoder.has_large_scale(), false))
      fill([&](uint32_t pair, int step, int reg) { return decoder.with_large_scale(pair, step, reg); });
  }
}

/// The decoder for a tile of kTokens.
template <Operands kOperands, int kTokens>
MATMILL_DEVICE auto packed_decoder(const PackedShare<kOperands>& share) {
  if constexpr (is_integer(kOperands.encoding)) {
    return Int4Decoder<kOperands, !kOperands.scales_slab_sums(kTokens)>(share);
  } else if constexpr (is_fp8(kOperands.encoding)) {
    return Mxfp8Decoder<kOperands>(share);
  } else {
    static_assert(is_e2m1(kOperands.encoding));
    return Fp4Decoder<kOperands, kTokens != 192>(share);  // at that height alone, the branch costs 12%
  }
}

}  // namespace matmill::kernels
