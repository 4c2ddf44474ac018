#include "measure/fit/least_squares.hpp"

#include <algorithm>
#include <numeric>

#include "core/parse.hpp"
#include "core/text.hpp"

namespace matmill::measure {
namespace {

using Vector = std::vector<double>;

double sum_of_squares(const Vector& residuals) {
  return std::inner_product(residuals.begin(), residuals.end(), residuals.begin(), 0.0);
}

/// curvature * step = -slope, for steps that are shares of the values.
struct Equations {
  std::vector<Vector> curvature;
  Vector slope;
};

Equations equations_at(const Vector& values, const Vector& residuals, const Residuals& residuals_at) {
  constexpr double kNudge = 1e-4;
  const std::size_t count = values.size();
  std::vector<Vector> nudged;
  for (std::size_t i = 0; i < count; ++i) {
    Vector moved = values;
    moved[i] *= 1 + kNudge;
    nudged.push_back(residuals_at(moved));
  }
  Equations equations = {std::vector(count, Vector(count)), Vector(count)};
  Vector slopes(count);
  for (std::size_t row = 0; row < residuals.size(); ++row) {
    for (std::size_t i = 0; i < count; ++i) slopes[i] = (nudged[i][row] - residuals[row]) / kNudge;
    for (std::size_t i = 0; i < count; ++i) {
      if (slopes[i] == 0) continue;
      equations.slope[i] += slopes[i] * residuals[row];
      for (std::size_t j = 0; j < count; ++j) equations.curvature[i][j] += slopes[i] * slopes[j];
    }
  }
  return equations;
}

/// By elimination, which needs no pivoting since the curvature is positive definite.
Vector solved(std::vector<Vector> curvature, Vector slope) {
  const std::size_t count = slope.size();
  for (std::size_t pivot = 0; pivot < count; ++pivot) {
    for (std::size_t i = 0; i < count; ++i) {
      if (i == pivot) continue;
      const double factor = curvature[i][pivot] / curvature[pivot][pivot];
      for (std::size_t j = pivot; j < count; ++j) curvature[i][j] -= factor * curvature[pivot][j];
      slope[i] -= factor * slope[pivot];
    }
  }
  for (std::size_t i = 0; i < count; ++i) slope[i] /= -curvature[i][i];
  return slope;
}

Vector stepped(std::span<const Unknown> unknowns, Vector values, Equations equations, double damping) {
  constexpr double kPinned = 1e12;
  for (std::size_t i = 0; i < values.size(); ++i) {
    const bool presses_on_bound = values[i] == (equations.slope[i] > 0 ? unknowns[i].least : unknowns[i].most);
    equations.curvature[i][i] += presses_on_bound ? kPinned : damping;
  }
  const Vector step = solved(std::move(equations.curvature), std::move(equations.slope));
  for (std::size_t i = 0; i < values.size(); ++i) {
    const double scaled = step[i] > 0 ? values[i] * (1 + step[i]) : values[i] / (1 - step[i]);
    values[i] = std::clamp(*number_in<double>(text("{:.4g}", scaled)), unknowns[i].least, unknowns[i].most);
  }
  return values;
}

}  // namespace

void descend(std::span<const Unknown> unknowns, const Residuals& residuals_at, int steps, Vector& values) {
  constexpr double kMostDamping = 1e7;
  double damping = 0.1;
  Vector residuals = residuals_at(values);
  for (int step = 0; step < steps && damping < kMostDamping; ++step) {
    const Equations equations = equations_at(values, residuals, residuals_at);
    for (; damping < kMostDamping; damping *= 4) {
      Vector moved = stepped(unknowns, values, equations, damping);
      Vector after = residuals_at(moved);
      if (sum_of_squares(after) >= sum_of_squares(residuals)) continue;
      values = std::move(moved);
      residuals = std::move(after);
      damping /= 3;
      break;
    }
  }
}

}  // namespace matmill::measure
