// The matrix products of a language model, from its Hugging Face config.json.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace matmill::measure {

/// One GPU's share of a weight that `count` layers have.
struct ModelGemm {
  std::string name;
  std::int64_t count = 1;
  std::int64_t n = 0;
  std::int64_t k = 0;
  std::int32_t experts = 0;  ///< on one GPU; 0 for a dense product
  bool quantized = true;     ///< checkpoints leave routers and the head in 16 bits
};

struct Parallelism {
  std::int64_t tp = 1;
  std::int64_t ep = 1;
};

struct Model {
  std::vector<ModelGemm> gemms;
  std::int32_t experts = 0;  ///< on all GPUs
  std::int32_t top_k = 0;
  std::int64_t embedding_elements = 0;   ///< on one GPU; 0 if the head shares them
  std::vector<std::string> not_derived;  ///< each part that is left out, and why
};

/// `path` is the file or its folder. Throws invalid_argument.
Model read_model_config(const std::string& path, Parallelism parallelism);

}  // namespace matmill::measure
