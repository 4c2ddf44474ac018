// Launching the gradient kernel, for groups that divide k.
#pragma once

#include <string>
#include <vector>

#include "backends/hopper/product.hpp"
#include "kernels/hopper/gradient_params.cuh"
#include "runtime/gpu.hpp"

namespace matmill::hopper {

std::vector<KernelSpec> default_gradient_kernels();

/// The rule of the gradient kernel that `problem` breaks, or an empty string.
std::string gradient_refusal(const Problem& problem);

Offer offer_gradient(const Problem& problem, const GpuInfo& gpu, Breadth breadth);

}  // namespace matmill::hopper
