// Fitting the default choice to timings.
#pragma once

#include <vector>

#include "backends/hopper/heuristics.hpp"
#include "measure/fit/samples.hpp"

namespace matmill::measure {

/// Depends only on the samples that are fitted or kept: not on the shipped model, and not on the machine.
hopper::CostModel fit_costs(const Samples& samples);

/// The kept samples for which this model picks a slower candidate, or one without a time.
std::vector<const Sample*> slowed_samples(const Samples& samples, const hopper::CostModel& model);

/// For a sample that is left out: the time of what the API runs with this model, over that of the best candidate.
double regret(const Sample& sample, const hopper::CostModel& model);

}  // namespace matmill::measure
