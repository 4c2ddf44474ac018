#include "backends/mma/tile_layer.hpp"

#include <algorithm>

#include "backends/mma/tile_launch.hpp"
#include "backends/steps/layer_plan.hpp"
#include "backends/steps/wrapper.hpp"

namespace matmill::mma {
namespace {

Gatherer gatherer_for(const MoeProblem& layer) {
  Arena arena;
  return can_gather(LayerPlan(layer, arena, Gatherer::product).gate_up().x) ? Gatherer::product : Gatherer::step;
}

class TileLayer final : public MoeCandidate {
 public:
  TileLayer(const LayerPlan& plan, Gatherer gatherer, std::size_t plan_bytes, const GpuInfo& gpu,
            const TileConfig& gate_up, const TileConfig& down)
      : gatherer_(gatherer),
        gate_up_(plan.gate_up(), gpu, gate_up),
        down_(plan.down(), gpu, down),
        plan_bytes_(plan_bytes),
        kernels_(plan.kernels()) {
    append(kernels_, gate_up_.kernels());
    append(kernels_, down_.kernels());
  }

  [[nodiscard]] Backend backend() const override { return Backend::mma; }
  [[nodiscard]] std::vector<KernelSpec> kernels() const override { return kernels_; }
  [[nodiscard]] std::size_t workspace_bytes() const override { return plan_bytes_ + scratch_bytes(); }

  [[nodiscard]] std::string config() const override {
    return text("fused layer; gate_up: {}; down: {}", gate_up_.config(), down_.config());
  }

  void launch(const MoeProblem& layer, const Context& context) const override {
    StepMemory memory(layer.device, context, plan_bytes_);
    const LayerPlan plan(layer, memory.arena(), gatherer_);
    const Context scratch = memory.rest(scratch_bytes());
    plan.before_gate_up(context.stream);
    gate_up_.launch(plan.gate_up(), scratch, plan.product_gathers() ? plan.routing().token_of_slot : nullptr);
    plan.before_down(context.stream);
    down_.launch(plan.down(), scratch);
    plan.after_down(context.stream);
  }

 private:
  /// Shared by the products, which run one after the other.
  [[nodiscard]] std::size_t scratch_bytes() const {
    return std::max(gate_up_.workspace_bytes(), down_.workspace_bytes());
  }

  Gatherer gatherer_;
  TileProduct gate_up_;
  TileProduct down_;
  std::size_t plan_bytes_;
  std::vector<KernelSpec> kernels_;
};

}  // namespace

MoeOffer offer_tile_layer(const MoeProblem& layer, const GpuInfo& gpu, Breadth breadth) {
  const Gatherer gatherer = gatherer_for(layer);
  Arena arena;
  const LayerPlan plan(layer, arena, gatherer);
  for (const Problem* product : {&plan.gate_up(), &plan.down()}) {
    if (std::string reason = tile_refusal(*product); !reason.empty()) return {{}, reason};
  }
  const auto held = static_cast<double>(layer.w_down.batches);
  const double share = layer.expert_map != nullptr ? held / std::max<double>(layer.global_experts, held) : 1;
  const auto configs = [&](const Problem& product) {
    return tile_configs(tile_sizes_of(product, share), gpu, breadth);
  };
  MoeOffer layers;
  for_each_variation(
      configs(plan.gate_up()), configs(plan.down()), [&](const TileConfig& gate_up, const TileConfig& down) {
        layers.candidates.push_back(std::make_shared<TileLayer>(plan, gatherer, arena.used(), gpu, gate_up, down));
      });
  return layers;
}

}  // namespace matmill::mma
