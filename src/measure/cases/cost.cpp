#include "measure/cases/cost.hpp"

#include <algorithm>
#include <set>

#include "measure/cases/quantizers.hpp"

namespace matmill::measure {
namespace {

constexpr double kColdBytes = 400e6;  // eight times an H100's L2
constexpr int kMostCopies = 128;
constexpr int64_t kRowsThatHideTheWeight = 1024;
constexpr double kReferenceBytes = sizeof(double) + sizeof(float);

double value_bytes(const Storage& storage) { return bits_of(describe(storage, 1, 0, 0).values.type) / 8.0; }

/// Per element, with the scales that are numerous enough to matter.
double stored_bytes(const Storage& storage) {
  const Tensor tensor = describe(storage, 1, 0, 0);
  const ScaleBlock block = scale_block(tensor);
  if (block.rows != 1 || block.cols == 0) return value_bytes(storage);
  return value_bytes(storage) + (bits_of(tensor.scales.type) / 8.0 + (has_zero_points(tensor) ? 1 : 0)) / block.cols;
}

double real(int64_t value) { return static_cast<double>(value); }
/// Per element, read and written.
double out_bytes(const Case& spec) { return stored_bytes(out_storage(spec)) * (spec.epilogue.accumulate ? 2 : 1); }

template <class Cost>
double over_links(const Case& chain, const Cost& cost) {
  double sum = 0;
  for (const Case& link : links_of(chain)) sum += cost(link);
  return sum;
}

/// Of one expert or batch.
double weight_elements(const Case& spec) {
  if (spec.task == Task::chain) return over_links(spec, weight_elements);
  return real(spec.n + (spec.task == Task::layer ? out_cols(spec) : 0)) * real(spec.k);
}

double stacked_weights(const Case& spec) {
  if (has_experts(spec)) return spec.experts;
  return spec.broadcast_w ? 1 : real(spec.batches);
}

double used_weights(const Case& spec) {
  if (!has_experts(spec)) return stacked_weights(spec);
  std::set<int32_t> experts;
  for (const Segment segment : segments_of(spec)) experts.insert(segment.expert);
  return real(std::ssize(experts));
}

bool trains_weights(const Case& spec) {
  const auto& [x, topk_weights, w_gate_up, w_down, gate_up_bias, down_bias] = spec.gradients;
  return w_gate_up || w_down;
}

double gradient_elements(const Case& spec) {
  return trains_weights(spec) ? stacked_weights(spec) * weight_elements(spec) : 0;
}

}  // namespace

double flops(const Case& spec) {
  return 2 * real(total_rows(spec)) * weight_elements(spec) * (trains_weights(spec) ? 2 : 1);
}

double traffic_bytes(const Case& spec) {
  if (spec.task == Task::chain) return over_links(spec, traffic_bytes);
  const double x_elements = real(spec.m) * real(spec.k);
  if (spec.task == Task::quantize) return x_elements * (2 + stored_bytes({.encoding = quantizer_of(spec).encoding}));
  if (spec.task == Task::weight_gradient) {
    return real(total_rows(spec)) * real(spec.n + spec.k) * stored_bytes(x_storage(spec)) +
           stacked_weights(spec) * weight_elements(spec) * out_bytes(spec);
  }
  const double weights = used_weights(spec) * weight_elements(spec) * stored_bytes(w_storage(spec));
  const double of_training = spec.pass ? 2 * (real(total_rows(spec)) * real(spec.n) + gradient_elements(spec)) : 0;
  if (spec.task == Task::layer) return weights + x_elements * (2 + out_bytes(spec)) + of_training;
  const double rows = real(total_rows(spec));
  return weights + (spec.broadcast_x ? x_elements : rows * real(spec.k)) * stored_bytes(x_storage(spec)) +
         rows * real(out_cols(spec)) * out_bytes(spec);
}

int weight_copies(const Case& spec) {
  if (spec.task == Task::weight_gradient) return 2;
  if (spec.task == Task::product && !has_experts(spec) && total_rows(spec) >= kRowsThatHideTheWeight) return 2;
  // A layer with few tokens reads only some experts, and those alone must outgrow L2.
  const double weights = spec.task == Task::layer ? used_weights(spec) : stacked_weights(spec);
  const double bytes = spec.task == Task::quantize ? 2 * real(spec.m) * real(spec.k)
                                                   : weights * weight_elements(spec) * value_bytes(w_storage(spec));
  return static_cast<int>(std::clamp<double>(kColdBytes / std::max(bytes, 1.0) + 1, 2, kMostCopies));
}

double memory_bytes(const Case& spec, int weight_copies) {
  if (spec.task == Task::chain)
    return over_links(spec, [&](const Case& link) { return memory_bytes(link, weight_copies); });
  const double rows = real(spec.m) * real(spec.grouping == Grouping::masked ? spec.experts : spec.batches);
  if (spec.task == Task::quantize) return rows * real(spec.k) * (2 * weight_copies + 2);
  const Storage w = w_storage(spec);
  const double bytes_per_weight =
      stored_bytes(w) * (weight_copies + (traits(w.encoding).packs ? 1 : 0)) + (w.encoding == Encoding::plain ? 0 : 2);
  const double inputs = stacked_weights(spec) * weight_elements(spec) * bytes_per_weight + rows * real(spec.k) * 4;
  // An epilogue has a second reference, and may have its sums in the workspace.
  const bool finishes = spec.epilogue.activation != Activation::none || spec.epilogue.accumulate || spec.quantized_out;
  const double per_sum = out_bytes(spec) + kReferenceBytes + (finishes ? kReferenceBytes + sizeof(float) : 0);
  if (spec.task == Task::weight_gradient) {
    return rows * real(spec.n + spec.k) * 4 * weight_copies + stacked_weights(spec) * weight_elements(spec) * per_sum;
  }
  if (spec.task == Task::product) return inputs + rows * real(spec.n) * per_sum;
  return inputs +
         (real(total_rows(spec)) + rows) * real(spec.n + spec.k) * (kReferenceBytes + 4) * (spec.pass ? 2 : 1) +
         gradient_elements(spec) * (kReferenceBytes + 8);
}

}  // namespace matmill::measure
