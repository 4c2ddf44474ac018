// Tuning files, and recording the problems to tune. Both settings hold for the whole process; see docs/tuning.md.
#pragma once

#include <string>

#include "matmill/error.hpp"

namespace matmill {

/// Later calls follow this file of `matmill tune`, in place of $MATMILL_TUNING; "" returns to the default choices.
/// A problem's workspace_bytes() may change. Throws Error, and changes nothing, if the file cannot be read.
MATMILL_API void use_tuning(const std::string& path);

/// Counts later calls in this file, in place of $MATMILL_RECORD; "" stops. A problem's first call is written at
/// once, and later ones a second on, when recording stops or moves, and at exit. Throws Error if a file cannot be
/// written.
MATMILL_API void record_problems(const std::string& path);

}  // namespace matmill
