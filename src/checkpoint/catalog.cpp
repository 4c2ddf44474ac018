#include "checkpoint/catalog.hpp"

#include "core/text.hpp"

namespace matmill::checkpoint {
namespace {

LoadedWeight load_codes(Layer& layer, const std::string& codes_name) {
  const std::string& method = layer.quantization().method;
  if (codes_name == "qweight") {
    require(is_among(method, {"gptq", "awq"}), "{}qweight may be GPTQ or AWQ; give the config that says which",
            layer.prefix());
    return method == "gptq" ? load_gptq(layer) : load_awq(layer);
  }
  if (codes_name == "weight" && holds_int4_bytes(layer)) return load_int4_bytes(layer);
  const bool is_integer = codes_name == "weight_packed" && layer.at(codes_name).dtype == "I32";
  return is_integer ? load_compressed_int4(layer) : load_float_codes(layer, codes_name);
}

/// In each expert's lines, which alternate between gate and up, puts all of the gate's first.
void separate_gate_and_up(void* data, std::int64_t experts, std::int64_t lines, std::int64_t line_bytes,
                          const std::string& name) {
  require(lines % 2 == 0, "{} has {} rows, which cannot be pairs of a gate's and an up projection's", name, lines);
  for (std::int64_t expert = 0; lines > 0 && expert < experts; ++expert) {
    char* start = static_cast<char*>(data) + expert * lines * line_bytes;
    const std::string mixed(start, lines * line_bytes);
    for (std::int64_t line = 0; line < lines; ++line) {
      mixed.copy(start + (line / 2 + line % 2 * lines / 2) * line_bytes, line_bytes, line * line_bytes);
    }
  }
}

}  // namespace

Catalog::Catalog(Arrays arrays, Quantization quantization, std::string origin)
    : arrays_(std::move(arrays)), quantization_(std::move(quantization)), origin_(std::move(origin)) {
  for (const auto& [name, array] : arrays_) {
    if (holds_plain_values(array.dtype)) continue;
    if (is_among(leaf_of(name), {"weight", "weight_packed", "qweight"})) add_layer(prefix_of(name), leaf_of(name));
    if (name.ends_with("_blocks") || name.ends_with(".blocks")) add_expert_blocks(name.substr(0, name.rfind("blocks")));
    if (is_among(array.dtype, {"F8_E4M3", "F8_E5M2"}) && array.shape.size() == 3 && name.ends_with("_proj"))
      add_fp8_stack(name);
  }
  for (const auto& [name, array] : arrays_) {
    const bool is_float = holds_plain_values(array.dtype) || array.dtype.starts_with("F8_");
    if (!is_float || is_part(name)) continue;
    add(name, [name = name](const Catalog& self) { return self.load_unquantized(name); });
  }
  for (const auto& [name, recipe] : recipes_) names_.push_back(name);
}

LoadedWeight Catalog::load(const std::string& name) const {
  const auto found = recipes_.find(name);
  require(found != recipes_.end(), "{} has no weight named {}", origin_, name);
  return found->second(*this);
}

void Catalog::add(const std::string& name, Recipe recipe) {
  require(recipes_.emplace(name, std::move(recipe)).second, "{} holds {} in two layouts", origin_, name);
}

void Catalog::add_layer(const std::string& prefix, const std::string& codes_name) {
  add(prefix + "weight", [=](const Catalog& self) {
    Layer layer(self.arrays_, self.quantization_, prefix);
    LoadedWeight weight = load_codes(layer, codes_name);
    layer.require_all_read();
    return weight;
  });
  parts_.insert(prefix + codes_name);
  for (auto at = arrays_.lower_bound(prefix); at != arrays_.end() && at->first.starts_with(prefix); ++at) {
    if (is_weight_scale(at->first.substr(prefix.size()))) parts_.insert(at->first);
  }
}

void Catalog::add_fp8_stack(const std::string& name) {
  const std::string scale_name = arrays_.contains(name + "_scale") ? "_scale" : "_scale_inv";
  add(name, [=](const Catalog& self) {
    Layer layer(self.arrays_, self.quantization_, name);
    return load_fp8_stack(layer, scale_name);
  });
  parts_.insert({name, name + scale_name});
}

/// gpt-oss's layout, under Transformers' names or OpenAI's.
void Catalog::add_expert_blocks(const std::string& prefix) {
  const std::string name = prefix.substr(0, prefix.size() - 1);
  const bool is_gated = name.ends_with("gate_up_proj") || name.ends_with("mlp1_weight");
  add(name, [=](const Catalog& self) {
    Layer layer(self.arrays_, self.quantization_, prefix);
    LoadedWeight weight = load_mxfp4_blocks(layer);
    layer.require_all_read();
    const Tensor& tensor = weight.tensor;
    if (!is_gated) return weight;
    separate_gate_and_up(tensor.values.data, tensor.batches, tensor.rows, tensor.cols / 2, name);
    separate_gate_and_up(tensor.scales.data, tensor.batches, tensor.rows, tensor.cols / 32, name);
    return weight;
  });
  parts_.insert({prefix + "blocks", prefix + "scales"});
  const std::string bias = (name.ends_with("_weight") ? name.substr(0, name.rfind('_')) : name) + "_bias";
  if (!is_gated || !arrays_.contains(bias)) return;
  parts_.insert(bias);
  add(bias, [=](const Catalog& self) {
    LoadedWeight values = self.load_unquantized(bias);
    const Tensor& tensor = values.tensor;
    separate_gate_and_up(tensor.values.data, tensor.batches * tensor.rows, tensor.cols,
                         element_bits(self.arrays_.at(bias).dtype) / 8, bias);
    return values;
  });
}

LoadedWeight Catalog::load_unquantized(const std::string& name) const {
  const StoredArray& array = arrays_.at(name);
  if (!holds_plain_values(array.dtype)) {
    Layer(arrays_, quantization_, name + '.')
        .refuse(text("it is {} {}, in a layout that is not", array.dtype, shown(array.shape)));
  }
  const Layer layer(arrays_, quantization_, prefix_of(name));
  for (const char* scale : {"weight_scale", "weight_scale_inv", "pre_quant_scale"}) {
    if (leaf_of(name) != "weight" || !layer.has(scale)) continue;
    layer.refuse(text("its weight is plain {} beside a {}, which is not", array.dtype, scale));
  }
  return load_plain(array);
}

}  // namespace matmill::checkpoint
