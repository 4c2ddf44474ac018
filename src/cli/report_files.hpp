// Saving the results of a run.
#pragma once

#include <string>
#include <vector>

#include "cli/console.hpp"
#include "report/report.hpp"

namespace matmill::cli {

/// Finds before a run what would fail after it, or would overwrite one of its `inputs`. Empty paths are skipped.
void require_writable(const std::vector<std::string>& paths, const std::vector<std::string>& inputs);

/// An empty path asks for no such file.
struct ReportFiles {
  std::string json;
  std::string csv;
  std::string html;

  [[nodiscard]] std::vector<std::string> paths() const { return {json, csv, html}; }

  /// Writes each file that it can, and then throws the first failure.
  void write(const report::Report& report) const;

  /// Like write(), but a failure first puts the results in the temporary folder, or else on the console.
  void write_or_rescue(const report::Report& report, Console& console) const;
};

}  // namespace matmill::cli
