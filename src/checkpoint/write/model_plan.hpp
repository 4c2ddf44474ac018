// Which of a model's matrices are quantized, and how, so that Transformers and serving engines load them rightly.
#pragma once

#include "checkpoint/stored_array.hpp"
#include "checkpoint/write/encoder.hpp"
#include "checkpoint/write/layer_names.hpp"

namespace matmill::checkpoint {

/// What the user asks for. Patterns are the shell's, over names with or without ".weight".
struct Request {
  Recipe recipe;
  bool fits_groups = true;  ///< an int4 layer takes a smaller group where its columns need one
  std::vector<std::pair<std::string, Recipe>> exceptions;  ///< the first pattern that matches counts
  std::vector<std::string> ignored;
};

struct PlannedMatrix {
  bool is_linear = false;        ///< a layer of the kind that is quantized
  std::optional<Recipe> recipe;  ///< empty if it stays as it is
  std::string reason;            ///< why it stays
};

struct ModelPlan {
  /// Throws invalid_argument where no output would load rightly.
  ModelPlan(const Arrays& arrays, const Json& config, const Request& request);

  Architecture architecture;
  std::map<std::string, PlannedMatrix> matrices;  ///< by the names of all arrays of two or more dimensions
  std::vector<std::string> notes;                 ///< on formats other than those asked for
  std::string replaced_dtype;  ///< if not empty, the config and the arrays of this type must become BF16
};

/// "bfloat16", say. Empty if the model's config gives none.
std::string declared_type(const Json& config);

/// A name without its ".weight".
std::string layer_of(const std::string& name);

}  // namespace matmill::checkpoint
