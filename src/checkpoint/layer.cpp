#include "checkpoint/layer.hpp"

#include <algorithm>
#include <new>

#include "core/arena.hpp"
#include "core/text.hpp"
#include "kernels/elements.cuh"

namespace matmill::checkpoint {
namespace {

const Words kScaleNames = {"weight_scale", "weight_scale_inv", "scale", "scales", "scale_weight", "qscale_weight"};

}  // namespace

float Array::float_element(int64_t index) const {
  switch (element_bits(dtype)) {
    case 32: return element<float>(index);
    case 16: return dtype == "F16" ? decode_f16(element<uint16_t>(index)) : decode_bf16(element<uint16_t>(index));
    default: return load_float(bytes.data(), float_type(dtype).value_or(DType::e8m0), index);
  }
}

const Array& Layer::at(const std::string& suffix) {
  if (const auto known = read_.find(suffix); known != read_.end()) return known->second;
  require(has(suffix), "{}{} is missing; if the checkpoint has shards, name their folder or index", prefix_, suffix);
  const StoredArray& stored = arrays_.at(prefix_ + suffix);
  Array array = {stored.dtype, stored.shape, stored.bytes()};
  return read_[suffix] = std::move(array);
}

const Array& Layer::at(const std::string& suffix, std::string_view dtype, const Shape& shape) {
  const Array& array = at(suffix);
  const auto fits = [](int64_t size, int64_t wanted) { return wanted < 0 ? size > 0 : size == wanted; };
  const bool has_type = dtype == "float" ? float_type(array.dtype).has_value() : array.dtype == dtype;
  require(has_type && std::ranges::equal(array.shape, shape, fits), "{}{} is {} {}; this layout needs {} {}", prefix_,
          suffix, array.dtype, shown(array.shape), dtype, shown(shape));
  return array;
}

std::string Layer::scale_name() const {
  const auto* found = std::ranges::find_if(kScaleNames, [&](std::string_view name) { return has(std::string(name)); });
  return std::string(found == kScaleNames.end() ? *kScaleNames.begin() : *found);
}

void Layer::require_all_read() const {
  for (auto at = arrays_.lower_bound(prefix_); at != arrays_.end() && at->first.starts_with(prefix_); ++at) {
    const std::string_view suffix = std::string_view(at->first).substr(prefix_.size());
    const bool is_a_childs = suffix.find('.') != std::string_view::npos && !suffix.ends_with("pre_quant_scale");
    if (read_.contains(suffix) || suffix == "bias" || is_activation_scale(suffix) || is_a_childs) continue;
    refuse(text("it has a tensor {}, which is not", at->first));
  }
}

void Layer::refuse(std::string_view why) const {
  const std::string algorithm = quantization_.algorithm(name());
  fail(ErrorCode::unsupported, "cannot load {}{}: {} supported", name(),
       algorithm.empty() ? "" : text(" ({})", algorithm), why);
}

bool is_weight_scale(std::string_view suffix) {
  return is_among(suffix, kScaleNames) ||
         is_among(suffix, {"weight_scale_2", "weight_global_scale", "weight_zero_point"});
}

bool is_activation_scale(std::string_view suffix) {
  return is_among(suffix, {"input_scale", "input_global_scale", "input_zero_point", "input_scale_ub", "scale_input",
                           "activation_scale", "qscale_act", "output_scale", "output_zero_point", "q_scale", "k_scale",
                           "v_scale", "kv_scale", "k_bias", "v_bias"});
}

LoadedWeight allocate(const Storage& storage, const Shape& shape) {
  Shape padded = shape;
  if (padded.size() < 2) padded.insert(padded.begin(), 2 - padded.size(), 1);
  int64_t batches = 1;
  for (std::size_t i = 0; i + 2 < padded.size(); ++i) batches *= padded[i];
  const Tensor tensor = describe(storage, batches, padded[padded.size() - 2], padded.back());
  const std::size_t bytes = storage_bytes(tensor);
  static constexpr std::align_val_t kAlignment{Arena::kAlignment};
  const std::shared_ptr<void> memory(operator new(bytes, kAlignment),
                                     [](void* data) { operator delete(data, kAlignment); });
  std::memset(memory.get(), 0, bytes);
  return {place(tensor, memory.get()), shape, {}, memory};
}

LoadedWeight load_plain(const StoredArray& array) {
  LoadedWeight weight = allocate({.type = float_type(array.dtype).value_or(DType::u8)}, array.shape);
  array.copy_to(weight.tensor.values.data);
  return weight;
}

}  // namespace matmill::checkpoint
