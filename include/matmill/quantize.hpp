// Quantizing, decoding and packing. The CPU and every GPU give the same bits. Like the products, these calls are
// thread-safe, asynchronous on the context's stream, can be captured in a CUDA graph, and throw matmill::Error.
// A target that overlaps its source is refused.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "matmill/describe.hpp"
#include "matmill/error.hpp"
#include "matmill/problem.hpp"

namespace matmill {

/// How a block's scale follows from its values.
enum class ScaleRule : std::int32_t {
  automatic,      ///< nvfp4: mse; mxfp4, mxfp8: static_6; other FP8 and int4: the amax maps to the largest code
  static_6,       ///< nvfp4, mxfp4: the amax maps to 6; mxfp8: to the largest code
  static_4,       ///< nvfp4, mxfp4: the amax maps to 4; mxfp8: to the largest power of two
  mse,            ///< nvfp4, Four Over Six: whichever of 6 and 4 has the smaller squared error
  mae,            ///< the same, by absolute error
  abs_max,        ///< the same, by the largest error
  ocp_floor,      ///< mxfp4, mxfp8: the OCP rule, which can clip
  ue8m0,          ///< fp8-row, -group and -block: scales are rounded up to powers of two
  deepgemm_2025,  ///< fp8-row, -group and -block: values are multiplied by (1 / amax) * 448
  search,         ///< nvfp4, mxfp4, int4: of several scales, the one with the least squared error; see `importance`
};

enum class Rounding : std::int32_t {
  nearest,
  stochastic,           ///< nvfp4, mxfp4
  stochastic_unbiased,  ///< nvfp4: also shrinks the range by 16/17, so that no normal scale clips
};

/// fp8-tensor: cast with the scale of earlier steps, then record this step's amax and choose the next scale.
/// Both arrays lie on the call's device and are updated in stream order. Zeroed memory is a fresh state, whose first
/// step is measured. A batch that holds Inf or NaN decodes to NaN, and is recorded as 0.
struct DelayedScaling {
  float* scale = nullptr;         ///< [batches], the multiplier that encodes. Null: current scaling
  float* amax_history = nullptr;  ///< [batches, history_length], newest first
  std::int32_t history_length = 1024;
  std::int32_t margin = 0;   ///< the scale is divided by 2^margin
  bool most_recent = false;  ///< go by the newest amax instead of the history's largest
};

struct QuantizeOptions {
  ScaleRule scale_rule = ScaleRule::automatic;
  Rounding rounding = Rounding::nearest;
  std::uint64_t seed = 0;      ///< of stochastic rounding
  bool transpose = false;      ///< quantize the transposed source
  bool hadamard = false;       ///< nvfp4, mxfp4: first rotate each run of 16 values; decoding does not undo it
  bool square_blocks = false;  ///< nvfp4, mxfp4: 16x16 (32x32) values share a scale, which is stored for each row
  /// nvfp4, fp8-tensor: [batches] on the call's device, used instead of measuring. Larger values saturate.
  const float* amax = nullptr;
  DelayedScaling delayed;
  /// For ScaleRule::search: how much a squared error counts in each of the target's columns, such as the mean square
  /// of the activations that it meets. [cols] on the call's device, finite and not negative; null counts all alike.
  const float* importance = nullptr;
  bool importance_per_batch = false;  ///< it is [batches, cols]
  float least_amax = 1e-4F;  ///< fp8-row, -group and -block: a smaller amax counts as this; gradients need less
};

/// The canonical target for quantizing `source`, with null pointers: describe() with the shape that the options give
/// and, for nvfp4, the tensor_divisor of their rule. quantize() refuses any other divisor.
MATMILL_API Tensor describe_quantized(const Storage& storage, const Tensor& source,
                                      const QuantizeOptions& options = {});

/// Of the pointers, only whether options.amax is null counts.
MATMILL_API std::size_t quantize_workspace_bytes(Device device, const Tensor& source, const Tensor& target,
                                                 const QuantizeOptions& options = {});

/// `source` is plain and `target` is quantized and not packed; both may have any strides. Each batch gets its own
/// tensor scale.
MATMILL_API void quantize(Device device, const Tensor& source, const Tensor& target,
                          const QuantizeOptions& options = {}, const Context& context = {});

/// Quantizes `source` into `target` and its transpose into `transposed_target`, with quantize()'s bits and workspace,
/// in one pass and one step of delayed scaling. Both are fp8-tensor, fp8-group or fp8-block.
MATMILL_API void quantize_both_ways(Device device, const Tensor& source, const Tensor& target,
                                    const Tensor& transposed_target, const QuantizeOptions& options = {},
                                    const Context& context = {});

/// Decodes any tensor in float32 and rounds once to the plain target's type. Needs no workspace, nor do those below.
MATMILL_API void dequantize(Device device, const Tensor& source, const Tensor& target, const Context& context = {});

/// The layout in which `weight` multiplies fastest, with null pointers for a 4-bit or mxfp8 weight. Other weights
/// have no layout of their own and come back as they are.
MATMILL_API Tensor describe_packed(const Tensor& weight);

/// The canonical layout of a tensor that may be packed, with null pointers.
MATMILL_API Tensor describe_unpacked(const Tensor& weight);

/// Writes all of `target`, which comes from describe_packed() and place(). Call it again to refill the same memory.
MATMILL_API void pack(Device device, const Tensor& source, const Tensor& target, const Context& context = {});

/// Restores the codes, scales and zero points exactly, but for a negative nvfp4 scale, whose sign is now in its codes.
MATMILL_API void unpack(Device device, const Tensor& source, const Tensor& target, const Context& context = {});

/// The block scales of an nvfp4, mxfp4 or mxfp8 tensor in the layout of Blackwell's tensor cores: per batch, tiles of
/// 128 rows by 4 scales, padded with zeros.
MATMILL_API std::size_t swizzled_scale_bytes(const Tensor& tensor);
MATMILL_API void swizzle_scales(Device device, const Tensor& source, void* swizzled, const Context& context = {});
MATMILL_API void unswizzle_scales(Device device, const void* swizzled, const Tensor& target,
                                  const Context& context = {});

MATMILL_API std::string_view name(ScaleRule rule);
MATMILL_API std::string_view name(Rounding rounding);

}  // namespace matmill
