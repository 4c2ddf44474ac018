#include "backends/hopper/cost.hpp"

#include <array>
#include <cmath>
#include <initializer_list>

namespace matmill::hopper {
namespace {

using kernels::Operands;

/// The greatest of several limits, and somewhat more where others come close, since they never overlap perfectly.
double combined(std::initializer_list<double> limits, const CostModel& model) {
  const double greatest = std::max(limits);
  double sum = 0;
  for (const double limit : limits) sum += std::pow(limit / greatest, model.sharpness);
  return greatest * std::pow(sum, 1 / model.sharpness);
}

double real(int64_t count) { return static_cast<double>(count); }

int64_t blocks_of(const Sizes& sizes) { return ceil_div(sizes.k, sizes.operands.block_depth()); }

double memory_ns(const Sizes& sizes, const CostModel& model) {
  const int64_t slabs = ceil_div(sizes.n, kernels::kSlabRows) * blocks_of(sizes);
  return real(sizes.batches) * real(slabs) * sizes.operands.slab_bytes() / (model.memory_share * sizes.memory_gbps);
}

bool promotes(const Operands& operands) { return bits_of(operands.x) == 8; }

}  // namespace

int resident_clusters(int sm_count, int cluster, int blocks_per_sm) {
  // A cluster lies within one of these groups of SMs, as the H100 and H200 have them.
  constexpr std::array kGroups = {8, 16, 16, 16, 16, 16, 18, 18};
  constexpr int kSms = 132;
  int clusters = 0;
  for (const int group : kGroups) clusters += group * blocks_per_sm / cluster;
  return std::max(clusters * sm_count / kSms, 1);
}

double expected_ns(const StreamConfig& config, const Sizes& sizes, const CostModel& model) {
  const kernels::StreamShape& shape = config.shape;
  const Operands& operands = shape.operands;
  const auto [x, y, z] = stream_launch(config, sizes).grid;
  const int64_t grid = int64_t{x} * y * z;
  const bool shares_sm = config.shares_sm();
  const int64_t tiles = grid / config.split;
  int64_t per_sm = ceil_div(tiles, resident_clusters(sizes.sm_count, config.split, 1));
  if (shares_sm && per_sm > 1)
    per_sm = std::max<int64_t>(ceil_div(2 * tiles, resident_clusters(sizes.sm_count, config.split, 2)), 2);
  const double waves = real(ceil_div(per_sm, shares_sm ? 2 : 1));
  const int64_t stages = ceil_div(ceil_div(blocks_of(sizes), shape.depth), config.split);
  const double tokens = real(std::min<int64_t>(shape.tokens, sizes.m));

  const double stage_bytes = shape.weight_stage_bytes() + shape.token_stage_bytes() * tokens / shape.tokens;
  const double tensor = model.tensor_per_token * std::max(shape.tokens, 24) * operands.panels();
  const double lanes = operands.weight_only() ? model.decode
                       : promotes(operands)   ? model.promote_per_token * shape.tokens
                                              : 0;
  const double slabs = real(stages * shape.depth * shape.row_groups);
  const double stage_chain = model.stage_latency + shape.depth * (model.slab_latency + tensor + lanes);
  const double main_loop =
      combined({memory_ns(sizes, model), real(grid * stages) * stage_bytes / model.l2_rate,
                real(per_sm * stages) * stage_bytes / model.sm_rate,
                waves * real(stages) / config.stages * model.latency, real(per_sm) * slabs * tensor,
                real(per_sm) * slabs * lanes, waves * real(ceil_div(stages, shape.k_groups)) * stage_chain},
               model);

  const double out_bytes = 2 * tokens * kernels::kSlabRows * shape.row_groups;
  const int parts = config.split * shape.k_groups;
  const double sum = parts == 1 ? 0 : parts * model.per_part + 2 * out_bytes * shape.k_groups / model.inbox_rate;
  const double ending = (config.split > 1 ? model.exchange : 0) + sum + out_bytes / config.split / model.store_rate;
  return model.launch + (shares_sm && per_sm == 1 ? 0 : model.alone) + (waves - 1) * model.wave + main_loop +
         waves * ending;
}

double expected_ns(const TiledConfig& config, const Sizes& sizes, const CostModel& model) {
  const Operands& operands = sizes.operands;
  const kernels::TiledSchedule schedule = tiled_schedule(config, sizes);
  const int cluster = schedule.cluster();
  const int clusters = schedule.clusters;
  const auto wave = [&](int boxes, int pieces) {
    const double tokens = boxes * kernels::kBoxTokens;
    const double token_bytes = tokens * kernels::kPanelBytes * operands.panels();
    const double weight_bytes = 2 * operands.slab_bytes();
    const double per_token = model.tiled_tensor * operands.panels() + (promotes(operands) ? model.tiled_promote : 0);
    const double block = combined(
        {2 * (config.shape.flipped() ? round_up(boxes, 2) : boxes) * kernels::kBoxTokens * per_token +
             model.tiled_block,
         (weight_bytes + token_bytes) / model.sm_rate, pieces * (cluster * weight_bytes + token_bytes) / model.l2_rate,
         operands.weight_only() ? 2 * model.decode + model.slab_latency : 0},
        model);
    return real(blocks_of(sizes)) * block + boxes * model.tiled_box;
  };
  const int late_pieces = schedule.pieces - schedule.whole_tiles;
  const double whole = real(schedule.whole_tiles / clusters) * wave(config.boxes, clusters);
  const double late = late_pieces == 0 ? 0 : wave(ceil_div(config.boxes, schedule.cuts), late_pieces);
  return model.tiled_launch + combined({whole + late, memory_ns(sizes, model)}, model);
}

}  // namespace matmill::hopper
