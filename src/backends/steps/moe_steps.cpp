#include "backends/steps/moe_steps.hpp"

#include <algorithm>
#include <array>
#include <numeric>

#include "backends/steps/moe_step_params.hpp"
#include "backends/steps/plain_kernel.hpp"

namespace matmill {
namespace {

using kernels::Choices;
using kernels::CombineParams;
using kernels::RouteParams;

// Every variant of a kernel has the same parameters and block size, so one stands for all.
using RouteKernel = PlainKernel<kernels::Route<int32_t, true>>;
using CombineKernel = PlainKernel<kernels::Combine<DType::bf16, true>>;

const RouteKernel& route_kernel(const Choices& choices) {
  constexpr const char* kHeader = "kernels/moe/route.cuh";
  static const std::array<RouteKernel, 4> variants = {{{kHeader, "Route<int32_t, false>"},
                                                       {kHeader, "Route<int32_t, true>"},
                                                       {kHeader, "Route<int64_t, false>"},
                                                       {kHeader, "Route<int64_t, true>"}}};
  return variants[(choices.ids.type == DType::i64 ? 2 : 0) + (choices.is_dense() ? 1 : 0)];
}

const CombineKernel& combine_kernel(DType type, bool vectors) {
  constexpr const char* kHeader = "kernels/moe/combine.cuh";
  static const std::array<CombineKernel, 4> variants = {{{kHeader, "Combine<DType::bf16, false>"},
                                                         {kHeader, "Combine<DType::bf16, true>"},
                                                         {kHeader, "Combine<DType::f16, false>"},
                                                         {kHeader, "Combine<DType::f16, true>"}}};
  return variants[(type == DType::f16 ? 2 : 0) + (vectors ? 1 : 0)];
}

void combine_on_cpu(const CombineParams& p, DType type) {
  std::vector<float> sums(p.out.cols);
  for (int64_t token = 0; token < p.out.rows; ++token) {
    std::ranges::fill(sums, 0.0F);
    for (int choice = 0; choice < p.top_k; ++choice) {
      const int64_t slot = p.slot_of_pair[token * p.top_k + choice];
      if (slot < 0) continue;
      const float weight = p.weights.data == nullptr ? 1.0F : load_float(p.weights, 0, token, choice);
      for (int64_t col = 0; col < p.out.cols; ++col) {
        sums[col] = exact_fma(weight, load_float(p.expert_out, type, slot * p.out.cols + col), sums[col]);
      }
    }
    for (int64_t col = 0; col < p.out.cols; ++col) store_float(p.out.values, 0, token, col, sums[col]);
  }
}

}  // namespace

void route_on_cpu(const RouteParams& p) {
  const Choices& choices = p.choices;
  std::fill_n(p.offsets, choices.experts + 1, 0);
  for (uint32_t pair = 0; pair < choices.pairs; ++pair) {
    if (const uint32_t expert = choices.any_expert(pair); expert < choices.experts) ++p.offsets[expert + 1];
  }
  std::partial_sum(p.offsets, p.offsets + choices.experts + 1, p.offsets);
  std::vector<int32_t> next(p.offsets, p.offsets + choices.experts);
  for (uint32_t pair = 0; pair < choices.pairs; ++pair) {
    const uint32_t expert = choices.any_expert(pair);
    const int32_t slot = expert < choices.experts ? next[expert]++ : -1;
    p.slot_of_pair[pair] = slot;
    if (slot >= 0) p.token_of_slot[slot] = static_cast<int32_t>(pair / choices.top_k);
  }
}

Routing Routing::take(Arena& arena, const MoeProblem& problem) {
  const int64_t pairs = problem.x.rows * problem.top_k;
  return {arena.take<int32_t>(problem.w_gate_up.batches + 1), arena.take<int32_t>(pairs), arena.take<int32_t>(pairs)};
}

void route(const MoeProblem& problem, const Routing& routing, void* stream) {
  const RouteParams params = route_params(problem, routing);
  if (problem.device.is_cpu()) return route_on_cpu(params);
  route_kernel(params.choices).launch(problem.device, params.blocks(), params, stream);
}

void combine(const MoeProblem& problem, const Routing& routing, const Tensor& expert_out, void* stream) {
  const CombineParams params = combine_params(problem, routing, expert_out.values.data);
  if (problem.device.is_cpu()) return combine_on_cpu(params, problem.x.values.type);
  const bool vectors = params.has_vector_rows();
  combine_kernel(problem.x.values.type, vectors)
      .launch(problem.device, problem.out.rows * params.blocks_per_token(vectors), params, stream);
}

std::vector<KernelSpec> moe_step_kernels(const MoeProblem& problem) {
  return {route_kernel(route_params(problem, {}).choices).spec(),
          combine_kernel(problem.x.values.type, combine_params(problem, {}, nullptr).has_vector_rows()).spec()};
}

}  // namespace matmill
