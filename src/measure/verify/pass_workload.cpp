#include "measure/verify/pass_workload.hpp"

#include <algorithm>

#include "backends/steps/wrapper.hpp"
#include "core/text.hpp"
#include "measure/verify/lineup.hpp"
#include "measure/verify/reference.hpp"
#include "quantize/any_device.hpp"

namespace matmill::measure {

using kernels::Expected;

/// The reference of a backward pass.
class PassWorkload::Backward {
 public:
  explicit Backward(const PassWorkload& owner)
      : owner_(owner),
        spec_(owner.spec_),
        pass_(owner.pass()),
        device_(pass_.device),
        scratch_(device_),
        on_input_(sort_into_slots(spec_, owner.topk_weights_, true)),
        on_output_(sort_into_slots(spec_, owner.topk_weights_, false)),
        of_kept_(take_result(spec_.n)),
        weighted_(take_result(out_cols(spec_))) {}

  void compute() {
    const bool on_input = pass_.weights_on_input;
    std::vector<float> weights(count(), 1);
    const Tensor ones = matrix(scratch_.upload(weights), DType::f32, count(), 1);
    if (!on_input) std::ranges::transform(on_input_.slots, weights.begin(), &kernels::Slot::input_weight);
    float* output_weights = scratch_.upload(weights);

    const Tensor of_out = gathered(pass_.out, on_output_);
    const Expected d = take_expected(scratch_, count() * out_cols(spec_));
    reference_product(device_, {cast(of_out), backward_weight(owner_.down_), {}, nullptr, d}, on_input_.runs);
    const Bound flips = flip_bound(type()) + (in_fp8() ? flip_bound(DType::e4m3) : Bound{});
    for_each(device_, count() * out_cols(spec_),
             kernels::ReferenceDerivatives{pass_.activation, pass_.swiglu, pass_.kept, output_weights, d,
                                           product_bound(spec_.k) + flip_bound(type()), flips, of_kept_, weighted_});

    const Input inexact = {of_kept_.values, of_kept_.spreads};
    sum_slots(&MoeGradients::w_down, {of_out}, {weighted_.values, weighted_.spreads});
    sum_slots(&MoeGradients::w_gate_up, inexact, {gathered(pass_.x, on_input ? on_input_ : on_output_)});
    sum_slots(&MoeGradients::down_bias, {of_out}, {matrix(output_weights, DType::f32, count(), 1)});
    sum_slots(&MoeGradients::gate_up_bias, inexact, {ones});
    const Expected rows = reach_x();
    if (const Expected* out = wanted(&MoeGradients::topk_weights)) {
      for_each(device_, std::ssize(on_input_.choices),
               kernels::ReferenceRouterGradient{scratch_.upload(on_input_.choices), scratch_.upload(on_input_.slots),
                                                on_input ? rows : d, on_input ? spec_.k : out_cols(spec_),
                                                on_input ? pass_.x.values : View{}, pass_.out,
                                                on_input ? View{} : pass_.down_bias, *out});
    }
    synchronize(device_);
  }

 private:
  /// A matrix with a row for each slot.
  struct Input {
    Tensor values;
    const float* spreads = nullptr;  ///< null if it is exact

    [[nodiscard]] Tensor spreads_or_values() const {
      return spreads == nullptr ? values : matrix(spreads, DType::f32, values.rows, values.cols);
    }
  };

  [[nodiscard]] int64_t count() const { return std::ssize(on_input_.slots); }
  [[nodiscard]] DType type() const { return pass_.x.values.type; }
  [[nodiscard]] bool in_fp8() const { return trains_in_fp8(pass_); }

  [[nodiscard]] Bound product_bound(int64_t depth) const {
    return sum_bound(in_fp8() ? Format::fp8_block : Format::bf16, depth, type(), spec_.options.fast_accumulation);
  }

  [[nodiscard]] const Expected* wanted(View MoeGradients::*gradient) const {
    const auto found = std::ranges::find(owner_.results_, gradient, &Result::gradient);
    return found == owner_.results_.end() ? nullptr : &found->expected;
  }

