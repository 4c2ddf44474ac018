#include "cli/sweep_summary.hpp"

#include <algorithm>

#include "cli/parse.hpp"
#include "core/text.hpp"
#include "measure/cases/case.hpp"
#include "measure/timing/statistics.hpp"

namespace matmill::cli {
namespace {

using report::ResultRow;
using Rows = std::vector<const ResultRow*>;

constexpr std::int64_t kFewRows = 256;

bool same_width(const ResultRow& a, const ResultRow& b) { return a.n == b.n && a.k == b.k && a.mode == b.mode; }

std::string mean_of(const std::vector<double>& speedups) {
  return speedups.empty() ? "-" : text("{:.3f}x", measure::geometric_mean(speedups));
}

/// Against the cuBLASLt default, and for a 4-bit format also against that of bf16.
std::string means(const Rows& chosen, const Rows& timed) {
  const Format format = parse_format(chosen.front()->format);
  const bool four_bit = is_four_bit(traits(format).w);
  std::vector<double> own;
  std::vector<double> over_bf16;
  for (const ResultRow* row : chosen) {
    if (row->m > kFewRows) continue;
    if (row->speedup) own.push_back(*row->speedup);
    const auto bf16 = std::ranges::find_if(timed, [&](const ResultRow* other) {
      return other->baseline && other->format == name(Format::bf16) && other->m == row->m && same_width(*other, *row);
    });
    if (four_bit && bf16 != timed.end()) over_bf16.push_back((*bf16)->time_us.value_or(0) / row->time_us.value_or(0));
  }
  return text("{:>8} {:>8}", mean_of(own), mean_of(over_bf16));
}

std::string worst_case(const Rows& chosen) {
  const ResultRow* worst = nullptr;
  for (const ResultRow* row : chosen) {
    if (row->speedup && (worst == nullptr || row->speedup < worst->speedup)) worst = row;
  }
  return worst == nullptr ? "-" : text("{:.3f}x at {}x{}x{}", worst->speedup.value_or(0), worst->m, worst->n, worst->k);
}

std::string worst_inversion(const Rows& chosen) {
  double worst = 0;
  std::string words = "-";
  for (const ResultRow* row : chosen) {
    for (const ResultRow* larger : chosen) {
      const double ratio = row->time_us.value_or(0) / larger->time_us.value_or(0);
      if (larger->m <= row->m || !same_width(*row, *larger) || ratio <= worst) continue;
      worst = ratio;
      words = text("{:.3f} at {}x{}x{} over m = {}", ratio, row->m, row->n, row->k, larger->m);
    }
  }
  return words;
}

}  // namespace

std::vector<std::string> sweep_summary(const std::vector<ResultRow>& rows) {
  Rows timed;
  std::vector<Rows> groups;
  for (const ResultRow& row : rows) {
    if (row.suite != "sweep" || !row.time_us) continue;
    timed.push_back(&row);
    if (!row.chosen) continue;
    auto group = std::ranges::find_if(
        groups, [&](const Rows& known) { return known[0]->format == row.format && known[0]->mode == row.mode; });
    if (group == groups.end()) group = groups.emplace(group);
    group->push_back(&row);
  }
  if (groups.empty()) return {};
  const auto columns = [](std::string_view title, std::string_view mean, std::string_view worst,
                          std::string_view inversion) {
    return text("  {:<12} {}  {:<27} {}", title, mean, worst, inversion);
  };
  std::vector<std::string> lines = {
      "", text("The sweep: the chosen back end over the cuBLASLt default; geometric means of m <= {}:", kFewRows),
      columns("format", "    mean  vs bf16", "worst case, at any m", "worst time over that at a larger m")};
  for (const Rows& group : groups) {
    const ResultRow& first = *group.front();
    lines.push_back(columns(first.format + (first.mode == "default" ? "" : ", " + first.mode), means(group, timed),
                            worst_case(group), worst_inversion(group)));
  }
  return lines;
}

}  // namespace matmill::cli
