// A mixture-of-experts layer as two grouped products, with the tensors and the steps around them. Every candidate that
// runs a layer as such products takes them from here, so all have the same arithmetic.
#pragma once

#include <optional>
#include <vector>

#include "backends/steps/moe_steps.hpp"
#include "backends/steps/quantize_step.hpp"
#include "core/problem.hpp"
#include "kernels/moe/arrange.cuh"
#include "kernels/moe/gather.cuh"

namespace matmill {

/// Whether the products' inputs take a scale from all their rows.
inline bool scales_by_batch(const MoeProblem& layer) {
  return has_batch_scale(activation_encoding(layer)) && layer.activation_amax == nullptr;
}

/// What fetches each slot's token for the first product.
enum class Gatherer { step, product };

/// For one call, whose problem it refers to. A candidate runs before_gate_up(), gate_up(), before_down(), down() and
/// after_down(), and leaves out a product whose output is empty.
class LayerPlan {
 public:
  /// If the first product's input differs between a token's experts, a step gathers it whatever `gatherer` says.
  LayerPlan(const MoeProblem& layer, Arena& arena, Gatherer gatherer);

  /// QuantizeStep::interleave(), for both products' inputs.
  void interleave_inputs();

  [[nodiscard]] const Problem& gate_up() const { return gate_up_; }
  [[nodiscard]] const Problem& down() const { return down_; }

  /// If so, gate_up().x has the tokens, and row r of the output comes from row routing().token_of_slot[r].
  [[nodiscard]] bool product_gathers() const { return !arrange_x_ && !gather_; }
  [[nodiscard]] bool has_steps_before_down() const {
    return arrange_intermediate_ || down_.x.encoding != gate_up_.out.encoding;
  }
  [[nodiscard]] const Routing& routing() const { return routing_; }

  void before_gate_up(void* stream) const;
  void before_down(void* stream) const;
  void after_down(void* stream) const;

  /// Of the steps.
  [[nodiscard]] std::vector<KernelSpec> kernels() const;

  /// The steps' kernels for the common types, without the quantizers'.
  static std::vector<KernelSpec> default_kernels();

 private:
  [[nodiscard]] int64_t slots() const { return layer_.x.rows * layer_.top_k; }
  [[nodiscard]] Tensor take_slots(Arena& arena, Encoding encoding, int64_t cols) const;
  [[nodiscard]] InputQuantization quantization(int product) const;
  [[nodiscard]] Problem product(const Tensor& x, const Tensor& w, const View& bias, const Tensor& out) const;
  [[nodiscard]] kernels::ArrangeStep arrangement(const Tensor& source, const std::int32_t* order, Arena& arena) const;
  Tensor plan_input(Arena& arena, Gatherer gatherer);
  Tensor plan_intermediate(Arena& arena);

  const MoeProblem& layer_;
  Routing routing_;
  std::optional<kernels::ArrangeStep> arrange_x_;
  std::optional<QuantizeStep> quantize_x_;
  std::optional<kernels::GatherTokens> gather_;
  Problem gate_up_;
  std::optional<kernels::ArrangeStep> arrange_intermediate_;
  std::optional<QuantizeStep> quantize_intermediate_;
  Problem down_;
};

/// Calls visit(gate_up, down) for both products' defaults, which come first in their lists, and then for each other
/// choice beside the other product's default.
template <class Choice, class Visit>
void for_each_variation(const std::vector<Choice>& gate_ups, const std::vector<Choice>& downs, Visit visit) {
  for (const Choice& gate_up : gate_ups) visit(gate_up, downs.front());
  for (std::size_t i = 1; i < downs.size(); ++i) visit(gate_ups.front(), downs[i]);
}

}  // namespace matmill
