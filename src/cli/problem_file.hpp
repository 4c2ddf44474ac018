// Files that list problems: recordings, tuning files, and the untuned and results files of PyTorch's TunableOp.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "measure/cases/case.hpp"
#include "tuning/file.hpp"

namespace matmill::cli {

/// How popular each of so many experts is. Files hold no routing.
using Popularity = std::function<std::vector<std::int32_t>(std::int32_t experts)>;

struct ProblemFile {
  std::vector<measure::Case> problems;
  std::vector<tuning::BadLine> bad_lines;
};

/// Each line may be of any of the kinds. Its layers are not routed yet: a server records thousands of token counts,
/// and their routings together would grow with the square of the largest.
ProblemFile parse_problem_file(std::string_view contents, const Popularity& popularity);

/// Draws the routing of a layer that has none, and leaves any other case as it is.
void route(measure::Case& spec, const Popularity& popularity);

/// A case whose problem has this signature. Throws invalid_argument if there is none.
measure::Case case_of(const tuning::Signature& signature, const Popularity& popularity);

}  // namespace matmill::cli
