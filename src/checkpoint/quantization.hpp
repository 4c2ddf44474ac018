// A quantization config, in terms common to the libraries that write one.
#pragma once

#include <array>

#include "checkpoint/stored_array.hpp"
#include "core/json.hpp"

namespace matmill::checkpoint {

/// One way in which layers are quantized.
struct Scheme {
  std::int64_t bits = 4;
  bool is_float = false;
  Shape block;  ///< the rows and columns that share a scale; empty where that is a whole row or more
  std::optional<bool> symmetric;
  bool act_order = false;
};

/// A config names its layers by patterns over modules, which loaders rename and engines fuse. So a layer's scheme is
/// found by its arrays instead: it is whichever fits their types and shapes.
struct Quantization {
  /// Where a model's config.json may have one.
  static constexpr std::array kConfigKeys = {"quantization_config", "compression_config"};

  Quantization() = default;
  /// Throws ErrorCode::unsupported, with `origin`, for a method or a setting that changes what the arrays mean.
  Quantization(const Json& settings, const std::string& implied_method, const std::string& origin);

  /// The first of two spellings that is present.
  [[nodiscard]] Json setting(const std::string& key, const std::string& other_key) const;
  /// ModelOpt's name for a layer's format; empty from other writers.
  [[nodiscard]] std::string algorithm(const std::string& layer) const;

  Json config;         ///< null for a plain model
  std::string method;  ///< empty if the config names none
  std::vector<Scheme> schemes;
};

}  // namespace matmill::checkpoint
