#include "backends/hopper/cost.hpp"

#include <array>
#include <cmath>

namespace matmill::hopper {
namespace {

using kernels::Operands;
using Constant = double CostModel::*;

/// The greatest of several limits, and somewhat more where others come close, since they never overlap perfectly.
template <class... Limits>
double combined(Limits... limits) {
  return std::sqrt(std::sqrt((((limits * limits) * (limits * limits)) + ...)));
}

double real(int64_t count) { return static_cast<double>(count); }

double value_of(Constant constant, const CostModel& model) { return constant == nullptr ? 0 : model.*constant; }

int64_t blocks_of(const Sizes& sizes) { return ceil_div(sizes.k, sizes.operands.block_depth()); }

double weight_bytes(const Sizes& sizes) {
  const int64_t slabs = ceil_div(sizes.n, kernels::kSlabRows) * blocks_of(sizes);
  return real(sizes.batches) * real(slabs) * sizes.operands.slab_bytes();
}

/// Of the activations, if each takes `bits`, and of the output.
double token_bytes(const Sizes& sizes, int bits) {
  const int64_t out_bytes = sizes.finish == kernels::Finish::gated ? sizes.n : 2 * sizes.n;
  return real(sizes.batches) * real(sizes.m) * real(sizes.k * bits / 8 + out_bytes);
}

/// The tensor cores' clock falls with the share of the card that uses them.
double busy_share(int64_t blocks, const Sizes& sizes) { return std::min(real(blocks) / sizes.sm_count, 1.0); }

/// What it takes to bring a slab into the tensor cores' type, for a tile of that height; null if it is in it.
Constant decoding_of(const Operands& operands, int height) {
  if (!operands.decodes_weights()) return nullptr;
  // Decoding 4 bits to FP8 is not fitted. Each borrows the time of the decoder nearest in instructions.
  if (operands.w4a8()) return is_integer(operands.encoding) ? &CostModel::decode_unscaled : &CostModel::decode_int4;
  switch (operands.encoding) {
    case Encoding::int4:
      return operands.scales_slab_sums(height) ? &CostModel::decode_unscaled : &CostModel::decode_int4;
    case Encoding::nvfp4:
    case Encoding::mxfp4: return &CostModel::decode_fp4;
    case Encoding::fp8_tensor:
    case Encoding::fp8_row:
    case Encoding::fp8_group:
    case Encoding::fp8_block:
    case Encoding::mxfp8: return &CostModel::decode_fp8;
    case Encoding::plain: break;
  }
  return nullptr;
}

/// How the streaming kernel's blocks lie on the card.
struct Occupancy {
  double load;  ///< blocks that the busiest SM runs
  double waves;
  Constant delay;            ///< what that adds to the launch
  double crowded_peers = 0;  ///< the further blocks of a cluster, if the SMs have no room to spare
};

Occupancy occupancy_of(const StreamConfig& config, int64_t tiles, const Sizes& sizes) {
  constexpr int kSmSharedBytes = 228 << 10;
  constexpr int kReservedBytes = 1 << 10;  // for each block
  constexpr int kMostBlocks = 4;
  const auto rounds = [&](int blocks_per_sm) {
    return real(ceil_div(tiles, resident_clusters(sizes.sm_count, config.split, blocks_per_sm)));
  };
  if (!config.shares_sm()) return {rounds(1), rounds(1), &CostModel::alone};
  if (rounds(1) == 1) {
    return {1, 1, config.shape.consumer_warps() > 4 && config.shape.tokens > 16 ? &CostModel::spread : nullptr};
  }
  // A short k needs a short ring, so more than two blocks may fit.
  const int room = std::min(kSmSharedBytes / (config.layout().bytes + kReservedBytes), kMostBlocks);
  int blocks = 2;
  while (blocks < room && rounds(blocks) > 1) ++blocks;
  return {rounds(blocks) > 1 ? rounds(1) : blocks, rounds(blocks), &CostModel::twins,
          blocks == room ? config.split - 1.0 : 0};
}

/// Memory's time for the streaming kernel, which takes its tiles of tokens in turn.
auto streamed_memory(const StreamConfig& config, const Sizes& sizes, int64_t blocks, int64_t token_tiles,
                     double waves) {
  constexpr double kMostCachedBytes = 48 << 20;
  const double weights = weight_bytes(sizes);
  const double tokens = token_bytes(sizes, bits_of(sizes.operands.x));
  const double rereads = 2 * (1 - 1 / real(token_tiles));
  // Tiles that run in different waves each read a weight from memory, unless L2 holds it.
  const bool is_cached = weights / real(sizes.batches) <= kMostCachedBytes;
  const double passes = is_cached ? 1 : std::min(real(token_tiles), waves / real(sizes.batches));
  const double early_bytes = real(blocks / token_tiles) * config.prefetch_stages * config.shape.weight_stage_bytes();
  const double prefetched = starts_early(config, sizes) && prefetches_deeply(sizes) ? early_bytes / weights : 0;
  return [=, peak = real(sizes.memory_gbps)](const CostModel& model) {
    const double awaited = std::max(1 - model.prefetched * prefetched, 0.0);
    return (weights * std::max(1 + model.reread * rereads, passes) * awaited + tokens) / (model.memory_share * peak);
  };
}

/// The time that a block of the streaming kernel takes to add up the parts of its tile.
auto streamed_sum(const StreamConfig& config, double tokens) {
  const kernels::StreamShape& shape = config.shape;
  const int parts = config.split * shape.k_groups;
  const double bytes = 4 * tokens * kernels::kSlabRows * shape.row_groups * shape.k_groups;
  return [=, is_split = config.split > 1, is_late = config.inbox_in_ring](const CostModel& model) {
    const double exchange = model.exchange + (is_late ? model.late_exchange : 0);
    return parts == 1 ? 0 : parts * model.per_part + bytes / model.inbox_rate + (is_split ? exchange : 0);
  };
}

/// The time of one wave of the tiled kernel, in which `pieces` clusters take `boxes` of tokens each.
auto tiled_wave(const TiledConfig& config, const Sizes& sizes, int boxes, int pieces) {
  using kernels::Sharing;
  const Operands& operands = sizes.operands;
  const bool flipped = config.shape.flipped();
  const double blocks = real(flipped ? round_up(blocks_of(sizes), kernels::kLapBlocks) : blocks_of(sizes));
  const int sms = pieces * cluster_size(config.sharing);
  const double busy = busy_share(sms, sizes);
  const double tokens = boxes * kernels::kBoxBytes * operands.panels();
  const double slabs = 2 * operands.slab_bytes();
  const double l2_bytes = sms * (tokens / (config.sharing == Sharing::tokens ? 2 : 1) +
                                 slabs / (config.sharing == Sharing::weights ? 2 : 1));
  const int rows = static_cast<int>(std::min<int64_t>(sizes.m, boxes * kernels::kBoxTokens));
  const int height = flipped ? round_up(boxes, 2) * kernels::kBoxTokens : config.shape.height_for(boxes, rows);
  const double products = 2 * height * operands.panels();
  const double laps = real(operands.panels()) / config.layout().stages;
  const Constant decoding = decoding_of(operands, height);
  const Constant epilogue = sizes.finish == kernels::Finish::direct ? nullptr : &CostModel::tiled_epilogue;
  return [=](const CostModel& model) {
    const double tensor = products * (flipped ? model.tiled_flipped : model.tiled_tensor);
    const double lanes =
        decoding == nullptr ? 0 : 2 * model.tiled_decode * model.*decoding + model.tiled_tensor_in_lanes * tensor;
    const double block = combined(tensor * (1 + model.power * busy), lanes, (slabs + tokens) / model.sm_rate,
                                  l2_bytes / model.l2_rate, laps * model.tiled_latency);
    return blocks * block + boxes * (model.tiled_box + value_of(epilogue, model));
  };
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

Estimate estimate(const StreamConfig& config, const Sizes& sizes) {
  const kernels::StreamShape& shape = config.shape;
  const Operands& operands = shape.operands;
  const auto [x, y, z] = stream_launch(config, sizes).grid;
  const int64_t blocks = int64_t{x} * y * z;
  const Occupancy card = occupancy_of(config, blocks / config.split, sizes);
  const int64_t stages = ceil_div(ceil_div(blocks_of(sizes), shape.depth), config.split);
  const double tokens = real(round_up(ceil_div(sizes.m, y), 8));
  const int height = shape.height_for(static_cast<int>(tokens));
  const auto memory = streamed_memory(config, sizes, blocks, y, card.waves);
  const auto sum = streamed_sum(config, tokens);

  // A stage.
  const double weight_bytes = shape.weight_stage_bytes();
  const double token_bytes = shape.token_stage_bytes() * tokens / shape.tokens;
  const double depth = shape.depth;
  const double copies = depth * (shape.row_groups + operands.panels());
  const bool is_lone = operands.main_loop() == kernels::MainLoop::halves && shape.row_groups == 1 && height > 64 &&
                       y <= 2 && !config.shares_sm();
  // A slab.
  const bool flipped = shape.flipped();
  const double products = std::max(height, 16) * operands.panels();
  const double promoted = operands.multiplies_fp8() ? height : 0;
  const double block_scaled = operands.scales_token_blocks() && !flipped ? height : 0;
  const Constant decoding = decoding_of(operands, height);
  // How many of them the card, the busiest SM, a producer, a slot and a warpgroup go through.
  const double card_stages = real(blocks * stages);
  const double sm_stages = card.load * real(stages);
  const double sm_slabs = sm_stages * depth * shape.row_groups;
  const double issued = card.waves * real(stages);
  const double laps = issued / config.stages;
  const double turns = card.waves * real(ceil_div(stages, shape.k_groups));

  return [=, busy = busy_share(blocks, sizes), is_wide = shape.row_groups > 1](const CostModel& model) {
    const double bytes = weight_bytes + model.token_reads * token_bytes;
    const double tensor = products * (flipped ? model.flipped_per_token : model.tensor_per_token);
    const double lanes =
        value_of(decoding, model) + promoted * model.promote_per_token + block_scaled * model.block_scale_per_token;
    const double turn =
        (is_lone ? model.lone_stage_latency : model.stage_latency) + depth * (model.slab_latency + tensor + lanes);
    const double main_loop = combined(
        memory(model), card_stages * bytes / model.l2_rate * (card.load > card.waves ? 1 + model.twin_reads : 1),
        sm_stages * bytes / model.sm_rate, laps * (model.latency + model.slot_held * turn),
        issued * (model.issue_stage + copies * model.issue_copy), sm_slabs * tensor * (1 + model.power * busy),
        sm_slabs * (lanes + model.tensor_in_lanes * tensor), turns * turn);
    const double start = model.launch + (is_wide ? model.wide : 0) + value_of(card.delay, model) +
                         card.crowded_peers * model.crowded_split;
    return start + (card.waves - 1) * model.wave + main_loop + card.waves * sum(model);
  };
}

Estimate estimate(const TiledConfig& config, const Sizes& sizes) {
  const kernels::TiledSchedule schedule = tiled_schedule(config, sizes);
  const double whole_waves = real(schedule.whole_tiles / schedule.clusters);
  const int late_pieces = schedule.pieces - schedule.whole_tiles;
  const int late_boxes = std::min(ceil_div(schedule.boxes, schedule.cuts), schedule.all_boxes);
  const auto whole_wave = tiled_wave(config, sizes, schedule.boxes, schedule.clusters);
  const auto late_wave = tiled_wave(config, sizes, late_boxes, late_pieces);
  const bool rereads = schedule.all_boxes > (whole_waves > 0 ? schedule.boxes : late_boxes);
  const double weights = weight_bytes(sizes);
  const double tokens = token_bytes(sizes, bits_of(sizes.operands.x));
  const bool shares_tokens = config.sharing == kernels::Sharing::tokens;
  return [=, peak = real(sizes.memory_gbps)](const CostModel& model) {
    const double waves = whole_waves * whole_wave(model) + (late_pieces > 0 ? late_wave(model) : 0);
    const double memory = (weights * (rereads ? 1 + model.tiled_reread : 1) + tokens) / (model.memory_share * peak);
    return model.tiled_launch + (shares_tokens ? model.tiled_pair : 0) + combined(waves, memory);
  };
}

Estimate estimate(Rival rival, const Sizes& sizes) {
  constexpr int64_t kTileRows = 128;
  constexpr double kPeakProducts = 2048 * 1.98;  // of 16 bits, for an SM in a nanosecond at its highest clock
  const int bits = rival == Rival::sixteen_bit ? 16 : 8;
  const double weights = real(sizes.batches) * real(sizes.n) * real(sizes.k);
  const double memory_ns = (weights * bits / 8 + token_bytes(sizes, bits)) / sizes.memory_gbps;
  const double tensor_ns = real(sizes.m) * weights * bits / 16 / (kPeakProducts * sizes.sm_count);
  const double blocks = real(ceil_div(sizes.k * bits / 8, kernels::kPanelBytes));
  const double missing_rows = real(round_up(sizes.m, kTileRows) - sizes.m) / real(std::max(sizes.m, kTileRows));
  const int stored_bits = bits_of(sizes.operands.w);
  const double decoding_ns = stored_bits < bits ? weights * (stored_bits + bits) / 8 / sizes.memory_gbps : 0;
  return [=](const CostModel& costs) {
    const RivalModel& model = costs.rivals.at(static_cast<std::size_t>(rival));
    const double product = combined(memory_ns / model.memory_share, tensor_ns / model.tensor_share,
                                    std::min(blocks * model.block, model.split));
    const double decoding = decoding_ns > 0 ? model.launch + decoding_ns / model.memory_share : 0;
    return decoding + model.launch + product * (1 + model.ragged * missing_rows);
  };
}

}  // namespace matmill::hopper
