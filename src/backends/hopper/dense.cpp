#include "backends/hopper/dense.hpp"

#include <algorithm>
#include <limits>

#include "backends/hopper/grouped.hpp"
#include "backends/hopper/hopper.hpp"
#include "backends/hopper/stream.hpp"
#include "backends/hopper/tiled.hpp"

namespace matmill::hopper {
namespace {

constexpr int64_t kMostStreamedRows = 1024;
constexpr int64_t kMostStreamedBatches = 65535;  // the grid's limit along z

bool considers_tiles(const Sizes& sizes) { return sizes.m > kernels::kBoxTokens; }

/// The dense kernels store a gated result directly, 64 columns to a tile, which is half of a quantized group.
bool can_tile(const Problem& problem) {
  return !kernels::is_gated(problem.epilogue.activation) || has_direct_output(problem);
}

bool can_stream(const Problem& problem, const Sizes& sizes) {
  return !sizes.operands.transposed() && can_tile(problem) && sizes.m <= kMostStreamedRows &&
         sizes.batches <= kMostStreamedBatches;
}

bool can_quantize_x(const Problem& problem) {
  constexpr int64_t kMostRows = 16;
  constexpr int64_t kMostValuesForAmax = 20 << 10;  // which every block reads before its first product
  const Tensor& x = problem.x;
  const auto& [encoding, amax] = problem.quantize_x;
  const bool has_amax = has_outer_scale(encoding) && (amax != nullptr || x.rows * x.cols <= kMostValuesForAmax);
  return is_fp8(encoding) && (encoding == Encoding::fp8_group || has_amax) && x.rows <= kMostRows &&
         problem.out.batches == 1 && bits_of(x.values.type) == 16 && has_aligned_runs(x, 8) &&
         !problem.options.batch_invariant;
}

/// The streaming kernel is not persistent, so under a limit on SMs its whole grid must fit.
bool keeps_limit(const Problem& problem, const Sizes& sizes, const StreamConfig& config) {
  const auto [x, y, z] = stream_launch(config, sizes).grid;
  return problem.options.max_sms == 0 || int64_t{x} * y * z <= sizes.sm_count;
}

std::vector<StreamConfig> stream_configs(const Problem& problem, const Sizes& sizes, Breadth breadth) {
  if (!can_stream(problem, sizes)) return {};
  std::vector<StreamConfig> configs;
  if (problem.options.batch_invariant) {
    configs = {sequential_stream_config(sizes)};
  } else {
    configs = breadth == Breadth::all ? all_stream_configs(sizes) : std::vector{default_stream_config(sizes)};
  }
  if (!keeps_limit(problem, sizes, configs.front())) return {};
  std::erase_if(configs, [&](const StreamConfig& config) { return !keeps_limit(problem, sizes, config); });
  return configs;
}

std::vector<TiledConfig> tiled_configs(const Problem& problem, const Sizes& sizes, Breadth breadth) {
  if (!can_tile(problem)) return {};
  return breadth == Breadth::all ? all_tiled_configs(sizes) : std::vector{default_tiled_config(sizes)};
}

/// The grouped kernel's tiles are twice as wide, and it takes batches as groups.
Offer offer_as_groups(const Problem& problem, const Sizes& sizes, const GpuInfo& gpu, Breadth breadth) {
  const int64_t tiles =
      ceil_div(sizes.m, kernels::kMaxChunkRows) * ceil_div(sizes.n, 4 * kernels::kSlabRows) * sizes.batches;
  if (sizes.operands.transposed() || problem.x.batches != problem.w.batches || problem.w.batches != sizes.batches ||
      2 * tiles < sizes.sm_count) {
    return {
        {},
        "this gated activation is fused only for large products whose operands are neither transposed nor broadcast"};
  }
  return offer_grouped(problem, gpu, breadth);
}

}  // namespace

Offer offer_dense(const Problem& problem, const GpuInfo& gpu, Breadth breadth) {
  const Sizes sizes = sizes_of(problem, gpu);
  const std::vector<StreamConfig> streams = stream_configs(problem, sizes, breadth);
  const std::vector<TiledConfig> tilings = tiled_configs(problem, sizes, breadth);
  Offer streamed;
  for (const StreamConfig& config : streams) streamed.candidates.push_back(stream_product(problem, sizes, config));
  Offer tiled = tilings.empty() ? offer_as_groups(problem, sizes, gpu, breadth) : Offer{};
  for (const TiledConfig& config : tilings) tiled.candidates.push_back(tiled_product(problem, sizes, config));

  const auto streaming_is_faster = [&] {
    if (!considers_tiles(sizes) || tiled.candidates.empty()) return true;
    return !tilings.empty() && expected_ns(streams.front(), sizes) <= expected_ns(tilings.front(), sizes);
  };
  const bool stream_first = !streams.empty() && streaming_is_faster();
  Offer first = stream_first ? streamed : tiled;
  if (breadth == Breadth::all)
    std::ranges::copy((stream_first ? tiled : streamed).candidates, std::back_inserter(first.candidates));
  return first;
}

Offer offer_quantizing_dense(const Problem& problem, const GpuInfo& gpu, Breadth breadth) {
  if (!can_quantize_x(problem)) return {};
  const Sizes sizes = sizes_of(problem, gpu);
  const std::vector<StreamConfig> configs = stream_configs(problem, sizes, breadth);
  if (configs.empty() || !quantizes_in_time(configs.front(), sizes)) return {};
  Offer offered;
  for (const StreamConfig& config : configs) offered.candidates.push_back(stream_product(problem, sizes, config));
  return offered;
}

Estimate estimate(const DenseConfig& config, const Sizes& sizes) {
  return std::visit([&](const auto& known) { return estimate(known, sizes); }, config);
}

std::vector<DenseConfig> dense_shortlist(const Sizes& sizes) {
  std::vector<DenseConfig> configs;
  if (sizes.m <= kMostStreamedRows) std::ranges::copy(stream_shortlist(sizes), std::back_inserter(configs));
  if (considers_tiles(sizes)) std::ranges::copy(tiled_shortlist(sizes), std::back_inserter(configs));
  return configs;
}

double least_expected_ns(const Sizes& sizes, const CostModel& model) {
  double least = std::numeric_limits<double>::infinity();
  for (const DenseConfig& config : dense_shortlist(sizes)) least = std::min(least, estimate(config, sizes)(model));
  return least;
}

bool beats_cublaslt(const Problem& problem, const GpuInfo& gpu) {
  // cuBLASLt would need another pass over memory to finish the output.
  if (problem.epilogue.activation != Activation::none || problem.out.encoding != Encoding::plain) return true;
  const Sizes sizes = sizes_of(problem, gpu);
  return !sizes.operands.transposed() && favour_ours(format_of(problem), sizes, shipped_costs());
}

}  // namespace matmill::hopper
