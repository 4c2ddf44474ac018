// A mixture-of-experts layer as two grouped products of the tile kernel. The first gathers its tokens as it fetches
// them, and applies the activation.
#pragma once

#include "backends/candidate.hpp"
#include "runtime/gpu.hpp"

namespace matmill::mma {

MoeOffer offer_tile_layer(const MoeProblem& layer, const GpuInfo& gpu, Breadth breadth);

}  // namespace matmill::mma
