// The baseline for grouped problems: what a program without a grouped kernel would do.
#pragma once

#include <vector>

#include "backends/candidate.hpp"
#include "kernels/groups.cuh"

namespace matmill::measure {

/// One dense call of `backend`'s default for each segment. The problem's own index is not read.
Offer offer_per_expert(Backend backend, const Problem& problem, const std::vector<Segment>& segments);

}  // namespace matmill::measure
