// A model's products from the keys of its config.json alone, for machines without Transformers.
#pragma once

#include "core/json.hpp"
#include "measure/cases/model.hpp"

namespace matmill::measure {

/// Fills in the weights, the calls, the embedding and what is not derived. Throws invalid_argument.
Model parse_model_config(const Json& config, Parallelism parallelism);

/// The language model's part of a config.
inline Json text_config(const Json& config) { return config["text_config"].is_null() ? config : config["text_config"]; }

}  // namespace matmill::measure
