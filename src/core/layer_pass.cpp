#include "core/layer_pass.hpp"

#include <limits>
#include <vector>

#include "core/overlap.hpp"
#include "core/text.hpp"

namespace matmill {
namespace {

struct Written {
  std::string_view role;
  Tensor tensor;
};

std::vector<Written> written_by(const MoePassProblem& problem) {
  if (problem.pass == Pass::forward) return {{"out", problem.out}, {"kept", kept_tensor(problem)}};
  std::vector<Written> written;
  for (const auto& [member, role, extents] : gradient_parts(problem)) {
    const View& view = problem.gradients.*member;
    if (view.data != nullptr) written.push_back({role, plain_tensor(view, extents)});
  }
  return written;
}

}  // namespace

std::array<GradientPart, 6> gradient_parts(const MoeProblem& layer) {
  const Tensor& up = layer.w_gate_up;
  const Tensor& down = layer.w_down;
  return {{{&MoeGradients::x, "gradients.x", extents_of(layer.x)},
           {&MoeGradients::topk_weights, "gradients.topk_weights", {1, layer.x.rows, layer.top_k}},
           {&MoeGradients::w_gate_up, "gradients.w_gate_up", extents_of(up)},
           {&MoeGradients::w_down, "gradients.w_down", extents_of(down)},
           {&MoeGradients::gate_up_bias, "gradients.gate_up_bias", {up.batches, 1, up.rows}},
           {&MoeGradients::down_bias, "gradients.down_bias", {down.batches, 1, down.rows}}}};
}

void validate(const MoePassProblem& problem) {
  validate(static_cast<const MoeProblem&>(problem));
  require(is_between(problem.pass, Pass::forward, Pass::backward), "the pass is {}, which names none",
          static_cast<int>(problem.pass));
  const int64_t experts = problem.w_gate_up.batches;
  require(experts > 0, "w_gate_up has no experts; training needs at least one");
  require(problem.x.rows * problem.top_k + experts * kAlignedRows <= std::numeric_limits<int32_t>::max(),
          "{} tokens choose {} of {} experts; with 128 more for each expert, the choices must be below 2^31",
          problem.x.rows, problem.top_k, experts);
  if (problem.gate_up_order != nullptr || problem.down_order != nullptr) {
    fail(ErrorCode::unsupported, "the weights are in act-order, which has no gradient; requantize them without it");
  }
  const DType type = problem.x.values.type;
  require(problem.kept.type == type, "kept has type {}; it must have x's, {}", name(problem.kept.type), name(type));
  require(problem.pass == Pass::forward || problem.out.values.type == type,
          "out, the output's gradient, has type {}; it must have x's, {}", name(problem.out.values.type), name(type));
  validate(kept_tensor(problem), "kept");
  for (const auto& [role, tensor] : written_by(problem)) {
    validate(tensor, role);
    validate_writable(tensor, role);
  }
}

void require_data(const MoePassProblem& problem) {
  require_arrays(problem);
  require_data(kept_tensor(problem), "kept");
  const std::vector<Written> written = written_by(problem);
  for (auto each = written.begin(); each != written.end(); ++each) {
    const Output output(each->tensor, each->role);
    require_apart_from_inputs(output, problem);
    for (auto other = written.begin(); other != each; ++other) output.require_apart(other->tensor, other->role);
    if (problem.pass == Pass::forward) continue;
    output.require_apart(problem.out, "out");
    output.require_apart(kept_tensor(problem), "kept");
  }
}

}  // namespace matmill
