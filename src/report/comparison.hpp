// What changed between two runs.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "report/report.hpp"

namespace matmill::report {

/// The gravest first.
enum class Verdict { wrong, lost, failed, noisy, slower, faster, added, same };

std::string_view name(Verdict verdict);

struct Change {
  Verdict verdict = Verdict::same;
  ResultRow row;  ///< names the case
  std::optional<double> before_us;
  std::optional<double> after_us;
  double noise_us = 0;  ///< the half widths of both 95% intervals
  std::string note;

  /// As a share of the time before; empty unless both runs have a time.
  [[nodiscard]] std::optional<double> growth() const;
};

struct Comparison {
  std::optional<double> limit;  ///< the growth at which a case fails
  std::vector<Change> changes;  ///< by verdict, then the largest first
  std::vector<std::string> warnings;

  [[nodiscard]] std::int64_t count(Verdict verdict) const;
  [[nodiscard]] bool passes() const;
  /// The counts, and the mean change.
  [[nodiscard]] std::string summary() const;
};

/// Throws invalid_argument if the runs have no timed case in common.
Comparison compare(const Report& before, const Report& after, std::optional<double> limit);

std::vector<std::string> to_lines(const Comparison& comparison);
std::string to_markdown(const Comparison& comparison);
std::string to_json(const Comparison& comparison);

}  // namespace matmill::report
