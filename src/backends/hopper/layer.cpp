// The fused mixture-of-experts layer. The first product gathers its tokens as it fetches them and applies SwiGLU,
// and for fp8-block quantizes the result too, so neither the gathered tokens nor gate and up reach device memory.
#include "backends/hopper/layer.hpp"

#include <algorithm>
#include <utility>

#include "backends/hopper/grouped.hpp"
#include "backends/steps/moe_steps.hpp"
#include "core/problem.hpp"
#include "core/text.hpp"
#include "quantize/any_device.hpp"

namespace matmill::hopper {
namespace {

/// A layer's tensors and products, placed in a workspace.
struct Steps {
  Routing routing;
  Problem gate_up;
  Problem down;
  kernels::Plan plan;  ///< of both
  bool quantizes_x;
  bool quantizes_intermediate;  ///< apart from the first product, which never holds a whole row

  Steps(const MoeProblem& layer, Arena& arena) : routing(Routing::take(arena, layer)) {
    const int64_t slots = layer.x.rows * layer.top_k;
    const Storage plain = {.type = layer.x.values.type};
    const Storage operand = {.encoding = activation_encoding(layer), .type = plain.type};
    const Groups groups = {Grouping::offsets, routing.offsets};
    quantizes_x = operand.encoding != Encoding::plain;
    quantizes_intermediate = quantizes_x && operand.encoding != Encoding::fp8_group;

    const Tensor x = quantizes_x ? arena.take(describe(operand, 1, layer.x.rows, layer.x.cols)) : layer.x;
    const Tensor intermediate = arena.take(describe(operand, 1, slots, layer.w_down.cols));
    const Tensor activated =
        quantizes_intermediate ? arena.take(describe(plain, 1, slots, layer.w_down.cols)) : intermediate;
    gate_up = {layer.device,       x,      layer.w_gate_up, activated,
               layer.gate_up_bias, groups, layer.options,   {layer.activation, false, layer.swiglu}};
    down = {layer.device,    intermediate, layer.w_down, arena.take(describe(plain, 1, slots, layer.x.cols)),
            layer.down_bias, groups,       layer.options};
    plan = take_plan(down, arena);
  }
};

/// An output that fits L2 is best kept there for the weighted sum.
GroupedConfig down_config(const Problem& down, const GpuInfo& gpu) {
  GroupedConfig config = default_grouped_config(down, gpu);
  config.evict_first |= std::cmp_less_equal(storage_bytes(down.out), gpu.l2_bytes);
  return config;
}

class FusedLayer final : public MoeCandidate {
 public:
  FusedLayer(const MoeProblem& layer, const Steps& steps, std::size_t steps_bytes, const GpuInfo& gpu)
      : gate_up_(steps.gate_up, gpu, default_grouped_config(steps.gate_up, gpu, /*gathers=*/true)),
        down_(steps.down, gpu, down_config(steps.down, gpu)),
        kernels_(moe_step_kernels(layer)) {
    const auto load = [this](const std::vector<KernelSpec>& more) {
      kernels_.insert(kernels_.end(), more.begin(), more.end());
    };
    const auto quantizes = [&](const Tensor& source, const Tensor& target) {
      load(quantizing::quantize_kernels(source, target));
      scratch_bytes_ = std::max(scratch_bytes_, quantizing::quantize_workspace_bytes(layer.device, target));
    };
    load(gate_up_.kernels());
    load(down_.kernels());
    if (steps.quantizes_x) quantizes(layer.x, steps.gate_up.x);
    if (steps.quantizes_intermediate) quantizes(steps.gate_up.out, steps.down.x);
    workspace_bytes_ = steps_bytes + scratch_bytes_;
  }

  [[nodiscard]] Backend backend() const override { return Backend::hopper; }
  [[nodiscard]] std::string config() const override { return text("fused layer; down: {}", down_.config()); }
  [[nodiscard]] std::size_t workspace_bytes() const override { return workspace_bytes_; }
  [[nodiscard]] std::vector<KernelSpec> kernels() const override { return kernels_; }

  void launch(const MoeProblem& layer, const Context& context) const override {
    Arena arena(context.workspace);
    const Steps steps(layer, arena);
    const Context scratch = {context.stream, arena.take(scratch_bytes_), scratch_bytes_};
    const Tensor& activated = steps.gate_up.out;
    if (steps.down.x.encoding == Encoding::fp8_tensor) {  // unused slots must not reach the amax
      fill_bytes(layer.device, activated.values.data, 0, storage_bytes(activated), context.stream);
    }
    // Routing leaves most SMs free, so the first product can prefetch its weights if that comes last.
    if (steps.quantizes_x) quantizing::quantize(layer.device, layer.x, steps.gate_up.x, {}, scratch);
    route(layer, steps.routing, context.stream);
    gate_up_.write_plan(steps.gate_up, steps.plan, context.stream);
    gate_up_.launch(steps.gate_up, steps.gate_up.x, steps.plan, 0, steps.routing.token_of_slot, context.stream);
    if (steps.quantizes_intermediate) quantizing::quantize(layer.device, activated, steps.down.x, {}, scratch);
    down_.launch(steps.down, steps.down.x, steps.plan, 1, nullptr, context.stream);
    combine(layer, steps.routing, steps.down.out, context.stream);
  }

 private:
  GroupedProduct gate_up_;
  GroupedProduct down_;
  std::size_t scratch_bytes_ = 0;
  std::size_t workspace_bytes_ = 0;
  std::vector<KernelSpec> kernels_;
};

}  // namespace

MoeOffer offer_layer(const MoeProblem& problem, const GpuInfo& gpu) {
  if (problem.x.cols % 16 != 0 || problem.x.rows * problem.x.values.row_stride >= int64_t{1} << 35) {
    return {{}, "the fused layer needs a hidden size that is a multiple of 16, and hidden states of under 64 GiB"};
  }
  Arena arena;
  const Steps steps(problem, arena);
  for (const Problem* product : {&steps.gate_up, &steps.down}) {
    std::string reason = grouped_refusal(*product);
    if (!reason.empty()) return {{}, reason};
  }
  return {{std::make_shared<FusedLayer>(problem, steps, arena.used(), gpu)}, {}};
}

}  // namespace matmill::hopper
