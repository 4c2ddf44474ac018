// Reading the weights of safetensors checkpoints, quantized ones without requantizing. See docs/checkpoints.md.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "matmill/describe.hpp"

namespace matmill {

/// A weight in host memory, which its copies share. It may outlive its checkpoint.
struct LoadedWeight {
  /// In the canonical layout. All but the last two dimensions of `shape` count as batches.
  Tensor tensor;
  std::vector<std::int64_t> shape;
  /// Empty, unless the weight was quantized in act-order. Then column j of `tensor` is the layer's input
  /// column_order[j], and x's columns must be gathered in that order before a product.
  std::vector<std::int32_t> column_order;
  /// The storage_bytes(tensor) that `tensor` lies in. Copy them to a GPU, and place() the tensor there.
  std::shared_ptr<void> storage;
};

/// A dense, row-major array in host memory, as a safetensors file would hold it.
struct NamedArray {
  std::string name;
  std::string dtype;  ///< as safetensors spells it: "BF16", "F8_E4M3", "I32" and so on
  std::vector<std::int64_t> shape;
  const void* data = nullptr;
};

/// Reads each weight when it is asked for. It is thread-safe, and throws matmill::Error.
class MATMILL_API Checkpoint {
 public:
  /// A model's folder, a .safetensors file, or the .index.json of shards. Checks every file's header. The files stay
  /// open, and load() throws if one has been written to since.
  explicit Checkpoint(const std::string& path);

  /// The same layouts from memory, which must outlive the checkpoint: one layer's "qweight", "qzeros" and "scales",
  /// say, which give "weight". `quantization_config` is the JSON of that name in a config.json, or empty.
  Checkpoint(const std::vector<NamedArray>& arrays, const std::string& quantization_config);

  /// Sorted. A quantized layer is one weight, under the name that it has in the unquantized model.
  [[nodiscard]] const std::vector<std::string>& names() const;

  [[nodiscard]] LoadedWeight load(const std::string& name) const;

 private:
  struct Contents;
  std::shared_ptr<const Contents> contents_;
};

}  // namespace matmill
