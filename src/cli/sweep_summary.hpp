// What the `sweep` suite says about the choice of kernels across m.
#pragma once

#include <string>
#include <vector>

#include "report/report.hpp"

namespace matmill::cli {

/// For each format and mode: the mean speed-up at few rows, the worst case, and the worst time over that at a larger
/// m. Empty without timed rows of that suite.
std::vector<std::string> sweep_summary(const std::vector<report::ResultRow>& rows);

}  // namespace matmill::cli
