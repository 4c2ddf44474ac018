#include "backends/hopper/stream_config.hpp"

#include <algorithm>
#include <bit>

#include "backends/hopper/cost.hpp"
#include "backends/hopper/variations.hpp"
#include "core/text.hpp"

namespace matmill::hopper {
namespace {

using kernels::MainLoop;
using kernels::Operands;
using kernels::StreamShape;

constexpr int kKiB = 1024;

int tile_tokens(int64_t m) {
  for (const int tokens : {8, 16, 32, 64}) {
    if (m <= tokens) return tokens;
  }
  return 128;
}

int64_t total_stages(const StreamShape& shape, const Sizes& sizes) {
  return ceil_div(sizes.k, shape.operands.block_depth() * shape.depth);
}

int64_t weight_tiles(const StreamShape& shape, const Sizes& sizes) {
  return ceil_div(sizes.n, kernels::kSlabRows * shape.row_groups) * sizes.batches;
}

int64_t tile_count(const StreamShape& shape, const Sizes& sizes) {
  return weight_tiles(shape, sizes) * ceil_div(sizes.m, shape.tokens);
}

/// How many more tiles along m would give idle SMs a share of the tensor cores' work. Each reads the weights again,
/// which pays only for tall tiles of weights that are narrower than the tokens.
int spare_token_tiles(const StreamShape& shape, const Sizes& sizes) {
  if (!shape.operands.decodes_weights() || shape.tokens < 128) return 0;
  const int64_t needed = ceil_div(sizes.m, shape.tokens);
  const int64_t fitting = sizes.sm_count / weight_tiles(shape, sizes);
  const int64_t most = std::min(fitting, (sizes.m - 1) / (shape.tokens / 2));  // beyond which a shorter shape serves
  const auto height = [&](int64_t tiles) { return shape.height_for(static_cast<int>(ceil_div(sizes.m, tiles))); };
  int64_t tiles = std::max(most, needed);
  while (tiles > needed && height(tiles - 1) == height(tiles)) --tiles;
  return static_cast<int>(tiles - needed);
}

int registers_needed(const StreamShape& shape) {
  const int sums = shape.tokens / 2;
  if (shape.finish == kernels::Finish::rows && sums < 32) return 88;
  switch (shape.operands.main_loop()) {
    case MainLoop::weight_only: return sums + 56;
    case MainLoop::w4a8: return sums + std::min(sums, 32) + kernels::kW4a8Registers;
    case MainLoop::fp8: return 2 * sums + 30;
    case MainLoop::halves:
    case MainLoop::none: break;
  }
  return sums + 30;
}

StreamShape make_shape(const Sizes& sizes, int tokens, int row_groups, int k_groups, int depth) {
  StreamShape shape = {sizes.operands, sizes.finish, tokens, sizes.finish == kernels::Finish::direct ? row_groups : 2,
                       k_groups,       depth,        2,      sizes.quantizes_x};
  while (shape.blocks_per_sm > 0 && shape.registers_per_thread() < registers_needed(shape)) --shape.blocks_per_sm;
  return shape;
}

/// Much of a large weight would only delay the previous kernel's last reads, and a late block's own first ones.
int stages_to_prefetch(const StreamConfig& config, const Sizes& sizes) {
  const StreamShape& shape = config.shape;
  const int split = config.split;
  const int stage_bytes = shape.weight_stage_bytes();
  if (!starts_early(config, sizes)) return ceil_div(8 * kKiB, stage_bytes);
  if (is_four_bit(sizes.operands.encoding) && shape.tokens <= 16) return ceil_div(32 * kKiB, stage_bytes);
  if (!prefetches_deeply(sizes)) return ceil_div(16 * kKiB, stage_bytes);
  constexpr int64_t kBytesBetweenKernels = 3584 * kKiB;  // what memory could deliver while it idles
  const bool repeats_weights = sizes.m > shape.tokens;   // so several blocks would ask for each slab
  const int64_t most_bytes = (repeats_weights ? 16 : sizes.m <= 32 ? 64 : 32) * kKiB;
  const int64_t blocks = std::max<int64_t>(tile_count(shape, sizes) * split, 1);
  const int64_t wanted = ceil_div(std::min(kBytesBetweenKernels / blocks, most_bytes), stage_bytes);
  // Prefetching a slab past k costs half a microsecond.
  const bool ends_past_k = ceil_div(sizes.k, shape.operands.block_depth()) % shape.depth != 0;
  const int64_t whole_stages = ceil_div(total_stages(shape, sizes), split) - int{ends_past_k};
  return static_cast<int>(std::max<int64_t>(std::min(wanted, whole_stages), 1));
}

std::optional<StreamConfig> fit(const StreamShape& shape, const Sizes& sizes, int split, int shared_bytes) {
  const int64_t total = total_stages(shape, sizes);
  if (shape.blocks_per_sm == 0 || split > total) return std::nullopt;
  const auto needed = static_cast<int>(round_up(ceil_div(total, split), shape.k_groups));
  const int room = shared_bytes - kernels::StreamLayout::kTokens;
  const int inbox = inbox_bytes(shape, split);
  StreamConfig config = {shape, split};
  config.inbox_in_ring = inbox > room / 6 && inbox + int64_t{needed} * shape.stage_bytes() > room;
  const int most =
      std::min((room - (config.inbox_in_ring ? 0 : inbox)) / shape.stage_bytes(), kernels::kMaxStreamStages);
  config.stages = std::min(needed, most / shape.k_groups * shape.k_groups);
  if (config.stages < std::min(needed, std::max(3, 2 * shape.k_groups)) || config.layout().bytes > shared_bytes)
    return std::nullopt;
  config.prefetch_stages = stages_to_prefetch(config, sizes);
  config.reads_ahead = shape.depth == 1;  // a deeper stage asks for the neighbouring panel itself
  return config;
}

/// The powers of two, and any split between them that is the greatest to fit on the card in one wave.
std::vector<int> splits_for(const StreamShape& shape, const Sizes& sizes) {
  const auto fits = [&](int split, int per_sm) {
    return per_sm <= shape.blocks_per_sm &&
           tile_count(shape, sizes) <= resident_clusters(sizes.sm_count, split, per_sm);
  };
  const auto is_greatest = [&](int split, int per_sm) { return fits(split, per_sm) && !fits(split + 1, per_sm); };
  std::vector<int> splits;
  for (int split = 1; split <= 8; ++split) {
    if (std::has_single_bit(static_cast<unsigned>(split)) || is_greatest(split, 1) || is_greatest(split, 2))
      splits.push_back(split);
  }
  return splits;
}

std::vector<StreamConfig> configs_of(const std::vector<StreamShape>& shapes, const Sizes& sizes) {
  std::vector<StreamConfig> configs;
  for (const StreamShape& shape : shapes) {
    for (const int split : splits_for(shape, sizes)) {
      const int64_t blocks = tile_count(shape, sizes) * split;
      if (split > 1 && blocks > 5 * sizes.sm_count) break;
      if (split < 8 && 2 * split <= total_stages(shape, sizes) && 3 * blocks < sizes.sm_count) continue;
      const auto half = shape.blocks_per_sm > 1 ? fit(shape, sizes, split, kHalfOfShared) : std::nullopt;
      const auto whole = fit(shape, sizes, split, kernels::kSharedLimit);
      const auto add = [&](StreamConfig config) {
        configs.push_back(config);
        config.extra_token_tiles = split == 1 ? spare_token_tiles(shape, sizes) : 0;
        if (config.extra_token_tiles > 0) configs.push_back(config);
      };
      if (half) add(*half);
      if (whole && (!half || (whole->stages > half->stages && blocks <= sizes.sm_count))) add(*whole);
    }
  }
  if (configs.empty()) configs.push_back(sequential_stream_config(sizes));
  return configs;
}

struct Arrangement {
  int row_groups;
  int k_groups;
  int depth;
};

/// The few that together come closest to the best of all, over a broad sweep of sizes; the most useful first.
std::vector<Arrangement> default_arrangements(const Operands& operands, int tokens) {
  if (operands.w4a8()) {
    if (tokens <= 16) return {{1, 2, 2}, {2, 1, 1}, {1, 1, 2}};
    if (tokens <= 64) return {{1, 3, 1}, {2, 1, 1}, {1, 2, 1}};
    return {{2, 1, 1}, {1, 1, 1}};
  }
  if (operands.decodes_weights()) {
    if (tokens <= 16) return {{1, 3, 1}, {2, 1, 1}, {1, 2, 2}, {1, 1, 1}};
    if (tokens == 32) return {{1, 3, 1}, {2, 1, 1}, {1, 2, 1}};
    if (tokens == 64) return {{1, 2, 1}, {2, 1, 1}, {1, 1, 1}};
    return {{1, 3, 1}, {2, 1, 1}, {1, 1, 1}};
  }
  if (tokens <= 32) return {{1, 1, 2}, {2, 1, 1}, {1, 2, 2}};
  if (tokens == 64) return {{1, 1, 2}, {2, 1, 1}, {1, 2, 1}, {1, 1, 1}};
  return {{1, 1, 1}, {2, 1, 1}, {2, 1, 2}};
}

std::vector<StreamShape> default_shapes(const Sizes& sizes, int tokens) {
  if (sizes.finish == kernels::Finish::gated && (tokens <= 16 || !sizes.operands.decodes_weights()))
    return {make_shape(sizes, tokens, 2, 1, 1), make_shape(sizes, tokens, 2, 1, 2)};
  if (sizes.finish != kernels::Finish::direct) return {make_shape(sizes, tokens, 2, 1, 1)};
  std::vector<StreamShape> shapes;
  for (const auto& [row_groups, k_groups, depth] : default_arrangements(sizes.operands, tokens)) {
    shapes.push_back(make_shape(sizes, tokens, row_groups, k_groups, depth));
  }
  return shapes;
}

/// Shorter tiles fill the card with less splitting of k, but read the weights again from L2.
void add_shorter_shapes(const Sizes& sizes, std::vector<StreamShape>& shapes) {
  if (sizes.m <= 32) return;
  const std::vector<StreamShape> shorter = default_shapes(sizes, tile_tokens(sizes.m) / 2);
  const std::ptrdiff_t count = sizes.m > 64 && sizes.finish == kernels::Finish::direct ? 2 : 1;
  shapes.insert(shapes.end(), shorter.begin(), shorter.begin() + count);
}

std::vector<StreamShape> all_shapes(const Sizes& sizes) {
  std::vector<StreamShape> shapes;
  for (const auto& [row_groups, k_groups] : {std::pair{1, 1}, {1, 2}, {1, 3}, {2, 1}, {1, 4}, {2, 2}}) {
    if (row_groups == 1 && sizes.finish != kernels::Finish::direct) continue;
    if (row_groups * k_groups > 2 && !sizes.operands.decodes_weights()) continue;
    for (const int depth : {1, 2})
      shapes.push_back(make_shape(sizes, tile_tokens(sizes.m), row_groups, k_groups, depth));
  }
  add_shorter_shapes(sizes, shapes);
  return shapes;
}

}  // namespace

bool starts_early(const StreamConfig& config, const Sizes& sizes) {
  return config.shares_sm() && tile_count(config.shape, sizes) * config.split <= 2 * sizes.sm_count;
}

bool prefetches_deeply(const Sizes& sizes) {
  constexpr int64_t kMostBytes = 8 << 20;
  return !is_four_bit(sizes.operands.encoding) &&
         sizes.n * sizes.k * bits_of(sizes.operands.w) / 8 <= kMostBytes / sizes.batches;
}

bool quantizes_in_time(const StreamConfig& config, const Sizes& sizes) {
  const StreamShape& shape = config.shape;
  // A warp waits for L2 once for every eight groups, and meanwhile some 32 KiB of weights arrive.
  return sizes.m <= 2 * shape.quantizing_warps() * shape.row_groups || total_stages(shape, sizes) <= 2 * config.split;
}

std::string StreamConfig::name() const {
  const std::string extra = extra_token_tiles > 0 ? text(" extra_tiles={}", extra_token_tiles) : "";
  return text("stream {}x{} k_groups={} depth={} split={} stages={} prefetch={} ahead={} kb={} occ={}{}{}",
              shape.tokens, shape.row_groups * kernels::kSlabRows, shape.k_groups, shape.depth, split, stages,
              prefetch_stages, int{reads_ahead}, layout().bytes / kKiB, shape.blocks_per_sm, extra,
              shape.quantizes ? " quantizes" : "");
}

KernelSpec stream_kernel(const StreamShape& shape) {
  const auto& [operands, finish, tokens, row_groups, k_groups, depth, blocks_per_sm, quantizes] = shape;
  return {"kernels/hopper/stream.cuh",
          text("Stream<StreamShape{{.operands = {}, .finish = {}, .tokens = {}, .row_groups = {}, .k_groups = {}, "
               ".depth = {}, .blocks_per_sm = {}, .quantizes = {}}}>",
               spelled(operands), spelled(finish), tokens, row_groups, k_groups, depth, blocks_per_sm, quantizes)};
}

LaunchShape stream_launch(const StreamConfig& config, const Sizes& sizes) {
  const StreamShape& shape = config.shape;
  const int64_t row_tiles = ceil_div(sizes.n, kernels::kSlabRows * shape.row_groups);
  const int64_t token_tiles = ceil_div(sizes.m, shape.tokens) + config.extra_token_tiles;
  return {{static_cast<unsigned>(row_tiles * config.split), static_cast<unsigned>(token_tiles),
           static_cast<unsigned>(sizes.batches)},
          static_cast<unsigned>(shape.threads()),
          static_cast<unsigned>(config.layout().bytes),
          static_cast<unsigned>(config.split)};
}

std::vector<StreamConfig> stream_shortlist(const Sizes& sizes) {
  std::vector<StreamShape> shapes = default_shapes(sizes, tile_tokens(sizes.m));
  add_shorter_shapes(sizes, shapes);
  return configs_of(shapes, sizes);
}

StreamConfig default_stream_config(const Sizes& sizes) {
  Sizes bare = sizes;
  bare.quantizes_x = false;  // so that the sums have the same order whoever quantizes x
  StreamConfig config = fastest(stream_shortlist(bare), bare);
  const StreamShape shape = config.shape;
  config.shape = make_shape(sizes, shape.tokens, shape.row_groups, shape.k_groups, shape.depth);
  return config;
}

StreamConfig sequential_stream_config(const Sizes& sizes) {
  return *fit(make_shape(sizes, tile_tokens(sizes.m), 1, 1, 1), sizes, 1, kernels::kSharedLimit);
}

std::vector<StreamConfig> all_stream_configs(const Sizes& sizes) {
  Variations all(default_stream_config(sizes));
  for (const StreamConfig& other : configs_of(all_shapes(sizes), sizes)) all.add(other);
  for (const int bytes : {0, 16 * kKiB, 48 * kKiB}) {
    all.vary([&](StreamConfig& c) { c.prefetch_stages = ceil_div(bytes, c.shape.weight_stage_bytes()); });
  }
  if (!sizes.operands.packed()) all.vary([](StreamConfig& c) { c.reads_ahead ^= true; });
  return all.configs;
}

std::vector<StreamShape> default_stream_shapes(const Operands& operands) {
  std::vector<StreamShape> shapes;
  for (const int tokens : {8, 16, 32, 64, 128})
    std::ranges::copy(default_shapes({operands}, tokens), std::back_inserter(shapes));
  if (!operands.multiplies_fp8()) return shapes;
  for (const int tokens : {8, 16})
    std::ranges::copy(default_shapes({.operands = operands, .quantizes_x = true}, tokens), std::back_inserter(shapes));
  return shapes;
}

}  // namespace matmill::hopper
