// The commands that work on saved results.
#include <algorithm>

#include "cli/command.hpp"
#include "cli/parse.hpp"
#include "cli/report_files.hpp"
#include "cli/table.hpp"
#include "core/text.hpp"
#include "measure/timing/statistics.hpp"

namespace matmill::cli {
namespace {

using report::ResultRow;
using Rows = std::vector<const ResultRow*>;

std::string title_of(const ResultRow& row) {
  return printable(text("{:<12} {:<22} {}{}{}", row.format, shape_of(row), row.suite,
                        row.label.empty() ? "" : ", " + row.label, row.mode == "default" ? "" : ", " + row.mode));
}

struct Cases {
  std::vector<std::string> titles;  ///< in the file's order
  std::map<std::string, Rows> rows;

  explicit Cases(const report::Report& report) {
    for (const ResultRow& row : report.results) {
      Rows& known = rows[title_of(row)];
      if (known.empty()) titles.push_back(title_of(row));
      known.push_back(&row);
    }
  }
};

/// What the API runs or, where --backend left that out, the first candidate that was timed.
const ResultRow& main_row(const Rows& rows) {
  auto found = std::ranges::find_if(rows, [](const ResultRow* row) { return row->chosen; });
  if (found == rows.end()) found = std::ranges::find_if(rows, [](const ResultRow* row) { return row->time_us > 0; });
  return found == rows.end() ? *rows.front() : **found;
}

void warn_of_differences(const report::Report& before, const report::Report& after, Console& console) {
  for (const auto& [key, value] : before.device) {
    const auto other = after.device.find(key);
    if (other == after.device.end() || other->second == value) continue;
    console.error(printable(
        text("warning: the {} differ: {} and {}", key == "name" ? "cards" : key + " values", value, other->second)));
  }
  if (before.method != after.method || before.seed != after.seed) {
    console.error("warning: the timing methods or seeds differ");
  }
  if (std::min(before.method.windows, after.method.windows) < 3) {
    console.error("warning: fewer than 3 windows say little about noise; raise --windows");
  }
  if (!before.interrupted.empty() || !after.interrupted.empty()) console.error("warning: a run stopped early");
}

struct Tally {
  std::vector<double> ratios;
  int slower = 0;
  int faster = 0;
  int over_limit = 0;
  int lost = 0;
};

std::string compare_times(const ResultRow& before, const ResultRow& after, std::optional<double> limit, Tally& tally) {
  const double old_us = before.time_us.value_or(0);
  const double new_us = after.time_us.value_or(0);
  const double noise_us = before.ci95_us.value_or(0) + after.ci95_us.value_or(0);
  const bool slower = new_us - noise_us > old_us;
  const bool faster = new_us + noise_us < old_us;
  const bool over_limit = limit && new_us - noise_us > old_us * (1 + *limit);
  tally.ratios.push_back(new_us / old_us);
  tally.slower += slower ? 1 : 0;
  tally.faster += faster ? 1 : 0;
  tally.over_limit += over_limit ? 1 : 0;
  const char* verdict = over_limit ? "FAILED" : slower ? "slower" : faster ? "faster" : "same";
  return text("{:>10.2f} {:>10.2f} {:>+7.1f}% {:>5.1f}%  {:<7}", old_us, new_us, 100 * (new_us / old_us - 1),
              100 * noise_us / old_us, verdict);
}

std::optional<double> parse_limit(std::string_view word) {
  if (word.empty()) return {};
  require(word.ends_with('%'), "--fail-over is {}; give a percentage with its sign, such as 3%", word);
  return parse_number("--fail-over", word.substr(0, word.size() - 1), 0, 1e6, false) / 100;
}

}  // namespace

Exit run_report(const ReportOptions& options) {
  require(!options.html_path.empty() || !options.csv_path.empty(), "name a file to write with --html or --csv");
  const ReportFiles files{"", options.csv_path, options.html_path};
  files.require_writable({options.json_path});
  files.write(report::read_report(options.json_path));
  return Exit::fine;
}

Exit run_compare(const CompareOptions& options, Console& console) {
  const std::optional<double> limit = parse_limit(options.fail_over);
  const report::Report before = report::read_report(options.before_path);
  const report::Report after = report::read_report(options.after_path);
  const Cases old_cases(before);
  const Cases new_cases(after);
  const auto is_new = [&](const std::string& title) { return !old_cases.rows.contains(title); };
  require(!std::ranges::all_of(new_cases.titles, is_new), "{} and {} have no case in common; run the same selection",
          options.before_path, options.after_path);
  warn_of_differences(before, after, console);

  Tally tally;
  console.line(text("{:>10} {:>10} {:>8} {:>6}  {:<7} case", "before us", "after us", "change", "noise", ""));
  for (const std::string& title : old_cases.titles) {
    const ResultRow& old_row = main_row(old_cases.rows.at(title));
    const auto found = new_cases.rows.find(title);
    const ResultRow* new_row = found == new_cases.rows.end() ? nullptr : &main_row(found->second);
    if (!old_row.time_us) continue;
    if (new_row == nullptr || !new_row->time_us) {
      ++tally.lost;
      console.line(text("{:>10.2f} {:>26}  {:<7} {}", *old_row.time_us,
                        new_row == nullptr ? "missing" : name(new_row->status), limit ? "FAILED" : "lost", title));
      continue;
    }
    const std::string moved =
        old_row.backend == new_row->backend ? "" : text(" ({} to {})", old_row.backend, new_row->backend);
    console.line(text("{} {}{}", compare_times(old_row, *new_row, limit, tally), title, printable(moved)));
  }
  const auto wrong = std::ranges::count(after.results, report::Status::wrong, &ResultRow::status);
  const auto compared = std::ssize(tally.ratios);
  require(compared + tally.lost + wrong > 0, "{} has no timed case to compare with", options.before_path);
  console.line(text("\n{} slower, {} faster, {} within noise, {} lost, {} new, {} wrong", tally.slower, tally.faster,
                    compared - tally.slower - tally.faster, tally.lost, std::ranges::count_if(new_cases.titles, is_new),
                    wrong));
  if (compared > 0) {
    console.line(text("Time changed by {:+.1f}% (geometric mean).", 100 * (measure::geometric_mean(tally.ratios) - 1)));
  }
  if (!limit || tally.over_limit + tally.lost + wrong == 0) return Exit::fine;
  console.error(text("{} slower by more than {} and the noise, {} lost, {} wrong", tally.over_limit, options.fail_over,
                     tally.lost, wrong));
  return Exit::wrong_result;
}

}  // namespace matmill::cli
