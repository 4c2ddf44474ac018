// The files that make a model usable, beside its weights and its config.
#pragma once

#include <set>

#include "checkpoint/model_files.hpp"

namespace matmill::checkpoint {

/// Paths within the model's folder.
struct Companions {
  std::set<std::string> wanted;  ///< the tokenizer, processors, chat templates, licences, and code that they name
  std::set<std::string> others;  ///< files and folders that may be anything, a token or a script, and so stay behind
};

Companions find_companions(const ModelFiles& files);

}  // namespace matmill::checkpoint
