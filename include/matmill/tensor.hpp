// Plain descriptions of memory. Device code includes this file too, so it holds data only.
#pragma once

#include <cstdint>

namespace matmill {

/// Element types. The 4-bit ones put element 2i in the low nibble of byte i.
enum class DType : std::int32_t { f32, f16, bf16, e4m3, e5m2, e2m1, u4, e8m0, u8, i32, i64 };

/// How a tensor's values and scales combine. Every scale is a multiplier that decodes.
enum class Encoding : std::int32_t {
  plain,       ///< f32, f16 or bf16 values
  fp8_tensor,  ///< e4m3 or e5m2 values; one f32 scale per batch
  fp8_row,     ///< f32 scales [rows, 1]
  fp8_group,   ///< f32 scales [rows, ceil(cols / 128)]
  fp8_block,   ///< f32 scales [ceil(rows / 128), ceil(cols / 128)]
  int4,        ///< (u4 - zero point) * scale; f16 or bf16 scales [rows, ceil(cols / group_size)]
  nvfp4,       ///< e2m1 * e4m3 scale [rows, ceil(cols / 16)] * tensor_scale / tensor_divisor
  mxfp4,       ///< e2m1 * e8m0 scale [rows, ceil(cols / 32)]
  mxfp8,       ///< e4m3 or e5m2 * e8m0 scale [rows, ceil(cols / 32)]
};

/// What a product applies to its float32 sums, after the bias. A gated one is function(gate) * up: w has the gate's
/// rows and then as many more, and out has half as many columns.
enum class Activation : std::int32_t {
  none,
  gelu,        ///< x * Phi(x), with the normal distribution function
  gelu_tanh,   ///< GELU's approximation by tanh
  swiglu,      ///< gated silu
  silu,        ///< x * sigmoid(x)
  relu2,       ///< max(x, 0)^2
  geglu,       ///< gated gelu
  geglu_tanh,  ///< gated gelu_tanh
  reglu2,      ///< gated relu2
};

/// Makes swiglu g * sigmoid(slope * g) * (u + up_offset), where g = min(gate, limit) and u = clamp(up, -limit, limit).
/// gpt-oss has {1.702, 7, 1}. Other activations take only the defaults.
struct SwigluParameters {
  float slope = 1;
  float limit = 0;  ///< 0 for none
  float up_offset = 0;
};

/// Element (b, r, c) lies `b * batch_stride + r * row_stride + c * col_stride` elements after `data`.
/// Strides are never negative. 4-bit elements need col_stride 1 and even row and batch strides.
struct View {
  void* data = nullptr;
  DType type = DType::f32;
  std::int64_t batch_stride = 0;
  std::int64_t row_stride = 0;
  std::int64_t col_stride = 1;
};

/// A stack of matrices, plain or quantized along its columns. It owns nothing.
struct Tensor {
  Encoding encoding = Encoding::plain;
  std::int64_t batches = 1;
  std::int64_t rows = 0;
  std::int64_t cols = 0;
  View values;
  View scales;
  View zero_points;             ///< asymmetric int4: u8, 0 to 15, shaped like the scales
  View tensor_scale;            ///< nvfp4: one f32 per batch, or per row
  float tensor_divisor = 1;     ///< nvfp4
  std::int32_t group_size = 0;  ///< int4: 32, 64, 128, or 0 for a whole row
  bool asymmetric = false;      ///< int4: read zero_points; otherwise the zero point is 8
  /// A 4-bit or mxfp8 weight in the layout that pack() writes. values.data holds codes, scales and zero points
  /// together; of the three views only the types still count.
  bool packed = false;
  /// nvfp4: tensor_scale is [batches, rows, 1], so that rows joined from several weights each keep their own.
  bool tensor_scale_per_row = false;
};

}  // namespace matmill
