#include "backends/hopper/operands.hpp"

#include <algorithm>
#include <bit>

#include "core/problem.hpp"
#include "core/text.hpp"
#include "runtime/driver.hpp"

namespace matmill::hopper {
namespace {

constexpr int64_t kCopyAlignment = 16;
constexpr int64_t kSizeLimit = int64_t{1} << 28;  // keeps byte coordinates and tile counts within 32 bits

/// The grouped kernel can fetch up's rows from within a slab, unless they would then straddle two block scales or are
/// a box's columns.
int gate_multiple(const Problem& problem) {
  const bool shifts = is_grouped(problem) && problem.w.encoding != Encoding::fp8_block && !is_transposed(problem.w);
  return shifts ? 16 : kernels::kSlabRows;
}

}  // namespace

std::string layout_refusal(const Tensor& operand, std::string_view role) {
  const Tensor tensor = as_stored(operand);
  const View& values = tensor.values;
  if (values.col_stride != 1) return text("{} has a stride of {} along k; the kernels need 1", role, values.col_stride);
  if (!has_aligned_rows(tensor, kCopyAlignment)) {
    return text("the rows of {} are {} bytes apart; each must start on a multiple of 16 bytes", role,
                values.row_stride * element_bytes(values));
  }
  if (tensor.rows > 1 && (values.row_stride < tensor.cols || values.row_stride >= kSizeLimit)) {
    return text("{} has a row stride of {}; the kernels need k to 2^28", role, values.row_stride);
  }
  if (tensor.batches > 1 && (values.batch_stride == 0 || values.batch_stride >= int64_t{1} << 39)) {
    return text("{} has a batch stride of {}; the kernels need 1 to 2^39, or a single batch", role,
                values.batch_stride);
  }
  return {};
}

std::string size_refusal(const Problem& problem) {
  const Tensor& x = problem.x;
  const Tensor& w = problem.w;
  if (x.values.type == DType::f32) return "there is no kernel for float32 operands";
  if (is_empty(x) || is_empty(w)) return "an operand is empty";
  if (std::max({x.rows, w.rows, w.cols}) >= kSizeLimit) return "m, n and k must be below 2^28";
  const bool has_block_scales = w.encoding == Encoding::fp8_block || w.encoding == Encoding::fp8_group;
  if (has_block_scales && std::max(x.scales.col_stride, w.scales.col_stride) >= kSizeLimit) {
    return "block scales need a stride below 2^28 along k";
  }
  return {};
}

bool fuses_gate(const Problem& problem) {
  return !kernels::is_gated(problem.epilogue.activation) || problem.out.cols % gate_multiple(problem) == 0;
}

std::string refusal(const Problem& problem) {
  const Tensor& x = problem.x;
  const Tensor& w = problem.w;
  if (!fuses_gate(problem)) {
    return text("a gated activation is fused for widths that are multiples of {}, not {}", gate_multiple(problem),
                problem.out.cols);
  }
  if (w.encoding == Encoding::fp8_group) return "there is no kernel for a w in fp8-group";
  if (std::string reason = size_refusal(problem); !reason.empty()) return reason;
  if (operands_of(problem).main_loop() == kernels::MainLoop::none)
    return text("there is no kernel for {}", name(format_of(problem)));
  if (traits(w.encoding).packs && !w.packed) return text("{} weights must be packed first", name(w.encoding));
  if (w.packed && !is_aligned(w.values.data, kCopyAlignment)) return "packed weights must be aligned to 16 bytes";
  if (is_transposed(x) && (is_grouped(problem) || w.encoding != Encoding::plain)) return "x must be contiguous along k";
  std::string reason = w.packed ? std::string() : layout_refusal(w, "w");
  return reason.empty() && !is_decoded(x) ? layout_refusal(x, "x") : reason;
}

bool has_direct_output(const Problem& problem) {
  return !problem.epilogue.accumulate && bits_of(problem.out.values.type) == 16 && has_aligned_runs(problem.out, 8) &&
         layout_refusal(problem.out, "out").empty();
}

kernels::Finish finish_of(const Problem& problem) {
  if (kernels::is_gated(problem.epilogue.activation)) return kernels::Finish::gated;
  return !has_epilogue(problem) && has_direct_output(problem) ? kernels::Finish::direct : kernels::Finish::rows;
}

Sizes sizes_of(const Problem& problem, const GpuInfo& gpu) {
  return {operands_of(problem), finish_of(problem), problem.x.rows,  problem.w.rows,      problem.w.cols,
          problem.out.batches,  gpu.sm_count,       gpu.memory_gbps, quantizes_x(problem)};
}

std::string spelled(kernels::Finish finish) { return text("Finish{{{}}}", static_cast<int>(finish)); }

kernels::TensorMap tensor_map(const Tensor& operand, int box_rows, bool reads_ahead) {
  const Tensor tensor = as_stored(operand);
  const View& values = tensor.values;
  const int64_t bytes = element_bytes(values);
  const int64_t row_stride =
      tensor.rows > 1 ? values.row_stride * bytes : round_up(tensor.cols * bytes, kCopyAlignment);
  const int64_t batch_stride = tensor.batches > 1 ? values.batch_stride * bytes : row_stride;
  const bool counts_floats = values.type == DType::f32;
  const cuuint32_t unit = counts_floats ? sizeof(float) : 1;
  const std::array sizes = {static_cast<cuuint64_t>(tensor.cols * bytes / unit), static_cast<cuuint64_t>(tensor.rows),
                            static_cast<cuuint64_t>(tensor.batches)};
  const std::array strides = {static_cast<cuuint64_t>(row_stride), static_cast<cuuint64_t>(batch_stride)};
  const std::array<cuuint32_t, 3> box = {kernels::kPanelBytes / unit, static_cast<cuuint32_t>(box_rows), 1};
  const std::array<cuuint32_t, 3> element_strides = {1, 1, 1};
  CUtensorMap map;
  check(driver().cuTensorMapEncodeTiled(
            &map, counts_floats ? CU_TENSOR_MAP_DATA_TYPE_FLOAT32 : CU_TENSOR_MAP_DATA_TYPE_UINT8, 3, values.data,
            sizes.data(), strides.data(), box.data(), element_strides.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
            CU_TENSOR_MAP_SWIZZLE_128B,
            reads_ahead ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B : CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "describing an operand to the copy engine");
  return std::bit_cast<kernels::TensorMap>(map);
}

kernels::WeightSource weight_source(const Tensor& w, bool reads_ahead) {
  const int depth = w.encoding == Encoding::plain ? packed::kSlabCols / 2 : packed::kSlabCols;
  return {w.packed ? kernels::TensorMap{} : tensor_map(w, kernels::kSlabRows, reads_ahead),
          static_cast<const uint8_t*>(w.values.data), block_scales(w),
          static_cast<int32_t>(ceil_div(w.rows, kernels::kSlabRows)), static_cast<int32_t>(ceil_div(w.cols, depth))};
}

}  // namespace matmill::hopper
