// A file of rows per expert.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace matmill::measure {

constexpr std::int32_t kMostExperts = 65536;

/// Whole numbers, separated by white space or commas; a JSON list reads too. `#` starts a comment.
/// Throws invalid_argument, naming the line.
std::vector<std::int32_t> read_routing_file(const std::string& path);

}  // namespace matmill::measure
