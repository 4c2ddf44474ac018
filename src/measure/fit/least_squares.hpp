// Nonlinear least squares over positive unknowns. It uses only operations that IEEE 754 rounds exactly, in a fixed
// order, so every machine finds the same values. A library of linear algebra would order its sums to suit the
// processor.
#pragma once

#include <functional>
#include <span>
#include <vector>

namespace matmill::measure {

struct Unknown {
  double least;
  double start;
  double most;
};

/// Always as many.
using Residuals = std::function<std::vector<double>(std::span<const double> values)>;

/// Lowers the residuals' sum of squares by at most `steps` of Levenberg and Marquardt's method, each of which scales
/// the values. They stay within their bounds, and have four significant digits.
void descend(std::span<const Unknown> unknowns, const Residuals& residuals_at, int steps, std::vector<double>& values);

}  // namespace matmill::measure
