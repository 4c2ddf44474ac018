#include "backends/hopper/hopper.hpp"

#include "backends/hopper/dense.hpp"
#include "backends/hopper/grouped.hpp"
#include "backends/hopper/layer.hpp"
#include "backends/hopper/operands.hpp"
#include "backends/hopper/stream.hpp"
#include "backends/hopper/tiled.hpp"
#include "backends/steps/quantized_input.hpp"
#include "core/problem.hpp"
#include "core/text.hpp"

namespace matmill::hopper {
namespace {

std::string card_refusal(const GpuInfo& gpu) {
  if (gpu.compute_capability == 90) return {};
  return text("the kernels need compute capability 9.0, and this card has {}.{}", gpu.compute_capability / 10,
              gpu.compute_capability % 10);
}

}  // namespace

Offer offer(const Problem& problem, const GpuInfo& gpu, Breadth breadth) {
  std::string reason = card_refusal(gpu);
  if (reason.empty() && problem.groups.divides_k) reason = "there is no kernel for groups that divide k";
  if (reason.empty()) reason = is_grouped(problem) ? grouped_refusal(problem) : refusal(problem);
  if (!reason.empty()) return {{}, reason};
  return is_grouped(problem) ? offer_grouped(problem, gpu, breadth) : offer_dense(problem, gpu, breadth);
}

Offer offer_quantizing(const Problem& problem, const GpuInfo& gpu, Breadth breadth) {
  if (!card_refusal(gpu).empty() || is_grouped(problem) || !refusal(quantized_input::product_of(problem)).empty())
    return {};
  return offer_quantizing_dense(problem, gpu, breadth);
}

MoeOffer offer(const MoeProblem& problem, const GpuInfo& gpu, Breadth breadth) {
  const std::string reason = card_refusal(gpu);
  return reason.empty() ? offer_layer(problem, gpu, breadth) : MoeOffer{{}, reason};
}

std::vector<KernelSpec> default_kernels() {
  std::vector<KernelSpec> specs = {plan_kernel()};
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
