#include "tuning/signature.hpp"

#include <algorithm>
#include <bit>

#include "backends/cublaslt/cublaslt.hpp"
#include "core/layer_pass.hpp"
#include "core/text.hpp"
#include "core/version.hpp"
#include "kernels/activations.cuh"
#include "runtime/gpu.hpp"
#include "runtime/kernel_cache.hpp"

namespace matmill::tuning {
namespace {

/// No back end gains from more.
constexpr std::uintptr_t kFullAlignment = 16;

// The structured bindings here stop compiling when a struct gains a field that a signature might miss.

std::string layout_words(std::string_view role, const Tensor& tensor) {
  if (tensor.packed) return text(" {}.packed", role);
  const View& values = tensor.values;
  std::string words;
  int64_t padding = 0;
  if (values.col_stride == 1) {
    if (tensor.rows > 1) padding = values.row_stride - round_up(tensor.cols, bits_of(values.type) == 4 ? 2 : 1);
  } else if (values.row_stride == 1) {
    words = text(" {}.transposed", role);
    padding = values.col_stride - tensor.rows;
  } else {
    words = text(" {}.strides={}x{}", role, values.row_stride, values.col_stride);
  }
  if (padding != 0) words += text(" {}.padding={}", role, padding);
  if (!is_aligned(values.data, kFullAlignment)) {
    words += text(" {}.alignment={}", role, 1 << std::countr_zero(reinterpret_cast<std::uintptr_t>(values.data)));
  }
  if (tensor.encoding != Encoding::plain && scale_rows(tensor) > 1 && scale_cols(tensor) > 1 &&
      tensor.scales.col_stride != 1) {
    words += text(" {}.scales=column-major", role);
  }
  return words;
}

std::string tensor_words(std::string_view role, const Tensor& tensor) {
  const auto& [encoding, batches, rows, cols, values, scales, zero_points, tensor_scale, tensor_divisor, group_size,
               asymmetric, packed, tensor_scale_per_row] = tensor;
  std::string words = text(" {}={}", role, name(values.type));
  if (encoding != Encoding::plain) words += text(" {}.encoding={}", role, name(encoding));
  if (traits(encoding).grouped) words += text(" group={}", group_size);
  if (has_zero_points(tensor)) words += " asymmetric";
  if (tensor_scale_per_row) words += text(" {}.tensor-scale-per-row", role);
  return words + layout_words(role, tensor);
}

/// The parameters' values make no difference to the speed.
std::string activation_words(Activation activation, const SwigluParameters& swiglu, Activation usual) {
  const std::string words = activation == usual ? "" : text(" activation={}", name(activation));
  return kernels::departs_from_default(swiglu) ? words + " swiglu-parameters" : words;
}

std::string bias_words(const View& bias) { return bias.data == nullptr ? "" : text(" bias={}", name(bias.type)); }

/// n and k are those of `weight`: w, or the output of a weight gradient.
template <class P>
std::string common_words(const P& problem, const Tensor& w, const Tensor& weight) {
  std::string words = text("{} n={} k={}{}{}{}", name(format_of(problem)), weight.rows, weight.cols,
                           tensor_words("x", problem.x), tensor_words("w", w), tensor_words("out", problem.out));
  // The format tells of allow_tf32.
  const auto& [backend, allow_tf32, fast_accumulation, constant_weights, batch_invariant, max_sms] = problem.options;
  if (backend != Backend::automatic) words += text(" backend={}", name(backend));
  if (fast_accumulation) words += " fast-accumulation";
  if (constant_weights) words += " constant-weights";
  if (batch_invariant) words += " batch-invariant";
  if (max_sms != 0) words += text(" max-sms={}", max_sms);
  return words;
}

std::string hash_of_kernels() {
  const auto headers = embedded_headers();
  return content_key({{}, {}, {headers.begin(), headers.end()}, {}}).substr(0, 16);
}

}  // namespace

std::string as_word(std::string_view field) {
  std::string word(field);
  std::ranges::replace(word, '_', '-');
  return word;
}

Signature Signature::bucket() const {
  const auto rows = static_cast<uint64_t>(m);
  if (m <= 8) return {words, static_cast<int64_t>(std::bit_ceil(rows))};
  return {words, round_up(m, std::max<int64_t>(8, static_cast<int64_t>(std::bit_floor(rows) / 4)))};
}

Signature signature_of(const Problem& problem) {
  const auto& [device, x, w, out, bias, groups, options, epilogue, quantize_x] = problem;
  const auto& [activation, accumulate, swiglu] = epilogue;
  const Tensor& weight = groups.divides_k ? out : w;
  std::string words = common_words(problem, w, weight);
  if (groups.divides_k) words += " weight-gradient";
  if (is_grouped(problem)) {
    words += text(" grouping={} experts={}", name(groups.grouping), weight.batches);
  } else if (out.batches != 1) {
    words += text(" batches={}{}{}", out.batches, x.batches == 1 ? " x.broadcast" : "",
                  w.batches == 1 ? " w.broadcast" : "");
  }
  words += bias_words(bias) + activation_words(activation, swiglu, Activation::none);
  if (accumulate) words += " accumulate";
  if (quantizes_x(problem)) words += " quantize-x";
  if (quantize_x.amax != nullptr) words += " static-scales";
  return {words, token_count(problem)};
}

Signature signature_of(const MoeProblem& problem) {
  const auto& [device, x, w_gate_up, w_down, out, top_k, topk_ids, topk_weights, expert_map, global_experts,
               quantize_activations, options, activation, swiglu, gate_up_bias, down_bias, weights_on_input,
               activation_amax, gate_up_order, down_order, fp8_activations] = problem;
  std::string words = common_words(problem, w_gate_up, w_gate_up);
  words += text(" layer experts={} top-k={}", w_gate_up.batches, top_k);
  if (expert_map != nullptr) words += text(" global-experts={}", global_experts);
  if (traits(w_down.encoding).grouped && w_down.group_size != w_gate_up.group_size) {
    words += text(" down.group={}", w_down.group_size);
  }
  words += bias_words(gate_up_bias.data != nullptr ? gate_up_bias : down_bias);
  words += activation_words(activation, swiglu, Activation::swiglu);
  if (activation_amax != nullptr) words += " static-scales";
  if (weights_on_input) words += " weights-on-input";
  if (gate_up_order != nullptr) words += " gate-up-order";
  if (down_order != nullptr) words += " down-order";
  return {words, x.rows};
}

Signature signature_of(const MoePassProblem& problem) {
  Signature signature = signature_of(static_cast<const MoeProblem&>(problem));
  signature.words += problem.pass == Pass::forward ? " forward-pass" : " backward-pass";
  for (const auto& [member, role, extents] : gradient_parts(problem)) {
    const View& view = problem.gradients.*member;
    if (problem.pass == Pass::backward && view.data != nullptr)
      signature.words += text(" {}={}", as_word(role), name(view.type));
  }
  return signature;
}

Origin origin_of(Device device, Backend backend) {
  static const std::string kernels = hash_of_kernels();
  if (device.is_cpu()) return {"cpu", kVersion, kernels, {}};
  const GpuInfo& gpu = gpu_info(device);
  Origin origin{text("{}, {} SMs", gpu.name, gpu.sm_count), kVersion, kernels, {}};
  try {
    if (backend == Backend::cublaslt) origin.cublaslt = cublaslt::version();
  } catch (const Error&) {
    origin.cublaslt = "none";
  }
  return origin;
}

}  // namespace matmill::tuning
