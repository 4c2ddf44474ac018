#include "backends/mma/tile_launch.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "backends/operands.hpp"
#include "backends/steps/activations.hpp"
#include "backends/steps/plain_kernel.hpp"
#include "backends/steps/step_tensor.hpp"
#include "core/problem.hpp"
#include "core/text.hpp"

namespace matmill::mma {
namespace {

using kernels::AddSplits;

constexpr int64_t kSizeLimit = int64_t{1} << 28;
constexpr int64_t kSpanLimit = int64_t{1} << 31;  // of offsets within a tile, in bytes
constexpr int kMostTileRows = 256;                // of either operand

const PlainKernel<AddSplits>& ending_kernel() {
  static const PlainKernel<AddSplits> instance("kernels/mma/add_splits.cuh", "AddSplits");
  return instance;
}

/// Between rows as they are stored; if packed, between 64 of them.
int64_t row_bytes(const Tensor& tensor) {
  if (tensor.packed) return packed::slab_offset(tensor, 0, packed::kSlabRows, 0);
  const Tensor stored = as_stored(tensor);
  return stored.rows > 1 ? stored.values.row_stride * element_bytes(stored.values) : 0;
}

bool reaches(const Tensor& tensor, int64_t rows) {
  return row_bytes(tensor) < kSpanLimit / (tensor.packed ? rows / packed::kSlabRows + 1 : std::max<int64_t>(rows, 1));
}

std::string layout_refusal(const Tensor& tensor, std::string_view role) {
  const Tensor stored = as_stored(tensor);
  if (tensor.packed ? !is_aligned(tensor.values.data, kRowAlignment)
                    : stored.values.col_stride != 1 || !has_aligned_rows(stored, kRowAlignment)) {
    return text("the rows of {} must be contiguous, and start on multiples of 16 bytes", role);
  }
  if (is_transposed(tensor) && tensor.rows % 8 != 0) return text("a transposed {} needs a multiple of 8 rows", role);
  return reaches(tensor, kMostTileRows) ? "" : text("the rows of {} lie too far apart", role);
}

/// The groups count rows of the output, since x may be gathered.
GroupIndex output_groups(const Problem& problem) {
  GroupIndex groups = group_index(problem);
  groups.rows = static_cast<int32_t>(problem.out.rows);
  if (groups.kind == IndexKind::none) groups.experts = static_cast<int32_t>(problem.out.batches);
  return groups;
}

/// Of tiles along m, unless segments overlap.
int64_t most_layers(const GroupIndex& groups, int64_t tokens) {
  const int64_t rows = groups.rows;
  if (groups.kind == IndexKind::aligned) return groups.segments() * ceil_div(int64_t{kAlignedRows}, tokens);
  if (groups.kind == IndexKind::none || groups.kind == IndexKind::masked)
    return groups.experts * ceil_div(rows, tokens);
  return std::min(rows, rows / tokens + groups.experts);
}

/// A gated tile has up's rows in strips of their own, and groups of a quantized output must not leave a tile.
int least_fused_columns(const Problem& problem) {
  const Tensor& w = problem.w;
  const int columns = problem.out.encoding == Encoding::plain ? 0 : kFp8GroupCols;
  if (!kernels::is_gated(problem.epilogue.activation)) return columns;
  const bool reaches_up =
      problem.out.cols % kernels::kStripRows == 0 && !is_transposed(w) && reaches(w, problem.out.cols + kMostTileRows);
  return reaches_up ? 2 * columns : std::numeric_limits<int>::max();
}

/// What the tile kernel computes for a second launch. Each split has its own rows, after those of the one before.
Problem bare_product(Problem problem, int splits, Arena& arena) {
  const Tensor out = problem.out;
  problem.out = arena.take(step_tensor({.type = DType::f32}, {out.batches, splits * out.rows, problem.w.rows}));
  problem.out.rows = out.rows;
  problem.epilogue = {};
  return problem;
}

int64_t column_tiles(const Problem& problem, const kernels::TileShape& shape) {
  return ceil_div(problem.w.rows, shape.columns);
}

kernels::TileOperand tile_operand(const Tensor& tensor, View scales) {
  const int64_t batch_bytes =
      tensor.packed ? packed::slab_offset(tensor, 1, 0, 0) : tensor.values.batch_stride * element_bytes(tensor.values);
  return {static_cast<const uint8_t*>(tensor.values.data), tensor.batches > 1 ? batch_bytes : 0,
          static_cast<uint32_t>(row_bytes(tensor)), scales};
}

/// The kernel takes a scale for each row as one for each group.
View token_scales(const Tensor& x) {
  if (has_block_scales(x.encoding)) return block_scales(x);
  View scales = outer_scales(x);
  scales.col_stride = 0;
  return scales;
}

}  // namespace

std::string tile_refusal(const Problem& problem) {
  const Tensor& x = problem.x;
  const Tensor& w = problem.w;
  if (quantizes_x(problem)) return "only strips quantize x";
  if (x.values.type == DType::f32) return "there is no kernel for float32 operands";
  if (is_empty(x) || is_empty(w)) return "an operand is empty";
  if (std::max({problem.out.rows, w.rows, w.cols}) >= kSizeLimit) return "m, n and k must be below 2^28";
  if (traits(w.encoding).packs && !w.packed) return text("{} weights must be packed first", name(w.encoding));
  const GroupIndex groups = output_groups(problem);
  if (problem.groups.divides_k && w.encoding == Encoding::plain && !(is_transposed(x) && is_transposed(w)))
    return "where groups divide k, 16-bit operands must be contiguous along m and n";
  if (is_transposed(x) && (groups.kind != IndexKind::none || w.encoding != Encoding::plain))
    return "x must be contiguous along k";
  // Overlapping offsets could give every segment all the rows.
  const int64_t layers = groups.kind == IndexKind::aligned ? 0 : groups.experts * ceil_div(problem.out.rows, 16);
  if (std::max(layers, problem.out.batches) >= kernels::kMostTiles ||
      most_layers(groups, 16) * ceil_div(w.rows, 64) >= kernels::kMostTiles) {
    return "there are more than 2^31 tiles";
  }
  const std::string reason = layout_refusal(w, "w");
  return reason.empty() && !is_decoded(x) ? layout_refusal(x, "x") : reason;
}

bool can_gather(const Tensor& x) {
  return !is_decoded(x) && !is_transposed(x) && layout_refusal(x, "x").empty() && reaches(x, x.rows);
}

TileSizes tile_sizes_of(const Problem& problem, double share) {
  const GroupIndex groups = output_groups(problem);
  TileSizes sizes = {.operands = operands_of(problem),
                     .segments = groups.experts,
                     .rows = groups.rows,
                     .rows_vary = groups.kind != IndexKind::none,
                     .buffer_rows = problem.out.batches * problem.out.rows,
                     .n = problem.w.rows,
                     .k = problem.groups.divides_k ? ceil_div(problem.w.cols, groups.experts) : problem.w.cols,
                     .least_fused_columns = least_fused_columns(problem),
                     .invariant = problem.options.batch_invariant,
                     .may_split = !problem.groups.divides_k,
                     .limits_sms = problem.options.max_sms > 0};
  if (sizes.operands.w4a8()) sizes.operands = sizes.operands.with_widened_x();
  sizes.operands.invariant = false;  // these tiles all round alike
  if (groups.kind == IndexKind::masked) {
    sizes.rows = ceil_div(sizes.rows, 4);  // a capacity is meant for the worst case
  } else if (sizes.rows_vary) {
    const double rows = share * groups.rows;
    sizes.segments = std::max<int64_t>(std::llround(groups.experts * -std::expm1(-rows / groups.experts)), 1);
    sizes.rows = ceil_div(static_cast<int64_t>(std::ceil(rows)), sizes.segments);
  }
  return sizes;
}

TileProduct::TileProduct(const Problem& problem, const GpuInfo& gpu, const TileConfig& config)
    : config_(config), ends_apart_(config.ends_apart(tile_sizes_of(problem))), kernel_(tile_kernel(config.shape)) {
  const kernels::TileShape& shape = config.shape;
  // A third of L2 for a band's tokens. Even a small L2 serves the tiles that run at the same time.
  const int64_t layer_bytes = shape.tokens * problem.x.cols * bits_of(shape.operands.x) / 8;
  band_ = static_cast<uint32_t>(std::clamp<int64_t>(gpu.l2_bytes / 3 / layer_bytes, 8, 32));
  const GroupIndex groups = output_groups(problem);
  int64_t blocks = most_layers(groups, shape.tokens) * column_tiles(problem, shape);
  if (groups.kind == IndexKind::masked) blocks = std::min<int64_t>(blocks, 4 * gpu.sm_count);  // most may find no tile
  if (problem.options.max_sms > 0) blocks = std::min<int64_t>(blocks, gpu.sm_count / config.splits);
  // A card puts an early block wherever there is room, and so would leave SMs empty while others have two.
  const int least_bytes = blocks * config.splits <= gpu.sm_count ? gpu.shared_bytes / 2 : 0;
  shape_ = {.grid = {static_cast<unsigned>(blocks), static_cast<unsigned>(config.splits), 1},
            .threads = static_cast<unsigned>(shape.threads()),
            .shared_bytes = static_cast<unsigned>(std::max(shape.shared_bytes(), least_bytes))};
  Arena arena;
  kernels_ = Activations(problem, arena).kernels();
  kernels_.push_back(kernel_.spec());
  if (ends_apart_) {
    bare_product(problem, config.splits, arena);
    kernels_.push_back(add_splits_kernel());
  }
  workspace_bytes_ = arena.used();
}

TileProduct::Params TileProduct::params(const Problem& problem, const Tensor& x, Arena& arena,
                                        const int32_t* gather) const {
  const Problem product = ends_apart_ ? bare_product(problem, config_.splits, arena) : problem;
  const GroupIndex groups = output_groups(problem);
  const auto k = static_cast<int32_t>(problem.w.cols);
  Params params = {{.tokens = tile_operand(x, token_scales(problem.x)),
                    .weights = tile_operand(problem.w, block_scales(problem.w)),
                    .gather = gather,
                    .epilogue = epilogue_of(product),
                    .groups = groups,
                    .ranges = problem.groups.divides_k ? k_ranges(problem) : KRanges{{{}, nullptr, 1, k}, 1},
                    .k = k,
                    .stages_per_split = ceil_div(ceil_div(k, config_.shape.stage_depth()), config_.splits),
                    .column_tiles = static_cast<uint32_t>(column_tiles(problem, config_.shape)),
                    .band = band_,
                    .releases_next = problem.options.max_sms == 0},
                   {}};
  if (ends_apart_) {
    params.ending = {params.tiles.epilogue.out, epilogue_of(problem), groups, config_.splits,
                     static_cast<int32_t>(problem.out.batches)};
  }
  return params;
}

void TileProduct::launch(const Problem& problem, const Context& context, const int32_t* gather) const {
  Arena arena(context.workspace);
  const Activations x(problem, arena);
  x.prepare(context.stream);
  const auto [tiles, ending] = params(problem, x.tensor(), arena, gather);
  kernel_.get(problem.device).launch(shape_, tiles, context.stream);
  if (ending) ending_kernel().launch(problem.device, AddSplits::blocks(*ending), *ending, context.stream);
}

KernelSpec add_splits_kernel() { return ending_kernel().spec(); }

}  // namespace matmill::mma
