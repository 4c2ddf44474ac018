#include "backends/operands.hpp"

#include <algorithm>

#include "core/problem.hpp"
#include "core/text.hpp"

namespace matmill {
namespace {

/// The stride that a row or batch index is multiplied by: 0 where there is only one.
int64_t step(int64_t count, int64_t stride) { return count > 1 ? stride : 0; }

float outer_divisor(const Tensor& tensor) { return has_tensor_scale(tensor.encoding) ? tensor.tensor_divisor : 1; }

}  // namespace

int64_t element_bytes(const View& view) { return bits_of(view.type) / 8; }

bool has_aligned_rows(const Tensor& tensor, int64_t alignment) {
  const View& values = tensor.values;
  const int64_t bytes = element_bytes(values);
  return is_aligned(values.data, alignment) && step(tensor.rows, values.row_stride) * bytes % alignment == 0 &&
         step(tensor.batches, values.batch_stride) * bytes % alignment == 0;
}

bool has_aligned_runs(const Tensor& tensor, int count) {
  return tensor.values.col_stride == 1 && tensor.cols % count == 0 &&
         has_aligned_rows(tensor, count * element_bytes(tensor.values));
}

bool is_transposed(const Tensor& tensor) {
  const View& values = tensor.values;
  return bits_of(values.type) == 16 && values.row_stride == 1 && values.col_stride != 1;
}

Tensor as_stored(const Tensor& tensor) { return is_transposed(tensor) ? transposed(tensor) : tensor; }

kernels::Operands operands_of(const Problem& problem) {
  const Tensor& w = problem.w;
  const DType given = is_decoded(problem.x) ? DType::bf16 : problem.x.values.type;
  kernels::Operands operands = {is_fp8(problem.quantize_x.encoding) ? DType::e4m3 : given, w.values.type,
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
  const auto& [x, w, encoding, scale, group_size, asymmetric, x_transposed, w_transposed, invariant, exact] = operands;
  std::string enumerator(name(encoding));
  std::ranges::replace(enumerator, '-', '_');
  return text(
      "{{.x = DType::{}, .w = DType::{}, .encoding = Encoding::{}, .scale = DType::{}, .group_size = {}, "
      ".asymmetric = {}, .x_transposed = {}, .w_transposed = {}, .invariant = {}, .exact = {}}}",
      name(x), name(w), enumerator, name(scale), group_size, asymmetric, x_transposed, w_transposed, invariant, exact);
}

View outer_scales(const Tensor& tensor) {
  if (!has_outer_scale(tensor.encoding)) return {};
  View scales = outer_scale_view(tensor);
  scales.batch_stride = step(tensor.batches, scales.batch_stride);
  if (!has_row_scales(tensor)) scales.row_stride = 0;
  return scales;
}

View block_scales(const Tensor& tensor) {
  View scales = tensor.scales;
  scales.batch_stride = step(tensor.batches, scales.batch_stride);
  return scales;
}

kernels::InputScaling input_scaling(const Problem& problem) {
  using enum kernels::AmaxOf;
  const auto& [encoding, amax] = problem.quantize_x;
  return {amax != nullptr ? given : has_batch_scale(encoding) ? all_rows : own_row, amax};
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

}  // namespace matmill
