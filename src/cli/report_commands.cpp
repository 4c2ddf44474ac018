// The commands that work on saved results.
#include "cli/command.hpp"
#include "cli/report_files.hpp"
#include "core/file.hpp"
#include "core/parse.hpp"
#include "core/text.hpp"
#include "report/comparison.hpp"

namespace matmill::cli {
namespace {

std::optional<double> parse_limit(std::string_view word) {
  if (word.empty()) return {};
  require(word.ends_with('%'), "--fail-over is {}; give a percentage with its sign, such as 3%", word);
  return parse_number("--fail-over", word.substr(0, word.size() - 1), 0, 1e6, false) / 100;
}

}  // namespace

Exit run_report(const ReportOptions& options) {
  require(!options.html_path.empty() || !options.csv_path.empty(), "name a file to write with --html or --csv");
  const ReportFiles files{"", options.csv_path, options.html_path};
  require_writable(files.paths(), {options.json_path});
  files.write(report::read_report(options.json_path));
  return Exit::fine;
}

Exit run_compare(const CompareOptions& options, Console& console) {
  const std::optional<double> limit = parse_limit(options.fail_over);
  require_writable({options.json_path, options.markdown_path}, {options.before_path, options.after_path});
  const report::Report before = report::read_report(options.before_path);
  const report::Comparison comparison = compare(before, report::read_report(options.after_path), limit);
  for (const std::string& warning : comparison.warnings) console.error("warning: " + printable(warning));
  for (const std::string& line : to_lines(comparison)) console.line(printable(line));
  if (!options.json_path.empty()) write_file_atomically(options.json_path, to_json(comparison));
  if (!options.markdown_path.empty()) write_file_atomically(options.markdown_path, to_markdown(comparison));
  if (comparison.passes()) return Exit::fine;
  using enum report::Verdict;
  std::string reasons = text("{} lost, {} wrong", comparison.count(lost), comparison.count(wrong));
  if (limit)
    reasons = text("{} slower by more than {} and the noise, {}", comparison.count(failed), options.fail_over, reasons);
  if (limit && comparison.count(noisy) > 0) {
    reasons += text(", {} too noisy to judge; measure again on a quiet machine, or with more --windows",
                    comparison.count(noisy));
  }
  console.error(reasons);
  return Exit::wrong_result;
}

}  // namespace matmill::cli
