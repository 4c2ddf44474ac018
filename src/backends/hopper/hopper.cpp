#include "backends/hopper/hopper.hpp"

#include "backends/hopper/dense.hpp"
#include "backends/hopper/gradient.hpp"
#include "backends/hopper/grouped.hpp"
#include "backends/hopper/layer.hpp"
#include "backends/hopper/operands.hpp"
#include "backends/hopper/stream.hpp"
#include "backends/hopper/tiled.hpp"
#include "backends/steps/quantized_input.hpp"
#include "core/problem.hpp"

namespace matmill::hopper {
namespace {

std::string kernel_refusal(const Problem& problem) {
  if (problem.groups.divides_k) return gradient_refusal(problem);
  return is_grouped(problem) ? grouped_refusal(problem) : refusal(problem);
}

}  // namespace

Offer offer(const Problem& problem, const GpuInfo& gpu, Breadth breadth) {
  const std::string reason = kernel_refusal(problem);
  if (!reason.empty()) return {{}, reason};
  if (problem.groups.divides_k) return offer_gradient(problem, gpu, breadth);
  return is_grouped(problem) ? offer_grouped(problem, gpu, breadth) : offer_dense(problem, gpu, breadth);
}

Offer offer_quantizing(const Problem& problem, const GpuInfo& gpu, Breadth breadth) {
  if (is_grouped(problem) || !refusal(quantized_input::product_of(problem)).empty()) return {};
  return offer_quantizing_dense(problem, gpu, breadth);
}

MoeOffer offer(const MoeProblem& problem, const GpuInfo& gpu, Breadth breadth) {
  return offer_layer(problem, gpu, breadth);
}

std::vector<KernelSpec> default_kernels() {
  std::vector<KernelSpec> specs = default_gradient_kernels();
  specs.push_back(plan_kernel());
  specs.push_back(grouped_kernel({.operands = {.w_transposed = true}, .narrow_short_tiles = true}));
  for (const kernels::Operands& operands : common_operands()) {
    for (const kernels::StreamShape& shape : default_stream_shapes(operands)) specs.push_back(stream_kernel(shape));
    for (const auto finish : {kernels::Finish::direct, kernels::Finish::gated})
      specs.push_back(tiled_kernel({operands, finish}));
    for (const bool narrow : {false, true})
      specs.push_back(grouped_kernel({.operands = operands, .narrow_short_tiles = narrow}));
    specs.push_back(grouped_kernel({operands, kernels::Finish::gated, /*gathers=*/true}));
  }
  return specs;
}

}  // namespace matmill::hopper
