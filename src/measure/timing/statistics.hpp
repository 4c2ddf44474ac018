#pragma once

#include <span>
#include <vector>

namespace matmill::measure {

struct Estimate {
  double median = 0;
  double ci95 = 0;  ///< half the width of the median's 95% confidence interval
};

/// The interval lies between two order statistics, so it assumes no distribution. Five samples or fewer cannot reach
/// 95%, and give their whole range. `samples` is not empty.
Estimate estimate(std::vector<double> samples);

double geometric_mean(std::span<const double> values);

}  // namespace matmill::measure
