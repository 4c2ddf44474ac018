// Tuning files, and recording the problems to tune. Both settings hold for the whole process; see docs/tuning.md.
#pragma once

#include <cstdint>
#include <string>

#include "matmill/error.hpp"

namespace matmill {

/// Later calls follow this file of `matmill tune`, in place of $MATMILL_TUNING; "" returns to the default choices.
/// A problem's workspace_bytes() may change. Throws Error, and changes nothing, if the file cannot be read.
MATMILL_API void use_tuning(const std::string& path);

struct TuningHits {
  std::int64_t calls = 0;
  std::int64_t hits = 0;  ///< those for which the file has a usable entry, be it only that the default is best
};

/// Since the tuning file was last set; zeros without one. A call that is captured in a graph counts once.
MATMILL_API TuningHits tuning_hits();

/// Counts later calls in this file, in place of $MATMILL_RECORD; "" stops. A problem's first call is written at
/// once, and later ones a second on, when recording stops or moves, and at exit. Throws Error if a file cannot be
/// written.
MATMILL_API void record_problems(const std::string& path);

}  // namespace matmill
