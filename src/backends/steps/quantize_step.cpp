#include "backends/steps/quantize_step.hpp"

#include "backends/steps/step_tensor.hpp"
#include "core/problem.hpp"
#include "quantize/any_device.hpp"
#include "runtime/gpu.hpp"

namespace matmill {
namespace {

QuantizeOptions options_for(const InputQuantization& how) {
  QuantizeOptions options;
  options.amax = how.amax;
  return options;
}

Tensor describe_target(const Tensor& source, const InputQuantization& how, ScaleOrder order) {
  const bool rows_share_scale = how.encoding == Encoding::fp8_row && how.amax != nullptr;
  const Encoding encoding = rows_share_scale ? Encoding::fp8_tensor : how.encoding;
  Tensor target = with_aligned_rows(quantizing::describe_target({.encoding = encoding}, extents_of(source), {}));
  if (order == ScaleOrder::column_major && encoding == Encoding::fp8_group) {
    target.scales.row_stride = 1;
    target.scales.col_stride = target.rows;
  }
  return target;
}

}  // namespace

QuantizeStep::QuantizeStep(Device device, const Tensor& source, const InputQuantization& how, Arena& arena,
                           ScaleOrder order, const GroupIndex& owners)
    : device_(device), how_(how), owners_(owners), source_(source), target_(source) {
  if (how.encoding == source.encoding) return;
  target_ = arena.take(describe_target(source, how, order));
  scratch_bytes_ = quantizing::quantize_workspace_bytes(device, target_, options_for(how));
  scratch_ = arena.take(scratch_bytes_);
}

void QuantizeStep::interleave() { target_.packed = !is_empty(source_) && quantizing::can_interleave(source_); }

Tensor QuantizeStep::result() const {
  Tensor result = target_;
  if (result.encoding != how_.encoding) result.scales.row_stride = 0;
  result.encoding = how_.encoding;
  return result;
}

void QuantizeStep::launch(void* stream) const {
  if (!has_work()) return;
  if (!is_empty(target_)) {
    quantizing::quantize(device_, source_, target_, options_for(how_), {stream, scratch_, scratch_bytes_}, owners_);
  } else if (const std::size_t bytes = storage_bytes(target_); bytes > 0) {
    fill_bytes(device_, target_.values.data, 0, bytes, stream);  // a product multiplies its zeros by the outer scales
  }
}

std::vector<KernelSpec> QuantizeStep::kernels() const {
  return has_work() ? quantizing::quantize_kernels(source_, target_, options_for(how_), owners_)
                    : std::vector<KernelSpec>{};
}

}  // namespace matmill
