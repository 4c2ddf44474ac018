// What the epilogues of all tiles have in common.
#pragma once

#include "kernels/elements.cuh"
#include "kernels/operands.cuh"

namespace matmill::kernels {

/// The rows of the output that a tile covers.
struct OutputRows {
  const Epilogue& epilogue;
  int batch;
  int first_token;
  int tokens;
};

MATMILL_DEVICE float read_row_scale(const View& scales, int batch, int row) {
  return static_cast<const float*>(scales.data)[element_offset(scales, batch, row, 0)];
}

/// Reads the bias of each `column_of(i)`. One past the last reads as the last.
template <int kCount, class ColumnOf>
MATMILL_DEVICE void read_bias(float (&values)[kCount], const Epilogue& epilogue, int batch, ColumnOf column_of) {
  const View& bias = epilogue.bias;
  const auto read = [&](DType type) {
    MATMILL_UNROLL
    for (int i = 0; i < kCount; ++i) {
      values[i] =
          load_float(bias.data, type, element_offset(bias, batch, 0, lesser(column_of(i), epilogue.columns - 1)));
    }
  };
  bias.type == DType::f32 ? read(DType::f32) : bias.type == DType::bf16 ? read(DType::bf16) : read(DType::f16);
}

MATMILL_DEVICE uint32_t round_pair(DType type, float low, float high) {
  return type == DType::bf16 ? encode_pair<DType::bf16>(low, high) : encode_pair<DType::f16>(low, high);
}

}  // namespace matmill::kernels
