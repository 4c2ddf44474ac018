// Files that list problems: recordings, tuning files, and the untuned and results files of PyTorch's TunableOp.
#pragma once

#include <string_view>
#include <vector>

#include "measure/tune/from_signature.hpp"
#include "tuning/file.hpp"

namespace matmill::measure {

struct ProblemFile {
  std::vector<Case> problems;
  std::vector<tuning::BadLine> bad_lines;
};

/// Each line may be of any of the kinds. Its layers are not routed yet: a server records thousands of token counts,
/// and their routings together would grow with the square of the largest.
ProblemFile parse_problem_file(std::string_view contents, const Popularity& popularity);

}  // namespace matmill::measure
