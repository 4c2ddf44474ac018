// Names and numbers as people write them. Errors are invalid_argument, with the value, the rule and the way out.
#pragma once

#include <charconv>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "matmill/describe.hpp"

namespace matmill {

std::string join(std::span<const std::string_view> names);

/// In lower case, without white space, and with `-` for `_`.
std::string normalized(std::string_view word);

/// The position of `word` among `names`, both normalized. The error suggests the nearest and calls the word a `what`.
std::size_t find_name(std::string_view what, std::string_view word, std::span<const std::string_view> names);

/// Of the enumerators from `first` on.
template <class Enum>
std::vector<std::string_view> names_of(Enum first = {}) {
  std::vector<std::string_view> names;
  for (auto i = static_cast<int>(first); name(static_cast<Enum>(i)) != "unknown"; ++i) {
    names.push_back(name(static_cast<Enum>(i)));
  }
  return names;
}

template <class Enum>
Enum parse_name(std::string_view what, std::string_view word, Enum first = {}) {
  return static_cast<Enum>(static_cast<std::size_t>(first) + find_name(what, word, names_of(first)));
}

/// Also takes PyTorch's spellings, such as torch.bfloat16.
Format parse_format(std::string_view word);
inline Backend parse_backend(std::string_view word) { return parse_name("back end", word, Backend::hopper); }
inline Grouping parse_grouping(std::string_view word) { return parse_name("grouping", word, Grouping::offsets); }

/// Empty unless the whole word is one.
template <class Number>
std::optional<Number> number_in(std::string_view word) {
  Number value{};
  const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), value);
  if (error != std::errc{} || end != word.data() + word.size()) return {};
  return value;
}

double parse_number(std::string_view role, std::string_view word, double least, double most, bool whole);
std::int32_t parse_size(std::string_view role, std::string_view word, int least = 1, int most = INT32_MAX);

}  // namespace matmill
