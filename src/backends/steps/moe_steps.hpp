// The steps of a mixture-of-experts layer around its two products, on the CPU or any GPU.
// A slot is one row of the products: a (token, choice) pair, with slots sorted by expert.
#pragma once

#include <cstdint>
#include <vector>

#include "core/arena.hpp"
#include "runtime/kernel.hpp"

namespace matmill {

struct Routing {
  std::int32_t* offsets;        ///< [experts + 1], into the slots; slots past the last offset are unused
  std::int32_t* token_of_slot;  ///< [tokens * top_k]
  std::int32_t* slot_of_pair;   ///< [tokens * top_k]; -1 for a skipped id

  static Routing take(Arena& arena, const MoeProblem& problem);
};

/// The order of an expert's slots may differ between runs; no result depends on it.
void route(const MoeProblem& problem, const Routing& routing, void* stream);

/// out[t] = the sum, in float32 and in the order of j, of topk_weights[t, j] * expert_out[slot of (t, j)].
/// Weights that went into the input count as 1. `expert_out` is dense, [tokens * top_k, hidden], of x's type, and holds
/// anything afterwards.
void combine(const MoeProblem& problem, const Routing& routing, const Tensor& expert_out, void* stream);

/// What route() and combine() load.
std::vector<KernelSpec> moe_step_kernels(const MoeProblem& problem);

}  // namespace matmill
