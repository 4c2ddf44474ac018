// The cases that a model runs, and what their results add up to.
#pragma once

#include <string>
#include <vector>

#include "measure/cases/case.hpp"
#include "measure/cases/model.hpp"
#include "report/report.hpp"

namespace matmill::measure {

/// Without a name it is empty.
struct ModelPlan {
  std::string name;
  Parallelism parallelism;
  Model model;
  std::vector<ModelFormat> formats;
  std::vector<std::int64_t> tokens;
  std::uint64_t seed = 0;

  /// What a converted model runs in a step, for each format and count of tokens.
  [[nodiscard]] std::vector<Case> cases() const;

  /// Those with and without quantized activations, and vLLM's, in every tuning bucket up to the most tokens.
  [[nodiscard]] std::vector<Case> cases_to_tune() const;

  [[nodiscard]] report::ModelFacts facts() const;
  /// One for each format and count of tokens.
  [[nodiscard]] std::vector<report::ModelStep> steps(const std::vector<report::ResultRow>& rows) const;
};

}  // namespace matmill::measure
