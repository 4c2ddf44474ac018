// A layer in the terms of the routing and combining kernels.
#pragma once

#include "backends/steps/moe_steps.hpp"
#include "kernels/moe/combine.cuh"
#include "kernels/moe/route.cuh"

namespace matmill {

inline kernels::RouteParams route_params(const MoeProblem& problem, const Routing& routing) {
  const kernels::Choices choices = {.ids = problem.topk_ids,
                                    .top_k = static_cast<uint32_t>(problem.top_k),
                                    .pairs = static_cast<uint32_t>(problem.x.rows * problem.top_k),
                                    .expert_map = problem.expert_map,
                                    .global_experts = static_cast<uint32_t>(problem.global_experts),
                                    .experts = static_cast<uint32_t>(problem.w_gate_up.batches)};
  return {choices, routing.offsets, routing.token_of_slot, routing.slot_of_pair};
}

/// It keeps the pairs of each expert in their order.
void route_on_cpu(const kernels::RouteParams& p);

inline kernels::CombineParams combine_params(const MoeProblem& problem, const Routing& routing, void* expert_out) {
  return {routing.slot_of_pair, problem.weights_on_input ? View{} : problem.topk_weights, problem.top_k, expert_out,
          problem.out};
}

}  // namespace matmill
