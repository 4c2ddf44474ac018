// Serves quantize_x where groups divide k: both operands are cast first, with each expert's range padded to whole
// groups.
#pragma once

#include "backends/steps/wrapper.hpp"

namespace matmill::training {

Offer offer_cast_ranges(const Problem& problem, const OfferProduct& offer_product);

}  // namespace matmill::training
