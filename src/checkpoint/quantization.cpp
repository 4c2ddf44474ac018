#include "checkpoint/quantization.hpp"

#include "core/text.hpp"

namespace matmill::checkpoint {
namespace {

bool is_set(const Json& value) { return !is_among(value.dump(), {"null", "false", "{}", "[]", "\"\""}); }

std::string method_of(const Json& config, const std::string& implied) {
  const std::string method = config["quant_method"].name_or(config["quant_algo"].is_null() ? implied : "modelopt");
  if (method.starts_with("modelopt")) return "modelopt";
  return method == "compressed_tensors" ? "compressed-tensors" : method;
}

/// Empty if there is nothing. Other methods use the same names for other things.
std::string unsupported_part(const Json& config, const std::string& method) {
  if (!is_among(method, {"", "fp8", "fbgemm_fp8", "mxfp8", "compressed-tensors", "modelopt", "mxfp4", "gptq", "awq"})) {
    return "the quant_method " + method;
  }
  for (const char* key : {"transform_config", "rotation", "adapter", "is_marlin_format"}) {
    if (is_set(config[key])) return text("the setting {}", key);
  }
  if (method == "awq" && config["backend"].name_or("") == "llm-awq") return "the backend llm-awq";
  if (method != "compressed-tensors") return "";
  const std::string sparsity = config["sparsity_config"]["format"].name_or("dense");
  if (sparsity != "dense") return "the sparse storage " + sparsity;
  std::vector<Json> formats = {config["format"]};
  const Json groups = config["config_groups"];
  for (const std::string& key : groups.keys()) formats.push_back(groups[key]["format"]);
  for (const Json& value : formats) {
    const std::string format = value.name_or("dense");
    if (!format.ends_with("-quantized") && !is_among(format, {"dense", "mixed-precision"})) {
      return "the format " + format;
    }
  }
  return "";
}

Shape block_of_group(const Json& size) {
  const std::int64_t columns = size.is_null() ? -1 : size.integer(-1, INT32_MAX);
  return columns > 0 ? Shape{1, columns} : Shape{};
}

Shape block_of_list(const Json& list) {
  Shape block;
  for (const Json& size : list.items()) block.push_back(size.integer(1, INT32_MAX));
  list.expect(block.size() == 2, "it must give a block's rows and columns");
  return block;
}

Scheme compressed_scheme(const Json& weights) {
  const Json block = weights["block_structure"];
  const Json order = weights["actorder"];
  return {.bits = weights["num_bits"].is_null() ? 8 : weights["num_bits"].integer(),
          .is_float = weights["type"].name_or("int") == "float",
          .block = block.is_null() ? block_of_group(weights["group_size"]) : block_of_list(block),
          .symmetric = weights["symmetric"].flag_or(true),
          .act_order = order.is_string() ? is_among(order.name_or(""), {"group", "dynamic"}) : order.flag_or(false)};
}

/// GPTQ's settings, or those that one of its `dynamic` rules changes.
Scheme overridden(Scheme scheme, const Json& settings) {
  if (!settings["bits"].is_null()) scheme.bits = settings["bits"].integer();
  if (!settings["group_size"].is_null()) scheme.block = block_of_group(settings["group_size"]);
  if (!settings["sym"].is_null()) scheme.symmetric = settings["sym"].flag_or(true);
  scheme.act_order = settings["desc_act"].flag_or(scheme.act_order);
  return scheme;
}

std::vector<Scheme> schemes_of(const Quantization& quantization) {
  const Json& config = quantization.config;
  std::vector<Scheme> schemes;
  if (is_among(quantization.method, {"gptq", "awq"})) {
    Scheme base;
    base.bits = quantization.setting("bits", "w_bit").integer();
    base.block = block_of_group(quantization.setting("group_size", "q_group_size"));
    schemes.push_back(overridden(base, config));
    const Json rules = config["dynamic"];
    for (const std::string& pattern : rules.keys()) {
      if (!pattern.starts_with("-:")) schemes.push_back(overridden(schemes[0], rules[pattern]));
    }
  }
  if (const Json block = config["weight_block_size"]; !block.is_null()) {
    schemes.push_back({.bits = 8, .is_float = true, .block = block_of_list(block), .symmetric = true});
  }
  const Json groups = config["config_groups"];
  for (const std::string& key : groups.keys()) {
    if (!groups[key]["weights"].is_null()) schemes.push_back(compressed_scheme(groups[key]["weights"]));
  }
  return schemes;
}

}  // namespace

Quantization::Quantization(const Json& settings, const std::string& implied_method, const std::string& origin)
    : config(settings["quantization"].is_object() ? settings["quantization"] : settings),
      method(method_of(settings, settings["quantization"].is_object() ? "modelopt" : implied_method)) {
  if (const std::string part = unsupported_part(config, method); !part.empty()) {
    fail(ErrorCode::unsupported, "{} has {}, which is not supported; start from the unquantized model", origin, part);
  }
  schemes = schemes_of(*this);
}

Json Quantization::setting(const std::string& key, const std::string& other_key) const {
  return config[config[key].is_null() && !config[other_key].is_null() ? other_key : key];
}

std::string Quantization::algorithm(const std::string& layer) const {
  return config["quantized_layers"][layer]["quant_algo"].string_or(config["quant_algo"].string_or(""));
}

}  // namespace matmill::checkpoint
