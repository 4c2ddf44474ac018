// The cases that `--model` selects, and what their results add up to.
#pragma once

#include <string>
#include <vector>

#include "measure/cases/case.hpp"
#include "measure/cases/model_config.hpp"
#include "report/report.hpp"

namespace matmill::cli {

struct Selection;

/// Empty if the selection names no model.
class ModelPlan {
 public:
  explicit ModelPlan(const Selection& selection);

  [[nodiscard]] std::vector<measure::Case> cases() const;
  /// A table of the products, and what was not derived.
  [[nodiscard]] std::vector<std::string> description() const;
  /// One for each format and count of tokens.
  [[nodiscard]] std::vector<report::ModelStep> steps(const std::vector<report::ResultRow>& rows) const;

 private:
  [[nodiscard]] std::vector<std::int32_t> expert_rows(std::int64_t tokens) const;
  [[nodiscard]] double weight_bytes(Format format) const;
  [[nodiscard]] report::ModelStep step(const std::vector<report::ResultRow>& rows, Format format, std::int64_t tokens,
                                       bool constant_weights) const;

  std::string path_;
  measure::Parallelism parallelism_;
  std::uint64_t seed_;
  std::vector<Format> formats_;
  std::vector<std::int64_t> tokens_;
  measure::Model model_;
};

std::vector<std::string> step_summary(const std::vector<report::ModelStep>& steps);

}  // namespace matmill::cli
