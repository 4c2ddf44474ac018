// Checks the arguments of the conversions and hands them to quantize/.
#include "matmill/quantize.hpp"

#include "core/overlap.hpp"
#include "core/parts.hpp"
#include "core/problem.hpp"
#include "core/text.hpp"
#include "core/workspace.hpp"
#include "kernels/quantize/fp4_blocks.cuh"
#include "quantize/any_device.hpp"
#include "quantize/cpu/recipe.hpp"
#include "runtime/gpu.hpp"

namespace matmill {
namespace {

using quantizing::divisor_for;

constexpr std::string_view kSource = "the source";
constexpr std::string_view kTarget = "the target";
constexpr int kLargestMargin = 24;
constexpr float kLeastAmaxFloor = 1e-30F;  // whose scale and multiplier are still normal numbers

void validate_rule(Encoding encoding, ScaleRule rule) {
  const uint32_t rules = kSetOf<ScaleRule::automatic> | quantizing::cpu::rule_choice(encoding).offered;
  if (contains(rules, rule)) return;
  fail(ErrorCode::invalid_argument, "scale rule {} does not apply to {}, which takes {}", name(rule), name(encoding),
       alternatives<ScaleRule>(rules));
}

void validate_delayed(const QuantizeOptions& options) {
  const DelayedScaling& delayed = options.delayed;
  require((delayed.scale == nullptr) == (delayed.amax_history == nullptr),
          "delayed scaling has only one of scale and amax_history; give both, or neither for current scaling");
  if (delayed.scale == nullptr) return;
  require(options.amax == nullptr, "delayed scaling measures its own amax; leave out either it or the amax option");
  require(delayed.history_length > 0, "the amax history has length {}; it needs at least 1", delayed.history_length);
  require(delayed.margin >= 0 && delayed.margin <= kLargestMargin, "delayed scaling has margin {}; it takes 0 to {}",
          delayed.margin, kLargestMargin);
}

void validate_search(const QuantizeOptions& options) {
  const bool searches = options.scale_rule == ScaleRule::search;
  require(!searches || options.rounding == Rounding::nearest,
          "the search rule judges scales by rounding to nearest; leave out either it or {} rounding",
          name(options.rounding));
  if (options.importance == nullptr) return;
  require(searches, "importance guides only the search rule, not {}; ask for that rule, or leave it out",
          name(options.scale_rule));
  require(
      !options.hadamard,
      "the Hadamard transform mixes the columns, so they have no importance of their own; leave out one of the two");
  require(is_aligned(options.importance, sizeof(float)),
          "importance holds floats; its address needs a multiple of 4 bytes");
}

int64_t importance_count(const Tensor& target, const QuantizeOptions& options) {
  return options.importance == nullptr ? 0 : (options.importance_per_batch ? target.batches : 1) * target.cols;
}

/// A GPU's memory cannot be read without waiting for it.
void validate_importance_on_cpu(const Tensor& target, const QuantizeOptions& options) {
  for (int64_t i = 0; i < importance_count(target, options); ++i) {
    const float weight = options.importance[i];
    require(is_finite(weight) && weight >= 0, "importance is {} for column {}; it must be finite and not negative",
            weight, i % target.cols);
  }
}

void validate_options(const Tensor& target, const QuantizeOptions& options) {
  const Encoding encoding = target.encoding;
  require(encoding != Encoding::plain, "the target is plain; quantize needs an FP8 or 4-bit encoding");
  validate_rule(encoding, options.scale_rule);
  const auto only_for = [&](bool asked, bool applies, std::string_view option, std::string_view encodings) {
    require(!asked || applies, "{} does not apply to {}, only to {}", option, name(encoding), encodings);
  };
  require(is_between(options.rounding, Rounding::nearest, Rounding::stochastic_unbiased),
          "rounding {} names none; use nearest, stochastic or stochastic_unbiased", static_cast<int>(options.rounding));
  only_for(options.rounding == Rounding::stochastic, is_e2m1(encoding), "stochastic rounding", "nvfp4 and mxfp4");
  only_for(options.rounding == Rounding::stochastic_unbiased, encoding == Encoding::nvfp4,
           "stochastic_unbiased rounding", "nvfp4");
  only_for(options.hadamard, is_e2m1(encoding), "the Hadamard transform", "nvfp4 and mxfp4");
  only_for(options.square_blocks, is_e2m1(encoding), "square_blocks", "nvfp4 and mxfp4");
  only_for(options.amax != nullptr, has_batch_scale(encoding), "a given amax", "nvfp4 and fp8-tensor");
  only_for(options.delayed.scale != nullptr, encoding == Encoding::fp8_tensor, "delayed scaling", "fp8-tensor");
  require(!options.hadamard || target.cols % kRun == 0,
          "the Hadamard transform needs a multiple of {} columns, not {}; pad the rows with zeros", kRun, target.cols);
  require(is_aligned(options.amax, sizeof(float)) && is_aligned(options.delayed.scale, sizeof(float)) &&
              is_aligned(options.delayed.amax_history, sizeof(float)),
          "amax, delayed.scale and delayed.amax_history hold floats; their addresses need a multiple of 4 bytes");
  require(options.least_amax >= kLeastAmaxFloor && options.least_amax <= 1, "least_amax is {}; it takes {} to 1",
          options.least_amax, kLeastAmaxFloor);
  validate_delayed(options);
  validate_search(options);
}

void validate_plain(const Tensor& tensor, std::string_view role, std::string_view way_out) {
  validate(tensor, role);
  require(tensor.encoding == Encoding::plain, "{} is {}, but must be f32, f16 or bf16; {}", role, name(tensor.encoding),
          way_out);
}

void validate_target(const Tensor& source, const Tensor& target) {
  validate(target, kTarget);
  validate_writable(target, kTarget);
  require(source.batches == target.batches && source.rows == target.rows && source.cols == target.cols,
          "the target has shape [{}, {}, {}], but the result has shape [{}, {}, {}]", target.batches, target.rows,
          target.cols, source.batches, source.rows, source.cols);
}

Tensor oriented_source(const Tensor& source, const QuantizeOptions& options) {
  validate_plain(source, kSource, "dequantize it first");
  return options.transpose ? transposed(source) : source;
}

void validate_quantize(const Tensor& source, const Tensor& target, const QuantizeOptions& options) {
  validate_target(oriented_source(source, options), target);
  validate_options(target, options);
  require(!target.packed, "the target is packed; quantize into the canonical layout, then call pack");
  require(!target.tensor_scale_per_row,
          "the target has a tensor scale for each row; quantize the parts one by one, then join them");
  require(!has_tensor_scale(target.encoding) || target.tensor_divisor == divisor_for(options),
          "the target has tensor divisor {}, but these options need {}; describe_quantized() sets it",
          target.tensor_divisor, divisor_for(options));
}

void require_apart(const Output& written, const Tensor& source, const QuantizeOptions& options) {
  written.require_apart(source, kSource);
  written.require_apart(options.amax, source.batches, "the given amax");
  written.require_apart(options.importance, importance_count(options.transpose ? transposed(source) : source, options),
                        "importance");
  written.require_apart(options.delayed.scale, source.batches, "the delayed scale");
  written.require_apart(options.delayed.amax_history, source.batches * options.delayed.history_length,
                        "the amax history");
}

/// False if there is nothing to do.
bool has_work(const Tensor& source, const Tensor& target) {
  if (is_empty(target)) return false;
  require_data(source, kSource);
  require_data(target, kTarget);
  return true;
}

/// An empty tensor can still have a scale per batch or per row, and a product multiplies its zeros by them.
void clear_outer_scales(Device device, const Tensor& target, void* stream) {
  const View& view = outer_scale_view(target);
  if (!has_outer_scale(target.encoding) || view.data == nullptr) return;
  const int64_t rows = outer_scale_rows(target);
  if (target.batches == 0 || rows == 0) return;
  const DeviceScope scope(device);
  quantizing::clear(device, view, target.batches, rows, stream);
}

Storage storage_of(const Tensor& tensor) {
  return {.encoding = tensor.encoding,
          .type = tensor.encoding == Encoding::plain ? tensor.values.type : tensor.scales.type,
          .fp8_type = tensor.values.type,
          .group_size = tensor.group_size,
          .asymmetric = tensor.asymmetric};
}

void relayout(Device device, const Tensor& source, const Tensor& target, const Context& context) {
  validate(source, kSource);
  validate_target(source, target);
  require(source.encoding == target.encoding && source.values.type == target.values.type,
          "the source is {} ({}) and the target {} ({}); packing and unpacking keep the encoding",
          name(source.encoding), name(source.values.type), name(target.encoding), name(target.values.type));
  require(!is_integer(source.encoding) ||
              (source.scales.type == target.scales.type && source.group_size == target.group_size &&
               source.asymmetric == target.asymmetric),
          "the source has int4 groups of {} ({}, asymmetric: {}) and the target of {} ({}, asymmetric: {}); they must "
          "agree",
          source.group_size, name(source.scales.type), source.asymmetric, target.group_size, name(target.scales.type),
          target.asymmetric);
  require(!has_tensor_scale(source.encoding) || source.tensor_divisor == target.tensor_divisor,
          "the source has tensor divisor {} and the target {}; set the target's to the source's", source.tensor_divisor,
          target.tensor_divisor);
  require(source.tensor_scale_per_row == target.tensor_scale_per_row,
          "only one of the source and the target has a tensor scale for each row; they must agree");
  if (!has_work(source, target)) return clear_outer_scales(device, target, context.stream);
  Output(target, kTarget).require_apart_or_same(source, kSource);
  const DeviceScope scope(device);
  quantizing::relayout(device, source, target, context.stream);
}

void validate_swizzled(const Tensor& tensor, std::string_view role) {
  validate(tensor, role);
  require(has_block_scales(tensor.encoding) && bits_of(tensor.scales.type) == 8,
          "{} is {}; only nvfp4, mxfp4 and mxfp8 scales have a swizzled layout", role, name(tensor.encoding));
}

/// False if there is nothing to do.
bool has_scales(const Tensor& tensor, std::string_view role, const void* swizzled) {
  validate_swizzled(tensor, role);
  if (is_empty(tensor)) return false;
  require((tensor.packed ? tensor.values : tensor.scales).data != nullptr, "{} has a null pointer for its scales",
          role);
  require(swizzled != nullptr, "the swizzled scales are null; they need {} bytes", swizzled_scale_bytes(tensor));
  Output(tensor, role)
      .require_apart(static_cast<const std::byte*>(swizzled), static_cast<int64_t>(swizzled_scale_bytes(tensor)),
                     "the swizzled scales");
  return true;
}

}  // namespace

Tensor describe_quantized(const Storage& storage, const Tensor& source, const QuantizeOptions& options) {
  const Tensor target = quantizing::describe_target(storage, extents_of(oriented_source(source, options)), options);
  validate_options(target, options);
  return target;
}

std::size_t quantize_workspace_bytes(Device device, const Tensor& source, const Tensor& target,
                                     const QuantizeOptions& options) {
  validate_quantize(source, target, options);
  return with_room_to_align(quantizing::quantize_workspace_bytes(device, target, options));
}

void quantize(Device device, const Tensor& source, const Tensor& target, const QuantizeOptions& options,
              const Context& context) {
  validate_quantize(source, target, options);
  if (!has_work(source, target)) return clear_outer_scales(device, target, context.stream);
  require_apart(Output(target, kTarget), source, options);
  if (device.is_cpu()) validate_importance_on_cpu(target, options);
  const Context aligned = with_aligned_workspace(context, quantizing::quantize_workspace_bytes(device, target, options),
                                                 "quantize_workspace_bytes()");
  const DeviceScope scope(device);
  quantizing::quantize(device, source, target, options, aligned);
}

void quantize_both_ways(Device device, const Tensor& source, const Tensor& target, const Tensor& transposed_target,
                        const QuantizeOptions& options, const Context& context) {
  constexpr std::string_view kTransposed = "the transposed target";
  require(!options.transpose, "the option transpose is set; this call writes both ways, so swap its targets instead");
  validate_quantize(source, target, options);
  validate_target(transposed(source), transposed_target);
  require(contains(kSetOf<Encoding::fp8_tensor, Encoding::fp8_group, Encoding::fp8_block>, target.encoding),
          "the target is {}; both ways at once take fp8-tensor, fp8-group or fp8-block, so call quantize twice",
          name(target.encoding));
  require(transposed_target.encoding == target.encoding && transposed_target.values.type == target.values.type,
          "the target is {} ({}) and the transposed one {} ({}); they must agree", name(target.encoding),
          name(target.values.type), name(transposed_target.encoding), name(transposed_target.values.type));
  if (!has_work(source, target)) {
    clear_outer_scales(device, target, context.stream);
    return clear_outer_scales(device, transposed_target, context.stream);
  }
  require_data(transposed_target, kTransposed);
  const Output second(transposed_target, kTransposed);
  require_apart(Output(target, kTarget), source, options);
  require_apart(second, source, options);
  second.require_apart(target, kTarget);
  const Context aligned = with_aligned_workspace(context, quantizing::quantize_workspace_bytes(device, target, options),
                                                 "quantize_workspace_bytes()");
  const DeviceScope scope(device);
  quantizing::quantize_both_ways(device, source, target, transposed_target, options, aligned);
}

void dequantize(Device device, const Tensor& source, const Tensor& target, const Context& context) {
  validate(source, kSource);
  validate_plain(target, kTarget, "to change encodings, dequantize and then quantize");
  validate_target(source, target);
  if (!has_work(source, target)) return;
  Output(target, kTarget).require_apart(source, kSource);
  const DeviceScope scope(device);
  quantizing::dequantize(device, source, target, quantizing::Scales::all, context.stream);
}

Tensor describe_unpacked(const Tensor& weight) {
  validate(weight, "the weight");
  Tensor canonical = describe(storage_of(weight), weight.batches, weight.rows, weight.cols);
  canonical.tensor_divisor = weight.tensor_divisor;
  canonical.tensor_scale_per_row = weight.tensor_scale_per_row;
  if (weight.tensor_scale_per_row) canonical.tensor_scale.batch_stride = weight.rows;
  return canonical;
}

Tensor describe_packed(const Tensor& weight) {
  Tensor result = describe_unpacked(weight);
  result.packed = true;
  return traits(weight.encoding).packs ? result : weight;
}

void pack(Device device, const Tensor& source, const Tensor& target, const Context& context) {
  require(target.packed || !traits(target.encoding).packs,
          "the target is not packed; describe it with describe_packed()");
  relayout(device, source, target, context);
}

void unpack(Device device, const Tensor& source, const Tensor& target, const Context& context) {
  require(!target.packed, "the target is packed; describe it with describe_unpacked()");
  relayout(device, source, target, context);
}

std::size_t swizzled_scale_bytes(const Tensor& tensor) {
  validate_swizzled(tensor, "the tensor");
  return quantizing::swizzled_scale_bytes(tensor);
}

void swizzle_scales(Device device, const Tensor& source, void* swizzled, const Context& context) {
  if (!has_scales(source, kSource, swizzled)) return;
  const DeviceScope scope(device);
  quantizing::swizzle_scales(device, source, swizzled, context.stream);
}

void unswizzle_scales(Device device, const void* swizzled, const Tensor& target, const Context& context) {
  if (!has_scales(target, kTarget, swizzled)) return;
  validate_writable(target, kTarget);
  const DeviceScope scope(device);
  quantizing::unswizzle_scales(device, swizzled, target, context.stream);
}

}  // namespace matmill
