// What to compute, as plain data.
#pragma once

#include <cstddef>
#include <cstdint>

#include "matmill/tensor.hpp"

namespace matmill {

/// Where a call's memory lies and its work runs.
struct Device {
  std::int32_t index = -1;  ///< a CUDA device ordinal, or -1 for the CPU

  static constexpr Device cpu() { return {-1}; }
  static constexpr Device cuda(std::int32_t ordinal = 0) { return {ordinal}; }
  [[nodiscard]] constexpr bool is_cpu() const { return index < 0; }
  friend constexpr bool operator==(Device, Device) = default;
};

/// The pairing of x's and w's encodings; see format_of().
enum class Format : std::int32_t {
  fp32,
  tf32,
  fp16,
  bf16,
  fp8_tensor,
  fp8_row,
  fp8_block,
  nvfp4,
  mxfp4,
  int4,
  fp8_a16,
  nvfp4_a16,
  mxfp4_a16,
  mxfp8,
  mxfp8_a16,
  int4_a8,
  mxfp4_a8,
};

enum class Backend : std::int32_t {
  automatic,
  hopper,    ///< our TMA and wgmma kernels
  cublaslt,  ///< NVIDIA's library, with conversions around it where needed
  generic,   ///< a slow CUDA kernel that takes any problem on any card
  cpu,
  mma,  ///< our mma.sync kernels, on any card
};

struct Options {
  Backend backend = Backend::automatic;
  bool allow_tf32 = false;         ///< f32 operands may be rounded to 10 mantissa bits
  bool fast_accumulation = false;  ///< FP8 sums need not be promoted to float32 at intervals
  bool constant_weights = false;   ///< a promise that no work still queued writes the weights
  bool batch_invariant = false;    ///< a row's bits must not depend on m or on other rows
  /// Leaves the other SMs to kernels that run beside this call; 0 uses all. The products of hopper and mma keep to
  /// it, cublaslt takes it as a target, and generic and cpu ignore it, as do the brief steps around a product.
  std::int32_t max_sms = 0;
};

/// How rows of x map to the experts stacked in w.
enum class Grouping : std::int32_t {
  none,
  offsets,  ///< index[E + 1]: expert e has rows index[e] to index[e + 1]
  starts,   ///< index[E]: the last expert runs to the end of x
  ends,     ///< index[E]: the first expert starts at row 0
  aligned,  ///< index[m]: an expert per row, -1 for padding; each 128 rows hold one expert's rows, then padding
  masked,   ///< index[E]: x is [E, capacity, k], out is [E, capacity, n], and expert e has its first index[e] rows
};

/// `index` lies on the problem's device and is read when the work runs. Row ranges are clamped to the buffer, a range
/// that ends before it starts is empty, and an expert id outside the stack is padding.
struct Groups {
  Grouping grouping = Grouping::none;
  const std::int32_t* index = nullptr;
  bool zero_unowned_rows = false;  ///< of `out`, for new memory; otherwise rows of no expert are left as they are
  /// The ranges (offsets, starts or ends) divide k and not the rows, as in the gradient of experts' weights:
  /// out[e, m, n] = sum over expert e's range of x[m, k] * w[n, k]. x and w have one batch and out has one for each
  /// expert; an empty range gives zeros, and nothing outside a range enters. Both operands are plain, or both are
  /// fp8_group, and then each bound is rounded up to a multiple of 128. out is plain; there is no bias or activation.
  /// With quantize_x fp8_group, the call casts both 16-bit operands by training's recipe, with groups that start with
  /// each range. The ranges then need no padding, but must not overlap.
  bool divides_k = false;
};

/// What happens to sum + bias, in float32, before the one rounding to out's type.
struct Epilogue {
  Activation activation = Activation::none;
  bool accumulate = false;  ///< add what out held to the activation's result; out must be plain
  SwigluParameters swiglu{};
};

/// Has a product quantize its plain x first, with the bits that quantize() gives by default; FP8 is e4m3. Rows that
/// belong to no expert enter no scale.
struct InputQuantization {
  Encoding encoding = Encoding::plain;  ///< one that pairs with w's; plain leaves x as it is
  /// A static scale for fp8_tensor, nvfp4 or fp8_row: [x.batches] on the problem's device, as QuantizeOptions::amax.
  /// With fp8_row all rows then share fp8_tensor's scale. Null: the scales are measured.
  const float* amax = nullptr;
};

/// out[b, m, n] = activation(x[b, m, k] * w[b, n, k]^T + bias[b, n]), accumulated in float32.
/// A transposed operand is a matter of strides. Without groups, an x or w of one batch serves every batch of out.
struct Problem {
  Device device;
  Tensor x;
  Tensor w;
  Tensor out;  ///< plain, or fp8_group of e4m3, which is the float32 result as quantize() would store it by default
  View bias;   ///< optional; f32, f16 or bf16; one for each row of w; batch_stride steps over batches or experts
  Groups groups;
  Options options;
  Epilogue epilogue{};
  InputQuantization quantize_x{};
};

/// A mixture-of-experts layer: out[t] = sum over j of topk_weights[t, j] * down(activation(gate_up(x[t]))),
/// with the weights of expert topk_ids[t, j]. Ids may repeat; one that is negative or names no local expert is skipped.
struct MoeProblem {
  Device device;
  Tensor x;          ///< [tokens, hidden], f16 or bf16
  Tensor w_gate_up;  ///< [experts, 2 * intermediate, hidden], gate first; without a gate, half the rows
  Tensor w_down;     ///< [experts, hidden, intermediate], with w_gate_up's encoding and type of values
  Tensor out;        ///< [tokens, hidden], plain
  std::int32_t top_k = 0;
  View topk_ids;                             ///< [tokens, top_k], i32 or i64
  View topk_weights;                         ///< [tokens, top_k], f32, f16 or bf16
  const std::int32_t* expert_map = nullptr;  ///< optional: the local id of each global id, or -1
  std::int32_t global_experts = 0;           ///< the length of expert_map
  /// With FP8 weights, quantize x and the intermediate to match them; otherwise the products are weight-only.
  bool quantize_activations = true;
  Options options;
  Activation activation = Activation::swiglu;  ///< any but none
  SwigluParameters swiglu{};
  View gate_up_bias{};  ///< optional, like Problem::bias: col_stride steps over rows of w, batch_stride over experts
  View down_bias{};     ///< optional; added before topk_weights multiply
  /// topk_weights multiply each expert's copy of x, which is rounded to x's type, and not its output.
  bool weights_on_input = false;
  /// Optional static scales for fp8-tensor and fp8-row: the amax of the first product's input, then of the second's.
  const float* activation_amax = nullptr;
  /// Optional, for weights in act-order: column c of expert e multiplies column order[e, c] of its input. Dense
  /// [experts, hidden] and [experts, intermediate]; entries are clamped to the row.
  const std::int32_t* gate_up_order = nullptr;
  const std::int32_t* down_order = nullptr;
  /// For int4 and mxfp4 weights: quantize x and the intermediate to fp8-row, so the formats are int4-a8 and mxfp4-a8.
  bool fp8_activations = false;
};

/// What one call may use. The CPU ignores both parts.
struct Context {
  void* stream = nullptr;     ///< a cudaStream_t or CUstream
  void* workspace = nullptr;  ///< device memory with any contents and alignment, used by no other stream meanwhile
  std::size_t workspace_bytes = 0;
};

}  // namespace matmill
