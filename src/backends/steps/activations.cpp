#include "backends/steps/activations.hpp"

#include "backends/operands.hpp"
#include "matmill/describe.hpp"
#include "quantize/any_device.hpp"

namespace matmill {

Activations::Activations(const Problem& problem, Arena& arena) : problem_(problem), tensor_(problem.x) {
  const Tensor& x = problem.x;
  if (!is_decoded(x)) return;
  tensor_ = arena.take(describe({.type = DType::bf16}, x.batches, x.rows, round_up(x.cols, 8)));
  tensor_.cols = x.cols;
}

void Activations::prepare(void* stream) const {
  if (!is_decoded(problem_.x)) return;
  quantizing::dequantize(problem_.device, problem_.x, tensor_, quantizing::Scales::blocks_only, stream);
}

std::vector<KernelSpec> Activations::kernels() const {
  if (!is_decoded(problem_.x)) return {};
  return quantizing::dequantize_kernels(problem_.x, tensor_, quantizing::Scales::blocks_only);
}

}  // namespace matmill
