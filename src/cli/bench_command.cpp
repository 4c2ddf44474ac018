#include <algorithm>

#include "cli/command.hpp"
#include "cli/interrupt.hpp"
#include "cli/machine.hpp"
#include "cli/model_summary.hpp"
#include "cli/report_files.hpp"
#include "cli/sweep_summary.hpp"
#include "cli/table.hpp"
#include "core/text.hpp"
#include "measure/bench.hpp"

namespace matmill::cli {
namespace {

using measure::Case;

std::vector<Case> cases_of(const BenchOptions& options, const measure::ModelPlan& model, Device device) {
  Selection selection = options.selection;
  if (!selection.names_cases()) selection.suites = {"quick"};
  std::vector<Case> cases;
  std::vector<Case> selected = selected_cases(selection, device);
  std::ranges::move(model.cases(), std::back_inserter(selected));
  for (Case& spec : selected) {
    cases.push_back(spec);
    spec.options.constant_weights = true;
    if (options.constant_weights && spec.task != measure::Task::quantize) cases.push_back(spec);
  }
  require(!cases.empty(), "these suites have no case in the formats named; change --format");
  apply_modes(selection, cases);
  return cases;
}

/// Fills in the report's results, and why they are incomplete if they are.
Exit measure_all(measure::Bench& bench, const std::vector<Case>& cases, bool quiet, report::Report& report,
                 const InterruptWatch& watch, Console& console) {
  Table table;
  const auto emit = [&](const report::ResultRow& row) {
    report.results.push_back(row);
    if (quiet && row.status != report::Status::wrong) return;
    for (const std::string& line : table.lines_for(row)) console.line(line);
  };
  try {
    for (std::size_t i = 0; i < cases.size(); ++i) {
      if (watch.seen()) {
        report.interrupted = text("interrupted after {} of {} cases", i, cases.size());
        return Exit::interrupted;
      }
      console.progress(i, cases.size(), summary(cases[i]));
      bench.run(cases[i], emit);
    }
  } catch (const std::exception& error) {
    report.interrupted = error.what();
    const auto* known = dynamic_cast<const Error*>(&error);
    return known != nullptr && known->code() == ErrorCode::unavailable ? Exit::machine_lacks : Exit::wrong_result;
  }
  return Exit::fine;
}

}  // namespace

Exit run_bench(const BenchOptions& options, Console& console) {
  const Selection& selection = options.selection;
  const ReportFiles files{options.json_path, options.csv_path, options.html_path};
  require_writable(files.paths(),
                   {options.tuning_path, selection.routing, selection.model, selection.model + "/config.json"});
  const measure::ModelPlan model = selected_model(selection);
  report::Report report{{{"name", "none"}}, options.method, selection.seed, {}, {}, {}, {}, {}, model.facts()};
  if (options.list) {
    for (const std::string& line : model_summary(report.model)) console.line(line);
    files.write(report);
    return Exit::fine;
  }
  const Device device = selected_device(selection);
  const std::vector<Case> cases = cases_of(options, model, device);
  const measure::CandidateFilter filter{
      selected_backends(selection), options.all_candidates ? Breadth::all : Breadth::default_only, selection.config};
  const std::string where = device_line(selection, device);
  const DeviceScope scope(device);
  std::optional<tuning::Table> table;
  if (!options.tuning_path.empty()) {
    table.emplace(options.tuning_path, [&](const std::string& message) { console.error("warning: " + message); });
  }
  measure::Bench bench(device, filter, options.method, table ? &*table : nullptr);
  console.line(where);
  console.line(method_line(options.method, !device.is_cpu()));
  for (const std::string& line : model_summary(report.model)) console.line(line);
  console.progress(0, cases.size(), "compiling kernels");
  measure::precompile_cases(device, cases, filter);

  report.device = device_facts(device);
  const InterruptWatch watch;
  const Exit ending = measure_all(bench, cases, options.quiet, report, watch, console);
  console.end_progress();
  report.roofline = bench.roofline_rates();
  for (const std::string& line : headline(report.results)) console.line(line);
  for (const std::string& line : tuned_summary(report.results)) console.line(line);
  for (const std::string& line : sweep_summary(report.results)) console.line(line);
  report.steps = model.steps(report.results);
  for (const std::string& line : step_summary(report.steps)) console.line(line);
  const auto count = [&](report::Status status) {
    return std::ranges::count(report.results, status, &report::ResultRow::status);
  };
  console.line(text("\n{} verified and timed, {} unsupported, {} wrong", count(report::Status::ok),
                    count(report::Status::unsupported), count(report::Status::wrong)));
  if (!report.interrupted.empty()) console.error(report.interrupted);
  require(!report.results.empty() || ending != Exit::fine,
          "no candidate matches --backend and --config; --all-candidates widens the list");
  files.write_or_rescue(report, console);

  if (count(report::Status::wrong) > 0) return Exit::wrong_result;
  if (ending != Exit::fine) return ending;
  if (!bench.shortage().empty()) fail(ErrorCode::out_of_memory, "{}", bench.shortage());
  if (count(report::Status::ok) == 0)
    fail(ErrorCode::unsupported, "nothing could run: {}", report.results.front().reason);
  return Exit::fine;
}

}  // namespace matmill::cli