  Tensor take(Extents extents) { return Operand(scratch_, lay_out({.type = type()}, extents)).tensor(); }
  Tensor cast(const Tensor& plain) { return in_fp8() ? cast_for_training(scratch_, plain) : plain; }

  kernels::ReferenceDerivatives::Result take_result(int64_t cols) {
    return {take({1, count(), cols}), scratch_.take<float>(count() * cols)};
  }

  Tensor gathered(const Tensor& tokens, const Slots& slots) {
    const Tensor rows = take({1, count(), tokens.cols});
    for_each(device_, element_count(rows),
             kernels::ReferenceInput{tokens.values, scratch_.upload(slots.slots), nullptr, rows});
    return rows;
  }

  Tensor backward_weight(const Weights& weights) {
    const Tensor w = weights.canonical();
    if (w.encoding == Encoding::plain || in_fp8()) return transposed(w);
    const Tensor decoded = take(extents_of(w));
    dequantize(device_, w, decoded);
    return transposed(decoded);
  }

  /// For each expert, a^T * b over its slots. A bias is the product with one column in float32, which is never cast.
  void sum_slots(View MoeGradients::*gradient, const Input& a, const Input& b) const {
    const Expected* out = wanted(gradient);
    if (out == nullptr) return;
    const std::vector<Segment> ranges = segments_of(spec_);
    const int64_t elements = spec_.experts * a.values.cols * b.values.cols;
    Memory memory(device_);
    // Of the spreads' product only the radii count, so the real product may overwrite its values.
    const Expected inherited = {out->values, memory.take<float>(a.spreads || b.spreads ? elements : 0)};
    if (inherited.radii != nullptr) {
      reference_over_ranges(device_, transposed(a.spreads_or_values()), transposed(b.spreads_or_values()), ranges,
                            spec_.experts, false, inherited);
    }
    reference_over_ranges(device_, transposed(a.values), transposed(b.values), ranges, spec_.experts,
                          in_fp8() && b.values.values.type != DType::f32, *out);
    for_each(device_, elements, kernels::AddAllowance{*out, inherited.radii, product_bound(longest_segment(spec_))});
    synchronize(device_);
  }

  /// Gives the gradient of each slot's input, with its spreads for radii.
  Expected reach_x() {
    const Tensor w = backward_weight(owner_.gate_up_);
    const Expected rows = take_expected(scratch_, count() * spec_.k);
    const Expected inherited = {rows.values, scratch_.take<float>(count() * spec_.k)};
    const Tensor spreads = matrix(of_kept_.spreads, DType::f32, count(), spec_.n);
    reference_product(device_, {spreads, w, {}, nullptr, inherited}, on_input_.runs);
    reference_product(device_, {cast(of_kept_.values), w, {}, nullptr, rows}, on_input_.runs);
    const Bound bound = product_bound(spec_.n) + flip_bound(type());
    if (const Expected* out = wanted(&MoeGradients::x)) {
      // Just the weights that multiplied x multiply its gradient.
      const auto* choices = scratch_.upload((pass_.weights_on_input ? on_output_ : on_input_).choices);
      for_each(device_, spec_.m * spec_.k,
               kernels::ReferenceCombine{rows, inherited.radii, bound, type(), choices, pass_.top_k, spec_.k, *out});
    }
    for_each(device_, count() * spec_.k, kernels::AddAllowance{rows, inherited.radii, bound});
    return rows;
  }

