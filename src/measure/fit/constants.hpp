// The cost model as a list of numbers, with where a fit starts and what no card could exceed.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "backends/hopper/heuristics.hpp"
#include "measure/fit/least_squares.hpp"

namespace matmill::measure {

/// One for each constant of the model.
std::vector<Unknown> unknown_constants();

/// `values` are in the order of unknown_constants().
hopper::CostModel model_of(std::span<const double> values);

/// The text of src/backends/hopper/fitted.cpp.
std::string source_of(const hopper::CostModel& model, const std::string& cards);

}  // namespace matmill::measure
