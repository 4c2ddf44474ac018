#include "backends/hopper/operands.hpp"

#include <algorithm>
#include <bit>

#include "core/problem.hpp"
#include "core/text.hpp"
#include "quantize/any_device.hpp"
#include "runtime/driver.hpp"

namespace matmill::hopper {
namespace {

constexpr int64_t kCopyAlignment = 16;
constexpr int64_t kSizeLimit = int64_t{1} << 28;  // keeps byte coordinates and tile counts within 32 bits

int64_t element_bytes(const View& view) { return bits_of(view.type) / 8; }

/// Whether the tensor cores lack x's encoding, so that it is decoded to bf16 first.
bool is_decoded(const Tensor& x) { return traits(x.encoding).packs; }

/// The stride that a row or batch index is multiplied by: 0 where there is only one.
int64_t step(int64_t count, int64_t stride) { return count > 1 ? stride : 0; }

bool has_aligned_rows(const Tensor& tensor, int64_t alignment = kCopyAlignment) {
  const View& values = tensor.values;
  const int64_t bytes = element_bytes(values);
  return is_aligned(values.data, alignment) && step(tensor.rows, values.row_stride) * bytes % alignment == 0 &&
         step(tensor.batches, values.batch_stride) * bytes % alignment == 0;
}

/// Whether every run of `count` columns is contiguous, and aligned to its size.
bool has_aligned_runs(const Tensor& tensor, int count) {
  return tensor.values.col_stride == 1 && tensor.cols % count == 0 &&
         has_aligned_rows(tensor, count * element_bytes(tensor.values));
}

/// Whether the kernels read a tensor along its rows' axis rather than along k.
bool is_transposed(const Tensor& tensor) {
  const View& values = tensor.values;
  return bits_of(values.type) == 16 && values.row_stride == 1 && values.col_stride != 1;
}

/// The tensor with its contiguous axis as the columns.
Tensor as_stored(const Tensor& tensor) { return is_transposed(tensor) ? transposed(tensor) : tensor; }

std::string layout_refusal(const Tensor& operand, std::string_view role) {
  const Tensor tensor = as_stored(operand);
  const View& values = tensor.values;
  if (values.col_stride != 1) return text("{} has a stride of {} along k; the kernels need 1", role, values.col_stride);
  if (!has_aligned_rows(tensor)) {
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

View outer_scales(const Tensor& tensor) {
  if (!has_outer_scale(tensor.encoding)) return {};
  View scales = outer_scale_view(tensor);
  scales.batch_stride = step(tensor.batches, scales.batch_stride);
  if (!has_row_scales(tensor)) scales.row_stride = 0;
  return scales;
}

float outer_divisor(const Tensor& tensor) { return has_tensor_scale(tensor.encoding) ? tensor.tensor_divisor : 1; }

}  // namespace

bool fuses_gate(const Problem& problem) {
  return !kernels::is_gated(problem.epilogue.activation) || problem.out.cols % kernels::kSlabRows == 0;
}

std::string refusal(const Problem& problem) {
  const Tensor& x = problem.x;
  const Tensor& w = problem.w;
  if (!fuses_gate(problem)) {
    return text("a gated activation is fused for widths that are multiples of 64, not {}", problem.out.cols);
  }
  if (x.values.type == DType::f32) return "there is no kernel for float32 operands";
  if (is_empty(x) || is_empty(w)) return "an operand is empty";
  if (std::max({x.rows, w.rows, w.cols}) >= kSizeLimit) return "m, n and k must be below 2^28";
  if (w.encoding == Encoding::fp8_block && std::max(x.scales.col_stride, w.scales.col_stride) >= kSizeLimit) {
    return "block scales need a stride below 2^28 along k";
  }
  if (traits(w.encoding).packs && !w.packed) return text("{} weights must be packed first", name(w.encoding));
  if (w.packed && !is_aligned(w.values.data, kCopyAlignment)) return "packed weights must be aligned to 16 bytes";
  if (is_transposed(x) && (is_grouped(problem) || w.encoding != Encoding::plain)) return "x must be contiguous along k";
  if (is_transposed(w) && is_grouped(problem)) return "w must be contiguous along k";
  std::string reason = w.packed ? std::string() : layout_refusal(w, "w");
  return reason.empty() && !is_decoded(x) ? layout_refusal(x, "x") : reason;
}

kernels::Operands operands_of(const Problem& problem) {
  const Tensor& w = problem.w;
  kernels::Operands operands = {is_decoded(problem.x) ? DType::bf16 : problem.x.values.type, w.values.type,
                                w.encoding == Encoding::fp8_tensor ? Encoding::fp8_row : w.encoding};
  if (is_integer(w.encoding)) {
    operands.scale = w.scales.type;
    operands.group_size = w.group_size == 0 ? packed::kSlabCols : w.group_size;
    operands.asymmetric = w.asymmetric;
    operands.invariant = problem.options.batch_invariant && operands.scales_slab_sums(/*tokens=*/1);
  }
  operands.x_transposed = is_transposed(problem.x);
  operands.w_transposed = is_transposed(w);
  return operands;
}

kernels::Finish finish_of(const Problem& problem) {
  if (kernels::is_gated(problem.epilogue.activation)) return kernels::Finish::gated;
  const bool direct = !has_epilogue(problem) && bits_of(problem.out.values.type) == 16 &&
                      has_aligned_runs(problem.out, 8) && layout_refusal(problem.out, "out").empty();
  return direct ? kernels::Finish::direct : kernels::Finish::rows;
}

Sizes sizes_of(const Problem& problem, const GpuInfo& gpu) {
  return {operands_of(problem), finish_of(problem), problem.x.rows,  problem.w.rows,       problem.w.cols,
          problem.out.batches,  gpu.sm_count,       gpu.memory_gbps, is_decoded(problem.x)};
}

std::vector<kernels::Operands> common_operands() {
  return {{DType::bf16, DType::bf16},
          {DType::f16, DType::f16},
          {DType::e4m3, DType::e4m3, Encoding::fp8_row},
          {DType::e4m3, DType::e4m3, Encoding::fp8_block},
          {DType::bf16, DType::e4m3, Encoding::fp8_row},
          {DType::bf16, DType::e4m3, Encoding::fp8_block},
          {DType::bf16, DType::u4, Encoding::int4, DType::bf16, 128},
          {DType::bf16, DType::e2m1, Encoding::nvfp4},
          {DType::bf16, DType::e2m1, Encoding::mxfp4},
          {DType::bf16, DType::e4m3, Encoding::mxfp8}};
}

std::string spelled(const kernels::Operands& operands) {
  // As in the kernels' names, the binding stops compiling when the struct gains a field that the device would miss.
  const auto& [x, w, encoding, scale, group_size, asymmetric, x_transposed, w_transposed, invariant] = operands;
  std::string enumerator(name(encoding));
  std::ranges::replace(enumerator, '-', '_');
  return text(
      "{{.x = DType::{}, .w = DType::{}, .encoding = Encoding::{}, .scale = DType::{}, .group_size = {}, "
      ".asymmetric = {}, .x_transposed = {}, .w_transposed = {}, .invariant = {}}}",
      name(x), name(w), enumerator, name(scale), group_size, asymmetric, x_transposed, w_transposed, invariant);
}

std::string spelled(kernels::Finish finish) { return text("Finish{{{}}}", static_cast<int>(finish)); }

Activations::Activations(const Problem& problem, Arena& arena) : problem_(problem), tensor_(problem.x) {
  const Tensor& x = problem.x;
  if (!is_decoded(x)) return;
  tensor_ = arena.take(describe({.type = DType::bf16}, x.batches, x.rows, round_up(x.cols, 8)));
  tensor_.cols = x.cols;
}

void Activations::prepare(void* stream) const {
  if (!is_decoded(problem_.x)) return;
  quantizing::dequantize(problem_.device, problem_.x, tensor_, quantizing::Scales::blocks_only, stream);
}

std::vector<KernelSpec> Activations::kernels() const {
  if (!is_decoded(problem_.x)) return {};
  return quantizing::dequantize_kernels(problem_.x, tensor_, quantizing::Scales::blocks_only);
}

kernels::TensorMap tensor_map(const Tensor& operand, int box_rows, bool reads_ahead) {
  const Tensor tensor = as_stored(operand);
  const View& values = tensor.values;
  const int64_t bytes = element_bytes(values);
  const int64_t row_stride =
      tensor.rows > 1 ? values.row_stride * bytes : round_up(tensor.cols * bytes, kCopyAlignment);
  const int64_t batch_stride = tensor.batches > 1 ? values.batch_stride * bytes : row_stride;
  const std::array sizes = {static_cast<cuuint64_t>(tensor.cols * bytes), static_cast<cuuint64_t>(tensor.rows),
                            static_cast<cuuint64_t>(tensor.batches)};
  const std::array strides = {static_cast<cuuint64_t>(row_stride), static_cast<cuuint64_t>(batch_stride)};
  const std::array<cuuint32_t, 3> box = {kernels::kPanelBytes, static_cast<cuuint32_t>(box_rows), 1};
  const std::array<cuuint32_t, 3> element_strides = {1, 1, 1};
  CUtensorMap map;
  check(driver().cuTensorMapEncodeTiled(
            &map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 3, values.data, sizes.data(), strides.data(), box.data(),
            element_strides.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
            reads_ahead ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B : CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "describing an operand to the copy engine");
  return std::bit_cast<kernels::TensorMap>(map);
}

kernels::WeightSource weight_source(const Tensor& w, bool reads_ahead) {
  const int depth = bits_of(w.values.type) == 16 ? packed::kSlabCols / 2 : packed::kSlabCols;
  return {w.packed ? kernels::TensorMap{} : tensor_map(w, kernels::kSlabRows, reads_ahead),
          static_cast<const uint8_t*>(w.values.data), block_scales(w),
          static_cast<int32_t>(ceil_div(w.rows, kernels::kSlabRows)), static_cast<int32_t>(ceil_div(w.cols, depth))};
}

View block_scales(const Tensor& tensor) {
  View scales = tensor.scales;
  scales.batch_stride = step(tensor.batches, scales.batch_stride);
  return scales;
}

kernels::Epilogue epilogue_of(const Problem& problem) {
  const Tensor& out = problem.out;
  View values = out.values;
  values.batch_stride = step(out.batches, values.batch_stride);
  return {values,
          problem.bias,
          outer_scales(problem.x),
          outer_scales(problem.w),
          operands_of(problem).decode_deficit() / (outer_divisor(problem.x) * outer_divisor(problem.w)),
          static_cast<int32_t>(problem.w.rows),
          static_cast<int32_t>(out.cols),
          {problem.epilogue.activation, problem.epilogue.swiglu},
          problem.epilogue.accumulate,
          has_aligned_runs(out, 4),
          block_scales(out)};
}

}  // namespace matmill::hopper
