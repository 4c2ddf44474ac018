#include "backends/mma/mma.hpp"

#include <cmath>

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

bool leads(const Problem& problem, const GpuInfo& gpu) {
  return gpu.compute_capability != 90 && problem.w.encoding != Encoding::plain &&
         problem.x.encoding == Encoding::plain && !quantizes_x(problem);
}

bool leads(const MoeProblem& problem, const GpuInfo& gpu) {
  // Hopper's layer takes some 10 microseconds more to start and to end, but then streams a tenth faster.
  constexpr double kMostBytes = 240e6;
  if (gpu.compute_capability != 90) return true;
  const auto pairs = static_cast<double>(problem.x.rows * problem.top_k);
  const auto held = static_cast<double>(problem.w_down.batches);
  const double experts = problem.expert_map != nullptr ? static_cast<double>(problem.global_experts) : held;
  const auto bytes = static_cast<double>(storage_bytes(problem.w_gate_up) + storage_bytes(problem.w_down));
  const bool is_cached = 2 * bytes <= static_cast<double>(gpu.l2_bytes);  // so reading an expert again costs little
  return problem.x.rows <= 16 && (pairs <= 2 * experts || is_cached) &&
         bytes * (1 - std::exp(-pairs / experts)) <= kMostBytes;
}

std::vector<KernelSpec> default_kernels() {
  using enum kernels::StripRole;
  std::vector<KernelSpec> specs;
  for (const kernels::Operands& operands : common_operands()) {
    for (const auto role : {dense, by_expert, by_token}) {
      if (role == dense && !operands.weight_only()) continue;
      for (const kernels::StripShape& shape : default_strip_shapes(operands, role))
        specs.push_back(strip_kernel(shape));
    }
  }
  return specs;
}

}  // namespace matmill::mma
