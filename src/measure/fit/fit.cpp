#include "measure/fit/fit.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "measure/fit/constants.hpp"

namespace matmill::measure {
namespace {

using hopper::CostModel;
using Vector = std::vector<double>;

/// Of an error that all options of a case share, this part is forgiven, since it changes no choice.
constexpr double kForgivenShare = 0.6;
constexpr double kRivalRelevance = 0.3;  ///< its times are erratic
constexpr double kRegretWeight = 3;
constexpr double kStartWeight = 0.1;  ///< holds the constants about which the timings say nothing
constexpr double kKeptWeight = 20;
/// A kept case asks for its choice to win by this share, or by this time if that is less.
constexpr double kLeastLead = 0.002;
constexpr double kLeastLeadNs = 40;

/// Close to log(a / b), whose last bit would depend on the C library.
double log_ratio(double a, double b) { return (a - b) / std::sqrt(a * b); }

double squared(double value) { return value * value; }

/// How well a model predicts the times of a sample and picks among them.
class Errors {
 public:
  explicit Errors(const Sample& sample) : options_(sample.options) {
    const double best_us = *std::ranges::min_element(options_, {}, &Option::us)->us;
    double sum = 0;
    for (const Option& option : options_) {
      const double speed = best_us / *option.us;
      const double relevance = option.label == kRivalLabel ? kRivalRelevance : squared(speed);
      sum += shares_.emplace_back(relevance * squared(speed));
      regrets_.push_back(log_ratio(*option.us, best_us));
    }
    for (double& share : shares_) weights_.push_back(std::sqrt(share /= sum));
  }

  /// The error of each time, with the most weight on the fastest options, and then the regret.
  void append(const CostModel& model, double regret_weight, Vector& residuals) const {
    residuals.resize(residuals.size() + options_.size());
    const std::span values = std::span(residuals).last(options_.size());
    for (std::size_t i = 0; i < values.size(); ++i) values[i] = options_[i].expected_ns(model);
    const double regret = smoothed_regret(values);
    for (std::size_t i = 0; i < values.size(); ++i) values[i] = log_ratio(values[i], 1e3 * *options_[i].us);
    const double shared = std::inner_product(values.begin(), values.end(), shares_.begin(), 0.0);
    for (std::size_t i = 0; i < values.size(); ++i) values[i] = weights_[i] * (values[i] - kForgivenShare * shared);
    residuals.push_back(regret_weight * regret);
  }

 private:
  /// So that it has a slope, an option that is expected to be 3% slower than another is picked e times less often.
  [[nodiscard]] double smoothed_regret(std::span<const double> expected_ns) const {
    const double least_ns = std::ranges::min(expected_ns);
    double picks = 0;
    double regrets = 0;
    for (std::size_t i = 0; i < expected_ns.size(); ++i) {
      const double often = squared(squared(squared(squared(squared(least_ns / expected_ns[i])))));
      picks += often;
      regrets += often * regrets_[i];
    }
    return regrets / picks;
  }

  std::span<const Option> options_;
  Vector shares_;
  Vector weights_;
  Vector regrets_;
};

/// That a kept sample does not pick one option, because another that keeps pace is expected to be faster.
struct Constraint {
  const Sample* sample;
  const Option* barred;
  const Option* allowed = nullptr;  ///< the one that was expected to be fastest when last asked
  double pressure = 0;              ///< the Lagrange multiplier, as a further lead

  /// By how much the allowed option misses its lead; negative if it has more.
  [[nodiscard]] double shortfall(const CostModel& model) const {
    const double allowed_ns = allowed->expected_ns(model);
    return std::min(kLeastLead, kLeastLeadNs / allowed_ns) + log_ratio(allowed_ns, barred->expected_ns(model));
  }

  void pick_allowed(const CostModel& model) {
    allowed = &*std::ranges::min_element(sample->options, {}, [&](const Option& option) {
      return option.keeps_pace ? option.expected_ns(model) : std::numeric_limits<double>::infinity();
    });
  }
};

/// Least squares under those constraints, by an augmented Lagrangian.
class Search {
 public:
  explicit Search(const Samples& samples) : errors_(samples.fitted.begin(), samples.fitted.end()) {
    for (const Unknown& unknown : unknowns_) values_.push_back(unknown.start);
    for (const Sample& sample : samples.kept) {
      for (const Option& option : sample.options) {
        if (!option.keeps_pace) constraints_.push_back({&sample, &option});
      }
    }
  }

  [[nodiscard]] CostModel model() const { return model_of(values_); }

  void descend(int steps, double regret_weight, double kept_weight) {
    constexpr double kFarFromPicked = -0.15;
    const CostModel start = model();
    std::vector<Constraint> near;
    for (Constraint& constraint : constraints_) {
      constraint.pick_allowed(start);
      if (constraint.shortfall(start) > kFarFromPicked) near.push_back(constraint);
    }
    const auto residuals_at = [&](std::span<const double> values) {
      const CostModel tried = model_of(values);
      Vector residuals;
      for (const Errors& errors : errors_) errors.append(tried, regret_weight, residuals);
      for (const Constraint& constraint : near)
        residuals.push_back(kept_weight * std::max(constraint.shortfall(tried) + constraint.pressure, 0.0));
      for (std::size_t i = 0; i < values.size(); ++i)
        residuals.push_back(kStartWeight * log_ratio(values[i], unknowns_[i].start));
      return residuals;
    };
    measure::descend(unknowns_, residuals_at, steps, values_);
  }

  /// Leans harder on the constraints that do not hold, and less on the others.
  void press() {
    const CostModel found = model();
    for (Constraint& constraint : constraints_)
      constraint.pressure = std::max(constraint.pressure + constraint.shortfall(found), 0.0);
  }

 private:
  std::vector<Errors> errors_;
  std::vector<Constraint> constraints_;
  std::vector<Unknown> unknowns_ = unknown_constants();
  Vector values_;
};

}  // namespace

CostModel fit_costs(const Samples& samples) {
  constexpr int kMostRounds = 40;
  Search search(samples);
  // The times come first: far from them, the choices have no slope.
  search.descend(4, 0, 0);
  for (const double kept_weight : {1, 2, 4, 8}) search.descend(3, kRegretWeight, kept_weight);
  for (int round = 0; round < kMostRounds && !slowed_samples(samples, search.model()).empty(); ++round) {
    search.descend(3, kRegretWeight, kKeptWeight);
    search.press();
  }
  return search.model();
}

std::vector<const Sample*> slowed_samples(const Samples& samples, const CostModel& model) {
  std::vector<const Sample*> slowed;
  for (const Sample& sample : samples.kept) {
    if (!sample.choice(model).keeps_pace) slowed.push_back(&sample);
  }
  return slowed;
}

double regret(const Sample& sample, const CostModel& model) { return sample.choice(model).us.value() / sample.best_us; }

}  // namespace matmill::measure
