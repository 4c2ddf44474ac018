// The matrix products of a language model.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "matmill/problem.hpp"

namespace matmill::measure {

/// One GPU's share of a weight, or of a call, that `count` layers have.
struct ModelGemm {
  std::string name;
  std::int64_t count = 1;
  std::int64_t n = 0;
  std::int64_t k = 0;
  std::int32_t experts = 0;  ///< on one GPU; 0 for a dense product
  bool quantized = true;     ///< routers, the head and all that convert() keeps stay in 16 bits
  std::int32_t top_k = 0;
  std::int64_t batches = 1;
  bool stored_plain = false;  ///< the model's own quantized checkpoint leaves it in 16 bits
  bool bias = false;
  Activation activation = Activation::none;
  std::vector<std::int64_t> parts{};  ///< the rows of the layers that it joins, if several

  // A call with experts is a whole layer, with the n and k of its first weight.
  std::int64_t down_k = 0;
  bool swiglu_parameters = false;
  bool weights_on_input = false;
  std::int32_t empty_experts = 0;  ///< more that a token may pick, which multiply nothing
};

struct Parallelism {
  std::int64_t tp = 1;
  std::int64_t ep = 1;
};

/// How a model's weights are stored and multiplied.
struct ModelFormat {
  Format format = Format::bf16;
  Encoding w_encoding = Encoding::fp8_row;
  std::int32_t group_size = 128;
  bool asymmetric = false;
  std::optional<Format> experts{};  ///< where theirs is another
  bool is_own = false;              ///< the checkpoint's
  bool static_scales = false;       ///< the checkpoint has them for its activations, and a server follows them
};

struct Model {
  std::vector<ModelGemm> weights;        ///< as a server holds them: projections that share an input are one
  std::vector<ModelGemm> calls;          ///< as a converted model makes them
  std::int64_t embedding_elements = 0;   ///< on one GPU; 0 if the head shares them
  std::vector<std::string> not_derived;  ///< each part that is left out, and why
  DType type = DType::bf16;
  std::optional<ModelFormat> own_format;
};

/// `source` is a config.json, its folder, or a name on the Hugging Face hub. Transformers builds the model, in the
/// Python that $MATMILL_PYTHON names; failing that, the config's keys are read. Throws invalid_argument.
Model read_model(const std::string& source, Parallelism parallelism);

}  // namespace matmill::measure
