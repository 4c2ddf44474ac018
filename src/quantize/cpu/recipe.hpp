// From the public options to what the quantizers take.
#pragma once

#include "kernels/quantize/recipe.cuh"
#include "matmill/quantize.hpp"

namespace matmill::quantizing::cpu {

static_assert(static_cast<int>(Rule::deepgemm_2025) == static_cast<int>(ScaleRule::deepgemm_2025));

inline Rule rule_for(Encoding encoding, ScaleRule rule) {
  if (rule == ScaleRule::automatic && encoding == Encoding::nvfp4) return Rule::mse;
  if (rule == ScaleRule::automatic && encoding == Encoding::mxfp4) return Rule::static_6;
  return static_cast<Rule>(rule);
}

inline bool has_tensor_amax(Encoding encoding) {
  return encoding == Encoding::nvfp4 || encoding == Encoding::fp8_tensor;
}

/// Its amax parts are the caller's amax, or null.
inline Recipe recipe_for(const Tensor& source, const Tensor& target, const QuantizeOptions& options) {
  return {.source = options.transpose ? transposed(source).values : source.values,
          .target = target,
          .rule = rule_for(target.encoding, options.scale_rule),
          .stochastic = options.rounding != Rounding::nearest,
          .unbiased = options.rounding == Rounding::stochastic_unbiased,
          .hadamard = options.hadamard,
          .square_blocks = options.square_blocks,
          .seed = options.seed,
          .amax = {const_cast<float*>(options.amax), 1}};
}

inline DelayedState delayed_state(const DelayedScaling& delayed) {
  return {delayed.scale, delayed.amax_history, delayed.history_length, delayed.margin, delayed.most_recent};
}

}  // namespace matmill::quantizing::cpu
