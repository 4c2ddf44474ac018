// For trouble that must not stop the program's calls.
#pragma once

#include <cstdio>
#include <string>

#include "core/text.hpp"

namespace matmill {

inline void warn(const std::string& message) { std::fputs(text("matmill: warning: {}\n", message).c_str(), stderr); }

template <class Work>
void warning_of_errors(const Work& work) {
  try {
    work();
  } catch (const Error& error) {
    warn(error.what());
  }
}

}  // namespace matmill
