#include <algorithm>
#include <map>

#include "cli/command.hpp"
#include "cli/parse.hpp"
#include "cli/report_files.hpp"
#include "core/file.hpp"
#include "core/text.hpp"
#include "measure/cases/case.hpp"
#include "measure/fit/fit.hpp"
#include "measure/timing/statistics.hpp"

namespace matmill::cli {
namespace {

using measure::Sample;

struct Sweep {
  GpuInfo card;
  std::vector<report::ResultRow> rows;
};

/// By the name of the card.
std::map<std::string, Sweep> read_sweeps(const std::vector<std::string>& paths) {
  std::map<std::string, Sweep> sweeps;
  for (const std::string& path : paths) {
    report::Report report = report::read_report(path);
    const std::string card = printable(report.device["name"]);
    require(report.device["compute_capability"] == "9.0",
            "{} was measured on {}; only the Hopper kernels are fitted, so measure on an H100 or H200", path, card);
    require(std::ranges::count(report.results, report::Status::wrong, &report::ResultRow::status) == 0,
            "{} holds a wrong result; mend that kernel before it can become a default", path);
    Sweep& sweep = sweeps[card];
    sweep.card.sm_count = static_cast<int>(parse_number(path + ": device.sms", report.device["sms"], 1, 1024, true));
    if (report.device.contains("memory_gbps")) {
      sweep.card.memory_gbps =
          static_cast<int>(parse_number(path + ": device.memory_gbps", report.device["memory_gbps"], 1, 100000, true));
    }
    std::ranges::move(report.results, std::back_inserter(sweep.rows));
  }
  return sweeps;
}

template <class Regret>
std::string mean_and_worst(const std::vector<Sample>& samples, const Regret& regret_of) {
  std::vector<double> regrets(samples.size());
  std::ranges::transform(samples, regrets.begin(), regret_of);
  return text("{:.3f} / {:.2f}", measure::geometric_mean(regrets), std::ranges::max(regrets));
}

void print_regrets(const std::vector<Sample>& left_out, const hopper::Heuristics& refitted, Console& console) {
  constexpr const char* kColumns = "{:<12} {:>5} {:>15} {:>15} {:>15}";
  const auto print = [&](std::string_view title, const std::vector<Sample>& samples) {
    if (samples.empty()) return;
    const auto with = [&](const hopper::Heuristics& heuristics) {
      return mean_and_worst(samples, [&](const Sample& sample) { return regret(sample, heuristics); });
    };
    console.line(text(kColumns, title, samples.size(), with(hopper::shipped_heuristics()), with(refitted),
                      mean_and_worst(samples, measure::least_regret)));
  };
  console.line("Regret on the cases left out: the default's time over the best candidate's, as mean / worst.");
  console.line(text(kColumns, "format", "cases", "shipped", "refitted", "attainable"));
  for (const Format format : measure::all_formats()) {
    std::vector<Sample> samples;
    std::ranges::copy_if(left_out, std::back_inserter(samples), [&](const Sample& s) { return s.format == format; });
    print(name(format), samples);
  }
  print("all", left_out);
  const Sample worst = std::ranges::max(left_out, {}, [&](const Sample& sample) { return regret(sample, refitted); });
  console.line(text("The worst after refitting is {} {}x{}x{}.", name(worst.format), worst.sizes.m, worst.sizes.n,
                    worst.sizes.k));
}

}  // namespace

Exit run_fit(const FitOptions& options, Console& console) {
  require_writable({options.source_path}, options.json_paths);
  measure::Samples samples;
  std::string cards;
  for (const auto& [card, sweep] : read_sweeps(options.json_paths)) {
    measure::Samples more = measure::samples_of(sweep.rows, sweep.card);
    std::ranges::move(more.fitted, std::back_inserter(samples.fitted));
    std::ranges::move(more.left_out, std::back_inserter(samples.left_out));
    samples.incomplete += more.incomplete;
    cards += (cards.empty() ? "" : " and ") + card;
  }
  require(!samples.fitted.empty() && !samples.left_out.empty(),
          "too few cases have a time for every candidate; measure with bench --suite broad --all-candidates");
  console.line(text("{}: fitting {} cases, leaving out {}", cards, samples.fitted.size(), samples.left_out.size()));
  if (samples.incomplete > 0) {
    console.error(text("warning: {} cases lack the time of a candidate, and are not used", samples.incomplete));
  }
  const hopper::Heuristics refitted = measure::fit_heuristics(samples.fitted, hopper::shipped_heuristics());
  print_regrets(samples.left_out, refitted, console);
  if (!options.source_path.empty()) write_file_atomically(options.source_path, measure::source_of(refitted, cards));
  return Exit::fine;
}

}  // namespace matmill::cli