  const PassWorkload& owner_;
  const Case& spec_;
  const MoePassProblem& pass_;
  Device device_;
  Memory scratch_;
  Slots on_input_;
  Slots on_output_;
  kernels::ReferenceDerivatives::Result of_kept_;
  kernels::ReferenceDerivatives::Result weighted_;
};

PassWorkload::PassWorkload(const Case& spec, Memory& memory, int weight_copies)
    : LayerWorkload(spec, memory, weight_copies) {
  const Extents kept = {1, spec.m * spec.routing.top_k, spec.n};
  const auto add_result = [&](View MoeGradients::*gradient, std::string_view name, DType type, Extents extents) {
    results_.push_back({gradient, name, GuardedOutput(memory, {.type = type}, extents, {})});
    return results_.back().output.tensor().values;
  };
  MoePassProblem pass = {problem(), spec.pass.value()};
  if (pass.pass == Pass::forward) {
    pass.kept = add_result(nullptr, "kept", x_storage(spec).type, kept);
  } else {
    pass.kept = kept_.emplace(memory, lay_out(x_storage(spec), kept)).tensor().values;
    pass.out = of_out_.emplace(memory, out_.tensor(), spec.out).tensor();
  }
  for (const auto* type = spec.gradients.begin(); const auto& [member, name, extents] : gradient_parts(pass)) {
    if (const std::optional<DType> wanted = *type++)
      pass.gradients.*member = add_result(member, name, *wanted, extents);
  }
  for (const MoeProblem& layer : problems_) {
    pass.w_gate_up = layer.w_gate_up;
    pass.w_down = layer.w_down;
    passes_.push_back(pass);
  }
}

Lineup PassWorkload::lineup(Backend backend, Breadth breadth) const { return lineup_of(backend, breadth, passes_); }

std::vector<KernelSpec> PassWorkload::kernels() const {
  std::vector<KernelSpec> specs = LayerWorkload::kernels();
  const Storage plain = x_storage(spec_);
  if (trains_in_fp8(pass())) {
    Memory pretend(memory_.device(), Memory::Kind::pretend);
    append(specs, kernels_to_cast(x_.tensor()));
    for (const int64_t cols : {spec_.k, spec_.n, out_cols(spec_)}) {
      const Tensor rows = Operand(pretend, lay_out(plain, {1, total_rows(spec_), cols})).tensor();
      append(specs, kernels_to_cast(rows));
      append(specs, kernels_to_cast_ranges(transposed(rows), segments_of(spec_)));
    }
  } else if (spec_.pass == Pass::backward && pass().w_down.encoding != Encoding::plain) {
    for (const Tensor& w : {gate_up_.canonical(), down_.canonical()}) {
      append(specs, quantizing::dequantize_kernels(w, lay_out(plain, extents_of(w)), quantizing::Scales::all));
    }
  }
  return specs;
}

void PassWorkload::prepare() {
  for (Result& result : results_) {
    result.expected = take_expected(memory_, element_count(result.output.tensor()));
    result.output.poison();
  }
  const int64_t slots = spec_.m * spec_.routing.top_k;
  if (spec_.pass == Pass::forward) {
    std::vector<kernels::RowState> states(slots, kernels::RowState::untouched);
    std::fill_n(states.begin(), total_rows(spec_), kernels::RowState::computed);
    kept_rows_ = memory_.upload(states);
    return prepare_forward(results_.front().expected);
  }
  fill_inputs();
  of_out_.value().fill({Data::varied, ~spec_.seed - 2});
  kept_.value().fill({Data::normal, ~spec_.seed - 3});
  std::vector<uint8_t> unused(slots, 1);
  std::fill_n(unused.begin(), total_rows(spec_), 0);
  kept_.value().poison_rows(unused);
  Backward(*this).compute();
}

Verdict PassWorkload::verify() {
  const bool is_forward = spec_.pass == Pass::forward;
  Verdict all = is_forward ? LayerWorkload::verify() : Verdict{};
  for (Result& result : results_) {
    const Verdict one =
        result.output.verify(result.expected, kept_rows_, is_forward ? bound_at(spec_.k) : Bound{.radial = 1},
                             rounding_bound(result.output.tensor().values.type));
    if (!one.ok()) all.fault += text("{}in {}, {}", all.ok() ? "" : "; ", result.name, one.fault);
    all.relative_error = std::max(all.relative_error, one.relative_error);
    all.worst_share = std::max(all.worst_share, one.worst_share);
    all.checksum += one.checksum;
  }
  return all;
}

}  // namespace matmill::measure
