#include "cli/parse.hpp"

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cmath>
#include <numeric>
#include <optional>

#include "core/text.hpp"
#include "measure/cases/case.hpp"

namespace matmill::cli {
namespace {

struct Alias {
  std::string_view spelling;
  Format format;
};

constexpr auto kAliases = std::to_array<Alias>({{"float32", Format::fp32},
                                                {"float", Format::fp32},
                                                {"f32", Format::fp32},
                                                {"tfloat32", Format::tf32},
                                                {"float16", Format::fp16},
                                                {"half", Format::fp16},
                                                {"f16", Format::fp16},
                                                {"bfloat16", Format::bf16},
                                                {"float8-e4m3fn", Format::fp8_tensor},
                                                {"float8", Format::fp8_tensor},
                                                {"fp8", Format::fp8_tensor},
                                                {"float4-e2m1fn-x2", Format::nvfp4}});

std::string normalized(std::string_view word) {
  std::string plain;
  for (const unsigned char letter : word) {
    if (std::isspace(letter) == 0) plain += letter == '_' ? '-' : static_cast<char>(std::tolower(letter));
  }
  return plain;
}

std::size_t edit_distance(std::string_view from, std::string_view to) {
  std::vector<std::size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    std::size_t diagonal = row[0]++;
    for (std::size_t j = 1; j < row.size(); ++j) {
      const std::size_t replaced = diagonal + (letter == to[j - 1] ? 0 : 1);
      diagonal = row[j];
      row[j] = std::min({replaced, row[j] + 1, row[j - 1] + 1});
    }
  }
  return row.back();
}

template <class Number>
std::optional<Number> number_in(std::string_view word) {
  Number value{};
  const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), value);
  if (error != std::errc{} || end != word.data() + word.size()) return {};
  return value;
}

template <class Enum>
Enum parse_enum(std::string_view what, std::string_view word, std::initializer_list<Enum> values) {
  std::vector<std::string_view> names;
  for (const Enum value : values) names.push_back(name(value));
  return values.begin()[find_name(what, word, names)];
}

}  // namespace

std::string join(std::span<const std::string_view> names) {
  std::string list;
  for (const std::string_view name : names) list += text("{}{}", list.empty() ? "" : ", ", name);
  return list;
}

std::size_t find_name(std::string_view what, std::string_view word, std::span<const std::string_view> names) {
  const std::string plain = normalized(word);
  const auto nearest = std::ranges::min_element(
      names, {}, [&](std::string_view name) { return edit_distance(plain, normalized(name)); });
  require(normalized(*nearest) == plain, "unknown {} '{}'; did you mean {}? The choices are {}", what, word, *nearest,
          join(names));
  return nearest - names.begin();
}

std::vector<std::string_view> format_names() {
  std::vector<std::string_view> names;
  for (const Format format : measure::all_formats()) names.push_back(name(format));
  return names;
}

Format parse_format(std::string_view word) {
  constexpr std::string_view kTorch = "torch.";
  std::string plain = normalized(word);
  if (plain.starts_with(kTorch)) plain.erase(0, kTorch.size());
  require(plain != "float8-e5m2", "no format multiplies {} by itself; use fp8-tensor, fp8-row or fp8-block", word);
  const auto* alias = std::ranges::find(kAliases, plain, &Alias::spelling);
  if (alias != kAliases.end()) return alias->format;
  return measure::all_formats()[find_name("format", plain, format_names())];
}

Backend parse_backend(std::string_view word) {
  return parse_enum("back end", word, {Backend::hopper, Backend::cublaslt, Backend::generic, Backend::cpu});
}

Grouping parse_grouping(std::string_view word) {
  using enum Grouping;
  return parse_enum("grouping", word, {offsets, starts, ends, aligned, masked});
}

Device parse_device(std::string_view word) {
  constexpr std::string_view kPrefix = "cuda:";
  const std::string plain = normalized(word);
  if (plain == "cpu") return Device::cpu();
  if (plain == "cuda") return Device::cuda();
  const int ordinal = plain.starts_with(kPrefix) ? number_in<int>(plain.substr(kPrefix.size())).value_or(-1) : -1;
  require(ordinal >= 0, "unknown device '{}'; write cpu, cuda or cuda:N", word);
  return Device::cuda(ordinal);
}

std::vector<std::int64_t> parse_shape(std::string_view word, std::string_view form) {
  constexpr std::string_view kTimesSign = "\u00D7";
  std::string plain = normalized(word);
  for (std::size_t at = plain.find(kTimesSign); at != std::string::npos; at = plain.find(kTimesSign)) {
    plain.replace(at, kTimesSign.size(), "x");
  }
  std::vector<std::int64_t> sizes;
  for (std::size_t start = 0; start <= plain.size();) {
    const std::size_t end = std::min(plain.find('x', start), plain.size());
    sizes.push_back(number_in<std::int32_t>(plain.substr(start, end - start)).value_or(0));
    start = end + 1;
  }
  require(std::ssize(sizes) == std::ranges::count(form, 'x') + 1 && std::ranges::min(sizes) > 0,
          "bad shape '{}'; write {} with whole numbers from 1 to 2147483647, such as {}", word, form,
          form == "NxK" ? "512x7168" : "16x8192x1024");
  return sizes;
}

double parse_number(std::string_view flag, std::string_view word, double least, double most, bool whole) {
  const double value = number_in<double>(word).value_or(least - 1);
  require(value >= least && value <= most && (!whole || value == std::floor(value)),
          "{} is '{}'; give a {}number from {} to {}", flag, word, whole ? "whole " : "", least, most);
  return value;
}

double parse_seconds(std::string_view flag, std::string_view word) {
  const std::string plain = normalized(word);
  const std::size_t end = std::min(plain.find_first_not_of("0123456789."), plain.size());
  const std::string unit = plain.substr(end);
  const double factor = unit.empty() || unit == "s" ? 1 : unit == "m" || unit == "min" ? 60 : unit == "h" ? 3600 : 0;
  const double seconds = factor * number_in<double>(plain.substr(0, end)).value_or(0);
  require(seconds > 0, "{} is '{}'; give a time above zero, such as 90, 90s, 5m or 1h", flag, word);
  return seconds;
}

}  // namespace matmill::cli
