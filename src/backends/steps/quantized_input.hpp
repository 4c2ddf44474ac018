// Problem::quantize_x as a step before the product, for a back end that does not fuse it.
#pragma once

#include "backends/steps/quantize_step.hpp"
#include "backends/steps/wrapper.hpp"

namespace matmill::quantized_input {

/// `interleaves` is for the formats with 4-bit weights and FP8 activations: see QuantizeStep::interleave().
Offer offer(const Problem& problem, ScaleOrder order, bool interleaves, const OfferProduct& offer_product);

/// The product that follows the step, for a look at its sizes and types. Without quantize_x, that is the problem.
Problem product_of(const Problem& problem);

}  // namespace matmill::quantized_input
