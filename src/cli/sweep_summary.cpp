#include "cli/sweep_summary.hpp"

#include <algorithm>

#include "core/text.hpp"
#include "measure/timing/statistics.hpp"

namespace matmill::cli {
namespace {

using report::ResultRow;
using Rows = std::vector<const ResultRow*>;

constexpr std::int64_t kFewRows = 256;

bool same_width(const ResultRow& a, const ResultRow& b) { return a.n == b.n && a.k == b.k && a.mode == b.mode; }

std::string mean_speed(const Rows& chosen) {
  std::vector<double> speedups;
  std::string baseline;
  for (const ResultRow* row : chosen) {
    if (row->m > kFewRows || !row->speedup) continue;
    speedups.push_back(*row->speedup);
    baseline = row->baseline_name;
  }
  return speedups.empty() ? "-" : text("{:.3f}x {}", measure::geometric_mean(speedups), baseline);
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
  std::vector<Rows> groups;
  for (const ResultRow& row : rows) {
    if (row.suite != "sweep" || !row.time_us || !row.chosen) continue;
    auto group = std::ranges::find_if(
        groups, [&](const Rows& known) { return known[0]->format == row.format && known[0]->mode == row.mode; });
    if (group == groups.end()) group = groups.emplace(group);
    group->push_back(&row);
  }
  if (groups.empty()) return {};
  const auto columns = [](std::string_view title, std::string_view mean, std::string_view worst,
                          std::string_view inversion) {
    return text("  {:<12} {:<27} {:<27} {}", title, mean, worst, inversion);
  };
  std::vector<std::string> lines = {
      "", text("The sweep: the chosen back end over its baseline; geometric means of m <= {}:", kFewRows),
      columns("format", "mean", "worst case, at any m", "worst time over that at a larger m")};
  for (const Rows& group : groups) {
    const ResultRow& first = *group.front();
    lines.push_back(columns(first.format + (first.mode == "default" ? "" : ", " + first.mode), mean_speed(group),
                            worst_case(group), worst_inversion(group)));
  }
  return lines;
}

}  // namespace matmill::cli
