#include "cli/table.hpp"

#include <algorithm>
#include <utility>

#include "core/text.hpp"
#include "measure/timing/statistics.hpp"

namespace matmill::cli {
namespace {

using report::ResultRow;

std::string cell(const std::optional<double>& value, int decimals, const char* unit = "") {
  return value ? text("{:.{}f}{}", *value, decimals, unit) : "-";
}

std::optional<double> roofline_share(const ResultRow& row) {
  if (!row.roofline_us || !row.time_us) return {};
  return 100 * *row.roofline_us / *row.time_us;
}

std::string figures(const std::string& time, const std::string& interval, const std::string& tflops,
                    const std::string& gbps, const std::string& roofline, const std::string& speedup,
                    const std::string& baseline, const std::string& error) {
  return text("{:>9} {:<7} {:>7} {:>6} {:>8} {:>7} {:<19} {:>7}", time, interval, tflops, gbps, roofline, speedup,
              baseline, error);
}

std::string outcome_of(const ResultRow& row) {
  if (row.status == report::Status::unsupported) return "unsupported: " + row.reason;
  if (row.status == report::Status::wrong) return text("WRONG [{}]: {}", row.config, row.reason);
  // A single window says nothing about noise.
  const std::string interval = row.ci95_us > 0 ? "+-" + cell(row.ci95_us, row.ci95_us < 100 ? 2 : 0) : "-";
  std::string words = figures(cell(row.time_us, 2), interval, cell(row.tflops, row.tflops < 1 ? 3 : 1),
                              cell(row.gbps, row.gbps < 10 ? 2 : 0), cell(roofline_share(row), 0, "%"),
                              cell(row.speedup, 2, "x"), row.baseline_name, text("{:.1e}", row.error.value_or(0)));
  if (row.watts) {
    words +=
        text("  {} {} {:.3g} J/call", cell(row.watts, 0, " W"), cell(row.clock_mhz, 0, " MHz"), row.joules.value_or(0));
  }
  if (row.tuned_speedup && !row.chosen) words += text("  tuned {:.3f}x", *row.tuned_speedup);
  if (row.mse) words += text("  MSE x 1000 = {:.3g}", *row.mse * 1000);
  return text("{}  {}", words, row.config);
}

std::string columns(const std::string& format, const std::string& shape, const std::string& backend,
                    const std::string& rest) {
  return text("{:<16} {:<20} {:<9} {}", format, shape, backend, rest);
}

/// The chosen rows of one suite, format, mode and baseline.
struct Group {
  std::string title;
  std::string baseline;
  std::vector<double> speedups;
  std::vector<double> roofline_shares;
};

std::string case_of(const ResultRow& row) { return row.suite + row.label + row.format + shape_of(row) + row.mode; }

/// For each case, the time of the tuning file's pick over the least time of all rows.
std::vector<double> tuned_regrets(const std::vector<ResultRow>& rows) {
  std::map<std::string, double> least_us;
  for (const ResultRow& row : rows) {
    if (!row.time_us) continue;
    double& least = least_us.try_emplace(case_of(row), *row.time_us).first->second;
    least = std::min(least, *row.time_us);
  }
  std::vector<double> regrets;
  for (const ResultRow& row : rows) {
    if (row.tuned_speedup && row.time_us) regrets.push_back(*row.time_us / least_us.at(case_of(row)));
  }
  return regrets;
}

}  // namespace

std::string method_line(const report::Method& method, bool on_gpu) {
  const std::string length = method.iterations ? text("{} calls", *method.iterations) : text("{} ms", method.window_ms);
  const char* launches = method.eager ? ", cold weights, host time included" : ", cold weights, replayed from a graph";
  return text(
      "Verified against float64, then the median of {} windows of {} after {} ms rests{}. * is what the API runs.",
      method.windows, length, method.rest_ms, on_gpu ? launches : "");
}

std::vector<std::string> Table::lines_for(const ResultRow& row) {
  std::vector<std::string> lines;
  const std::string heading = row.suite.starts_with("train") ? "train" : row.suite;
  if (heading != heading_) {
    heading_ = heading;
    case_.clear();
    lines = {"", text("{}:", heading),
             columns("format", "MxNxK/experts", " back end",
                     figures("us", "95%", "TFLOP/s", "GB/s", "roofline", "speed", "over", "error") + "  config")};
  }
  std::string note = row.suite == heading ? row.label : text("{}, {}", row.suite, row.label);
  if (row.mode != "default") note += text("{}{}", note.empty() ? "" : ", ", row.mode);
  const bool is_first = std::exchange(case_, case_of(row)) != case_of(row);
  lines.push_back(columns(is_first ? row.format : "", is_first ? shape_of(row) : "",
                          (row.chosen  ? '*'
                           : row.tuned ? '+'
                                       : ' ') +
                              row.backend,
                          outcome_of(row)));
  if (is_first && !note.empty()) lines.back() += text("  # {}", note);
  return lines;
}

std::vector<std::string> headline(const std::vector<ResultRow>& rows) {
  std::vector<Group> groups;
  for (const ResultRow& row : rows) {
    if (!row.chosen || !row.speedup) continue;
    const std::string title = text("{:<15} {}{}", row.suite, row.format, row.mode == "default" ? "" : ", " + row.mode);
    auto group = std::ranges::find_if(
        groups, [&](const Group& known) { return known.title == title && known.baseline == row.baseline_name; });
    if (group == groups.end()) group = groups.insert(group, {title, row.baseline_name, {}, {}});
    group->speedups.push_back(*row.speedup);
    group->roofline_shares.push_back(roofline_share(row).value_or(0));
  }
  if (groups.empty()) return {};
  std::vector<std::string> lines = {"", "Speed of the chosen back end over its baseline (geometric means):"};
  for (const Group& group : groups) {
    const auto [worst, best] = std::ranges::minmax(group.speedups);
    lines.push_back(text("  {:<28} {:5.2f}x {:<19} ({:.2f}x to {:.2f}x in {} case{}), {:.0f}% of the roofline",
                         group.title, measure::geometric_mean(group.speedups), group.baseline, worst, best,
                         group.speedups.size(), group.speedups.size() == 1 ? "" : "s",
                         measure::geometric_mean(group.roofline_shares)));
  }
  return lines;
}

std::vector<std::string> tuned_summary(const std::vector<ResultRow>& rows) {
  std::vector<double> speedups;
  for (const ResultRow& row : rows) {
    if (row.tuned_speedup) speedups.push_back(*row.tuned_speedup);
  }
  if (speedups.empty()) return {};
  const auto changed = std::ranges::count_if(rows, [](const ResultRow& row) { return row.tuned && !row.chosen; });
  const auto [worst, best] = std::ranges::minmax(speedups);
  const std::vector<double> regrets = tuned_regrets(rows);
  return {"",
          text("Time of tuned (+) over the fastest row of its case: {:.3f} (at worst {:.3f})",
               measure::geometric_mean(regrets), std::ranges::max(regrets)),
          text("Tuned (+) over untuned (*): {:.3f}x ({:.3f}x to {:.3f}x); the file changes {} of {} cases",
               measure::geometric_mean(speedups), worst, best, changed, speedups.size())};
}

}  // namespace matmill::cli
