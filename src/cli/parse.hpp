// Reading the values of flags. Each function throws invalid_argument with the value, the rule and the way out.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "core/parse.hpp"

namespace matmill::cli {

Device parse_device(std::string_view word);

/// `form` is "MxNxK" or "NxK".
std::vector<std::int64_t> parse_shape(std::string_view word, std::string_view form);

/// A number of seconds, or one that ends in s, m or h.
double parse_seconds(std::string_view flag, std::string_view word);

}  // namespace matmill::cli
