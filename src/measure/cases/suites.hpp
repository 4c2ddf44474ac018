// The named lists of cases that `bench` times.
#pragma once

#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "measure/cases/case.hpp"

namespace matmill::measure {

struct SuiteOptions {
  std::vector<Format> formats;  ///< empty for the suite's own
  bool small = false;           ///< shrink the shapes until a CPU takes them in moments
  /// Of the tflops suite; a size given here is never shrunk.
  std::optional<int64_t> batch;
  std::optional<int64_t> sequence;
  std::optional<int64_t> hidden;
  uint64_t seed = 0;  ///< of the broad suite's shapes
};

std::span<const std::string_view> suite_names();

std::vector<Case> suite_cases(std::string_view suite, const SuiteOptions& options = {});

}  // namespace matmill::measure
