// What a quantizer is asked to do, in the form that the CPU code and the kernels share.
#pragma once

#include "kernels/elements.cuh"
#include "kernels/fp8_scaling.cuh"

namespace matmill {

/// matmill::ScaleRule, which device code cannot include, with the same values.
enum class Rule : int32_t { automatic, static_6, static_4, mse, mae, abs_max, ocp_floor, ue8m0, deepgemm_2025, search };

constexpr float kLargestFloat = 0x1.FFFFFEp127F;

MATMILL_HD constexpr bool is_four_over_six(Rule rule) {
  return contains(kSetOf<Rule::mse, Rule::mae, Rule::abs_max>, rule);
}

/// An E8M0 scale, and the multiplier that encodes with it.
struct Microscale {
  uint8_t code;
  float multiplier;  ///< 0 for a block that is not finite, or too small for its rule
};

/// The scale of a block of an OCP format whose largest code is worth `largest`.
MATMILL_HD Microscale microscale(Rule rule, uint32_t amax_bits, float largest) {
  if (amax_bits >= kInfinityBits) return {0xFF, 0.0F};
  const uint32_t top_exponent = (float_bits(largest) >> 23) - 127;
  const float top = rule == Rule::static_4 ? power_of_two(static_cast<int>(top_exponent)) : largest;
  const bool floors = rule == Rule::ocp_floor;
  const uint8_t code = floors ? static_cast<uint8_t>(greater(amax_bits >> 23, top_exponent) - top_exponent)
                              : encode_e8m0(exact_div(bits_float(amax_bits), top));
  return {code, code == 0 && !floors ? 0.0F : decode_e8m0(static_cast<uint8_t>(254 - code))};
}

/// Floats whose largest magnitude is a batch's amax: one from the caller, or one from each block of a measuring pass.
struct AmaxParts {
  float* data;  ///< [batches, count]
  int32_t count;

  [[nodiscard]] MATMILL_HD uint32_t bits(int64_t batch, int part) const {
    return magnitude_bits(data[batch * count + part]);
  }
};

/// The weight of each column's squared error.
struct Importance {
  const float* data;  ///< null if all count alike
  int64_t batch_stride;

  [[nodiscard]] MATMILL_HD const float* from(int64_t batch, int64_t col) const {
    return data == nullptr ? nullptr : data + batch * batch_stride + col;
  }
};

struct Recipe {
  View source;  ///< of the target's shape
  Tensor target;
  Rule rule;  ///< never automatic for nvfp4, mxfp4 and mxfp8
  bool stochastic;
  bool unbiased;
  bool hadamard;
  bool square_blocks;
  uint64_t seed;
  AmaxParts amax;
  Importance importance;
  float least_amax;
};

/// The state of matmill::DelayedScaling.
struct DelayedState {
  float* scale;
  float* history;
  int32_t history_length;
  int32_t margin;
  bool most_recent;

  /// Whether a batch is cast by a scale from earlier steps. Until one has had an amax, the scale is 0 or 1.
  [[nodiscard]] MATMILL_HD bool has_scale(int64_t batch) const {
    return scale != nullptr && scale[batch] != 0 && (scale[batch] != 1 || history[batch * history_length] != 0);
  }
};

}  // namespace matmill
