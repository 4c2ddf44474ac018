#include "core/problem.hpp"

#include <cmath>
#include <limits>
#include <string>

#include "core/overlap.hpp"
#include "core/parts.hpp"
#include "core/text.hpp"
#include "kernels/activations.cuh"

namespace matmill {
namespace {

constexpr int64_t kMaxIndex = std::numeric_limits<int32_t>::max();

/// What decides how an operand pairs.
struct Kind {
  Encoding encoding;
  DType type;

  friend bool operator==(Kind, Kind) = default;
};

Kind kind_of(const Tensor& tensor) { return {tensor.encoding, tensor.values.type}; }

std::string_view name(Kind kind) { return kind.encoding == Encoding::plain ? name(kind.type) : name(kind.encoding); }

bool pairs(Format format, Kind x, Kind w, bool allow_tf32) {
  const FormatTraits row = traits(format);
  if (x.encoding != row.x || !takes_weights(format, w.encoding)) return false;
  if (x.encoding == Encoding::plain && !contains(row.plain_types, x.type)) return false;
  if (w.encoding == Encoding::plain && w.type != x.type) return false;
  return row.arithmetic != (allow_tf32 ? Precision::fp32 : Precision::tf32);
}

Format paired(Kind x, Kind w, const Options& options) {
  for (const Format format : kFormats) {
    if (pairs(format, x, w, options.allow_tf32)) return format;
  }
  if (w.encoding == Encoding::plain) {
    fail(ErrorCode::invalid_argument, "x is {} and w is {}; a plain w needs an x of the same type", name(x), name(w));
  }
  std::string partners;
  for (const Format format : kFormats) {
    if (takes_weights(format, w.encoding) && !is_weight_only(format)) partners += text("{}, ", name(traits(format).x));
  }
  require(w.encoding != Encoding::fp8_group,
          "x is {} and w is fp8-group, which needs an x in fp8-group too; quantize weights as fp8-block or fp8-row",
          name(x));
  fail(ErrorCode::invalid_argument, "x is {} and w is {}; that w needs an x in {}f16 or bf16", name(x), name(w),
       partners);
}

void validate_call(Device device, const Options& options) {
  require(device.index >= -1, "the device is {}; use a CUDA ordinal, or -1 for the CPU", device.index);
  require(is_between(options.backend, Backend::automatic, Backend::mma), "the back end is {}, which names none",
          static_cast<int>(options.backend));
  require(options.max_sms >= 0, "max_sms is {}; give a number of SMs, or 0 for all", options.max_sms);
}

void validate_output(const Tensor& out) {
  validate(out, "out");
  validate_writable(out, "out");
}

void validate_activation(Activation activation, const SwigluParameters& swiglu, const Tensor& w,
                         std::string_view role) {
  require(is_between(activation, Activation::none, Activation::reglu2), "the activation is {}, which names none",
          static_cast<int>(activation));
  require(!kernels::is_gated(activation) || w.rows % 2 == 0,
          "{} has {} rows; {} needs the gate's rows and then as many more", role, w.rows, name(activation));
  const auto [slope, limit, up_offset] = swiglu;
  require(activation == Activation::swiglu || !kernels::departs_from_default(swiglu),
          "the activation is {}; only swiglu takes a slope ({}), a limit ({}) or an offset ({})", name(activation),
          slope, limit, up_offset);
  require(
      std::isfinite(slope) && slope > 0 && limit >= 0 && std::isfinite(up_offset),
      "swiglu has slope {}, limit {} and offset {}; the slope must be positive and finite, the limit positive (0 for "
      "none) and the offset finite",
      slope, limit, up_offset);
}

void validate_epilogue(const Problem& problem) {
  const Tensor& out = problem.out;
  const Epilogue& epilogue = problem.epilogue;
  validate_activation(epilogue.activation, epilogue.swiglu, problem.w, "w");
  if (out.encoding == Encoding::plain) return;
  require(out.encoding == Encoding::fp8_group && out.values.type == DType::e4m3,
          "out is {} of {}; it must be f32, f16, bf16 or fp8-group of e4m3, so quantize it afterwards",
          name(out.encoding), name(out.values.type));
  require(!epilogue.accumulate, "out is fp8-group; only an f32, f16 or bf16 out can be accumulated into");
}

void validate_index(const void* index, std::string_view role) {
  require(is_aligned(index, sizeof(int32_t)), "{} is at address {}; i32 elements need a multiple of 4 bytes", role,
          index);
}

/// For an input that the call quantizes to `encoding`, which may be plain.
void validate_scaling(Encoding encoding, const float* amax, std::string_view amax_role, const Options& options) {
  const bool scales_whole = has_batch_scale(encoding);
  require(amax == nullptr || scales_whole || encoding == Encoding::fp8_row,
          "{} is given, but the input is multiplied as {}; a static scale needs fp8-tensor, fp8-row or nvfp4",
          amax_role, name(encoding));
  require(is_aligned(amax, sizeof(float)), "{} is at address {}; f32 elements need a multiple of 4 bytes", amax_role,
          static_cast<const void*>(amax));
  if (options.batch_invariant && scales_whole && amax == nullptr) {
    fail(ErrorCode::unsupported,
         "batch_invariant cannot hold when the input is quantized to {}, whose scale comes from all its rows; give a "
         "static amax, or use a format with a scale for each row or block",
         name(encoding));
  }
}

void validate_quantization(const Problem& problem) {
  const auto [encoding, amax] = problem.quantize_x;
  require(name(encoding) != "unknown", "quantize_x has encoding {}, which names none", static_cast<int>(encoding));
  require(!quantizes_x(problem) || problem.x.encoding == Encoding::plain,
          "x is {} already; quantize_x takes an x in f32, f16 or bf16", name(problem.x.encoding));
  validate_scaling(encoding, amax, "quantize_x.amax", problem.options);
}

void validate_batches(const Problem& problem) {
  const auto broadcasts = [&](const Tensor& operand, std::string_view role) {
    require(operand.batches == 1 || operand.batches == problem.out.batches,
            "{} has {} batches and out has {}; without groups an operand has as many as out, or one", role,
            operand.batches, problem.out.batches);
  };
  broadcasts(problem.x, "x");
  broadcasts(problem.w, "w");
}

void validate_groups(const Problem& problem) {
  const Grouping grouping = problem.groups.grouping;
  const int64_t experts = problem.w.batches;
  require(is_between(grouping, Grouping::offsets, Grouping::masked), "the grouping is {}, which names none",
          static_cast<int>(grouping));
  require(experts < kMaxIndex && (experts > 0 || is_empty(problem.out)),
          "w has {} experts; a grouped problem needs at least one, and fewer than 2^31 - 1", experts);
  const int64_t batches = grouping == Grouping::masked ? experts : 1;
  require(problem.x.batches == batches && problem.out.batches == batches,
          "x has {} batches and out has {}; with {} groups of {} experts both need {}", problem.x.batches,
          problem.out.batches, name(grouping), experts, batches);
  require(problem.x.rows <= kMaxIndex, "x has {} rows; a grouped problem needs fewer than 2^31, so split the call",
          problem.x.rows);
  validate_index(problem.groups.index, "the group index");
}

void validate_k_groups(const Problem& problem) {
  const auto& [device, x, w, out, bias, groups, options, epilogue, quantize_x] = problem;
  require(is_between(groups.grouping, Grouping::offsets, Grouping::ends),
          "the grouping is {}; groups that divide k are offsets, starts or ends", name(groups.grouping));
  require(x.batches == 1 && w.batches == 1,
          "x has {} batches and w has {}; where groups divide k both have one, and out has one for each expert",
          x.batches, w.batches);
  require(x.cols <= kMaxIndex && out.batches < kMaxIndex,
          "k is {} and out has {} experts; where groups divide k both must be below 2^31 - 1, so split the call",
          x.cols, out.batches);
  require(x.encoding == w.encoding && (x.encoding == Encoding::plain || x.encoding == Encoding::fp8_group),
          "x is {} and w is {}; where groups divide k both must come plain, or both in fp8-group", name(kind_of(x)),
          name(kind_of(w)));
  require(!quantizes_x(problem) ||
              (quantize_x.encoding == Encoding::fp8_group && is_half(x.values.type) && is_half(w.values.type)),
          "quantize_x is {} for an x in {} and a w in {}; where groups divide k it takes f16 or bf16 to fp8-group",
          name(quantize_x.encoding), name(kind_of(x)), name(kind_of(w)));
  require(!quantizes_x(problem) || x.cols + out.batches * kAlignedRows <= kMaxIndex,
          "k is {}; with 128 more for each of {} experts it must be below 2^31, so split the call", x.cols,
          out.batches);
  require(bias.data == nullptr && epilogue.activation == Activation::none && out.encoding == Encoding::plain,
          "the groups divide k; such a product takes no bias or activation, and its out is f32, f16 or bf16");
  validate_index(groups.index, "the group index");
}

int64_t index_length(const Problem& problem) {
  if (!is_grouped(problem)) return 0;
  if (problem.groups.grouping == Grouping::aligned) return problem.x.rows;
  const int64_t experts = problem.groups.divides_k ? problem.out.batches : problem.w.batches;
  return experts + (problem.groups.grouping == Grouping::offsets ? 1 : 0);
}

Extents bias_extents(const Tensor& experts) { return {experts.batches, 1, experts.rows}; }

Extents bias_extents(const Problem& problem) {
  return {is_grouped(problem) ? problem.w.batches : problem.out.batches, 1, problem.w.rows};
}

void validate_bias(const View& bias, Extents extents, std::string_view role) {
  if (bias.data == nullptr) return;
  require(is_plain(bias.type), "{} has type {}; it must be f32, f16 or bf16", role, name(bias.type));
  validate_view(bias, extents, {role, "values"});
}

void validate_layer_shapes(const MoeProblem& problem) {
  const Tensor& x = problem.x;
  const Tensor& up = problem.w_gate_up;
  const auto expect_shape = [](const Tensor& tensor, std::string_view role, Extents wanted, std::string_view rule) {
    require(tensor.batches == wanted.batches && tensor.rows == wanted.rows && tensor.cols == wanted.cols,
            "{} has shape [{}, {}, {}]; it must be {}, here [{}, {}, {}]", role, tensor.batches, tensor.rows,
            tensor.cols, rule, wanted.batches, wanted.rows, wanted.cols);
  };
  require(up.batches < kMaxIndex && (up.batches > 0 || is_empty(problem.out)),
          "w_gate_up has {} experts; a layer needs at least one, and fewer than 2^31 - 1", up.batches);
  require(problem.activation != Activation::none, "the activation is none; a layer needs one between its products");
  validate_activation(problem.activation, problem.swiglu, up, "w_gate_up");
  expect_shape(x, "x", {1, x.rows, up.cols}, "[1, tokens, hidden], with w_gate_up's hidden size");
  expect_shape(problem.w_down, "w_down", {up.batches, up.cols, kernels::activated_cols(problem.activation, up.rows)},
               "[experts, hidden, intermediate]");
  expect_shape(problem.out, "out", extents_of(x), "shaped like x");
}

void validate_routing(const MoeProblem& problem) {
  const int64_t tokens = problem.x.rows;
  require(problem.top_k >= 0, "top_k is {}; it cannot be negative", problem.top_k);
  require(tokens <= kMaxIndex / greater(problem.top_k, 1),
          "{} tokens choose {} experts each; the product must be below 2^31, so split the call", tokens, problem.top_k);
  require(is_between(problem.topk_ids.type, DType::i32, DType::i64), "topk_ids has type {}; it must be i32 or i64",
          name(problem.topk_ids.type));
  require(is_plain(problem.topk_weights.type), "topk_weights has type {}; it must be f32, f16 or bf16",
          name(problem.topk_weights.type));
  validate_view(problem.topk_ids, {1, tokens, problem.top_k}, {"topk_ids", "values"});
  validate_view(problem.topk_weights, {1, tokens, problem.top_k}, {"topk_weights", "values"});
  require(problem.global_experts >= (problem.expert_map != nullptr ? 1 : 0),
          "global_experts is {}; it must be the length of expert_map, or 0 without one", problem.global_experts);
  validate_index(problem.expert_map, "expert_map");
}

}  // namespace

Format format_of(const Problem& problem) {
  const Kind x = quantizes_x(problem) ? Kind{problem.quantize_x.encoding, DType::e4m3} : kind_of(problem.x);
  return paired(x, problem.groups.divides_k && quantizes_x(problem) ? x : kind_of(problem.w), problem.options);
}

Encoding activation_encoding(const MoeProblem& problem) {
  const Encoding weights = problem.w_gate_up.encoding;
  if (!(is_fp8(weights) ? problem.quantize_activations : problem.fp8_activations)) return Encoding::plain;
  for (const Format format : kFormats) {
    if (traits(format).w == weights && is_fp8(traits(format).x)) return traits(format).x;
  }
  return Encoding::plain;
}

Format format_of(const MoeProblem& problem) {
  return paired({activation_encoding(problem), problem.x.values.type}, kind_of(problem.w_gate_up), problem.options);
}

void validate(const Problem& problem) {
  const Tensor& x = problem.x;
  const Tensor& w = problem.w;
  validate_call(problem.device, problem.options);
  validate(x, "x");
  validate(w, "w");
  validate_output(problem.out);
  require(!x.packed, "x is packed; only weights can be, so pass it as it was quantized");
  validate_quantization(problem);
  if (problem.groups.divides_k) validate_k_groups(problem);
  format_of(problem);
  require(x.cols == w.cols, "x has {} columns and w has {}; both must be k, with x as [m, k] and w as [n, k]", x.cols,
          w.cols);
  validate_epilogue(problem);
  const Activation activation = problem.epilogue.activation;
  const int64_t cols = kernels::activated_cols(activation, w.rows);
  require(problem.out.rows == x.rows && problem.out.cols == cols, "out is [{}, {}]; it must be {}, here [{}, {}]",
          problem.out.rows, problem.out.cols,
          kernels::is_gated(activation) ? text("[m, n / 2] with {}", name(activation)) : "[m, n]", x.rows, cols);
  if (!is_grouped(problem)) {
    validate_batches(problem);
  } else if (!problem.groups.divides_k) {
    validate_groups(problem);
  }
  validate_bias(problem.bias, bias_extents(problem), "bias");
}

void validate(const MoeProblem& problem) {
  validate_call(problem.device, problem.options);
  validate(problem.x, "x");
  validate(problem.w_gate_up, "w_gate_up");
  validate(problem.w_down, "w_down");
  validate_output(problem.out);
  require(problem.out.encoding == Encoding::plain,
          "out is {}; a layer's must be f32, f16 or bf16, so quantize it afterwards", name(problem.out.encoding));
  require(problem.x.encoding == Encoding::plain && is_half(problem.x.values.type),
          "x is {}; a layer takes f16 or bf16 and quantizes it as needed", name(kind_of(problem.x)));
  require(kind_of(problem.w_gate_up) == kind_of(problem.w_down),
          "w_gate_up ({}) and w_down ({}) differ in encoding or type; prepare both the same way",
          name(kind_of(problem.w_gate_up)), name(kind_of(problem.w_down)));
  require(is_w4a8(format_of(problem)) || !problem.fp8_activations,
          "the weights are {}; fp8_activations is for int4 and mxfp4, and FP8 weights have quantize_activations",
          name(kind_of(problem.w_gate_up)));
  validate_layer_shapes(problem);
  validate_routing(problem);
  validate_bias(problem.gate_up_bias, bias_extents(problem.w_gate_up), "gate_up_bias");
  validate_bias(problem.down_bias, bias_extents(problem.w_down), "down_bias");
  validate_scaling(activation_encoding(problem), problem.activation_amax, "activation_amax", problem.options);
  validate_index(problem.gate_up_order, "gate_up_order");
  validate_index(problem.down_order, "down_order");
}

void require_data(const Problem& problem) {
  if (is_empty(problem.out)) return;
  require_data(problem.x, "x");
  require_data(problem.w, "w");
  require_data(problem.out, "out");
  require(!is_grouped(problem) || problem.groups.index != nullptr, "the group index is null; {} groups need one",
          name(problem.groups.grouping));
  const Output out(problem.out, "out");
  out.require_apart(problem.x, "x");
  out.require_apart(problem.w, "w");
  out.require_apart(problem.bias, bias_extents(problem), "bias");
  out.require_apart(problem.groups.index, index_length(problem), "the group index");
  out.require_apart(problem.quantize_x.amax, problem.x.batches, "quantize_x.amax");
}

void require_data(const MoeProblem& problem) {
  if (is_empty(problem.out)) return;
  require_arrays(problem);
  require_apart_from_inputs(Output(problem.out, "out"), problem);
}

void require_arrays(const MoeProblem& problem) {
  require_data(problem.x, "x");
  require_data(problem.w_gate_up, "w_gate_up");
  require_data(problem.w_down, "w_down");
  require_data(problem.out, "out");
  require(
      problem.x.rows * problem.top_k == 0 || (problem.topk_ids.data != nullptr && problem.topk_weights.data != nullptr),
      "topk_ids or topk_weights is null; both need [tokens, top_k] values");
}

void require_apart_from_inputs(const Output& out, const MoeProblem& problem) {
  const Tensor& up = problem.w_gate_up;
  const Tensor& down = problem.w_down;
  const Extents choices = {1, problem.x.rows, problem.top_k};
  out.require_apart(problem.x, "x");
  out.require_apart(up, "w_gate_up");
  out.require_apart(down, "w_down");
  out.require_apart(problem.topk_ids, choices, "topk_ids");
  out.require_apart(problem.topk_weights, choices, "topk_weights");
  out.require_apart(problem.expert_map, problem.global_experts, "expert_map");
  out.require_apart(problem.gate_up_bias, bias_extents(up), "gate_up_bias");
  out.require_apart(problem.down_bias, bias_extents(down), "down_bias");
  out.require_apart(problem.activation_amax, 2, "activation_amax");
  out.require_apart(problem.gate_up_order, up.batches * up.cols, "gate_up_order");
  out.require_apart(problem.down_order, down.batches * down.cols, "down_order");
}

}  // namespace matmill
