#include "backends/steps/activations.hpp"

#include "backends/operands.hpp"
#include "backends/steps/step_tensor.hpp"
#include "matmill/describe.hpp"
#include "quantize/any_device.hpp"

namespace matmill {

bool has_raw_w4a8_tokens(const Problem& problem) {
  return is_fp8(problem.x.encoding) && is_four_bit(problem.w.encoding) && !problem.x.packed;
}

Activations::Activations(const Problem& problem, Arena& arena, W4a8Tokens wanted)
    : problem_(problem),
      interleaves_(has_raw_w4a8_tokens(problem) && wanted == W4a8Tokens::interleaved),
      decodes_(is_decoded(problem.x) || (has_raw_w4a8_tokens(problem) && !interleaves_)),
      tensor_(problem.x) {
  const Tensor& x = problem.x;
  if (interleaves_) {
    tensor_ = with_aligned_rows(x);
    tensor_.cols = tensor_.values.row_stride;
    tensor_.values.data = arena.take(x.batches * tensor_.values.batch_stride);
  }
  if (!decodes_) return;
  tensor_ = arena.take(describe({.type = DType::bf16}, x.batches, x.rows, round_up(x.cols, 8)));
  tensor_.cols = x.cols;
}

void Activations::prepare(void* stream) const {
  if (interleaves_) quantizing::interleave(problem_.device, problem_.x, tensor_.values, stream);
  if (!decodes_) return;
  quantizing::dequantize(problem_.device, problem_.x, tensor_, quantizing::Scales::blocks_only, stream);
}

std::vector<KernelSpec> Activations::kernels() const {
  if (interleaves_) return quantizing::interleave_kernels();
  if (!decodes_) return {};
  return quantizing::dequantize_kernels(problem_.x, tensor_, quantizing::Scales::blocks_only);
}

}  // namespace matmill
