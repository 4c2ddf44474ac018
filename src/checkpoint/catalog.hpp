// Which arrays make a weight, and in which layout.
#pragma once

#include <set>

#include "checkpoint/layer.hpp"

namespace matmill::checkpoint {

/// Excluded layers stay plain, so each layer is judged by its arrays. Thread-safe.
class Catalog {
 public:
  /// `origin` is for errors.
  Catalog(Arrays arrays, Quantization quantization, std::string origin);

  /// Sorted.
  [[nodiscard]] const std::vector<std::string>& names() const { return names_; }
  /// Whether an array belongs to a quantized layer, as its codes or scales do, and means nothing alone.
  [[nodiscard]] bool is_part(const std::string& name) const { return parts_.contains(name); }
  [[nodiscard]] LoadedWeight load(const std::string& name) const;

 private:
  using Recipe = std::function<LoadedWeight(const Catalog&)>;

  void add(const std::string& name, Recipe recipe);
  void add_layer(const std::string& prefix, const std::string& codes_name);
  void add_fp8_stack(const std::string& name);
  void add_expert_blocks(const std::string& prefix);
  [[nodiscard]] LoadedWeight load_unquantized(const std::string& name) const;

  Arrays arrays_;
  Quantization quantization_;
  std::string origin_;
  std::map<std::string, Recipe> recipes_;
  std::set<std::string> parts_;
  std::vector<std::string> names_;
};

/// "a.b." for "a.b.weight".
inline std::string prefix_of(const std::string& name) { return name.substr(0, name.rfind('.') + 1); }
/// "weight" for "a.b.weight".
inline std::string leaf_of(const std::string& name) { return name.substr(name.rfind('.') + 1); }

}  // namespace matmill::checkpoint
