// Timings of dense products in the compact form that the fit reads. docs/internals/refitting.md has the format.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "backends/hopper/dense.hpp"
#include "report/report.hpp"

namespace matmill::measure {

enum class Use {
  fit,
  test,  ///< left out of the fit, to judge it
  keep,  ///< the default must be the first candidate, or one that is no slower
};

struct LabelledTime {
  std::string label;
  double us = 0;
};

constexpr std::string_view kRivalLabel = "lt";     ///< cuBLASLt's default
constexpr std::string_view kOtherLabel = "other";  ///< the fastest candidate, if it cannot be a default

struct TimedCase {
  Use use = Use::fit;
  std::string card;
  Format format = Format::bf16;
  hopper::Sizes sizes;
  std::vector<LabelledTime> timings;  ///< not empty
};

/// It tells the configurations of a shortlist apart.
std::string label_of(const hopper::DenseConfig& config);

/// The plain dense cases that the Hopper kernels served. `path` names the results in errors.
std::vector<TimedCase> timed_cases_of(const report::Report& results, const std::string& path);

std::vector<TimedCase> read_timings(const std::string& path);
std::string to_text(const std::vector<TimedCase>& cases);

}  // namespace matmill::measure
