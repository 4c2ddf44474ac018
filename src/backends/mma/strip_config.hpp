// The strip kernel's configurations, and the rules that pick one. Pure functions of sizes.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "kernels/mma/strip_params.cuh"
#include "runtime/gpu.hpp"
#include "runtime/kernel.hpp"

namespace matmill::mma {

/// What the choice for one launch depends on.
struct StripSizes {
  kernels::Operands operands;
  kernels::StripRole role = kernels::StripRole::dense;
  bool gated = false;
  int64_t tokens = 0;
  int64_t top_k = 1;
  int64_t experts = 1;
  int64_t width = 0;  ///< of the output
  int64_t k = 0;
  int sm_count = 0;
  int most_shared_bytes = 0;
  int compute_capability = kHopper;

  [[nodiscard]] int64_t pairs() const { return tokens * top_k; }
  [[nodiscard]] int steps() const { return static_cast<int>(ceil_div(k, operands.block_depth())); }
};

struct StripConfig {
  kernels::StripShape shape;
  int capacity = 1;
  int teams = 1;
  int parts = 1;
  int prefetch_steps = 0;

  [[nodiscard]] std::string name() const;
};

KernelSpec strip_kernel(const kernels::StripShape& shape);

std::array<unsigned, 3> strip_grid(const StripConfig& config, const StripSizes& sizes);

kernels::StripLayout strip_layout(const StripConfig& config, const StripSizes& sizes);

/// The shapes that a default can have.
std::vector<kernels::StripShape> default_strip_shapes(const kernels::Operands& operands, kernels::StripRole role,
                                                      int compute_capability);

/// The default first. Empty if a block cannot hold its tokens.
std::vector<StripConfig> strip_configs(const StripSizes& sizes, bool all);

}  // namespace matmill::mma
