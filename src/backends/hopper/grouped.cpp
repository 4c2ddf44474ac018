#include "backends/hopper/grouped.hpp"

#include <algorithm>
#include <limits>

#include "backends/hopper/operands.hpp"
#include "core/problem.hpp"
#include "core/text.hpp"

namespace matmill::hopper {
namespace {

using kernels::Finish;
using kernels::GroupedShape;

constexpr int kNarrowRows = 2 * kernels::kSlabRows;
constexpr int kWideRows = 4 * kernels::kSlabRows;
constexpr int kPrefetchBytes = 96 << 10;  // an SM's share of what memory delivers while the plan is made

/// Gate and up take a slab each, and gathering fetches one block at a time.
bool may_be_narrow(const GroupedShape& shape) { return shape.finish != Finish::gated && !shape.gathers; }

/// The groups count rows of the output, since x may be gathered.
GroupIndex output_groups(const Problem& problem) {
  GroupIndex groups = group_index(problem);
  groups.rows = static_cast<int32_t>(problem.out.rows);
  return groups;
}

/// Twice the chunks that the rows can fill, which leaves room for offsets that overlap.
int64_t tall_capacity(const Problem& problem) {
  return 2 * problem.out.batches * ceil_div(problem.out.rows, kernels::kMaxChunkRows) +
         output_groups(problem).segments();
}

kernels::ItemOrder item_order(int64_t columns, const GroupedConfig& config) {
  const auto n = static_cast<int32_t>(columns);
  return {{ceil_div(n, kWideRows), 1},
          {ceil_div(n, config.shape.narrow_short_tiles ? kNarrowRows : kWideRows), config.short_tiles_per_item}};
}

/// Gives the kernel the order of one slice.
void slice(kernels::GroupedParams& params, const GroupedConfig& config) {
  const kernels::ItemOrder whole = params.order;
  params.order = item_order(config.slice_tiles * kWideRows, config);
  params.sliced = {.slices = ceil_div(whole.tall.tiles, config.slice_tiles),
                   .all_tall_tiles = whole.tall.tiles,
                   .all_short_tiles = whole.short_ones.tiles};
}

/// How many wide tiles of every row of the output stay in L2 while the weights stream past.
int64_t cached_tiles(const Problem& problem, const GpuInfo& gpu) {
  return gpu.l2_bytes / 8 / std::max<int64_t>(problem.out.rows * kWideRows * 2, 1);
}

bool has_line_output(const Problem& problem) {
  return problem.out.encoding == Encoding::plain ? has_direct_output(problem) : has_aligned_runs(problem.out, 16);
}

void set_tokens(kernels::GroupedParams& params, const Tensor& x, const std::int32_t* gather) {
  if (gather == nullptr) {
    for (int kind = 0; kind < kernels::kTileHeights; ++kind)
      params.tokens[kind] = tensor_map(x, kernels::height_of_kind(kind));
    return;
  }
  const int64_t bytes = bits_of(x.values.type) / 8;
  params.token_rows = {static_cast<const uint8_t*>(x.values.data),
                       static_cast<uint32_t>(x.values.row_stride * bytes / 16), static_cast<int32_t>(x.cols * bytes),
                       gather};
}

}  // namespace

std::string GroupedConfig::name() const {
  return text("grouped short_width={} tiles_per_item={} prefetch={} evict_first={} pairs={}{}",
              shape.narrow_short_tiles ? kNarrowRows : kWideRows, short_tiles_per_item, prefetch_stages,
              int{evict_first}, int{pairs_stages}, shape.sums ? text(" sums={}", slice_tiles) : "");
}

KernelSpec grouped_kernel(const GroupedShape& shape) {
  const auto& [operands, finish, gathers, narrow_short_tiles, sums] = shape;
  return {
      "kernels/hopper/grouped.cuh",
      text("Grouped<GroupedShape{{.operands = {}, .finish = {}, .gathers = {}, .narrow_short_tiles = {}, .sums = {}}}>",
           spelled(operands), spelled(finish), gathers, narrow_short_tiles, sums)};
}

KernelSpec plan_kernel() { return {"kernels/hopper/plan.cuh", "PlanGroups"}; }

std::string grouped_refusal(const Problem& problem) {
  std::string reason = refusal(problem);
  if (!reason.empty()) return reason;
  const int64_t items = 2 * tall_capacity(problem) * ceil_div(problem.w.rows, kNarrowRows);
  // Overlapping offsets could give every segment all the rows.
  const int64_t chunks = output_groups(problem).segments() * ceil_div(problem.out.rows, kernels::kMaxChunkRows);
  const bool may_overlap = problem.groups.grouping != Grouping::aligned;
  if (std::max(items, may_overlap ? chunks : 0) > std::numeric_limits<int32_t>::max() / 2)
    return "there are more than 2^30 tiles";
  return {};
}

kernels::Plan take_plan(const Problem& problem, Arena& arena) {
  const int64_t capacity = tall_capacity(problem);
  return {arena.take<kernels::PlanHeader>(1),
          arena.take<kernels::Chunk>(capacity),
          arena.take<kernels::Chunk>(output_groups(problem).segments()),
          arena.take<int32_t>(kernels::kMostSlices),
          arena.take<int32_t>(1 + output_groups(problem).segments()),
          static_cast<int32_t>(capacity)};
}

GroupedConfig default_grouped_config(const Problem& problem, const GpuInfo& gpu, bool gathers) {
  const kernels::Operands operands = operands_of(problem);
  const int64_t blocks = ceil_div(problem.w.cols, operands.block_depth());
  const int64_t rows = problem.out.batches * problem.out.rows;
  const int64_t rows_per_expert = rows / problem.w.batches;
  const int64_t wide_tiles = std::min(rows, problem.w.batches) * ceil_div(problem.w.rows, kWideRows);
  GroupedConfig config = {{operands, finish_of(problem), gathers}};
  // Narrow tiles for the short chunks make the tail finer, but claiming an item takes as long as a few of their stages.
  // With 4-bit weights they are also some 6% slower. If nearly every expert has one short chunk, the tail is known.
  const bool gains_no_tail = rows_per_expert >= 4 && rows_per_expert <= 16 &&
                             2 * ceil_div(wide_tiles, gpu.sm_count) == ceil_div(2 * wide_tiles, gpu.sm_count);
  config.shape.narrow_short_tiles = may_be_narrow(config.shape) && blocks > 3 && !(operands.packed() && gains_no_tail);
  config.short_tiles_per_item =
      !config.shape.narrow_short_tiles && blocks * config.shape.weight_bytes() <= 64 << 10 ? 2 : 1;
  // Where the output is a large part of the traffic, evicting the weights first was measured 11% slower.
  config.evict_first = rows_per_expert <= 4 * blocks;
  // Pairs keep fewer bytes in flight, which matters unless memory is the limit.
  config.pairs_stages = !operands.decodes_weights() && wide_tiles >= gpu.sm_count && rows_per_expert <= 256;
  // With fewer rows, too many of the first experts have none. A product that gathers also waits for the routing.
  if (rows_per_expert >= 2)
    config.prefetch_stages = ceil_div((gathers ? 2 : 1) * kPrefetchBytes, config.shape.weight_bytes());
  return config;
}

int32_t tiles_along_n(const Problem& problem, const GroupedConfig& config) {
  return item_order(problem.w.rows, config).tall.tiles;
}

GroupedConfig with_sum(GroupedConfig config, const Problem& problem, const GpuInfo& gpu) {
  const int64_t tiles = ceil_div(problem.w.rows, kWideRows);
  config.shape.sums = true;
  config.slice_tiles =
      static_cast<int>(std::clamp(cached_tiles(problem, gpu), ceil_div(tiles, kernels::kMostSlices), tiles));
  config.evict_first = true;
  return config;
}

GroupedProduct::GroupedProduct(const Problem& problem, const GpuInfo& gpu, const GroupedConfig& config)
    : Product(problem, config.name(), grouped_kernel(config.shape)),
      grouped_(config),
      sm_count_(gpu.sm_count),
      plan_(plan_kernel()) {
  kernels_.push_back(plan_.spec());
  take_plan(problem, arena_);
}

void GroupedProduct::launch(const Problem& problem, const Context& context) const {
  Arena arena(context.workspace);
  const Tensor x = prepare_x(problem, arena, context.stream);
  const kernels::Plan plan = take_plan(problem, arena);
  write_plan(problem, plan, context.stream);
  launch(problem, x, plan, {}, context.stream);
}

void GroupedProduct::write_plan(const Problem& problem, const kernels::Plan& plan, void* stream) const {
  plan_.get(problem.device)
      .launch({.threads = kernels::PlanGroups::kThreads}, kernels::PlanGroups::Params{output_groups(problem), plan},
              stream);
}

void GroupedProduct::launch(const Problem& problem, const Tensor& x, const kernels::Plan& plan, const LayerRole& role,
                            void* stream) const {
  kernels::GroupedParams params = {.weights = weight_source(problem.w, /*reads_ahead=*/false),
                                   .tokens = {},
                                   .token_rows = {},
                                   .token_scales = block_scales(problem.x),
                                   .epilogue = epilogue_of(problem),
                                   .plan = plan,
                                   .order = item_order(problem.w.rows, grouped_),
                                   .experts = static_cast<int32_t>(problem.w.batches),
                                   .prefetch_stages = grouped_.prefetch_stages,
                                   .counter = role.counter,
                                   .evict_first = grouped_.evict_first,
                                   .pairs_stages = grouped_.pairs_stages,
                                   .x_per_expert = problem.x.batches > 1,
                                   .releases_next = releases_next(problem),
                                   .stores_lines = has_line_output(problem),
                                   .awaited_tiles = role.awaited_tiles,
                                   .sum = role.sum};
  if (grouped_.shape.sums) slice(params, grouped_);
  set_tokens(params, x, role.gather);
  kernel_.get(problem.device)
      .launch({{static_cast<unsigned>(sm_count_), 1, 1},
               kernels::kGroupedThreads,
               static_cast<unsigned>(grouped_layout(grouped_.shape).bytes)},
              params, stream);
}

std::vector<GroupedConfig> grouped_variations(const GroupedConfig& best, Breadth breadth) {
  std::vector<GroupedConfig> result;
  const auto add = [&](auto change) {
    GroupedConfig config = best;
    change(config);
    if (!config.shape.narrow_short_tiles || may_be_narrow(config.shape)) result.push_back(config);
  };
  add([](GroupedConfig&) {});
  if (breadth == Breadth::default_only) return result;
  add([](GroupedConfig& c) { c.shape.narrow_short_tiles ^= true; });
  add([](GroupedConfig& c) { c.short_tiles_per_item *= 2; });
  add([](GroupedConfig& c) { c.evict_first ^= true; });
  if (best.prefetch_stages > 0) {
    add([](GroupedConfig& c) { c.prefetch_stages = 0; });
    add([](GroupedConfig& c) { c.prefetch_stages *= 2; });
  }
  if (!best.shape.operands.decodes_weights()) add([](GroupedConfig& c) { c.pairs_stages ^= true; });
  return result;
}

Offer offer_grouped(const Problem& problem, const GpuInfo& gpu, Breadth breadth) {
  Offer result;
  for (const GroupedConfig& config : grouped_variations(default_grouped_config(problem, gpu), breadth)) {
    result.candidates.push_back(std::make_shared<GroupedProduct>(problem, gpu, config));
  }
  return result;
}

}  // namespace matmill::hopper
