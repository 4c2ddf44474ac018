#include "backends/mma/strip_layer.hpp"

#include <algorithm>

#include "backends/operands.hpp"
#include "backends/steps/layer_plan.hpp"
#include "backends/steps/wrapper.hpp"

namespace matmill::mma {
namespace {

using kernels::StripRole;

/// The products, placed in a workspace. Between them a row is a pair, and nothing is quantized yet.
struct Steps {
  Problem gate_up;
  Problem down;
  Routing routing = {};

  Steps(const MoeProblem& layer, Arena& arena, StripRole down_role) {
    const int64_t pairs = layer.x.rows * layer.top_k;
    const Encoding encoding = activation_encoding(layer);
    const DType type = layer.x.values.type;
    const auto quantization = [&](int product) {
      return InputQuantization{encoding, layer.activation_amax != nullptr ? layer.activation_amax + product : nullptr};
    };
    const DType between = encoding == Encoding::fp8_group ? DType::f32 : type;  // groups are quantized unrounded
    const Tensor intermediate = arena.take(describe({.type = between}, 1, pairs, layer.w_down.cols));
    gate_up = {layer.device,       layer.x, layer.w_gate_up, intermediate,
               layer.gate_up_bias, {},      layer.options,   {layer.activation, false, layer.swiglu},
               quantization(0)};
    down = {layer.device, intermediate,  layer.w_down, layer.out,      layer.down_bias,
            {},           layer.options, {},           quantization(1)};
    if (down_role == StripRole::by_token) return;
    down.out = arena.take(describe({.type = type}, 1, pairs, layer.x.cols));
    routing.slot_of_pair = arena.take<int32_t>(pairs);
  }
};

StripSizes routed(StripSizes sizes, const MoeProblem& layer, StripRole role) {
  sizes.role = role;
  sizes.tokens = layer.x.rows;
  sizes.top_k = layer.top_k;
  sizes.experts = layer.expert_map != nullptr ? layer.global_experts : layer.w_down.batches;
  return sizes;
}

std::string layer_refusal(const MoeProblem& layer) {
  const int64_t pairs = layer.x.rows * layer.top_k;
  if (pairs == 0 || pairs > kernels::kMostStripPairs)
    return text("it serves 1 to {} choices of all tokens together", kernels::kMostStripPairs);
  if (layer.weights_on_input || layer.gate_up_order != nullptr || layer.down_order != nullptr)
    return "it neither weights nor reorders a product's input";
  const View& ids = layer.topk_ids;
  if ((layer.top_k > 1 && ids.col_stride != 1) || (layer.x.rows > 1 && ids.row_stride != layer.top_k))
    return "topk_ids must be contiguous";
  Arena arena;
  const Steps steps(layer, arena, StripRole::by_token);
  const std::string reason = strip_refusal(steps.gate_up);
  return reason.empty() ? strip_refusal(steps.down) : reason;
}

}  // namespace

StripSizes gate_up_sizes(const MoeProblem& layer, const GpuInfo& gpu) {
  Arena arena;
  return routed(sizes_of(Steps(layer, arena, StripRole::by_token).gate_up, gpu), layer, StripRole::by_expert);
}

StripSizes down_sizes(const MoeProblem& layer, const GpuInfo& gpu, StripRole role) {
  Arena arena;
  return routed(sizes_of(Steps(layer, arena, role).down, gpu), layer, role);
}

StripLayer::StripLayer(const MoeProblem& layer, const GpuInfo& gpu, const LayerConfig& config)
    : config_(config),
      launches_{
          {{gate_up_sizes(layer, gpu), config.gate_up}, {down_sizes(layer, gpu, config.down.shape.role), config.down}}},
      kernels_{launches_[0].kernel(), launches_[1].kernel()} {
  Arena arena;
  const Steps steps(layer, arena, config.down.shape.role);
  workspace_bytes_ = arena.used();
  if (config.down.shape.role == StripRole::by_expert) append(kernels_, moe_step_kernels(layer));
}

std::string StripLayer::config() const {
  return text("few tokens; gate_up: {}; down by {}: {}", config_.gate_up.name(),
              config_.down.shape.role == StripRole::by_token ? "token" : "expert", config_.down.name());
}

std::array<kernels::StripParams, 2> StripLayer::params(const MoeProblem& layer, void* workspace) const {
  Arena arena(workspace);
  const Steps steps(layer, arena, config_.down.shape.role);
  std::array params = {launches_[0].params(steps.gate_up), launches_[1].params(steps.down)};
  auto& [first, second] = params;
  second.routing = {.ids = static_cast<const uint32_t*>(layer.topk_ids.data),
                    .id_words = bits_of(layer.topk_ids.type) / 32,
                    .weights = layer.topk_weights,
                    .expert_map = layer.expert_map,
                    .global_experts = static_cast<uint32_t>(layer.global_experts),
                    .experts = static_cast<uint32_t>(layer.w_down.batches),
                    .pairs = static_cast<int32_t>(steps.down.x.rows)};
  first.routing = second.routing;
  first.routing.pairs_per_row = kernels::SmallDivisor(layer.top_k);
  first.routing.slot_of_pair = steps.routing.slot_of_pair;
  // The second launch starts only once the first is past its own wait, and so after every earlier kernel.
  second.reads_early = true;
  return params;
}

void StripLayer::launch(const MoeProblem& layer, const Context& context) const {
  const auto [first, second] = params(layer, context.workspace);
  launches_[0].launch(layer.device, first, context.stream);
  launches_[1].launch(layer.device, second, context.stream);
  if (config_.down.shape.role == StripRole::by_token) return;
  Arena arena(context.workspace);
  const Steps steps(layer, arena, config_.down.shape.role);
  combine(layer, steps.routing, steps.down.out, context.stream);
}

MoeOffer offer_strip_layer(const MoeProblem& layer, const GpuInfo& gpu, Breadth breadth) {
  if (std::string reason = layer_refusal(layer); !reason.empty()) return {{}, reason};
  const bool all = breadth == Breadth::all;
  const std::vector<StripConfig> gate_ups = strip_configs(gate_up_sizes(layer, gpu), all);
  const StripSizes by_token = down_sizes(layer, gpu, StripRole::by_token);
  std::array roles = {StripRole::by_token, StripRole::by_expert};
  // While few experts have two tokens, L2 serves the second, and that costs less than a third launch.
  if (by_token.pairs() >= by_token.experts && layer.x.rows > 1) std::ranges::reverse(roles);
  std::vector<StripConfig> downs;
  for (const StripRole role : roles)
    std::ranges::copy(strip_configs(down_sizes(layer, gpu, role), all), std::back_inserter(downs));
  if (gate_ups.empty() || downs.empty()) return {{}, "a block's tokens do not fit in shared memory"};
  if (!all) downs.resize(1);
  MoeOffer layers;
  for_each_variation(gate_ups, downs, [&](const StripConfig& gate_up, const StripConfig& down) {
    layers.candidates.push_back(std::make_shared<StripLayer>(layer, gpu, LayerConfig{gate_up, down}));
  });
  return layers;
}

}  // namespace matmill::mma
