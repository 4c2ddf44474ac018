#include <algorithm>
#include <set>

#include "cli/command.hpp"
#include "cli/report_files.hpp"
#include "core/file.hpp"
#include "core/text.hpp"
#include "measure/cases/case.hpp"
#include "measure/fit/constants.hpp"
#include "measure/fit/fit.hpp"
#include "measure/timing/statistics.hpp"

namespace matmill::cli {
namespace {

using measure::Sample;
using measure::TimedCase;

std::vector<TimedCase> read_cases(const FitOptions& options) {
  std::vector<TimedCase> cases;
  for (const std::string& path : options.timings_paths)
    std::ranges::move(measure::read_timings(path), std::back_inserter(cases));
  for (const std::string& path : options.json_paths)
    std::ranges::move(measure::timed_cases_of(report::read_report(path), path), std::back_inserter(cases));
  require(!cases.empty(),
          "there is nothing to fit; give results of bench --suite broad --all-candidates, or --timings");
  return cases;
}

std::string cards_of(const std::vector<TimedCase>& cases) {
  std::set<std::string> names;
  for (const TimedCase& timed : cases) names.insert(timed.card);
  std::string cards;
  for (const std::string& card : names) cards += (cards.empty() ? "" : " and ") + card;
  return cards;
}

template <class Regret>
std::string mean_and_worst(const std::vector<Sample>& samples, const Regret& regret_of) {
  std::vector<double> regrets(samples.size());
  std::ranges::transform(samples, regrets.begin(), regret_of);
  return text("{:.3f} / {:.2f}", measure::geometric_mean(regrets), std::ranges::max(regrets));
}

void print_regrets(const std::vector<Sample>& left_out, const hopper::CostModel& refitted, Console& console) {
  constexpr const char* kColumns = "{:<12} {:>5} {:>15} {:>15} {:>15}";
  const auto print = [&](std::string_view title, const std::vector<Sample>& samples) {
    if (samples.empty()) return;
    const auto with = [&](const hopper::CostModel& model) {
      return mean_and_worst(samples, [&](const Sample& sample) { return regret(sample, model); });
    };
    console.line(
        text(kColumns, title, samples.size(), with(hopper::shipped_costs()), with(refitted),
             mean_and_worst(samples, [](const Sample& sample) { return sample.attainable_us / sample.best_us; })));
  };
  console.line("Regret on the cases left out: the default's time over the best candidate's, as mean / worst.");
  console.line(text(kColumns, "format", "cases", "shipped", "refitted", "attainable"));
  for (const Format format : measure::all_formats()) {
    std::vector<Sample> samples;
    std::ranges::copy_if(left_out, std::back_inserter(samples), [&](const Sample& s) { return s.format == format; });
    print(name(format), samples);
  }
  print("all", left_out);
  const auto worst = std::ranges::max_element(left_out, {}, [&](const Sample& s) { return regret(s, refitted); });
  console.line(text("The worst after refitting is {}.", worst->name));
}

}  // namespace

Exit run_fit(const FitOptions& options, Console& console) {
  std::vector<std::string> inputs = options.json_paths;
  std::ranges::copy(options.timings_paths, std::back_inserter(inputs));
  require_writable({options.source_path, options.saved_path}, inputs);
  const std::vector<TimedCase> cases = read_cases(options);
  if (!options.saved_path.empty()) {
    write_file_atomically(options.saved_path, to_text(cases));
    return Exit::fine;
  }
  const measure::Samples samples(cases);
  require(std::ranges::any_of(samples.fitted, [](const Sample& sample) { return sample.options.size() > 2; }),
          "no case has the times of several configurations; measure with bench --suite broad --all-candidates");
  console.line(text("{}: fitting {} cases, keeping the speed of {}, leaving out {}", cards_of(cases),
                    std::ranges::count(cases, measure::Use::fit, &TimedCase::use), samples.kept.size(),
                    samples.left_out.size()));
  if (samples.incomplete > 0) {
    console.error(text("warning: {} cases lack the time of a candidate, and are not used", samples.incomplete));
  }
  const hopper::CostModel refitted = fit_costs(samples);
  if (!samples.left_out.empty()) print_regrets(samples.left_out, refitted, console);
  const std::vector<const Sample*> slowed = slowed_samples(samples, refitted);
  for (const Sample* sample : slowed) {
    console.error(text("{} would run {}, which is slower than its default or has no time", sample->name,
                       sample->choice(refitted).label));
  }
  if (!slowed.empty()) return Exit::wrong_result;
  if (!options.source_path.empty())
    write_file_atomically(options.source_path, measure::source_of(refitted, cards_of(cases)));
  return Exit::fine;
}

}  // namespace matmill::cli
