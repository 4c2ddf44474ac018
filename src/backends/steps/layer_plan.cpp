#include "backends/steps/layer_plan.hpp"

#include <utility>

#include "backends/steps/plain_kernel.hpp"
#include "backends/steps/step_tensor.hpp"
#include "backends/steps/wrapper.hpp"

namespace matmill {
namespace {

using kernels::ArrangeSlots;
using kernels::ArrangeStep;
using kernels::GatherSlots;
using kernels::GatherTokens;

const PlainKernel<GatherSlots>& gather_kernel() {
  static const PlainKernel<GatherSlots> instance("kernels/moe/gather.cuh", "GatherSlots");
  return instance;
}

const PlainKernel<ArrangeSlots>& arrange_kernel() {
  static const PlainKernel<ArrangeSlots> instance("kernels/moe/arrange.cuh", "ArrangeSlots");
  return instance;
}

void gather(Device device, const GatherTokens& step, void* stream) {
  if (!device.is_cpu()) return gather_kernel().launch(device, step.slots.rows, step, stream);
  for (int64_t slot = 0; slot < step.slots.rows; ++slot) step.run_slot(slot, 0, 1);
}

void arrange(Device device, const ArrangeStep& step, void* stream) {
  if (!device.is_cpu()) return arrange_kernel().launch(device, step.slots.rows, step, stream);
  for (int32_t pair = 0; pair < step.slots.rows; ++pair) step.run_pair(pair, 0, 1);
}

}  // namespace

LayerPlan::LayerPlan(const MoeProblem& layer, Arena& arena, Gatherer gatherer)
    : layer_(layer), routing_(Routing::take(arena, layer)) {
  // The first product's epilogue can quantize groups of columns, but never holds a whole row.
  const bool quantizes = activation_encoding(layer) == Encoding::fp8_group && layer.down_order == nullptr;
  const Tensor activated = take_slots(arena, quantizes ? Encoding::fp8_group : Encoding::plain, layer.w_down.cols);
  gate_up_ = product(plan_input(arena, gatherer), layer.w_gate_up, layer.gate_up_bias, activated);
  gate_up_.epilogue = {.activation = layer.activation, .swiglu = layer.swiglu};
  const Tensor expert_out = arena.take(describe({.type = layer.x.values.type}, 1, slots(), layer.x.cols));
  down_ = product(plan_intermediate(arena), layer.w_down, layer.down_bias, expert_out);
}

Tensor LayerPlan::take_slots(Arena& arena, Encoding encoding, int64_t cols) const {
  return arena.take(step_tensor({.encoding = encoding, .type = layer_.x.values.type}, {1, slots(), cols}));
}

InputQuantization LayerPlan::quantization(int product) const {
  return {activation_encoding(layer_), layer_.activation_amax == nullptr ? nullptr : layer_.activation_amax + product};
}

Problem LayerPlan::product(const Tensor& x, const Tensor& w, const View& bias, const Tensor& out) const {
  return {layer_.device, x, w, out, bias, {Grouping::offsets, routing_.offsets}, layer_.options};
}

ArrangeStep LayerPlan::arrangement(const Tensor& source, const int32_t* order, Arena& arena) const {
  return {.source = source.values,
          .source_has_slots = false,
          .slots = take_slots(arena, Encoding::plain, source.cols),
          .weights = {},
          .order = order,
          .offsets = routing_.offsets,
          .slot_of_pair = routing_.slot_of_pair,
          .experts = static_cast<int32_t>(layer_.w_gate_up.batches),
          .top_k = layer_.top_k};
}

Tensor LayerPlan::plan_input(Arena& arena, Gatherer gatherer) {
  if (varies_x_by_expert(layer_)) {
    arrange_x_ = arrangement(layer_.x, layer_.gate_up_order, arena);
    if (layer_.weights_on_input) arrange_x_->weights = layer_.topk_weights;
  }
  const Tensor& plain = arrange_x_ ? arrange_x_->slots : layer_.x;
  const Tensor rows = quantize_x_.emplace(layer_.device, plain, quantization(0), arena).result();
  if (arrange_x_ || gatherer == Gatherer::product) return rows;
  Tensor gathered = take_slots(arena, rows.encoding, rows.cols);
  if (rows.encoding == Encoding::fp8_tensor) gathered.scales = rows.scales;
  gather_ = {rows, gathered, routing_.token_of_slot, routing_.offsets + layer_.w_gate_up.batches};
  return gathered;
}

Tensor LayerPlan::plan_intermediate(Arena& arena) {
  if (layer_.down_order != nullptr) {
    arrange_intermediate_ = arrangement(gate_up_.out, layer_.down_order, arena);
    arrange_intermediate_->source_has_slots = true;
  }
  const Tensor& activated = arrange_intermediate_ ? arrange_intermediate_->slots : gate_up_.out;
  return quantize_intermediate_.emplace(layer_.device, activated, quantization(1), arena).result();
}

void LayerPlan::interleave_inputs() {
  quantize_x_->interleave();
  quantize_intermediate_->interleave();
  gate_up_.x.packed = quantize_x_->result().packed;
  down_.x.packed = quantize_intermediate_->result().packed;
}

void LayerPlan::before_gate_up(void* stream) const {
  const Device device = layer_.device;
  const Tensor& activated = gate_up_.out;
  if (scales_by_batch(layer_) && !is_empty(activated)) {  // unused slots must not reach the amax
    fill_bytes(device, activated.values.data, 0, storage_bytes(activated), stream);
  }
  // Routing leaves most SMs free, so the first product can prefetch its weights if that comes last.
  if (!arrange_x_) quantize_x_->launch(stream);
  route(layer_, routing_, stream);
  if (gather_) gather(device, *gather_, stream);
  if (arrange_x_) {
    arrange(device, *arrange_x_, stream);
    quantize_x_->launch(stream);
  }
}

void LayerPlan::before_down(void* stream) const {
  if (arrange_intermediate_) arrange(layer_.device, *arrange_intermediate_, stream);
  quantize_intermediate_->launch(stream);
}

void LayerPlan::after_down(void* stream) const { combine(layer_, routing_, down_.out, stream); }

std::vector<KernelSpec> LayerPlan::kernels() const {
  if (layer_.device.is_cpu()) return {};
  std::vector<KernelSpec> specs = moe_step_kernels(layer_);
  append(specs, quantize_x_->kernels());
  append(specs, quantize_intermediate_->kernels());
  if (gather_) specs.push_back(gather_kernel().spec());
  if (arrange_x_ || arrange_intermediate_) specs.push_back(arrange_kernel().spec());
  return specs;
}

std::vector<KernelSpec> LayerPlan::default_kernels() {
  std::vector<KernelSpec> specs = {gather_kernel().spec(), arrange_kernel().spec()};
  for (const auto& [type, id_type] : {std::pair{DType::bf16, DType::i32}, std::pair{DType::f16, DType::i64}}) {
    MoeProblem layer;
    layer.x.values.type = type;
    layer.topk_ids.type = id_type;
    append(specs, moe_step_kernels(layer));
  }
  return specs;
}

}  // namespace matmill
