// What a quantizer is asked to do, in the form that the CPU code and the kernels share.
#pragma once

#include "kernels/elements.cuh"
#include "kernels/fp8_scaling.cuh"

namespace matmill {

/// matmill::ScaleRule, which device code cannot include, with the same values.
enum class Rule : int32_t { automatic, static_6, static_4, mse, mae, abs_max, ocp_floor, ue8m0, deepgemm_2025 };

constexpr float kLargestFloat = 0x1.FFFFFEp127F;

MATMILL_HD constexpr bool is_four_over_six(Rule rule) {
  return contains(kSetOf<Rule::mse, Rule::mae, Rule::abs_max>, rule);
}

/// Floats whose largest magnitude is a batch's amax: one from the caller, or one from each block of a measuring pass.
struct AmaxParts {
  float* data;  ///< [batches, count]
  int32_t count;

  [[nodiscard]] MATMILL_HD uint32_t bits(int64_t batch, int part) const {
    return magnitude_bits(data[batch * count + part]);
  }
};

struct Recipe {
  View source;  ///< of the target's shape
  Tensor target;
  Rule rule;  ///< never automatic for nvfp4 and mxfp4
  bool stochastic;
  bool unbiased;
  bool hadamard;
  bool square_blocks;
  uint64_t seed;
  AmaxParts amax;
};

/// The state of matmill::DelayedScaling.
struct DelayedState {
  float* scale;
  float* history;
  int32_t history_length;
  int32_t margin;
  bool most_recent;
};

}  // namespace matmill
