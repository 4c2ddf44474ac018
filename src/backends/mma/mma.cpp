#include "backends/mma/mma.hpp"

#include "backends/mma/strip_layer.hpp"
#include "backends/operands.hpp"
#include "core/problem.hpp"
#include "core/text.hpp"

namespace matmill::mma {
namespace {

/// Every 8 tokens read and decode the weights again.
constexpr int64_t kMostTokens = 32;

}  // namespace

Offer offer(const Problem& problem, const GpuInfo& gpu, Breadth breadth) {
  if (is_grouped(problem) || problem.out.batches > 1) return {{}, "it serves neither groups nor batches"};
  if (problem.x.rows > kMostTokens) return {{}, text("it serves up to {} rows", kMostTokens)};
  if (problem.x.values.type == DType::f32) return {{}, "there is no kernel for a float32 x"};
  if (std::string reason = strip_refusal(problem); !reason.empty()) return {{}, reason};
  const StripSizes sizes = sizes_of(problem, gpu);
  Offer offered;
  for (const StripConfig& config : strip_configs(sizes, breadth == Breadth::all))
    offered.candidates.push_back(std::make_shared<StripProduct>(sizes, config));
  if (offered.candidates.empty()) offered.refusal = "a row of x does not fit in shared memory";
  return offered;
}

MoeOffer offer(const MoeProblem& problem, const GpuInfo& gpu, Breadth breadth) {
  return offer_strip_layer(problem, gpu, breadth);
}

bool leads(const Problem& /*problem*/, const GpuInfo& /*gpu*/) { return false; }
bool leads(const MoeProblem& /*problem*/, const GpuInfo& /*gpu*/) { return false; }

std::vector<KernelSpec> default_kernels() {
  std::vector<KernelSpec> specs;
  return specs;
}

}  // namespace matmill::mma
