#include "measure/timing/statistics.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace matmill::measure {
namespace {

/// How many samples can be dropped from each end while the rest still cover the median with 95% confidence.
std::size_t droppable(std::size_t count) {
  double log_term = -static_cast<double>(count) * std::numbers::ln2;  // of the binomial distribution with p = 1/2
  double tail = std::exp(log_term);
  for (std::size_t dropped = 0;; ++dropped) {
    log_term += std::log(static_cast<double>(count - dropped) / static_cast<double>(dropped + 1));
    tail += std::exp(log_term);
    if (tail > 0.025) return dropped;
  }
}

}  // namespace

Estimate estimate(std::vector<double> samples) {
  std::ranges::sort(samples);
  const std::size_t count = samples.size();
  const std::size_t dropped = droppable(count);
  return {(samples[(count - 1) / 2] + samples[count / 2]) / 2, (samples[count - 1 - dropped] - samples[dropped]) / 2};
}

double geometric_mean(std::span<const double> values) {
  double log_sum = 0;
  for (const double value : values) log_sum += std::log(value);
  return std::exp(log_sum / static_cast<double>(values.size()));
}

}  // namespace matmill::measure
