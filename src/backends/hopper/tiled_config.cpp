#include "backends/hopper/tiled_config.hpp"

#include <algorithm>
#include <array>

#include "backends/hopper/cost.hpp"
#include "backends/hopper/variations.hpp"
#include "core/text.hpp"

namespace matmill::hopper {
namespace {

using kernels::Sharing;

int span(const TiledConfig& config, Sharing sharing) { return config.sharing == sharing ? 2 : 1; }

int32_t all_boxes(const TiledConfig& config, const Sizes& sizes) {
  return static_cast<int32_t>(ceil_div(sizes.m, kernels::kBoxTokens * span(config, Sharing::weights)));
}

/// Tokens that can stay in L2 make a single band, past which the weights stream once.
TiledConfig make_config(const Sizes& sizes, int boxes, Sharing sharing) {
  constexpr int64_t kMostResidentBytes = 16 << 20;
  TiledConfig config = {{sizes.operands, sizes.finish}, boxes, sharing};
  const int row_tiles = ceil_div(all_boxes(config, sizes), boxes);
  config.streams_weights = sizes.batches == 1 && row_tiles <= 2 * kUsualBand &&
                           sizes.m * sizes.k * bits_of(sizes.operands.x) / 8 <= kMostResidentBytes;
  if (config.streams_weights && row_tiles > kUsualBand) config.band = 2 * kUsualBand;
  return config;
}

}  // namespace

std::string TiledConfig::name() const {
  constexpr std::array kShared = {"nothing", "tokens", "weights"};
  return text("tiled {}x128 shares={} stages={} staged={} band={} evict={}", boxes * kernels::kBoxTokens,
              kShared.at(static_cast<std::size_t>(sharing)), layout().stages, shape.staged_boxes, band,
              int{streams_weights});
}

KernelSpec tiled_kernel(kernels::TiledShape shape) {
  auto& [operands, finish, staged_boxes] = shape;
  operands.invariant = false;  // its tiles are all tall enough, so one kernel serves both modes
  return {"kernels/hopper/tiled.cuh", text("Tiled<TiledShape{{.operands = {}, .finish = {}, .staged_boxes = {}}}>",
                                           spelled(operands), spelled(finish), staged_boxes)};
}

kernels::TiledSchedule tiled_schedule(const TiledConfig& config, const Sizes& sizes) {
  const int32_t boxes = all_boxes(config, sizes);
  const int32_t row_tiles = ceil_div(boxes, config.boxes);
  const auto columns = static_cast<int32_t>(ceil_div(sizes.n, 2 * kernels::kSlabRows * span(config, Sharing::tokens)));
  const auto tiles = static_cast<int32_t>(sizes.batches * row_tiles * columns);
  int clusters = sizes.sm_count / cluster_size(config.sharing);
  // Waves of whole columns of a band share more of their reads, which is worth a few idle SMs if it costs no wave.
  const int aligned = clusters / config.band * config.band;
  if (row_tiles >= config.band && aligned > 0 && ceil_div(tiles, aligned) == ceil_div(tiles, clusters) &&
      tiles % aligned == 0) {
    clusters = aligned;
  }
  const int32_t late = tiles % clusters;
  const int cuts = late == 0 ? 1 : ceil_div(config.boxes, ceil_div(config.boxes, clusters / late));
  const int32_t pieces = tiles - late + late * cuts;
  return {.sharing = config.sharing,
          .clusters = std::min(clusters, pieces),
          .all_boxes = boxes,
          .boxes = config.boxes,
          .row_tiles = row_tiles,
          .columns = columns,
          .band = config.band,
          .whole_tiles = tiles - late,
          .cuts = cuts,
          .pieces = pieces};
}

std::vector<TiledConfig> tiled_shortlist(const Sizes& sizes) {
  // A flipped tile takes as long for an odd number of boxes as for one more.
  const int step = kernels::TiledShape{sizes.operands, sizes.finish}.flipped() ? 2 : 1;
  std::vector<TiledConfig> configs;
  for (const Sharing sharing : {Sharing::tokens, Sharing::weights, Sharing::nothing}) {
    const int64_t boxes = all_boxes({.sharing = sharing}, sizes);
    if (sharing != Sharing::nothing && sizes.sm_count < 2) continue;
    if (sharing == Sharing::weights && (sizes.m <= 2 * kernels::kBoxTokens || sizes.m > 1024)) continue;
    if (sharing == Sharing::nothing && sizes.m > 512 && !configs.empty()) continue;
    const auto most = static_cast<int>(std::min<int64_t>(boxes, kernels::kMostBoxes));
    for (int height = round_up(most, step); height > 0; height -= step)
      configs.push_back(make_config(sizes, height, sharing));
  }
  return configs;
}

TiledConfig default_tiled_config(const Sizes& sizes) { return fastest(tiled_shortlist(sizes), sizes); }

std::vector<TiledConfig> all_tiled_configs(const Sizes& sizes) {
  Variations all(default_tiled_config(sizes));
  for (const TiledConfig& other : tiled_shortlist(sizes)) all.add(other);
  all.vary([](TiledConfig& c) { c.streams_weights ^= true; });
  if (sizes.m >= 2048) {
    for (const int band : {4, 8, 16}) all.vary([&](TiledConfig& c) { c.band = band; });
    if (sizes.sm_count > 1) all.vary([](TiledConfig& c) { c.sharing = Sharing::weights; });
  }
  const kernels::TiledShape shape = all.configs.front().shape;
  if (sizes.m <= 2 * kernels::kBoxTokens || shape.finish != kernels::Finish::direct || shape.flipped())
    return all.configs;
  for (const int boxes : {1, 4}) all.vary([&](TiledConfig& c) { c.shape.staged_boxes = boxes; });
  return all.configs;
}

}  // namespace matmill::hopper
