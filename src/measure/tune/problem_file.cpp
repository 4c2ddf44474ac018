#include "measure/tune/problem_file.hpp"

#include "core/text_file.hpp"
#include "measure/cases/tunableop.hpp"

namespace matmill::measure {
namespace {

void parse_line(std::string_view line, const Popularity& popularity, std::vector<Case>& problems) {
  if (line.starts_with('{')) {
    const tuning::Contents contents = tuning::parse(line);
    if (!contents.bad_lines.empty()) throw Error(ErrorCode::invalid_argument, contents.bad_lines.front().reason);
    for (const tuning::Entry& entry : contents.entries) problems.push_back(unrouted_case_of(entry.problem, popularity));
    for (const tuning::Recorded& recorded : contents.problems) {
      problems.push_back(unrouted_case_of(recorded.problem, popularity));
      problems.back().calls = recorded.calls;
    }
    return;
  }
  if (const std::optional<Case> spec = tunableop_case(line)) {
    checked_signature(*spec);
    problems.push_back(*spec);
  }
}

}  // namespace

ProblemFile parse_problem_file(std::string_view contents, const Popularity& popularity) {
  ProblemFile file;
  for (int number = 0; const std::string_view line : lines_of(contents)) {
    ++number;
    try {
      parse_line(line, popularity, file.problems);
    } catch (const Error& error) {
      file.bad_lines.push_back({number, error.what()});
    }
  }
  return file;
}

}  // namespace matmill::measure
