#include "core/text_file.hpp"

#include <algorithm>
#include <cerrno>

#include "core/file.hpp"
#include "core/text.hpp"

namespace matmill {

std::string read_text_file(const std::string& path, SizeLimit limit) {
  std::optional<std::string> contents = read_whole_file(path, limit.bytes);
  if (!contents) {
    const int error = errno;
    require(error != EFBIG, "{} is larger than {}", path, limit.words);
    fail_to_read(path, error);
  }
  // In UTF-16 and UTF-32, with or without their mark, the first ASCII letter brings a NUL.
  require(contents->find('\0') >= 4, "{} is not UTF-8 text; if it is UTF-16, save it as UTF-8", path);
  return std::move(*contents);
}

std::vector<std::string_view> lines_of(std::string_view contents) {
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  constexpr std::string_view kBlanks = " \t\x1A";
  std::vector<std::string_view> lines;
  while (!contents.empty()) {
    std::string_view line = contents.substr(0, contents.find_first_of("\r\n"));
    contents.remove_prefix(line.size());
    contents.remove_prefix(contents.starts_with("\r\n") ? 2 : std::min<std::size_t>(1, contents.size()));
    if (line.starts_with(kByteOrderMark)) line.remove_prefix(kByteOrderMark.size());
    line.remove_prefix(std::min(line.find_first_not_of(kBlanks), line.size()));
    lines.push_back(line.substr(0, line.find_last_not_of(kBlanks) + 1));
  }
  return lines;
}

std::vector<std::string> split(std::string_view words, std::string_view separators) {
  std::vector<std::string> parts;
  for (auto start = words.find_first_not_of(separators); start != std::string_view::npos;) {
    const auto end = words.find_first_of(separators, start);
    parts.emplace_back(words.substr(start, end - start));
    start = words.find_first_not_of(separators, end);
  }
  return parts;
}

}  // namespace matmill
