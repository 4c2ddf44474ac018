#include "api/c_types.hpp"

#include <cstring>

namespace matmill {
namespace {

template <class Enum>
constexpr bool same(Enum value, int constant) {
  return static_cast<int>(value) == constant;
}

// The enumerations are converted by cast, so they must keep the same order.
static_assert(same(DType::i64, MATMILL_I64) && same(kEncodings.back(), MATMILL_ENCODING_MXFP8));
static_assert(same(Backend::mma, MATMILL_BACKEND_MMA) && same(Grouping::masked, MATMILL_GROUPING_MASKED));
static_assert(same(Activation::reglu2, MATMILL_ACTIVATION_REGLU2));
static_assert(same(ScaleRule::search, MATMILL_SCALE_SEARCH));
static_assert(same(Rounding::stochastic_unbiased, MATMILL_ROUND_STOCHASTIC_UNBIASED));
static_assert(same(ErrorCode::internal, MATMILL_INTERNAL) && Device::cpu().index == MATMILL_CPU);

// Programs built against any version depend on these sizes: a new field takes the place of reserved ones.
static_assert(sizeof(matmill_view) == 40 && sizeof(matmill_tensor) == 256 && sizeof(matmill_storage) == 48);
static_assert(sizeof(matmill_problem) == 1016 && sizeof(matmill_moe_problem) == 1320 && sizeof(matmill_call) == 152);
static_assert(sizeof(matmill_explanation) == 56 && sizeof(matmill_quantize_options) == 128);
static_assert(sizeof(matmill_moe_call) == 208 && sizeof(matmill_named_array) == 128);
static_assert(sizeof(matmill_moe_pass_problem) == 1728 && same(Pass::backward, MATMILL_PASS_BACKWARD));
static_assert(sizeof(matmill_encoding_traits) == 64 && sizeof(matmill_format_traits) == 64);

template <class C>
void require_unreserved(const C& value, const char* type) {
  static constexpr C kZeros = {};
  if (std::memcmp(&value.reserved, &kZeros.reserved, sizeof value.reserved) == 0) return;
  fail(ErrorCode::unsupported, "a {} has a reserved field set; start it from zeros, or use a newer matmill", type);
}

View from_c(const matmill_view& view) {
  require_unreserved(view, "matmill_view");
  return {view.data, static_cast<DType>(view.type), view.batch_stride, view.row_stride, view.col_stride};
}

matmill_view to_c(const View& view) {
  return {view.data, static_cast<matmill_dtype>(view.type), 0, view.batch_stride, view.row_stride, view.col_stride};
}

Options from_c(const matmill_options& options) {
  require_unreserved(options, "matmill_options");
  return {.backend = static_cast<Backend>(options.backend),
          .allow_tf32 = options.allow_tf32 != 0,
          .fast_accumulation = options.fast_accumulation != 0,
          .constant_weights = options.constant_weights != 0,
          .batch_invariant = options.batch_invariant != 0,
          .max_sms = options.max_sms};
}

DelayedScaling from_c(const matmill_delayed_scaling& delayed) {
  require_unreserved(delayed, "matmill_delayed_scaling");
  if (delayed.scale == nullptr && delayed.amax_history == nullptr) return {};
  return {delayed.scale, delayed.amax_history, delayed.history_length, delayed.margin, delayed.most_recent != 0};
}

SwigluParameters from_c(const matmill_swiglu_parameters& swiglu) {
  return {swiglu.slope == 0 ? 1 : swiglu.slope, swiglu.limit, swiglu.up_offset};
}

void point_at(Tensor& tensor, const matmill_addresses& addresses) {
  tensor.values.data = addresses.values;
  tensor.scales.data = addresses.scales;
  tensor.zero_points.data = addresses.zero_points;
  tensor.tensor_scale.data = addresses.tensor_scale;
}

}  // namespace

Tensor from_c(const matmill_tensor& tensor) {
  require_unreserved(tensor, "matmill_tensor");
  return {.encoding = static_cast<Encoding>(tensor.encoding),
          .batches = tensor.batches,
          .rows = tensor.rows,
          .cols = tensor.cols,
          .values = from_c(tensor.values),
          .scales = from_c(tensor.scales),
          .zero_points = from_c(tensor.zero_points),
          .tensor_scale = from_c(tensor.tensor_scale),
          .tensor_divisor = tensor.tensor_divisor == 0 ? 1 : tensor.tensor_divisor,
          .group_size = tensor.group_size,
          .asymmetric = tensor.asymmetric != 0,
          .packed = tensor.packed != 0,
          .tensor_scale_per_row = tensor.tensor_scale_per_row != 0};
}

NamedArray from_c(const matmill_named_array& array) {
  require_unreserved(array, "matmill_named_array");
  require(array.dimensions >= 0 && array.dimensions <= std::ssize(array.shape),
          "an array has {} dimensions; the limit is {}", array.dimensions, std::size(array.shape));
  return {&not_null(array.name, "name"),
          &not_null(array.dtype, "dtype"),
          {array.shape, array.shape + array.dimensions},
          array.data};
}

matmill_tensor to_c(const Tensor& tensor) {
  return {.encoding = static_cast<matmill_encoding>(tensor.encoding),
          .group_size = tensor.group_size,
          .batches = tensor.batches,
          .rows = tensor.rows,
          .cols = tensor.cols,
          .values = to_c(tensor.values),
          .scales = to_c(tensor.scales),
          .zero_points = to_c(tensor.zero_points),
          .tensor_scale = to_c(tensor.tensor_scale),
          .tensor_divisor = tensor.tensor_divisor,
          .asymmetric = tensor.asymmetric ? 1 : 0,
          .packed = tensor.packed ? 1 : 0,
          .tensor_scale_per_row = tensor.tensor_scale_per_row ? 1 : 0,
          .reserved = {}};
}

matmill_encoding_traits to_c(const EncodingTraits& row) {
  return {.name = row.name,
          .value_types = row.value_types,
          .scale_types = row.scale_types,
          .block_rows = row.block.rows,
          .block_cols = row.block.cols,
          .grouped = row.grouped ? 1 : 0,
          .zero_points = row.zero_points ? 1 : 0,
          .tensor_scale = row.outer == OuterScale::tensor_scale ? 1 : 0,
          .packs = row.packs ? 1 : 0,
          .reserved = {}};
}

matmill_format_traits to_c(const FormatTraits& row) {
  return {.name = row.name,
          .x = static_cast<matmill_encoding>(row.x),
          .w = static_cast<matmill_encoding>(row.w),
          .plain_types = row.plain_types,
          .other_weights = row.other_weights,
          .reserved = {}};
}

Storage from_c(const matmill_storage& storage) {
  require_unreserved(storage, "matmill_storage");
  return {static_cast<Encoding>(storage.encoding), static_cast<DType>(storage.type),
          static_cast<DType>(storage.fp8_type), storage.group_size, storage.asymmetric != 0};
}

Problem from_c(const matmill_problem& problem) {
  require_unreserved(problem, "matmill_problem");
  return {.device = {problem.device},
          .x = from_c(problem.x),
          .w = from_c(problem.w),
          .out = from_c(problem.out),
          .bias = from_c(problem.bias),
          .groups = {static_cast<Grouping>(problem.grouping), problem.group_index, problem.zero_unowned_rows != 0,
                     problem.groups_divide_k != 0},
          .options = from_c(problem.options),
          .epilogue = {static_cast<Activation>(problem.activation), problem.accumulate != 0, from_c(problem.swiglu)},
          .quantize_x = {static_cast<Encoding>(problem.quantize_x), problem.x_amax}};
}

Problem from_c(const matmill_problem& problem, const matmill_call& call) {
  require_unreserved(call, "matmill_call");
  Problem result = from_c(problem);
  point_at(result.x, call.x);
  point_at(result.w, call.w);
  result.out.values.data = call.out;
  result.out.scales.data = call.out_scales;
  result.bias.data = call.bias;
  result.groups.index = call.group_index;
  result.quantize_x.amax = call.x_amax;
  return result;
}

MoeProblem from_c(const matmill_moe_problem& problem) {
  require_unreserved(problem, "matmill_moe_problem");
  return {.device = {problem.device},
          .x = from_c(problem.x),
          .w_gate_up = from_c(problem.w_gate_up),
          .w_down = from_c(problem.w_down),
          .out = from_c(problem.out),
          .top_k = problem.top_k,
          .topk_ids = from_c(problem.topk_ids),
          .topk_weights = from_c(problem.topk_weights),
          .expert_map = problem.expert_map,
          .global_experts = problem.global_experts,
          .quantize_activations = problem.weight_only == 0,
          .options = from_c(problem.options),
          .activation = problem.activation == 0 ? Activation::swiglu : static_cast<Activation>(problem.activation),
          .swiglu = from_c(problem.swiglu),
          .gate_up_bias = from_c(problem.gate_up_bias),
          .down_bias = from_c(problem.down_bias),
          .weights_on_input = problem.weights_on_input != 0,
          .activation_amax = problem.activation_amax,
          .gate_up_order = problem.gate_up_order,
          .down_order = problem.down_order,
          .fp8_activations = problem.fp8_activations != 0};
}

MoeProblem from_c(const matmill_moe_problem& problem, const matmill_moe_call& call) {
  require_unreserved(call, "matmill_moe_call");
  MoeProblem result = from_c(problem);
  point_at(result.w_gate_up, call.w_gate_up);
  point_at(result.w_down, call.w_down);
  result.x.values.data = call.x;
  result.out.values.data = call.out;
  result.topk_ids.data = call.topk_ids;
  result.topk_weights.data = call.topk_weights;
  result.expert_map = call.expert_map;
  result.gate_up_bias.data = call.gate_up_bias;
  result.down_bias.data = call.down_bias;
  result.activation_amax = call.activation_amax;
  result.gate_up_order = call.gate_up_order;
  result.down_order = call.down_order;
  return result;
}

MoePassProblem from_c(const matmill_moe_pass_problem& problem) {
  require_unreserved(problem, "matmill_moe_pass_problem");
  const auto& [x, topk_weights, w_gate_up, w_down, gate_up_bias, down_bias] = problem.gradients;
  return {
      from_c(problem.layer),
      static_cast<Pass>(problem.pass),
      from_c(problem.kept),
      {from_c(x), from_c(topk_weights), from_c(w_gate_up), from_c(w_down), from_c(gate_up_bias), from_c(down_bias)}};
}

Context from_c(const matmill_context& context) {
  require_unreserved(context, "matmill_context");
  return {context.stream, context.workspace, context.workspace_bytes};
}

QuantizeOptions from_c(const matmill_quantize_options& options) {
  require_unreserved(options, "matmill_quantize_options");
  return {.scale_rule = static_cast<ScaleRule>(options.scale_rule),
          .rounding = static_cast<Rounding>(options.rounding),
          .seed = options.seed,
          .transpose = options.transpose != 0,
          .hadamard = options.hadamard != 0,
          .square_blocks = options.square_blocks != 0,
          .amax = options.amax,
          .delayed = from_c(options.delayed),
          .importance = options.importance,
          .importance_per_batch = options.importance_per_batch != 0,
          .least_amax = options.least_amax == 0 ? QuantizeOptions().least_amax : options.least_amax};
}

}  // namespace matmill
