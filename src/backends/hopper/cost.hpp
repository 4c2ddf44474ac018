// A model of the dense kernels' time, which ranks their configurations.
#pragma once

#include <algorithm>
#include <vector>

#include "backends/hopper/heuristics.hpp"
#include "backends/hopper/stream_config.hpp"
#include "backends/hopper/tiled_config.hpp"

namespace matmill::hopper {

/// How many clusters of a size fit on the card at once. Large ones leave some SMs unused.
int resident_clusters(int sm_count, int cluster, int blocks_per_sm);

double expected_ns(const StreamConfig& config, const Sizes& sizes, const CostModel& model);
double expected_ns(const TiledConfig& config, const Sizes& sizes, const CostModel& model);
double expected_ns(const RivalModel& rival, const Sizes& sizes);

/// The configuration with the least expected time; `configs` is not empty.
template <class Config>
Config fastest(const std::vector<Config>& configs, const Sizes& sizes) {
  const CostModel& model = shipped_heuristics().costs;
  return std::ranges::min(configs, {}, [&](const Config& config) { return expected_ns(config, sizes, model); });
}

}  // namespace matmill::hopper
