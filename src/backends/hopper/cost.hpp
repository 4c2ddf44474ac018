// A model of the dense kernels' time, which ranks their configurations.
#pragma once

#include <algorithm>
#include <functional>
#include <vector>

#include "backends/hopper/heuristics.hpp"
#include "backends/hopper/stream_config.hpp"
#include "backends/hopper/tiled_config.hpp"

namespace matmill::hopper {

/// How many clusters of a size fit on the card at once. Large ones leave some SMs unused.
int resident_clusters(int sm_count, int cluster, int blocks_per_sm);

/// The expected time in nanoseconds, as a function of the model's constants. All that follows from the sizes alone is
/// worked out beforehand, since a fit tries thousands of models. It uses only operations that IEEE 754 rounds exactly.
using Estimate = std::function<double(const CostModel&)>;

Estimate estimate(const StreamConfig& config, const Sizes& sizes);
Estimate estimate(const TiledConfig& config, const Sizes& sizes);
Estimate estimate(Rival rival, const Sizes& sizes);

template <class Config>
double expected_ns(const Config& config, const Sizes& sizes) {
  return estimate(config, sizes)(shipped_costs());
}

/// The configuration with the least expected time; `configs` is not empty.
template <class Config>
Config fastest(const std::vector<Config>& configs, const Sizes& sizes) {
  return std::ranges::min(configs, {}, [&](const Config& config) { return expected_ns(config, sizes); });
}

}  // namespace matmill::hopper
