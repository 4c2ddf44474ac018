// One layer's arrays, and the layouts that turn them into a weight.
#pragma once

#include <cstring>

#include "checkpoint/quantization.hpp"
#include "matmill/checkpoint.hpp"

namespace matmill::checkpoint {

/// An array that has been read.
struct Array {
  std::string dtype;
  Shape shape;
  std::string bytes;

  template <class T>
  [[nodiscard]] T element(std::int64_t index) const {
    T value;
    std::memcpy(&value, bytes.data() + index * sizeof value, sizeof value);
    return value;
  }

  /// Of a float_type().
  [[nodiscard]] float float_element(std::int64_t index) const;
  [[nodiscard]] std::int64_t count() const { return 8 * std::ssize(bytes) / element_bits(dtype); }
};

/// The arrays whose names start with `prefix`. Whatever checks one throws invalid_argument, and names it.
class Layer {
 public:
  Layer(const Arrays& arrays, const Quantization& quantization, std::string prefix)
      : arrays_(arrays), quantization_(quantization), prefix_(std::move(prefix)) {}

  [[nodiscard]] const Quantization& quantization() const { return quantization_; }
  [[nodiscard]] const std::string& prefix() const { return prefix_; }
  [[nodiscard]] std::string name() const {
    if (prefix_.empty()) return "the layer";
    return has("") ? prefix_ : prefix_.substr(0, prefix_.size() - 1);
  }

  [[nodiscard]] bool has(const std::string& suffix) const { return arrays_.contains(prefix_ + suffix); }
  const Array& at(const std::string& suffix);
  /// The dtype "float" stands for any floating-point one, and a size of -1 for any above 0.
  const Array& at(const std::string& suffix, std::string_view dtype, const Shape& shape);
  /// The suffix of the weight's scales, however the writer spells it.
  [[nodiscard]] std::string scale_name() const;

  /// Refuses the layer if it has an array that no one has read, and that could change what its weight means.
  void require_all_read() const;
  /// Throws ErrorCode::unsupported.
  [[noreturn]] void refuse(std::string_view why) const;

 private:
  const Arrays& arrays_;
  const Quantization& quantization_;
  std::string prefix_;
  std::map<std::string, Array, std::less<>> read_;
};

/// Whether an array of this name, beside codes, is part of their weight.
bool is_weight_scale(std::string_view suffix);

/// Whether it says how to quantize a layer's input, its output or the attention cache. The weight means the same
/// without.
bool is_activation_scale(std::string_view suffix);

/// Zeroed.
LoadedWeight allocate(const Storage& storage, const Shape& shape);

LoadedWeight load_plain(const StoredArray& array);
/// FP8, MXFP8, NVFP4 or MXFP4, with its codes in the array named `codes`.
LoadedWeight load_float_codes(Layer& layer, const std::string& codes);
/// Experts in one array, as they lie there. The layer's prefix is that array's whole name.
LoadedWeight load_fp8_stack(Layer& layer, const std::string& scale_name);
LoadedWeight load_mxfp4_blocks(Layer& layer);
LoadedWeight load_compressed_int4(Layer& layer);
/// Whether the array `weight` may be compressed-tensors' int4 with a byte for each code.
bool holds_int4_bytes(Layer& layer);
LoadedWeight load_int4_bytes(Layer& layer);
LoadedWeight load_gptq(Layer& layer);
LoadedWeight load_awq(Layer& layer);

}  // namespace matmill::checkpoint
