#include "measure/verify/layer_workload.hpp"

#include <cmath>
#include <numeric>

#include "measure/cases/dice.hpp"
#include "measure/verify/lineup.hpp"
#include "measure/verify/reference.hpp"

namespace matmill::measure {
namespace {

using kernels::Expected;
using kernels::WeightedSlot;

/// Between 1/16 and 3/16, so that no choice is negligible, and exact in every type.
std::vector<float> draw_topk_weights(const Case& spec) {
  Dice dice(spec.seed);
  std::vector<float> weights(spec.routing.ids.size());
  for (float& weight : weights) weight = static_cast<float>(dice.between(64, 192)) / 1024;
  return weights;
}

View upload_ids(Memory& memory, const LayerRouting& routing) {
  void* data = routing.id_type == DType::i32
                   ? static_cast<void*>(memory.upload(routing.ids))
                   : memory.upload(std::vector<int64_t>(routing.ids.begin(), routing.ids.end()));
  return {data, routing.id_type, 0, routing.top_k, 1};
}

View upload_weights(Memory& memory, const LayerRouting& routing, const std::vector<float>& weights) {
  std::vector<std::byte> bytes(weights.size() * bits_of(routing.weight_type) / 8);
  for (int64_t i = 0; i < std::ssize(weights); ++i) store_float(bytes.data(), routing.weight_type, i, weights[i]);
  return {memory.upload(bytes), routing.weight_type, 0, routing.top_k, 1};
}

Case down_case(Case spec) {
  spec.group_size = spec.variant.down_group_size.value_or(spec.group_size);
  return spec;
}

/// Another permutation of the columns for each expert.
const int32_t* upload_orders(Memory& memory, const Case& spec, int64_t cols) {
  Dice dice(spec.seed + cols);
  std::vector<int32_t> orders(spec.experts * cols);
  for (auto order = orders.begin(); order != orders.end(); order += cols) {
    std::iota(order, order + cols, 0);
    for (int64_t col = 1; col < cols; ++col) std::swap(order[col], order[dice.between(0, col)]);
  }
  return memory.upload(orders);
}

}  // namespace

Slots sort_into_slots(const Case& spec, const std::vector<float>& weights, bool on_input) {
  const int32_t top_k = spec.routing.top_k;
  const std::vector<int32_t> experts = local_experts(spec);
  Slots slots{{},
              std::vector<kernels::Slot>(total_rows(spec)),
              std::vector<int32_t>(total_rows(spec)),
              std::vector<WeightedSlot>(experts.size(), {-1, 0, 0})};
  const auto output_weight = [&](int64_t pair) { return on_input ? 1 : weights[pair]; };
  std::vector<int32_t> next_slot(spec.experts);
  for (const auto [expert, first_row, rows] : segments_of(spec)) {
    slots.runs.push_back({0, expert, expert, first_row, first_row, rows});
    next_slot[expert] = first_row;
  }
  for (int64_t pair = 0; pair < std::ssize(experts); ++pair) {
    if (experts[pair] < 0) continue;
    const int64_t token = pair / top_k;
    // Two picks of one expert err alike, so their spreads add linearly rather than in squares.
    float expert_weight = 0;
    for (int64_t other = token * top_k; other < (token + 1) * top_k; ++other) {
      if (experts[other] == experts[pair]) expert_weight += output_weight(other);
    }
    const int32_t slot = next_slot[experts[pair]]++;
    slots.tokens[slot] = static_cast<int32_t>(token);
    slots.slots[slot] = {slots.tokens[slot], experts[pair], on_input ? weights[pair] : 1};
    slots.choices[pair] = {slot, output_weight(pair), output_weight(pair) * expert_weight};
  }
  return slots;
}

LayerWorkload::LayerWorkload(const Case& spec, Memory& memory, int weight_copies)
    : spec_(spec),
      memory_(memory),
      x_(memory, lay_out(x_storage(spec), {1, spec.m, spec.k}, spec.x), spec.x),
      gate_up_(memory, spec, {spec.experts, spec.n, spec.k}, weight_copies),
      down_(memory, down_case(spec), {spec.experts, spec.k, out_cols(spec)}, weight_copies),
      out_(memory, out_storage(spec), {1, spec.m, spec.k}, spec.out),
      topk_weights_(draw_topk_weights(spec)) {
  MoeProblem problem;
  problem.device = memory.device();
  problem.x = x_.tensor();
  problem.out = out_.tensor();
  problem.top_k = spec.routing.top_k;
  problem.topk_ids = upload_ids(memory, spec.routing);
  problem.topk_weights = upload_weights(memory, spec.routing, topk_weights_);
  problem.expert_map = memory.upload(spec.routing.expert_map);
  problem.global_experts = static_cast<int32_t>(spec.routing.expert_map.size());
  problem.quantize_activations = !is_weight_only(spec.format);
  problem.fp8_activations = is_w4a8(spec.format);
  problem.options = spec.options;
  problem.activation = spec.epilogue.activation;
  problem.swiglu = spec.epilogue.swiglu;
  if (spec.bias_type) {
    const auto bias = [&](int64_t cols) { return lay_out({.type = *spec.bias_type}, {spec.experts, 1, cols}); };
    problem.gate_up_bias = gate_up_bias_.emplace(memory, bias(spec.n)).tensor().values;
    problem.down_bias = down_bias_.emplace(memory, bias(spec.k)).tensor().values;
  }
  problem.weights_on_input = spec.variant.weights_on_input;
  if (spec.static_scales) problem.activation_amax = memory.upload(std::vector{3.0F, 5.0F});  // some values saturate
  if (spec.variant.gate_up_order) problem.gate_up_order = upload_orders(memory, spec, spec.k);
  if (spec.variant.down_order) problem.down_order = upload_orders(memory, spec, out_cols(spec));
  for (int copy = 0; copy < weight_copies; ++copy) {
    problem.w_gate_up = gate_up_.copy(copy);
    problem.w_down = down_.copy(copy);
    problems_.push_back(problem);
  }
}

Lineup LayerWorkload::lineup(Backend backend, Breadth breadth) const { return lineup_of(backend, breadth, problems_); }

std::vector<KernelSpec> LayerWorkload::kernels() const {
  std::vector<KernelSpec> specs = gate_up_.kernels();
  std::ranges::move(down_.kernels(), std::back_inserter(specs));
  std::ranges::move(kernels_to_quantize(unquantized_input(), quantization(0)), std::back_inserter(specs));
  std::ranges::move(kernels_to_quantize(unquantized_intermediate(), quantization(1)), std::back_inserter(specs));
  return specs;
}

InputQuantization LayerWorkload::quantization(int product) const {
  return {activation_encoding(problem()), spec_.static_scales ? problem().activation_amax + product : nullptr};
}

/// x itself, or a description of its rows for each slot.
Tensor LayerWorkload::unquantized_input() const {
  return varies_x_by_expert(problem()) ? lay_out(x_storage(spec_), {1, total_rows(spec_), spec_.k}) : x_.tensor();
}

/// A description.
Tensor LayerWorkload::unquantized_intermediate() const {
  const bool stays_f32 =
      activation_encoding(problem()) == Encoding::fp8_group && !spec_.variant.down_order && !spec_.pass;
  return lay_out({.type = stays_f32 ? DType::f32 : x_storage(spec_).type}, {1, total_rows(spec_), out_cols(spec_)});
}

Tensor LayerWorkload::multiplied(Memory& memory, const Tensor& plain, int product) const {
  if (spec_.pass && trains_in_fp8(problem())) return cast_for_training(memory, plain);
  return quantized_like_the_call(memory, plain, quantization(product));
}

Bound LayerWorkload::bound_at(int64_t depth) const {
  return sum_bound(spec_.format, depth, x_storage(spec_).type, spec_.options.fast_accumulation);
}

void LayerWorkload::fill_inputs() const {
  const auto unit_sums = [](int64_t depth) { return 1 / std::sqrt(static_cast<float>(depth)); };
  const bool exact = spec_.data == Data::exact_gates;
  x_.fill({exact ? Data::one_hot : Data::normal, 3 * spec_.seed, spec_.variant.weights_on_input ? 8.0F : 1.0F});
  if (spec_.nan_row) x_.poison_row(*spec_.nan_row);
  gate_up_.fill({spec_.data, 3 * spec_.seed + 1, unit_sums(spec_.k)});
  down_.fill({exact ? Data::varied : spec_.data, 3 * spec_.seed + 2, unit_sums(out_cols(spec_))});
  if (gate_up_bias_) gate_up_bias_->fill({Data::normal, ~spec_.seed});
  if (down_bias_) down_bias_->fill({Data::normal, ~spec_.seed - 1});
}

void LayerWorkload::prepare() {
  Memory scratch(memory_.device());
  prepare_forward(take_expected(scratch, total_rows(spec_) * spec_.n));
}

void LayerWorkload::prepare_forward(const Expected& gate_up) {
  fill_inputs();
  expected_ = take_expected(memory_, element_count(out_.tensor()));
  out_.poison();
  if (spec_.m > 0) compute_reference(gate_up);
}

void LayerWorkload::compute_reference(const Expected& gate_up) const {
  const Device device = memory_.device();
  const Slots slots = sort_into_slots(spec_, topk_weights_, spec_.variant.weights_on_input);
  const int64_t count = std::ssize(slots.tokens);
  const int64_t hidden = spec_.k;
  const int64_t intermediate = out_cols(spec_);
  const DType type = x_storage(spec_).type;
  const Encoding encoding = activation_encoding(problem());
  Memory scratch(device);

  const kernels::Slot* slot_list = scratch.upload(slots.slots);
  const bool has_own_rows = varies_x_by_expert(problem());
  const Tensor input = has_own_rows ? Operand(scratch, unquantized_input()).tensor() : x_.tensor();
  if (has_own_rows) {
    for_each(device, count * hidden,
             kernels::ReferenceInput{x_.tensor().values, slot_list, problem().gate_up_order, input});
  }
  reference_product(device,
                    {multiplied(scratch, input, 0), gate_up_.canonical(), problem().gate_up_bias,
                     has_own_rows ? nullptr : scratch.upload(slots.tokens), gate_up},
                    slots.runs);

  const Tensor activated = Operand(scratch, unquantized_intermediate()).tensor();
  auto* spreads = scratch.take<float>(count * intermediate);
  const Bound kept = spec_.pass ? flip_bound(type) : Bound{};
  const kernels::ReferenceActivation activation = {
      spec_.epilogue.activation, spec_.epilogue.swiglu, kernels::ReferenceIntermediate::kFactorError, gate_up,
      bound_at(hidden) + kept,   intermediate};
  for_each(device, count * intermediate,
           kernels::ReferenceIntermediate{activation, slot_list, problem().down_order, activated.values, spreads});
  const Tensor rounded = multiplied(scratch, activated, 1);
  const Bound flips =
      flip_bound(activated.values.type) + (encoding == Encoding::plain ? Bound{} : flip_bound(DType::e4m3));
  if (spec_.data != Data::exact_gates) {
    for_each(device, count * intermediate, kernels::WidenByRounding{rounded, flips, spreads});
  }

  // Of the spreads' product only the radii count, so the real product may overwrite its values.
  const Expected down = take_expected(scratch, count * hidden);
  const Expected inherited{down.values, scratch.take<float>(count * hidden)};
  const Tensor spread_matrix = matrix(spreads, DType::f32, count, intermediate);
  reference_product(device, {spread_matrix, down_.canonical(), {}, nullptr, inherited}, slots.runs);
  reference_product(device, {rounded, down_.canonical(), problem().down_bias, nullptr, down}, slots.runs);

  for_each(device, spec_.m * hidden,
           kernels::ReferenceCombine{down, inherited.radii, bound_at(intermediate) + flip_bound(type), type,
                                     scratch.upload(slots.choices), spec_.routing.top_k, hidden, expected_});
  synchronize(device);
}

Verdict LayerWorkload::verify() {
  return out_.verify(expected_, nullptr, Bound{.radial = 1}, rounding_bound(out_type(spec_)));
}

}  // namespace matmill::measure
