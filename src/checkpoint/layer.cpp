#include "checkpoint/layer.hpp"

#include <algorithm>
#include <new>

#include "core/arena.hpp"
#include "core/text.hpp"
#include "kernels/elements.cuh"

namespace matmill::checkpoint {
namespace {

std::string shown(const Shape& shape) {
  std::string words;
  for (const int64_t size : shape) words += (words.empty() ? "" : ", ") + (size < 0 ? "any" : std::to_string(size));
  return '[' + words + ']';
}

}  // namespace

const StoredArray& Layer::at(const std::string& suffix) const {
  require(has(suffix), "{}{} is missing; if the checkpoint has shards, name their folder or index", prefix, suffix);
  return *files.find(prefix + suffix);
}

const StoredArray& Layer::at(const std::string& suffix, std::string_view dtype, const Shape& shape) const {
  const StoredArray& array = at(suffix);
  const auto fits = [](int64_t size, int64_t wanted) { return wanted < 0 ? size > 0 : size == wanted; };
  const bool has_type = dtype == "float" ? float_type(array.dtype).has_value() : array.dtype == dtype;
  require(has_type && std::ranges::equal(array.shape, shape, fits), "{}{} is {} {}; this layout needs {} {}", prefix,
          suffix, array.dtype, shown(array.shape), dtype, shown(shape));
  return array;
}

std::vector<Json> Layer::schemes() const {
  const Json groups = files.quantization["config_groups"];
  std::vector<Json> found;
  for (const std::string& key : groups.keys()) found.push_back(groups[key]["weights"]);
  return found;
}

void Layer::refuse(std::string_view why) const {
  fail(ErrorCode::unsupported, "cannot load {}: {} supported", prefix.substr(0, prefix.size() - 1), why);
}

float float_element(const StoredArray& array, int64_t index) {
  const DType type = float_type(array.dtype).value_or(DType::u8);
  switch (type) {
    case DType::f32: return element<float>(array, index);
    case DType::f16: return decode_f16(element<uint16_t>(array, index));
    case DType::bf16: return decode_bf16(element<uint16_t>(array, index));
    case DType::e4m3:
    case DType::e5m2:
    case DType::e2m1:
    case DType::u4:
    case DType::e8m0:
    case DType::u8:
    case DType::i32:
    case DType::i64: break;
  }
  return load_float(array.bytes.data(), type, index);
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

}  // namespace matmill::checkpoint
