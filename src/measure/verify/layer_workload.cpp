#include "measure/verify/layer_workload.hpp"

#include <cmath>

#include "backends/steps/unfused_moe.hpp"
#include "measure/cases/dice.hpp"
#include "measure/verify/lineup.hpp"
#include "measure/verify/per_expert.hpp"
#include "measure/verify/reference.hpp"
#include "quantize/any_device.hpp"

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

struct Slots {
  std::vector<kernels::RowRun> runs;
  std::vector<int32_t> tokens;
  std::vector<WeightedSlot> choices;
};

Slots sort_into_slots(const Case& spec, const std::vector<float>& weights) {
  const int32_t top_k = spec.routing.top_k;
  const std::vector<int32_t> experts = local_experts(spec);
  Slots slots{{}, std::vector<int32_t>(total_rows(spec)), std::vector<WeightedSlot>(experts.size(), {-1, 0, 0})};
  std::vector<int32_t> next_slot(spec.experts);
  for (const auto [expert, first_row, rows] : segments_of(spec)) {
    slots.runs.push_back({0, expert, 0, first_row, first_row, rows});
    next_slot[expert] = first_row;
  }
  for (int64_t pair = 0; pair < std::ssize(experts); ++pair) {
    if (experts[pair] < 0) continue;
    const int64_t token = pair / top_k;
    // Two picks of one expert err alike, so their spreads add linearly rather than in squares.
    float expert_weight = 0;
    for (int64_t other = token * top_k; other < (token + 1) * top_k; ++other) {
      if (experts[other] == experts[pair]) expert_weight += weights[other];
    }
    const int32_t slot = next_slot[experts[pair]]++;
    slots.tokens[slot] = static_cast<int32_t>(token);
    slots.choices[pair] = {slot, weights[pair], weights[pair] * expert_weight};
  }
  return slots;
}

Tensor encoded_like(const Tensor& plain, Encoding encoding) {
  return lay_out({.encoding = encoding}, {1, plain.rows, plain.cols});
}

/// SwiGLU's result in the reference, before any quantizing.
Tensor activated_of(const Case& spec, Encoding encoding) {
  const DType type = encoding == Encoding::fp8_group ? DType::f32 : x_storage(spec).type;
  return lay_out({.type = type}, {1, total_rows(spec), spec.n / 2});
}

Tensor encoded(Memory& memory, const Tensor& plain, Encoding encoding) {
  if (encoding == Encoding::plain) return plain;
  const Operand quantized(memory, encoded_like(plain, encoding));
  quantized.quantize_from(plain);
  return quantized.tensor();
}

}  // namespace

LayerWorkload::LayerWorkload(const Case& spec, Memory& memory, int weight_copies)
    : spec_(spec),
      memory_(memory),
      x_(memory, lay_out(x_storage(spec), {1, spec.m, spec.k}, spec.x), spec.x),
      gate_up_(memory, spec, {spec.experts, spec.n, spec.k}, weight_copies),
      down_(memory, spec, {spec.experts, spec.k, spec.n / 2}, weight_copies),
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
  problem.quantize_activations = spec.format != Format::fp8_a16;
  problem.options = spec.options;
  for (int copy = 0; copy < weight_copies; ++copy) {
    problem.w_gate_up = gate_up_.copy(copy);
    problem.w_down = down_.copy(copy);
    problems_.push_back(problem);
  }
}

Lineup LayerWorkload::lineup(Backend backend, Breadth breadth) const { return lineup_of(backend, breadth, problems_); }

Lineup LayerWorkload::per_expert_baseline(Backend backend) const {
  const std::vector<Segment> segments = segments_of(spec_);
  const auto offer_product = [&](const Problem& product) { return offer_per_expert(backend, product, segments); };
  return lineup_of(unfused_moe::offer(backend, problem(), offer_product), problems_);
}

std::vector<KernelSpec> LayerWorkload::kernels() const {
  std::vector<KernelSpec> specs = gate_up_.kernels();
  std::ranges::move(down_.kernels(), std::back_inserter(specs));
  const Encoding encoding = activation_encoding(problem());
  if (encoding == Encoding::plain) return specs;
  for (const Tensor& plain : {x_.tensor(), activated_of(spec_, encoding)}) {
    std::ranges::move(quantizing::quantize_kernels(plain, encoded_like(plain, encoding)), std::back_inserter(specs));
  }
  return specs;
}

void LayerWorkload::prepare() {
  const auto unit_sums = [](int64_t depth) { return 1 / std::sqrt(static_cast<float>(depth)); };
  x_.fill({Data::normal, 3 * spec_.seed});
  if (spec_.nan_row) {
    std::vector<uint8_t> marked(spec_.m);
    marked.at(*spec_.nan_row) = 1;
    x_.poison_rows(marked);
  }
  gate_up_.fill({spec_.data, 3 * spec_.seed + 1, unit_sums(spec_.k)});
  down_.fill({spec_.data, 3 * spec_.seed + 2, unit_sums(spec_.n / 2)});
  expected_ = take_expected(memory_, element_count(out_.tensor()));
  out_.poison();
  if (spec_.m > 0) compute_reference();
}

void LayerWorkload::compute_reference() const {
  const Device device = memory_.device();
  const Slots slots = sort_into_slots(spec_, topk_weights_);
  const int64_t count = std::ssize(slots.tokens);
  const int64_t hidden = spec_.k;
  const int64_t intermediate = spec_.n / 2;
  const DType type = x_storage(spec_).type;
  const Encoding encoding = activation_encoding(problem());
  const auto bound_at = [&](int64_t depth) {
    return sum_bound(spec_.format, depth, type, spec_.options.fast_accumulation);
  };
  Memory scratch(device);

  const Expected gate_up = take_expected(scratch, count * spec_.n);
  const Tensor x = encoded(scratch, x_.tensor(), encoding);
  reference_product(device, {x, gate_up_.canonical(), {}, scratch.upload(slots.tokens), gate_up}, slots.runs);

  const Tensor activated = Operand(scratch, activated_of(spec_, encoding)).tensor();
  auto* spreads = scratch.take<float>(count * intermediate);
  for_each(device, count * intermediate, kernels::ReferenceSwiglu{gate_up, bound_at(hidden), activated, spreads});
  const Tensor rounded = count == 0 ? activated : encoded(scratch, activated, encoding);
  const Bound flips =
      flip_bound(activated.values.type) + (encoding == Encoding::plain ? Bound{} : flip_bound(DType::e4m3));
  for_each(device, count * intermediate, kernels::WidenByRounding{rounded, flips, spreads});

  // Of the spreads' product only the radii count, so the real product may overwrite its values.
  const Expected down = take_expected(scratch, count * hidden);
  const Expected inherited{down.values, scratch.take<float>(count * hidden)};
  const Tensor spread_matrix = matrix(spreads, DType::f32, count, intermediate);
  reference_product(device, {spread_matrix, down_.canonical(), {}, nullptr, inherited}, slots.runs);
  reference_product(device, {rounded, down_.canonical(), {}, nullptr, down}, slots.runs);

  for_each(device, spec_.m * hidden,
           kernels::ReferenceCombine{down, inherited.radii, bound_at(intermediate) + flip_bound(type), type,
                                     scratch.upload(slots.choices), spec_.routing.top_k, hidden, expected_});
  synchronize(device);
}

Verdict LayerWorkload::verify() {
  return out_.verify(expected_, nullptr, Bound{.radial = 1}, rounding_bound(out_type(spec_)));
}

}  // namespace matmill::measure
