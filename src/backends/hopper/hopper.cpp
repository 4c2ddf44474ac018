#include "backends/hopper/hopper.hpp"

#include <algorithm>
#include <iterator>

#include "backends/hopper/dense.hpp"
#include "backends/hopper/grouped.hpp"
#include "backends/hopper/layer.hpp"
#include "backends/hopper/operands.hpp"
#include "backends/hopper/ranged.hpp"
#include "backends/hopper/stream.hpp"
#include "backends/hopper/tiled.hpp"
#include "backends/steps/quantized_input.hpp"
#include "core/problem.hpp"

namespace matmill::hopper {
namespace {

/// For groups that divide the rows. The ranged kernel comes first only for a transposed w, where it was measured.
Offer offer_by_rows(const Problem& problem, const GpuInfo& gpu, Breadth breadth) {
  if (std::string reason = grouped_refusal(problem); !reason.empty()) return {{}, reason};
  Offer first = offer_grouped(problem, gpu, breadth);
  if (!fills_ranged_tiles(problem)) return first;
  Offer second = offer_ranged(problem, gpu, breadth);
  if (is_transposed(problem.w) && !second.candidates.empty()) std::swap(first, second);
  if (breadth == Breadth::all) std::ranges::copy(second.candidates, std::back_inserter(first.candidates));
  return first;
}

}  // namespace

Offer offer(const Problem& problem, const GpuInfo& gpu, Breadth breadth) {
  if (problem.groups.divides_k) return offer_ranged(problem, gpu, breadth);
  if (is_grouped(problem)) return offer_by_rows(problem, gpu, breadth);
  const std::string reason = refusal(problem);
  return reason.empty() ? offer_dense(problem, gpu, breadth) : Offer{{}, reason};
}

Offer offer_quantizing(const Problem& problem, const GpuInfo& gpu, Breadth breadth) {
  if (is_grouped(problem) || !refusal(quantized_input::product_of(problem)).empty()) return {};
  return offer_quantizing_dense(problem, gpu, breadth);
}

MoeOffer offer(const MoeProblem& problem, const GpuInfo& gpu, Breadth breadth) {
  return offer_layer(problem, gpu, breadth);
}

std::vector<KernelSpec> default_kernels() {
  std::vector<KernelSpec> specs = default_ranged_kernels();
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
  // 4-bit weights take FP8 activations only on request. These stand for the rest, which checkpoint_kernels() has.
  const kernels::Operands int4 = {DType::e4m3, DType::u4, Encoding::int4, DType::bf16, 128};
  const kernels::Operands mxfp4 = {DType::e4m3, DType::e2m1, Encoding::mxfp4};
  for (const auto& operands : {int4, mxfp4}) specs.push_back(stream_kernel(default_stream_shapes(operands).front()));
  specs.push_back(tiled_kernel({mxfp4}));
  specs.push_back(grouped_kernel({.operands = int4, .narrow_short_tiles = true}));
  return specs;
}

}  // namespace matmill::hopper
