// From the public options to what the quantizers take.
#pragma once

#include <utility>

#include "kernels/quantize/recipe.cuh"
#include "matmill/quantize.hpp"

namespace matmill::quantizing::cpu {

static_assert(static_cast<int>(Rule::search) == static_cast<int>(ScaleRule::search));

/// The rules that an encoding takes beside `automatic`, and the one that `automatic` stands for.
struct RuleChoice {
  uint32_t offered = 0;
  Rule usual = Rule::automatic;
};

constexpr RuleChoice rule_choice(Encoding encoding) {
  using enum Rule;
  switch (encoding) {
    case Encoding::fp8_row:
    case Encoding::fp8_group:
    case Encoding::fp8_block: return {kSetOf<ue8m0, deepgemm_2025>};
    case Encoding::nvfp4: return {kSetOf<static_6, static_4, mse, mae, abs_max, search>, mse};
    case Encoding::mxfp4: return {kSetOf<static_6, static_4, ocp_floor, search>, static_6};
    case Encoding::mxfp8: return {kSetOf<static_6, static_4, ocp_floor>, static_6};
    case Encoding::int4: return {kSetOf<search>};
    case Encoding::plain:
    case Encoding::fp8_tensor: break;
  }
  return {};
}

inline Rule rule_for(Encoding encoding, ScaleRule rule) {
  return rule == ScaleRule::automatic ? rule_choice(encoding).usual : static_cast<Rule>(rule);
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
          .amax = {const_cast<float*>(options.amax), 1},
          .importance = {options.importance, options.importance_per_batch ? target.cols : 0},
          .least_amax = options.least_amax};
}

inline Recipe transposed_recipe(Recipe recipe, const Tensor& transposed_target) {
  std::swap(recipe.source.row_stride, recipe.source.col_stride);
  recipe.target = transposed_target;
  return recipe;
}

inline DelayedState delayed_state(const DelayedScaling& delayed) {
  return {delayed.scale, delayed.amax_history, delayed.history_length, delayed.margin, delayed.most_recent};
}

}  // namespace matmill::quantizing::cpu
