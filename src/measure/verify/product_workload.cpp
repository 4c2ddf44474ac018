#include "measure/verify/product_workload.hpp"

#include <cmath>
#include <tuple>

#include "measure/verify/lineup.hpp"

namespace matmill::measure {
namespace {

using kernels::RowRun;
using kernels::RowState;

int64_t out_batches(const Case& spec) { return spec.grouping == Grouping::masked ? spec.experts : spec.batches; }
int64_t stack_size(const Case& spec) { return spec.grouping == Grouping::none ? spec.batches : spec.experts; }

bool divides_k(const Case& spec) { return spec.task == Task::weight_gradient; }

Extents x_extents(const Case& spec) {
  if (divides_k(spec)) return {1, spec.n, spec.m};
  return {spec.broadcast_x ? 1 : out_batches(spec), spec.m, spec.k};
}

Extents w_extents(const Case& spec) {
  if (divides_k(spec)) return {1, spec.k, spec.m};
  return {spec.broadcast_w ? 1 : stack_size(spec), spec.n, spec.k};
}

Extents out_extents(const Case& spec) {
  if (divides_k(spec)) return {spec.experts, spec.n, spec.k};
  return {out_batches(spec), spec.m, out_cols(spec)};
}

/// The terms of the longest sum.
int64_t depth(const Case& spec) { return divides_k(spec) ? longest_segment(spec) : spec.k; }

Contents w_contents(const Case& spec) { return {spec.data, 3 * spec.seed + 1}; }

/// An activation bends only near zero, so its sums are made about 1.
float x_deviation(const Case& spec) {
  return spec.epilogue.activation == Activation::none ? 1 : 1 / std::sqrt(static_cast<float>(spec.k + 1));
}

/// Different for each batch, and small enough for some values to saturate.
std::vector<float> static_amaxes(const Case& spec, int64_t batches) {
  std::vector<float> amaxes(spec.static_scales ? batches : 0);
  for (int batch = 0; float& amax : amaxes) amax = x_deviation(spec) * static_cast<float>(3 + batch++ % 4);
  return amaxes;
}

/// All that decides a weight's bytes.
auto w_identity(const Case& spec) {
  const auto [encoding, type, fp8_type, group_size, asymmetric] = w_storage(spec);
  const auto [batches, rows, cols] = w_extents(spec);
  return std::tuple(encoding, type, fp8_type, group_size, asymmetric, batches, rows, cols, spec.packed, spec.w,
                    spec.data, spec.seed);
}

}  // namespace

KeptWeights::KeptWeights(Device device, const Case& spec, int copies)
    : spec_(spec), copies_(copies), memory_(device), weights_(memory_, spec, w_extents(spec), copies) {
  weights_.fill(w_contents(spec));
}

bool KeptWeights::serve(const Case& spec, int copies) const {
  return spec.task == Task::product && copies <= copies_ && w_identity(spec) == w_identity(spec_);
}

ProductWorkload::ProductWorkload(const Case& spec, Memory& memory, int weight_copies, const Weights* filled)
    : spec_(spec),
      memory_(memory),
      x_(memory, lay_out(x_storage(spec), x_extents(spec), spec.x), spec.x),
      multiplied_x_(x_.tensor()),
      fills_w_(filled == nullptr),
      w_(fills_w_ ? Weights(memory, spec, w_extents(spec), weight_copies) : *filled),
      out_(memory, out_storage(spec), out_extents(spec), spec.out) {
  if (spec.epilogue.accumulate) addend_.emplace(memory, lay_out(out_storage(spec), extents_of(out_.tensor())));
  if (spec.bias_type) bias_.emplace(memory, lay_out({.type = *spec.bias_type}, {stack_size(spec), 1, spec.n}));
  const Groups groups{spec.grouping, memory.upload(spec.index), /*zero_unowned_rows=*/false, divides_k(spec)};
  const InputQuantization quantize_x{x_quantization(spec), memory.upload(static_amaxes(spec, x_.tensor().batches))};
  for (int copy = 0; copy < weight_copies; ++copy) {
    problems_.push_back({memory.device(), x_.tensor(), w_.copy(copy), out_.tensor(),
                         bias_ ? bias_->tensor().values : View{}, groups, spec.options, spec.epilogue, quantize_x});
  }
}

Lineup ProductWorkload::lineup(Backend backend, Breadth breadth) const {
  return lineup_of(backend, breadth, problems_);
}

std::vector<KernelSpec> ProductWorkload::kernels() const {
  std::vector<KernelSpec> specs = x_.kernels();
  std::ranges::move(w_.kernels(), std::back_inserter(specs));
  std::ranges::move(kernels_to_quantize(x_.tensor(), problem().quantize_x), std::back_inserter(specs));
  if (!divides_k(spec_) || !quantizes_x(problem())) return specs;
  for (const Tensor& operand : {x_.tensor(), w_.canonical()}) {
    std::ranges::move(kernels_to_cast_ranges(operand, segments_of(spec_)), std::back_inserter(specs));
  }
  return specs;
}

kernels::ReferenceOperands ProductWorkload::reference_operands() const {
  return {multiplied_x_, w_.canonical(), problem().bias, nullptr, expected_};
}

std::vector<RowRun> ProductWorkload::row_runs() const {
  std::vector<RowRun> runs;
  for (int64_t batch = 0; spec_.grouping == Grouping::none && batch < spec_.batches; ++batch) {
    runs.push_back({spec_.broadcast_x ? 0 : batch, spec_.broadcast_w ? 0 : batch, batch, 0, batch * spec_.m, spec_.m});
  }
  for (const auto [expert, first_row, rows] : segments_of(spec_)) {
    const int64_t batch = spec_.grouping == Grouping::masked ? expert : 0;
    runs.push_back({batch, expert, expert, first_row, batch * spec_.m + first_row, rows});
  }
  return runs;
}

/// Notes which rows a grouped call must write, and puts NaN in the rows of x that it must not use.
/// If the call is to quantize x, the reference takes those rows as zeros.
void ProductWorkload::complete_x() {
  std::vector<uint8_t> poisoned(problem().x.batches * spec_.m);
  if (spec_.grouping != Grouping::none) {
    std::vector<RowState> states(poisoned.size(), RowState::untouched);
    for (const RowRun& run : row_runs()) {
      for (RowState& state : std::span(states).subspan(run.out_row, run.rows)) {
        state = state == RowState::untouched ? RowState::computed : RowState::contested;
      }
    }
    std::ranges::transform(states, poisoned.begin(), [](RowState state) { return state == RowState::untouched; });
    row_states_ = memory_.upload(states);
  }
  if (spec_.nan_row) x_.poison_row(*spec_.nan_row);
  if (quantizes_x(problem())) {
    x_.clear_rows(poisoned);
    multiplied_x_ = quantized_like_the_call(memory_, x_.tensor(), problem().quantize_x);
  }
  x_.poison_rows(poisoned);
}

/// Puts NaN where a weight gradient's tokens belong to no expert.
void ProductWorkload::poison_unused_tokens() const {
  std::vector<uint8_t> poisoned(spec_.m, 1);
  for (const Segment range : segments_of(spec_)) std::fill_n(poisoned.begin() + range.first_row, range.rows, 0);
  if (spec_.nan_row) poisoned.at(*spec_.nan_row) = 1;
  x_.poison_cols(poisoned);
  w_.poison_cols(poisoned);
}

void ProductWorkload::prepare() {
  const bool is_about_w = spec_.data == Data::single_one || spec_.data == Data::every_scale;
  const float sum_size = x_deviation(spec_) * std::sqrt(static_cast<float>(depth(spec_) + 1));
  x_.fill({is_about_w ? Data::normal : spec_.data, 3 * spec_.seed, x_deviation(spec_)});
  if (fills_w_) w_.fill(w_contents(spec_));
  // As large as the sums, so that a wrong one cannot hide within the bound.
  if (bias_) bias_->fill({Data::normal, 3 * spec_.seed + 2, sum_size});
  if (addend_) addend_->fill({Data::normal, ~spec_.seed, sum_size});
  divides_k(spec_) ? poison_unused_tokens() : complete_x();
  expected_ = take_expected(memory_, out_.tensor().batches * out_.tensor().rows * problem().w.rows);
  if (has_epilogue(problem())) finished_ = take_expected(memory_, element_count(out_.tensor()));
  out_.poison();
  place_addend();
  if (!divides_k(spec_)) return reference_product(memory_.device(), reference_operands(), row_runs());
  reference_over_ranges(memory_.device(), x_.tensor(), w_.canonical(), segments_of(spec_), spec_.experts,
                        quantizes_x(problem()), expected_);
}

void ProductWorkload::borrow_x(void* data) {
  for (Problem& problem : problems_) problem.x.values.data = data;
}

void ProductWorkload::follow_x() {
  const Tensor own = x_.tensor();
  copy_and_wait(memory_.device(), own.values.data, problem().x.values.data, span_bytes(own.values, extents_of(own)));
  complete_x();
  reference_product(memory_.device(), reference_operands(), row_runs());
}

void ProductWorkload::place_addend() const {
  if (!addend_) return;
  for_each(memory_.device(), element_count(out_.tensor()),
           kernels::PlaceAddend{addend_->tensor().values, out_.tensor(), row_states_});
}

Verdict ProductWorkload::verify_after(int calls) {
  const Bound sums = sum_bound(spec_.format, depth(spec_), spec_.activation_type, spec_.options.fast_accumulation);
  const Bound rounding = rounding_bound(out_.tensor().values.type);
  if (!has_epilogue(problem())) {
    const bool exact = spec_.data == Data::ones;
    return out_.verify(expected_, row_states_, exact ? Bound{} : sums, exact ? Bound{} : rounding);
  }
  const kernels::ReferenceActivation activated = {
      spec_.epilogue.activation, spec_.epilogue.swiglu, kernels::ReferenceEpilogue::kFactorError, expected_, sums,
      out_.tensor().cols};
  for_each(
      memory_.device(), element_count(out_.tensor()),
      kernels::ReferenceEpilogue{activated, addend_ ? addend_->tensor().values : View{}, rounding, calls, finished_});
  Verdict verdict = out_.verify(finished_, row_states_, {.radial = 1}, rounding);
  place_addend();
  return verdict;
}

}  // namespace matmill::measure
