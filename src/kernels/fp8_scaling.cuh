// The default recipe for FP8 rows, groups and blocks, which the quantizer and the epilogues share.
#pragma once

#include "kernels/codecs.cuh"

namespace matmill {

constexpr int kFp8GroupCols = 128;
constexpr float kLeastFp8Amax = 1e-4F;

/// The CPU and the GPU give NaN different bits, so a scale goes through here before it is stored.
MATMILL_HD float with_canonical_nan(float value) { return is_nan(value) ? bits_float(kNanBits) : value; }

MATMILL_HD float largest_fp8(DType type) { return type == DType::e4m3 ? 448.0F : 57344.0F; }

struct Fp8Scaling {
  float scale;       ///< decodes
  float multiplier;  ///< encodes: a value's code is that of exact_mul(value, multiplier)
};

/// `amax_bits` is the greatest magnitude_bits() of the values that share the scale.
MATMILL_HD float floored_amax(uint32_t amax_bits, float least) {
  return bits_float(greater(amax_bits, float_bits(least)));
}

MATMILL_HD Fp8Scaling default_fp8_scaling(uint32_t amax_bits, DType type = DType::e4m3,
                                          float least_amax = kLeastFp8Amax) {
  const float scale = exact_div(floored_amax(amax_bits, least_amax), largest_fp8(type));
  return {scale, exact_reciprocal(scale)};
}

}  // namespace matmill
