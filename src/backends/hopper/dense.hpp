// Which of our kernels runs a dense problem, and whether it should.
#pragma once

#include <variant>

#include "backends/candidate.hpp"
#include "backends/hopper/cost.hpp"
#include "backends/hopper/stream_config.hpp"
#include "backends/hopper/tiled_config.hpp"

namespace matmill::hopper {

/// For a problem that refusal() accepts.
Offer offer_dense(const Problem& problem, const GpuInfo& gpu, Breadth breadth);

/// For a problem with quantize_x: the candidates that need no other launch. They serve few tokens, and may be none.
Offer offer_quantizing_dense(const Problem& problem, const GpuInfo& gpu, Breadth breadth);

using DenseConfig = std::variant<StreamConfig, TiledConfig>;

inline std::string name_of(const DenseConfig& config) {
  return std::visit([](const auto& known) { return known.name(); }, config);
}

Estimate estimate(const DenseConfig& config, const Sizes& sizes);

/// For a product with no transposed operand, epilogue or option, the default is the first of these with the least
/// expected time.
std::vector<DenseConfig> dense_shortlist(const Sizes& sizes);

/// Of any of those.
double least_expected_ns(const Sizes& sizes, const CostModel& model);

}  // namespace matmill::hopper
