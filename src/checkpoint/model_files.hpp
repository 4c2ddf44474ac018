// The files of one checkpoint: its shards and its configuration.
#pragma once

#include "checkpoint/quantization.hpp"

namespace matmill::checkpoint {

constexpr const char* kIndexName = "model.safetensors.index.json";

struct ModelFiles {
  /// A folder, a .safetensors file or an index.
  explicit ModelFiles(const std::string& path);

  std::string folder;  ///< ends in a slash
  Arrays arrays;
  Json config;  ///< null without a config.json
  Quantization quantization;
};

}  // namespace matmill::checkpoint
