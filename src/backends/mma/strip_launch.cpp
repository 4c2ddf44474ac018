#include "backends/mma/strip_launch.hpp"

#include "backends/operands.hpp"
#include "core/problem.hpp"
#include "core/text.hpp"

namespace matmill::mma {
namespace {

constexpr int64_t kSizeLimit = 1000000;  // the grid has at most 65535 rows of blocks

kernels::TokenSource token_source(const Problem& problem) {
  const Tensor& x = problem.x;
  const auto groups = static_cast<int32_t>(ceil_div(x.cols, 128));
  return {.data = static_cast<const uint8_t*>(x.values.data),
          .type = x.values.type,
          .row_bytes = static_cast<int32_t>(x.rows > 1 ? x.values.row_stride * element_bytes(x.values) : 0),
          .rows = static_cast<int32_t>(x.rows),
          .cols = static_cast<int32_t>(x.cols),
          .groups = groups,
          .by_groups = kernels::SmallDivisor(groups),
          .scales = has_block_scales(x.encoding) ? x.scales : outer_scales(x),
          .scaling = input_scaling(problem)};
}

kernels::StripWeights strip_weights(const Tensor& w, int steps) {
  const int64_t bytes = element_bytes(w.values);
  return {.data = static_cast<const uint8_t*>(w.values.data),
          .batch_bytes = w.packed ? packed::slab_offset(w, 1, 0, 0) : w.values.batch_stride * bytes,
          .row_bytes = static_cast<int32_t>(w.packed ? packed::slab_offset(w, 0, packed::kSlabRows, 0)
                                                     : w.values.row_stride * bytes),
          .steps = steps,
          .block_scales = block_scales(w),
          .policy = kernels::Eviction::first};
}

/// What a block may ask for, less its static part.
int most_shared_bytes(const GpuInfo& gpu) {
  const bool has_large_sms = gpu.compute_capability % 10 == 0 && gpu.compute_capability <= 100;
  return (has_large_sms ? 160 : 98) << 10;
}

/// Whether the kernel's 32-bit offsets reach everything.
bool is_compact(const Problem& problem) {
  const Tensor& w = problem.w;
  const auto spans = [](int64_t rows, int64_t stride) { return rows <= 1 || stride < (int64_t{1} << 29) / rows; };
  return spans(problem.x.rows, problem.x.values.row_stride) &&
         (w.packed || spans(kernels::is_gated(problem.epilogue.activation) ? w.rows / 2 : kernels::kStripRows,
                            w.values.row_stride)) &&
         (w.encoding != Encoding::fp8_block ||
          (spans(scale_rows(w), w.scales.row_stride) && spans(scale_cols(w), w.scales.col_stride)));
}

}  // namespace

std::string strip_refusal(const Problem& problem) {
  const Tensor& x = problem.x;
  const Tensor& w = problem.w;
  const Format format = format_of(problem);
  const Precision arithmetic = traits(format).arithmetic;
  const bool has_known_scales = w.packed || !has_block_scales(w.encoding) || w.encoding == Encoding::fp8_block;
  if ((arithmetic != Precision::half && arithmetic != Precision::fp8) || !has_known_scales)
    return text("there is no kernel for {} with {} weights", name(format), name(w.encoding));
  if (problem.options.batch_invariant) return "its order of summation depends on the number of tokens";
  if (problem.options.max_sms > 0) return "it cannot keep to a limit on SMs";
  if (is_empty(x) || is_empty(w)) return "an operand is empty";
  if (std::max(w.rows, w.cols) >= kSizeLimit) return "n and k must be below a million";
  const int64_t groups = ceil_div(x.cols, 128);
  if (problem.quantize_x.encoding == Encoding::fp8_tensor && x.rows * groups * groups >= 1 << 24)
    return "every block would read too much of x for its amax";
  if (!is_compact(problem)) return "rows of x or w lie too far apart";
  if (problem.out.encoding != Encoding::plain) return "it does not quantize its output";
  if (traits(w.encoding).packs && !w.packed) return "4-bit weights must be packed first";
  const bool pads_rows = w.packed && !kernels::is_gated(problem.epilogue.activation);
  if (!pads_rows && problem.out.cols % kernels::kStripRows != 0) return "the output's width must be a multiple of 16";
  const bool reads_w = w.packed ? is_aligned(w.values.data, 16) : has_aligned_runs(w, 128 / bits_of(w.values.type));
  if (!reads_w || !has_aligned_runs(x, 8))
    return "rows of x and w must be contiguous, and whole aligned runs of 16 bytes";
  return {};
}

StripSizes sizes_of(const Problem& problem, const GpuInfo& gpu) {
  return {.operands = operands_of(problem),
          .gated = kernels::is_gated(problem.epilogue.activation),
          .tokens = problem.x.rows,
          .width = problem.out.cols,
          .k = problem.w.cols,
          .sm_count = gpu.sm_count,
          .most_shared_bytes = most_shared_bytes(gpu),
          .compute_capability = gpu.compute_capability};
}

StripLaunch::StripLaunch(const StripSizes& sizes, const StripConfig& config)
    : sizes_(sizes),
      config_(config),
      kernel_(strip_kernel(config.shape)),
      shape_({.grid = strip_grid(config, sizes),
              .threads = static_cast<unsigned>(config.teams * config.parts * 32),
              .shared_bytes = static_cast<unsigned>(strip_layout(config, sizes).bytes)}) {}

kernels::StripParams StripLaunch::params(const Problem& problem) const {
  return {.weights = strip_weights(problem.w, sizes_.steps()),
          .tokens = token_source(problem),
          .epilogue = epilogue_of(problem),
          .layout = strip_layout(config_, sizes_),
          .capacity = config_.capacity,
          .teams = config_.teams,
          .parts = config_.parts,
          .by_teams = kernels::SmallDivisor(config_.teams),
          .by_parts = kernels::SmallDivisor(config_.parts),
          .prefetch_steps = config_.prefetch_steps,
          .reads_early = problem.options.constant_weights && sizes_.role == kernels::StripRole::dense};
}

}  // namespace matmill::mma
