// A mixture-of-experts layer as separate steps around two grouped products.
#pragma once

#include <functional>
#include <vector>

#include "backends/candidate.hpp"

namespace matmill::unfused_moe {

/// `offer_product` asks `backend` about each of the two products. If it refuses either, so does the layer.
MoeOffer offer(Backend backend, const MoeProblem& problem, const std::function<Offer(const Problem&)>& offer_product);

/// The steps' kernels, without the products' and the quantizers'.
std::vector<KernelSpec> default_kernels();

}  // namespace matmill::unfused_moe
