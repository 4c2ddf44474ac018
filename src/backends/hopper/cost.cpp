#include "backends/hopper/cost.hpp"

#include <array>
#include <bit>
#include <cmath>
#include <initializer_list>

namespace matmill::hopper {
namespace {

using kernels::Operands;

/// The greatest of several limits, and somewhat more where others come close, since they never overlap perfectly.
double combined(std::initializer_list<double> limits, double sharpness) {
  const double greatest = std::max(limits);
  double sum = 0;
  for (const double limit : limits) sum += std::pow(limit / greatest, sharpness);
  return greatest * std::pow(sum, 1 / sharpness);
}

double real(int64_t count) { return static_cast<double>(count); }

int64_t blocks_of(const Sizes& sizes) { return ceil_div(sizes.k, sizes.operands.block_depth()); }

double weight_bytes(const Sizes& sizes) {
  const int64_t slabs = ceil_div(sizes.n, kernels::kSlabRows) * blocks_of(sizes);
  return real(sizes.batches) * real(slabs) * sizes.operands.slab_bytes();
}

double memory_ns(const Sizes& sizes, bool rereads, const CostModel& model) {
  return weight_bytes(sizes) / (model.memory_share * sizes.memory_gbps) * (rereads ? 1 + model.reread : 1);
}

/// The streaming kernel takes its tiles of tokens in turn. Those that run in different waves each read a weight from
/// memory, unless L2 holds it.
double streamed_memory_ns(const Sizes& sizes, double token_tiles, double waves, const CostModel& model) {
  constexpr double kMostCachedBytes = 48 << 20;
  const bool is_cached = weight_bytes(sizes) / real(sizes.batches) <= kMostCachedBytes;
  const double passes = is_cached ? 1 : std::min(token_tiles, waves / real(sizes.batches));
  return std::max(memory_ns(sizes, token_tiles > 1, model), passes * memory_ns(sizes, false, model));
}

/// Of memory's time, the part that passes before the previous kernel ends. `blocks` each read other weights.
double hidden_share(const StreamConfig& config, int64_t blocks, const Sizes& sizes, const CostModel& model) {
  if (!prefetches_deeply(sizes)) return 0;
  const double bytes = real(blocks) * config.prefetch_stages * config.shape.weight_stage_bytes();
  return std::min(model.prefetched * bytes / weight_bytes(sizes), 1.0);
}

/// The tensor cores' clock falls with the share of the card that uses them.
double slowdown(double busy_sms, const Sizes& sizes, const CostModel& model) {
  return 1 + model.power * std::min(busy_sms / sizes.sm_count, 1.0);
}

double decode_ns(const Operands& operands, const CostModel& model) {
  if (!operands.weight_only()) return 0;
  return is_fp8(operands.encoding)       ? model.decode_fp8
         : is_integer(operands.encoding) ? model.decode_int4
                                         : model.decode_fp4;
}

/// A warpgroup's work on a slab, beside the tensor cores'.
double lane_ns(const kernels::StreamShape& shape, int height, const CostModel& model) {
  if (shape.operands.scales_slab_sums(height)) return model.decode_unscaled;
  if (bits_of(shape.operands.x) != 8) return decode_ns(shape.operands, model);
  const bool scales_tokens = shape.operands.scales_token_blocks() && !shape.flipped();
  return height * (model.promote_per_token + (scales_tokens ? model.block_scale_per_token : 0));
}

struct Occupancy {
  double load;  ///< blocks that the busiest SM runs
  double waves;
  double start;  ///< the time before the first block fetches
};

Occupancy occupancy_of(const StreamConfig& config, int64_t tiles, const Sizes& sizes, const CostModel& model) {
  const auto rounds = [&](int blocks_per_sm) {
    const double exact = std::max(real(tiles) / resident_clusters(sizes.sm_count, config.split, blocks_per_sm), 1.0);
    return exact + std::min(model.last_wave, 1.0) * (std::ceil(exact) - exact);
  };
  if (!config.shares_sm()) return {rounds(1), rounds(1), model.launch + model.alone};
  if (rounds(1) > 1) {
    return {rounds(2) > 1 ? 2 * rounds(2) : std::min(rounds(1), 2.0), rounds(2),
            model.launch + model.crowded + (config.split - 1) * model.crowded_split};
  }
  return {1, 1, model.launch + (config.shape.consumer_warps() > 4 && config.shape.tokens > 16 ? model.spread : 0)};
}

}  // namespace

int resident_clusters(int sm_count, int cluster, int blocks_per_sm) {
  if (cluster <= 2) return std::max(sm_count * blocks_per_sm / cluster, 1);
  // A larger cluster lies within one of these groups of SMs. The H100 and H200 have eight more SMs, in pairs.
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
  const auto [load, waves, start] = occupancy_of(config, grid / config.split, sizes, model);
  const int64_t stages = ceil_div(ceil_div(blocks_of(sizes), shape.depth), config.split);
  const double tokens = real(round_up(ceil_div(sizes.m, y), 8));
  const int height = shape.height_for(static_cast<int>(tokens));

  const double stage_bytes = shape.weight_stage_bytes() + shape.token_stage_bytes() * tokens / shape.tokens;
  const double tensor =
      (shape.flipped() ? model.flipped_per_token : model.tensor_per_token) * std::max(height, 24) * operands.panels();
  const double lanes = lane_ns(shape, height, model);
  const double slabs = real(stages * shape.depth * shape.row_groups);
  const bool is_lone =
      bits_of(operands.w) == 16 && shape.row_groups == 1 && height > 64 && y <= 2 && !config.shares_sm();
  const double stage_chain =
      (is_lone ? model.lone_stage_latency : model.stage_latency) + shape.depth * (model.slab_latency + tensor + lanes);
  const double busy_lanes = lanes * (shape.row_groups * shape.k_groups > 2 ? model.three_warpgroups : 1);
  const double issue = model.issue_stage + model.issue_copy * shape.depth * (shape.row_groups + operands.panels());
  const double awaited = 1 - hidden_share(config, grid / y, sizes, model);
  const double main_loop =
      combined({streamed_memory_ns(sizes, y, waves, model) * awaited, real(grid * stages) * stage_bytes / model.l2_rate,
                load * real(stages) * stage_bytes / model.sm_rate, waves * real(stages) / config.stages * model.latency,
                waves * real(stages) * issue, load * slabs * tensor * slowdown(real(grid), sizes, model),
                load * slabs * busy_lanes, waves * real(ceil_div(stages, shape.k_groups)) * stage_chain},
               model.sharpness);

  const double out_bytes = 2 * tokens * kernels::kSlabRows * shape.row_groups;
  const int parts = config.split * shape.k_groups;
  const double sum = parts == 1 ? 0 : parts * model.per_part + 2 * out_bytes * shape.k_groups / model.inbox_rate;
  const double ending = (config.split > 1 ? model.exchange : 0) + sum + out_bytes / config.split / model.store_rate;
  return start + (waves - 1) * model.wave + main_loop + waves * ending;
}

double expected_ns(const TiledConfig& config, const Sizes& sizes, const CostModel& model) {
  using kernels::Sharing;
  const Operands& operands = sizes.operands;
  const kernels::TiledSchedule schedule = tiled_schedule(config, sizes);
  const bool flipped = config.shape.flipped();
  const double blocks = real(flipped ? round_up(blocks_of(sizes), kernels::kLapBlocks) : blocks_of(sizes));
  const auto wave = [&](int boxes, int pieces) {
    const double sms = pieces * schedule.cluster();
    const double token_bytes = boxes * kernels::kBoxBytes * operands.panels();
    const double slab_bytes = 2 * operands.slab_bytes();
    const double read_bytes = token_bytes / (config.sharing == Sharing::tokens ? 2 : 1) +
                              slab_bytes / (config.sharing == Sharing::weights ? 2 : 1);
    const int rows = static_cast<int>(std::min<int64_t>(sizes.m, boxes * kernels::kBoxTokens));
    const double busy_boxes = real(config.shape.height_for(boxes, rows)) / kernels::kBoxTokens;
    const double per_box =
        flipped ? round_up(boxes, 2) * model.tiled_flipped : busy_boxes * model.tiled_tensor * operands.panels();
    const double block = combined({2 * kernels::kBoxTokens * per_box * slowdown(sms, sizes, model) + model.tiled_block,
                                   (slab_bytes + token_bytes) / model.sm_rate, sms * read_bytes / model.l2_rate,
                                   2 * model.tiled_decode * decode_ns(operands, model)},
                                  model.sharpness);
    return blocks * block + boxes * model.tiled_box;
  };
  const int late_pieces = schedule.pieces - schedule.whole_tiles;
  const double whole = real(schedule.whole_tiles / schedule.clusters) * wave(schedule.boxes, schedule.clusters);
  const int late_boxes = std::min(ceil_div(schedule.boxes, schedule.cuts), schedule.all_boxes);
  const double late = late_pieces == 0 ? 0 : wave(late_boxes, late_pieces);
  const bool rereads = schedule.all_boxes > (whole > 0 ? schedule.boxes : late_boxes);
  return model.tiled_launch + (config.sharing == Sharing::tokens ? model.tiled_pair : 0) +
         combined({whole + late, memory_ns(sizes, rereads, model)}, model.sharpness);
}

double expected_ns(const RivalModel& rival, const Sizes& sizes) {
  constexpr double kSharpness = 4;
  constexpr int64_t kTileRows = 128;
  const double rows = real(sizes.batches) * real(sizes.m);
  const double weights = real(sizes.n) * real(sizes.k);
  const double element_bytes = bits_of(sizes.operands.x) / 8.0;
  const double bytes =
      (real(sizes.batches) * weights + rows * real(sizes.k)) * element_bytes + 2 * rows * real(sizes.n);
  const double decoded_bytes = sizes.operands.weight_only() ? 2 * real(sizes.batches) * weights : 0;
  const double missing_rows = sizes.m > kTileRows / 2 ? real(round_up(sizes.m, kTileRows) - sizes.m) : 0;
  const double product = combined(
      {bytes / (rival.memory_share * sizes.memory_gbps), rows * weights / (rival.products_per_sm * sizes.sm_count),
       std::min(real(blocks_of(sizes)) * rival.block, rival.split)},
      kSharpness);
  return rival.launch + decoded_bytes / (rival.decode_share * sizes.memory_gbps) +
         product * (1 + rival.ragged * missing_rows / real(std::max(sizes.m, kTileRows)));
}

}  // namespace matmill::hopper
