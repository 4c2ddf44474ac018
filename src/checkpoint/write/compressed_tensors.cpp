#include "checkpoint/write/compressed_tensors.hpp"

#include <algorithm>

#include "checkpoint/catalog.hpp"
#include "core/text.hpp"
#include "kernels/elements.cuh"

namespace matmill::checkpoint {
namespace {

void write_scales(const Tensor& tensor, const PlannedArray& array, SafetensorsWriter& writer) {
  if (!holds_plain_values(array.dtype)) return writer.write(array, tensor.scales.data);
  const int64_t count = scale_rows(tensor) * scale_cols(tensor);
  const DType type = float_type(array.dtype).value_or(DType::f32);
  std::vector<std::byte> converted(array.bytes());
  for (int64_t i = 0; i < count; ++i) {
    store_float(converted.data(), type, i, load_float(tensor.scales.data, tensor.scales.type, i));
  }
  writer.write(array, converted.data());
}

/// Eight rows share a word.
std::vector<uint32_t> packed_zero_points(const Tensor& tensor) {
  const int64_t groups = scale_cols(tensor);
  const auto* zeros = static_cast<const uint8_t*>(tensor.zero_points.data);
  std::vector<uint32_t> words(ceil_div(tensor.rows, 8) * groups);
  for (int64_t row = 0; row < tensor.rows; ++row) {
    for (int64_t group = 0; group < groups; ++group) {
      words[row / 8 * groups + group] |= uint32_t{zeros[row * groups + group]} << row % 8 * 4;
    }
  }
  return words;
}

Json in_groups(const char* strategy, int size) { return Json::object({{"strategy", strategy}, {"group_size", size}}); }

/// How scales are shared. Where that of the activations is null, they stay plain.
struct Settings {
  const char* format;
  Json weights;
  Json activations;
};

Settings settings_of(const Storage& storage) {
  const auto by = [](const char* strategy) { return Json::object({{"strategy", strategy}}); };
  const Json microscaled = in_groups("group", 32).with("scale_dtype", "torch.uint8");
  switch (storage.encoding) {
    case Encoding::fp8_tensor: return {"float-quantized", by("tensor"), by("tensor")};
    case Encoding::fp8_row: return {"float-quantized", by("channel"), by("token")};
    case Encoding::fp8_block:
      return {"float-quantized", by("block").with("block_structure", Json::list({128, 128})), in_groups("group", 128)};
    case Encoding::mxfp8: return {"mxfp8-quantized", microscaled, microscaled};
    case Encoding::mxfp4: return {"mxfp4-pack-quantized", microscaled, {}};
    case Encoding::nvfp4:
      return {"nvfp4-pack-quantized", in_groups("tensor_group", 16).with("scale_dtype", "torch.float8_e4m3fn"), {}};
    case Encoding::int4:
      return {"pack-quantized", storage.group_size == 0 ? by("channel") : in_groups("group", storage.group_size), {}};
    case Encoding::plain:
    case Encoding::fp8_group: break;
  }
  fail(ErrorCode::unsupported, "compressed-tensors has no {} weights", name(storage.encoding));
}

Json config_group(const Storage& storage, const std::vector<std::string>& targets) {
  const auto [format, weights, activations] = settings_of(storage);
  const auto completed = [&](const Json& sharing, bool is_dynamic) {
    return sharing.with("num_bits", is_four_bit(storage.encoding) ? 4 : 8)
        .with("type", is_integer(storage.encoding) ? "int" : "float")
        .with("symmetric", !storage.asymmetric)
        .with("dynamic", is_dynamic);
  };
  return Json::object({{"format", format},
                       {"targets", Json::list({targets.begin(), targets.end()})},
                       {"weights", completed(weights, false)},
                       {"input_activations", activations.is_null() ? Json() : completed(activations, true)}});
}

using Layers = std::vector<std::string>;

/// The layers that patterns must tell apart, by the name of their recipe. Those that stay plain come under "".
class Exceptions {
 public:
  explicit Exceptions(const ModelPlan& plan) : architecture_(plan.architecture) {
    for (const auto& [name, matrix] : plan.matrices) {
      if (matrix.is_linear && experts_module(name).empty())
        layers[matrix.recipe ? matrix.recipe->name() : ""].push_back(layer_of(name));
    }
  }

  [[nodiscard]] std::vector<std::string> patterns(const std::string& recipe) const {
    if (!layers.contains(recipe)) return {};
    architecture_.require_stable_names(layers.at(recipe).front());
    Layers others;
    for (const auto& [other, its_layers] : layers) {
      if (other != recipe) others.insert(others.end(), its_layers.begin(), its_layers.end());
    }
    return patterns_for(layers.at(recipe), others);
  }

  std::map<std::string, Layers> layers;

