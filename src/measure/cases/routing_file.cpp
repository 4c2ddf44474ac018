#include "measure/cases/routing_file.hpp"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <string_view>
#include <utility>

#include "core/text.hpp"
#include "core/text_file.hpp"

namespace matmill::measure {
namespace {

constexpr SizeLimit kLimit = {1 << 20, "1 MiB, the limit for a routing file"};
constexpr std::string_view kSeparators = " \t,;[]\"";

struct Line {
  int number;
  std::vector<std::string> words;
};

bool is_thousand(const std::string& word) {
  return word.size() == 3 && word.find_first_not_of("0123456789") == std::string::npos;
}

/// NumPy writes 14 as 1.4e+01. Zeros in front, as in 1,024, and three decimals, as in 1.000, hint at thousands.
std::int32_t count_in(const std::string& word, const Line& line, const std::string& path) {
  double count = -1;
  const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), count);
  const bool is_count = error == std::errc{} && end == word.data() + word.size() && count >= 0 && count <= INT32_MAX &&
                        count == std::floor(count);
  const std::string last_digits = word.substr(word.find('.') + 1);
  require(is_count && !(is_thousand(last_digits) && last_digits[0] == '0'),
          "{}, line {}: '{:.24}' is not a count of rows; write a whole number from 0 to 2147483647 for each expert, "
          "without a thousands separator, and start a heading with #",
          path, line.number, word.c_str());
  return static_cast<std::int32_t>(count);
}

/// Skipping a cell would give its expert the next one's count.
bool skips_a_cell(std::string_view line) {
  bool is_filled = false;
  bool is_after_gap = false;
  for (const char letter : line) {
    if (letter == ',' || letter == ';') {
      is_after_gap |= !std::exchange(is_filled, false);
    } else if (kSeparators.find(letter) == std::string_view::npos) {
      if (is_after_gap) return true;
      is_filled = true;
    }
  }
  return line == R"("")";  // how the only cell of a row is left empty
}

std::vector<Line> filled_lines(std::string_view contents, const std::string& path) {
  std::vector<Line> lines;
  for (int number = 0; const std::string_view whole : lines_of(contents)) {
    ++number;
    const std::string_view line = whole.substr(0, whole.find('#'));
    for (const std::string_view error : {"#N/A", "#DIV/0!", "#REF!", "#VALUE!", "#NUM!", "#NAME?", "#NULL!"}) {
      require(!whole.substr(line.size()).starts_with(error), "{}, line {}: {} is a spreadsheet's error, not a count",
              path, number, error);
    }
    require(!skips_a_cell(line), "{}, line {}: a cell is empty; write 0 for an expert without rows", path, number);
    if (auto words = split(line, kSeparators); !words.empty()) lines.push_back({number, std::move(words)});
  }
  return lines;
}

void require_only_counts(const std::vector<Line>& lines, const std::string& path) {
  for (const int first : {0, 1}) {
    int next = first;
    const auto is_numbered = [&](const Line& line) {
      return line.words.size() == 2 && line.words[0] == std::to_string(next++);
    };
    // pandas heads an unnamed column with a lone 0.
    const auto start = lines.begin() + (lines.front().words.size() == 1 ? 1 : 0);
    require(lines.end() - start < 2 || !std::all_of(start, lines.end(), is_numbered),
            "{} seems to number its experts in a first column; keep only the counts", path);
  }
  const auto singles = std::ranges::count_if(lines, [](const Line& line) { return line.words.size() == 1; });
  for (const Line& line : lines) {
    require(singles < 2 || line.words.size() == 1 || !is_thousand(line.words[1]),
            "{}, line {}: '{}' and '{}' may be one count or two; write one to a line, without a thousands separator",
            path, line.number, line.words.front().substr(0, 24), line.words.back().substr(0, 24));
  }
}

}  // namespace

std::vector<std::int32_t> read_routing_file(const std::string& path) {
  const std::vector<Line> lines = filled_lines(read_text_file(path, kLimit), path);
  std::vector<std::int32_t> rows;
  for (const Line& line : lines) {
    for (const std::string& word : line.words) rows.push_back(count_in(word, line, path));
  }
  require(!rows.empty() && std::ssize(rows) <= kMostExperts,
          "{} holds {} counts; write one for each of 1 to {} experts", path, rows.size(), kMostExperts);
  require_only_counts(lines, path);
  return rows;
}

}  // namespace matmill::measure
