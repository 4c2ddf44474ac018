// What a package ships compiled beside default_kernels(), so that no ordinary checkpoint waits for NVRTC.
#pragma once

#include <vector>

#include "runtime/kernel.hpp"

namespace matmill {

/// Whatever an H100's default choices load over a grid of sizes: for products and layers, with bf16 or f16
/// activations, in each way that checkpoints store weights, and with the epilogues of their models. Needs no GPU.
std::vector<KernelSpec> checkpoint_kernels();

/// default_kernels(), for a package without room for all: first those that the same checkpoints load with few tokens,
/// then with more, then the others.
std::vector<KernelSpec> default_kernels_by_need(int compute_capability);

}  // namespace matmill