 private:
  const Architecture& architecture_;
};

/// The commonest recipe serves every linear layer that no pattern names.
std::vector<Json> config_groups(const ModelPlan& plan, const Exceptions& exceptions) {
  std::map<std::string, Storage> storages;
  const Recipe* of_experts = nullptr;
  for (const auto& [name, matrix] : plan.matrices) {
    if (!matrix.recipe) continue;
    storages[matrix.recipe->name()] = matrix.recipe->storage;
    if (!experts_module(name).empty()) of_experts = &*matrix.recipe;
  }
  const auto count = [&](const auto& entry) {
    return exceptions.layers.contains(entry.first) ? exceptions.layers.at(entry.first).size() : 0;
  };
  const auto commonest = std::ranges::max_element(storages, {}, count);
  std::vector<Json> groups;
  // Transformers decodes experts by the first group that mentions them.
  if (of_experts != nullptr && storages.size() > 1)
    groups.push_back(config_group(of_experts->storage, {kExpertsPattern}));
  for (const auto& entry : storages) {
    if (&entry != &*commonest && count(entry) > 0)
      groups.push_back(config_group(entry.second, exceptions.patterns(entry.first)));
  }
  // Last, or compressed-tensors warns that the patterns after it match nothing.
  groups.push_back(config_group(commonest->second, {"Linear"}));
  return groups;
}

/// By pattern, and by name for loaders that translate names.
std::set<std::string> ignored_layers(const ModelPlan& plan, const Exceptions& exceptions) {
  std::set<std::string> ignored = {"lm_head", outside_the_blocks().pattern};
  for (const std::string& pattern : exceptions.patterns("")) ignored.insert(pattern);
  bool has_plain_experts = false;
  bool has_quantized_experts = false;
  for (const auto& [name, matrix] : plan.matrices) {
    if (const KeptKind* kind = kept_kind(layer_of(name))) ignored.insert(kind->pattern);
    if (!matrix.recipe && name.ends_with(".weight")) ignored.insert(layer_of(name));
    has_plain_experts |= !matrix.recipe && contains_any(name, {".experts.", "moe."});
    has_quantized_experts |= matrix.recipe && !experts_module(name).empty();
  }
  if (has_plain_experts && !has_quantized_experts) ignored.insert(kExpertsPattern);
  return ignored;
}

}  // namespace

std::vector<PlannedArray> compressed_arrays(const std::string& layer, const StoredArray& weight,
                                            const Storage& storage) {
  const Encoding encoding = storage.encoding;
  const Tensor tensor = describe(storage, 1, weight.shape[0], weight.shape[1]);
  const std::string name = layer + ".weight";
  std::vector<PlannedArray> parts = {{name, "F8_E4M3", weight.shape}};
  if (is_integer(encoding))
    parts = {{name + "_packed", "I32", {tensor.rows, tensor.cols / 8}}, {name + "_shape", "I64", {2}}};
  if (is_e2m1(encoding)) parts = {{name + "_packed", "U8", {tensor.rows, tensor.cols / 2}}};
  const std::string scale_type = is_microscaled(encoding) ? "U8" : is_e2m1(encoding) ? "F8_E4M3" : weight.dtype;
  parts.push_back({name + "_scale", scale_type,
                   encoding == Encoding::fp8_tensor ? Shape{1} : Shape{scale_rows(tensor), scale_cols(tensor)}});
  if (has_zero_points(tensor))
    parts.push_back({name + "_zero_point", "I32", {ceil_div(tensor.rows, 8), scale_cols(tensor)}});
  if (has_tensor_scale(encoding)) parts.push_back({name + "_global_scale", "F32", {1}});
  return parts;
}

void write_compressed(const std::vector<PlannedArray>& arrays, const Encoded& encoded, SafetensorsWriter& writer) {
  const Tensor& tensor = encoded.weight.tensor;
  for (const PlannedArray& array : arrays) {
    const std::string part = leaf_of(array.name);
    if (part == "weight" || part == "weight_packed") writer.write(array, tensor.values.data);
    if (part == "weight_scale") write_scales(tensor, array, writer);
    if (part == "weight_shape") writer.write(array, encoded.weight.shape.data());
    if (part == "weight_zero_point") writer.write(array, packed_zero_points(tensor).data());
    if (part == "weight_global_scale") writer.write(array, &encoded.global_scale);
  }
}

Json compressed_config(const ModelPlan& plan) {
  const Exceptions exceptions(plan);
  Json::Members groups;
  std::set<std::string> formats;
  for (const Json& group : config_groups(plan, exceptions)) {
    groups.emplace_back(text("group_{}", groups.size()), group);
    formats.insert(group["format"].string());
  }
  const std::set<std::string> ignored = ignored_layers(plan, exceptions);
  return Json::object({{"quant_method", "compressed-tensors"},
                       {"quantization_status", "compressed"},
                       {"format", formats.size() == 1 ? *formats.begin() : "mixed-precision"},
                       {"config_groups", Json::object(groups)},
                       {"ignore", Json::list({ignored.begin(), ignored.end()})}});
}

}  // namespace matmill::checkpoint
