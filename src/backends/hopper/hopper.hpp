// Our TMA and wgmma kernels, for compute capability 9.0.
#pragma once

#include <vector>

#include "backends/candidate.hpp"
#include "runtime/gpu.hpp"

namespace matmill::hopper {

/// Pure functions of their arguments: nothing is compiled or loaded before a candidate's first launch.
Offer offer(const Problem& problem, const GpuInfo& gpu, Breadth breadth);
MoeOffer offer(const MoeProblem& problem, const GpuInfo& gpu, Breadth breadth);

/// For a problem with quantize_x: the kernels that quantize it themselves.
Offer offer_quantizing(const Problem& problem, const GpuInfo& gpu, Breadth breadth);

/// For a problem that both can run, whether our default is expected to be faster than cuBLASLt's.
bool beats_cublaslt(const Problem& problem, const GpuInfo& gpu);

std::vector<KernelSpec> default_kernels();

}  // namespace matmill::hopper
