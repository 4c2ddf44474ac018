// The results of `bench` as text.
#pragma once

#include <string>
#include <vector>

#include "report/report.hpp"

namespace matmill::cli {

std::string method_line(const report::Method& method, bool on_gpu);

/// Takes rows one at a time, so that each can be shown as soon as it is measured.
class Table {
 public:
  /// The row's line, after a heading if it starts a suite.
  std::vector<std::string> lines_for(const report::ResultRow& row);

 private:
  std::string heading_;
  std::string case_;
};

/// One line for each suite, format and mode: how the chosen back end did against its baseline and the roofline.
std::vector<std::string> headline(const std::vector<report::ResultRow>& rows);

/// How the tuning file's picks did against the untuned ones; empty without a file.
std::vector<std::string> tuned_summary(const std::vector<report::ResultRow>& rows);

}  // namespace matmill::cli
