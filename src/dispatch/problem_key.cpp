#include "dispatch/problem_key.hpp"

#include <bit>

#include "kernels/formats.cuh"

namespace matmill {
namespace {

int alignment_bits(const void* pointer) { return std::countr_zero(reinterpret_cast<std::uintptr_t>(pointer) | 256U); }

int presence_and_alignment(const void* pointer) { return pointer == nullptr ? 0 : 1 + alignment_bits(pointer); }

}  // namespace

template <class... Fields>
void ProblemKey::add_words(Fields... fields) {
  ((words_[size_++] = static_cast<std::int64_t>(fields)), ...);
}

template <class... Fields>
void ProblemKey::add_bytes(Fields... fields) {
  static_assert(sizeof...(fields) <= sizeof(std::uint64_t));
  std::uint64_t word = 0;
  ((word = word << 8U | static_cast<std::uint8_t>(fields)), ...);
  add_words(word);
}

// Enumerations keep all their 32 bits, so that an invalid value never meets a valid problem's entry. The structured
// bindings stop compiling when a struct gains a field that the key would miss.

void ProblemKey::add(const View& view) {
  const auto& [data, type, batch_stride, row_stride, col_stride] = view;
  add_words(static_cast<std::int64_t>(type) * 256 + alignment_bits(data), batch_stride, row_stride, col_stride);
}

void ProblemKey::add_optional(const View& view) {
  add_words(view.data != nullptr);
  if (view.data != nullptr) add(view);
}

void ProblemKey::add(Activation activation, const SwigluParameters& swiglu) {
  const auto& [slope, limit, up_offset] = swiglu;
  add_words(activation, std::bit_cast<std::uint32_t>(slope), std::bit_cast<std::uint32_t>(limit),
            std::bit_cast<std::uint32_t>(up_offset));
}

void ProblemKey::add(const Tensor& tensor) {
  const auto& [encoding, batches, rows, cols, values, scales, zero_points, tensor_scale, tensor_divisor, group_size,
               asymmetric, packed, tensor_scale_per_row] = tensor;
  add_words(encoding, batches, rows, cols, std::bit_cast<std::uint32_t>(tensor_divisor), group_size);
  add_bytes(asymmetric, packed, tensor_scale_per_row);
  add(values);
  if (encoding == Encoding::plain) return;
  add(scales);
  if (asymmetric) add(zero_points);
  if (has_tensor_scale(encoding)) add(tensor_scale);
}

void ProblemKey::add(Device device, const Options& options) {
  const auto& [backend, allow_tf32, fast_accumulation, constant_weights, batch_invariant, max_sms] = options;
  add_words(device.index, backend, max_sms);
  add_bytes(allow_tf32, fast_accumulation, constant_weights, batch_invariant);
}

// NOLINTBEGIN(cppcoreguidelines-pro-type-member-init)
ProblemKey::ProblemKey(const Problem& problem) {
  const auto& [device, x, w, out, bias, groups, options, epilogue, quantize_x] = problem;
  const auto& [activation, accumulate, swiglu] = epilogue;
  const auto& [x_encoding, x_amax] = quantize_x;
  add(device, options);
  add(x);
  add(w);
  add(out);
  add(activation, swiglu);
  add_words(groups.grouping, x_encoding);
  add_bytes(alignment_bits(groups.index), presence_and_alignment(x_amax), accumulate, groups.divides_k);
  add_optional(bias);
}

ProblemKey::ProblemKey(const MoeProblem& problem) {
  const auto& [device, x, w_gate_up, w_down, out, top_k, topk_ids, topk_weights, expert_map, global_experts,
               quantize_activations, options, activation, swiglu, gate_up_bias, down_bias, weights_on_input,
               activation_amax, gate_up_order, down_order, fp8_activations] = problem;
  add(device, options);
  add(x);
  add(w_gate_up);
  add(w_down);
  add(out);
  add(topk_ids);
  add(topk_weights);
  add_words(top_k, global_experts);
  add_bytes(presence_and_alignment(expert_map), presence_and_alignment(activation_amax),
            presence_and_alignment(gate_up_order), presence_and_alignment(down_order), quantize_activations,
            weights_on_input, fp8_activations);
  add(activation, swiglu);
  add_optional(gate_up_bias);
  add_optional(down_bias);
}
// NOLINTEND(cppcoreguidelines-pro-type-member-init)

ProblemKey::ProblemKey(const MoePassProblem& problem) : ProblemKey(static_cast<const MoeProblem&>(problem)) {
  const auto& [x, topk_weights, w_gate_up, w_down, gate_up_bias, down_bias] = problem.gradients;
  add_words(problem.pass);
  add(problem.kept);
  for (const View* gradient : {&x, &topk_weights, &w_gate_up, &w_down, &gate_up_bias, &down_bias})
    add_optional(*gradient);
}

}  // namespace matmill
