// Questions about a training pass of a layer.
#pragma once

#include <array>
#include <string_view>

#include "core/parts.hpp"
#include "core/problem.hpp"
#include "matmill/training.hpp"

namespace matmill {

void validate(const MoePassProblem& problem);
void require_data(const MoePassProblem& problem);

/// Without tokens, a backward pass still has the weights' gradients to zero.
template <class P>
bool has_no_work(const P& problem) {
  return is_empty(problem.out);
}
inline bool has_no_work(const MoePassProblem& /*problem*/) { return false; }

/// Whether the products follow the recipe for training in FP8.
inline bool trains_in_fp8(const MoeProblem& layer) {
  return layer.w_gate_up.encoding == Encoding::fp8_block && layer.quantize_activations;
}

inline Tensor plain_tensor(const View& values, Extents extents) {
  Tensor tensor = describe({}, extents.batches, extents.rows, extents.cols);
  tensor.values = values;
  return tensor;
}

inline Tensor kept_tensor(const MoePassProblem& problem) {
  return plain_tensor(problem.kept, {1, problem.x.rows * problem.top_k, problem.w_gate_up.rows});
}

struct GradientPart {
  View MoeGradients::*view;
  std::string_view name;
  Extents extents;
};

/// In the order of MoeGradients.
std::array<GradientPart, 6> gradient_parts(const MoeProblem& layer);

}  // namespace matmill
