// What a layer's name says of it. A checkpoint does not say which modules are linear, so this goes by Transformers'
// names. Patterns are the regular expressions of compressed-tensors, which are matched against modules' names. Loaders
// rename most parts of those, so each pattern holds as few parts as it can.
#pragma once

#include <string>
#include <vector>

#include "core/json.hpp"

namespace matmill::checkpoint {

/// A kind of layer that is never quantized.
struct KeptKind {
  std::string reason;
  std::string pattern;
};

/// Holds the modules outside the numbered blocks, and so tied heads, which have no tensor of their own.
const KeptKind& outside_the_blocks();

/// Null for any other layer.
const KeptKind* kept_kind(const std::string& layer);

/// Holds the experts' layers, and the modules in which loaders stack them.
constexpr const char* kExpertsPattern = R"(re:.*\.experts(\.|$))";

/// The module that holds this layer among all of a block's experts. Empty for other layers.
std::string experts_module(const std::string& layer);

/// The layers that engines multiply as one with this one, itself included. They need not exist.
std::vector<std::string> fused_with(const std::string& layer);

/// Patterns that between them hold all of `layers`, none of `others`, and no expert.
std::vector<std::string> patterns_for(const std::vector<std::string>& layers, const std::vector<std::string>& others);

/// What Transformers does with a model's type, beyond what names show. tools/check_architectures.py finds these.
class Architecture {
 public:
  /// Throws invalid_argument for a type that Transformers cannot load rightly in any format.
  explicit Architecture(const Json& config);

  /// Why Transformers needs this layer plain; empty if it does not. Packed codes leave a layer no `weight`.
  [[nodiscard]] std::string why_plain(const std::string& layer, bool is_packed) const;
  /// Throws invalid_argument if Transformers changes the last part of layers' names, so that no pattern finds them.
  void require_stable_names(const std::string& layer) const;

 private:
  [[nodiscard]] std::string type_among(Words types) const;

  std::vector<std::string> types_;  ///< of the model and of its parts
};

}  // namespace matmill::checkpoint
