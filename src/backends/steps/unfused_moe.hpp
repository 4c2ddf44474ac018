// A mixture-of-experts layer as separate steps around two grouped products.
#pragma once

#include "backends/steps/wrapper.hpp"

namespace matmill::unfused_moe {

/// `offer_product` asks `backend` about each of the two products. If it refuses either, so does the layer.
MoeOffer offer(Backend backend, const MoeProblem& problem, const OfferProduct& offer_product);

}  // namespace matmill::unfused_moe
