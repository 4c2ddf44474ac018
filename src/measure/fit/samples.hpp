// What a sweep over all candidates says about the default choice for dense products.
#pragma once

#include <span>
#include <vector>

#include "backends/hopper/dense.hpp"
#include "report/report.hpp"

namespace matmill::measure {

struct TimedConfig {
  hopper::DenseConfig config;
  double us = 0;
};

struct Sample {
  Format format = Format::bf16;
  hopper::Sizes sizes;
  std::vector<TimedConfig> shortlist;  ///< not empty
  double cublaslt_us = 0;              ///< its default
  double best_us = 0;                  ///< of every candidate of every back end
};

struct Samples {
  std::vector<Sample> fitted;
  std::vector<Sample> left_out;  ///< every fourth weight, at all of its m, so that the fit has seen nothing of it
  int incomplete = 0;            ///< dense cases without a time for cuBLASLt's default or for all of the shortlist
};

/// Takes the plain dense cases that the Hopper kernels serve. Of two rows for one candidate, the later counts.
Samples samples_of(std::span<const report::ResultRow> rows, const GpuInfo& gpu);

}  // namespace matmill::measure
