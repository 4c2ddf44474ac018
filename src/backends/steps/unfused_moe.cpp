#include "backends/steps/unfused_moe.hpp"

#include <algorithm>
#include <array>

#include "backends/steps/layer_plan.hpp"

namespace matmill::unfused_moe {
namespace {

/// Null for a product whose output is empty.
using Products = std::array<std::shared_ptr<const Candidate>, 2>;

class UnfusedLayer final : public MoeCandidate {
 public:
  UnfusedLayer(Backend backend, const LayerPlan& plan, std::size_t plan_bytes, Products products)
      : backend_(backend), products_(std::move(products)), plan_bytes_(plan_bytes), kernels_(plan.kernels()) {
    for (const auto& product : products_) {
      if (!product) continue;
      scratch_bytes_ = std::max(scratch_bytes_, product->workspace_bytes());
      append(kernels_, product->kernels());
    }
  }

  [[nodiscard]] Backend backend() const override { return backend_; }
  [[nodiscard]] std::vector<KernelSpec> kernels() const override { return kernels_; }

  [[nodiscard]] std::string config() const override {
    const auto of = [](const auto& product) { return product ? product->config() : "empty"; };
    return text("unfused ({}; {})", of(products_[0]), of(products_[1]));
  }

  [[nodiscard]] std::size_t workspace_bytes() const override {
    return backend_ == Backend::cpu ? 0 : plan_bytes_ + scratch_bytes_;
  }

  void launch(const MoeProblem& layer, const Context& context) const override {
    StepMemory memory(layer.device, context, plan_bytes_);
    const LayerPlan plan(layer, memory.arena(), Gatherer::step);
    const Context scratch = memory.rest(scratch_bytes_);
    plan.before_gate_up(context.stream);
    if (products_[0]) products_[0]->launch(plan.gate_up(), scratch);
    plan.before_down(context.stream);
    if (products_[1]) products_[1]->launch(plan.down(), scratch);
    plan.after_down(context.stream);
  }

 private:
  Backend backend_;
  Products products_;
  std::size_t plan_bytes_;
  std::size_t scratch_bytes_ = 0;  ///< shared by the products, which run one after the other
  std::vector<KernelSpec> kernels_;
};

}  // namespace

MoeOffer offer(Backend backend, const MoeProblem& problem, const OfferProduct& offer_product) {
  Arena arena;
  const LayerPlan plan(problem, arena, Gatherer::step);
  const auto ask = [&](const Problem& product) {
    return is_empty(product.out) ? Offer{{nullptr}, {}} : offer_product(product);
  };
  const Offer gate_ups = ask(plan.gate_up());
  if (gate_ups.candidates.empty()) return {{}, gate_ups.refusal};
  const Offer downs = ask(plan.down());
  if (downs.candidates.empty()) return {{}, downs.refusal};
  MoeOffer layers;
  for_each_variation(gate_ups.candidates, downs.candidates, [&](const auto& gate_up, const auto& down) {
    layers.candidates.push_back(std::make_shared<UnfusedLayer>(backend, plan, arena.used(), Products{gate_up, down}));
  });
  return layers;
}

}  // namespace matmill::unfused_moe
