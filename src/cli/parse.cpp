#include "cli/parse.hpp"

#include <algorithm>

#include "core/text.hpp"

namespace matmill::cli {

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
    plain[at] = 'x';
    plain.erase(at + 1, kTimesSign.size() - 1);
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
