// A training pass of a mixture-of-experts layer as a list of steps and grouped products. Every candidate for a pass
// takes them from here, so all have the same arithmetic. docs/internals/training.md has the algebra.
#pragma once

#include <variant>
#include <vector>

#include "backends/steps/layer_plan.hpp"
#include "backends/training/steps.hpp"
#include "core/layer_pass.hpp"

namespace matmill::training {

/// A product, and the operand that it must gather, if Gatherer::product left it one. That operand has tokens where the
/// others have slots: as its rows or, where the groups divide k, as its columns.
struct SlotProduct {
  Problem problem;
  Tensor Problem::*gathered = nullptr;
  const std::int32_t* token_of_slot = nullptr;
};

struct DecodeStep {
  Tensor source;
  Tensor target;
};

/// The arguments of combine().
struct CombineStep {
  MoeProblem layer;
  Routing routing;
  Tensor rows;
};

using Stage = std::variant<SlotProduct, Step, DecodeStep, CombineStep>;

/// Of quantized weights in a backward pass, unless a single expert takes more.
constexpr std::size_t kMostDecodedBytes = std::size_t{256} << 20U;

/// To be run in order. No product has an empty output. Only 16-bit products are left to gather, and never an input that
/// the router's weights multiply.
std::vector<Stage> plan_pass(const MoePassProblem& problem, Arena& arena, Gatherer gatherer,
                             std::size_t most_decoded_bytes = kMostDecodedBytes);

/// Both take any stage but a product.
void launch(Device device, const Stage& stage, void* stream);
std::vector<KernelSpec> kernels_of(const Stage& stage);

}  // namespace matmill::training
