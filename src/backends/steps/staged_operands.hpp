// Operands in a layout that a back end's kernels cannot fetch: their values are first copied to aligned rows.
#pragma once

#include <cstddef>
#include <vector>

#include "backends/steps/wrapper.hpp"

namespace matmill::staged_operands {

/// A larger weight is not copied, since the caller would have to find as much memory again.
constexpr std::size_t kMostWeightBytes = std::size_t{1} << 30;

/// Whether the values of x, w or out have no contiguous axis, or lines along it that are not aligned.
bool has_awkward_matrix(const Problem& problem);

/// For a GPU. It gives no reason for having no candidates: the back end's own stands.
Offer offer(const Problem& problem, const OfferProduct& offer_product);

std::vector<KernelSpec> default_kernels();

}  // namespace matmill::staged_operands
