#pragma once

#include "backends/candidate.hpp"
#include "runtime/gpu.hpp"

namespace matmill::hopper {

MoeOffer offer_layer(const MoeProblem& problem, const GpuInfo& gpu, Breadth breadth);

}  // namespace matmill::hopper
