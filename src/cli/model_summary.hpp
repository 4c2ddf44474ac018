// A model and its steps as text.
#pragma once

#include <string>
#include <vector>

#include "report/report.hpp"

namespace matmill::cli {

/// A table of the products, and what was not derived. Both are empty without a model.
std::vector<std::string> model_summary(const report::ModelFacts& model);
std::vector<std::string> step_summary(const std::vector<report::ModelStep>& steps);

}  // namespace matmill::cli
