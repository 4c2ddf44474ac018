// A timed case as the choice that the library has to make.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "measure/fit/timings.hpp"

namespace matmill::measure {

/// An entry of our shortlist, or cuBLASLt's default.
struct Option {
  std::string label;
  std::optional<double> us;
  hopper::Estimate expected_ns;
  bool keeps_pace = false;  ///< with the case's first candidate, so that it may be the default if the case is kept
};

struct Sample {
  std::string name;
  Format format = Format::bf16;
  std::vector<Option> options;  ///< those that the rules leave to the models
  double best_us = 0;           ///< of every candidate of every back end
  double attainable_us = 0;     ///< of those that can be a default

  explicit Sample(const TimedCase& timed);

  /// What the API runs with this model.
  [[nodiscard]] const Option& choice(const hopper::CostModel& model) const;
};

struct Samples {
  std::vector<Sample> fitted;
  std::vector<Sample> left_out;
  std::vector<Sample> kept;
  int incomplete = 0;  ///< cases to be left out that lack the time of an option, and so cannot judge a choice

  /// Throws if a case is to keep a candidate that no model can choose.
  explicit Samples(const std::vector<TimedCase>& cases);
};

}  // namespace matmill::measure
