#include "measure/cases/model_format.hpp"

#include "checkpoint/quantization.hpp"
#include "core/parse.hpp"
#include "measure/cases/model_config.hpp"

namespace matmill::measure {
namespace {

using checkpoint::Quantization;
using checkpoint::Scheme;

/// Of compressed-tensors; null from other writers.
Json first_group(const Quantization& quantization) {
  const Json groups = quantization.config["config_groups"];
  return groups.keys().empty() ? Json() : groups[groups.keys().front()];
}

/// FP8 checkpoints are served with quantized activations, and 4-bit ones weight-only unless they ask for FP8.
std::optional<ModelFormat> format_of(const Scheme& scheme, const Quantization& quantization) {
  const std::int64_t cols = scheme.block.empty() ? 0 : scheme.block[1];
  const Json group = first_group(quantization);
  const Json inputs = group["input_activations"];
  const bool has_fp8_inputs = inputs["type"].name_or("") == "float" && inputs["num_bits"].dump() == "8";
  if (scheme.bits == 4 && !scheme.is_float) {
    const bool has_zeros = quantization.method == "awq" && quantization.config["zero_point"].flag_or(true);
    return ModelFormat{.format = has_fp8_inputs ? Format::int4_a8 : Format::int4,
                       .group_size = static_cast<std::int32_t>(cols),
                       .asymmetric = !scheme.symmetric.value_or(!has_zeros)};
  }
  if (!scheme.is_float) return {};
  if (scheme.bits == 4 && cols == 16) return ModelFormat{Format::nvfp4_a16};
  if (scheme.bits == 4) return ModelFormat{has_fp8_inputs ? Format::mxfp4_a8 : Format::mxfp4_a16};
  if (cols == 32) return ModelFormat{Format::mxfp8};
  const bool has_one_scale = !group.is_null() && group["weights"]["strategy"].name_or("tensor") == "tensor";
  return ModelFormat{cols > 0 ? Format::fp8_block : has_one_scale ? Format::fp8_tensor : Format::fp8_row};
}

std::optional<ModelFormat> format_of(const Quantization& quantization) {
  if (!quantization.schemes.empty()) return format_of(quantization.schemes.front(), quantization);
  const std::string name =
      quantization.method == "modelopt" ? normalized(quantization.algorithm("")) : quantization.method;
  if (name == "fp8") return ModelFormat{Format::fp8_tensor};
  if (name == "fbgemm_fp8" || name.starts_with("fp8-per-channel")) return ModelFormat{Format::fp8_row};
  if (name.ends_with("nvfp4")) return ModelFormat{Format::nvfp4_a16};
  if (name == "mxfp8") return ModelFormat{Format::mxfp8};
  if (name == "mxfp4") return ModelFormat{.experts = Format::mxfp4_a16};
  return {};
}

bool has_static_scales(const Quantization& quantization) {
  const Json inputs = first_group(quantization)["input_activations"];
  if (!inputs.is_null()) return inputs["dynamic"].dump() == "false";
  return quantization.config["activation_scheme"].name_or("") == "static" ||
         normalized(quantization.algorithm("")) == "fp8";
}

}  // namespace

std::optional<ModelFormat> own_format(const Json& config) {
  Json settings = config["quantization_config"];
  if (settings.is_null()) settings = text_config(config)["quantization_config"];
  try {
    const Quantization quantization(settings, "", "the model");
    std::optional<ModelFormat> own = format_of(quantization);
    if (!own) return {};
    own->is_own = true;
    own->static_scales = has_static_scales(quantization);
    if (config["expert_dtype"].name_or("") == "fp4") own->experts = Format::mxfp4_a16;
    return own;
  } catch (const Error& error) {
    if (error.code() != ErrorCode::unsupported) throw;
    return {};
  }
}

}  // namespace matmill::measure
