// The tiled kernel's configurations, and the rules that pick one. Pure functions of sizes.
#pragma once

#include <string>
#include <vector>

#include "backends/hopper/operands.hpp"
#include "kernels/hopper/tiled_params.cuh"

namespace matmill::hopper {

constexpr int kUsualBand = 8;

struct TiledConfig {
  kernels::TiledShape shape = {};
  int boxes = kernels::kMostBoxes;  ///< of tokens, per tile
  kernels::Sharing sharing = kernels::Sharing::tokens;
  int band = kUsualBand;
  bool streams_weights = false;  ///< L2 evicts them first

  [[nodiscard]] kernels::TiledLayout layout() const { return tiled_layout(shape, boxes); }
  [[nodiscard]] std::string name() const;
};

KernelSpec tiled_kernel(kernels::TiledShape shape);

kernels::TiledSchedule tiled_schedule(const TiledConfig& config, const Sizes& sizes);

/// The configurations that the default is picked from, whose kernels ship compiled.
std::vector<TiledConfig> tiled_shortlist(const Sizes& sizes);

TiledConfig default_tiled_config(const Sizes& sizes);

/// Every sensible configuration, the default first.
std::vector<TiledConfig> all_tiled_configs(const Sizes& sizes);

}  // namespace matmill::hopper
