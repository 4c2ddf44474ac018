// Launching the ranged kernel, for experts with many tokens and for groups that divide k.
#pragma once

#include <vector>

#include "backends/candidate.hpp"
#include "backends/training/composed_pass.hpp"
#include "runtime/gpu.hpp"

namespace matmill::hopper {

std::vector<KernelSpec> default_ranged_kernels();

/// Whether the experts have the rows to fill its tiles. Otherwise the grouped kernel's shorter ones waste less.
bool fills_ranged_tiles(const Problem& problem);

Offer offer_ranged(const Problem& problem, const GpuInfo& gpu, Breadth breadth);

training::GatheringOffer offer_gathering(const training::SlotProduct& product, const GpuInfo& gpu);

}  // namespace matmill::hopper
