// A training pass over any grouped products, which may come from several back ends.
#pragma once

#include "backends/steps/wrapper.hpp"
#include "backends/training/pass_plan.hpp"
#include "matmill/training.hpp"

namespace matmill::training {

/// The first candidate has every product's default; each further one departs from it in one product. A candidate counts
/// for the back end of its first product, or else for `otherwise`.
BasicOffer<MoePassProblem> offer_pass(const MoePassProblem& problem, Backend otherwise,
                                      const OfferProduct& offer_product);

using GatheringOffer = BasicOffer<SlotProduct>;
using OfferGathering = std::function<GatheringOffer(const SlotProduct&)>;

/// The same with products that gather tokens as they fetch them. There is none if no product of the pass could.
BasicOffer<MoePassProblem> offer_gathering_pass(const MoePassProblem& problem, const OfferProduct& offer_product,
                                                const OfferGathering& offer_gathering);

}  // namespace matmill::training
