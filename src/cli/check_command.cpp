#include <algorithm>

#include "cli/command.hpp"
#include "cli/model_summary.hpp"
#include "cli/parse.hpp"
#include "core/text.hpp"
#include "measure/cases/hazards.hpp"
#include "measure/verify/check.hpp"
#include "measure/verify/concurrency.hpp"
#include "runtime/device.hpp"
#include "runtime/kernel_cache.hpp"
#include "runtime/older_card.hpp"

namespace matmill::cli {
namespace {

using measure::Case;
using measure::HazardKind;

constexpr int kDefaultRandomCases = 100;
constexpr std::size_t kFailuresShownPerCase = 4;

std::vector<Case> cases_of(const CheckOptions& options, const measure::ModelPlan& model, Device device) {
  const Selection& selection = options.selection;
  std::vector<Case> cases = selected_cases(selection, device);
  std::ranges::move(model.cases(), std::back_inserter(cases));
  std::vector<Format> formats = selected_formats(selection);
  if (formats.empty()) formats.assign(measure::all_formats().begin(), measure::all_formats().end());

  const bool everything = !selection.names_cases() && options.kinds.empty() && options.random_count.value_or(0) == 0;
  std::vector<HazardKind> kinds = everything ? measure::all_hazards() : std::vector<HazardKind>{};
  for (const std::string& word : options.kinds)
    kinds.push_back(measure::all_hazards()[find_name("kind", word, hazard_kind_names())]);
  for (const HazardKind& kind : kinds) {
    if (options.skip_large && kind.name == measure::kLargeOffsetsKind) continue;
    for (Case& spec : kind.cases(device.is_cpu())) {
      spec.suite = kind.name;
      if (std::ranges::count(formats, spec.format) > 0) cases.push_back(std::move(spec));
    }
  }
  const int random_count = options.random_count.value_or(everything ? kDefaultRandomCases : 0);
  std::ranges::move(measure::random_cases(formats, random_count, selection.seed), std::back_inserter(cases));
  require(!cases.empty(), "this selection has no case on this device; change --kind or --format");
  apply_modes(selection, cases);
  return cases;
}

measure::CandidateFilter filter_of(const CheckOptions& options) {
  return {selected_backends(options.selection), options.defaults_only ? Breadth::default_only : Breadth::all,
          options.selection.config};
}

Exit compile_ahead(const CheckOptions& options, Console& console) {
  const measure::CandidateFilter filter = filter_of(options);
  require(options.selection.device.empty() && !filter.names(Backend::cpu),
          "--compile-into compiles for Hopper and runs nothing; leave out --device and the cpu back end");
  const GpuInfo gpu = as_treated(gpu_info(kAbsentH100));
  const Device card = absent_card(gpu.compute_capability);
  std::vector<Case> cases = cases_of(options, selected_model(options.selection), card);
  for (const Case& spec : std::vector(cases)) {
    if (spec.concurrent) cases.push_back(measure::rival_case(spec));
  }
  if (options.replays > 0) cases.push_back(measure::busy_case(card));
  const std::vector<KernelSpec> kernels = measure::kernels_of_cases(card, cases, filter);
  console.line(text("compiling what {} lacks of {} kernels", options.kernel_folder, kernels.size()));
  compile_into(options.kernel_folder, kernels, gpu.compute_capability, code_for(gpu));
  console.line("done; no case was run");
  return Exit::fine;
}

struct Counts {
  int64_t cases = 0;
  int64_t runs = 0;
  int64_t failures = 0;

  void add(const measure::CaseOutcome& outcome) {
    cases += outcome.skipped.empty() ? 1 : 0;
    runs += outcome.runs;
    failures += std::ssize(outcome.failures);
  }

  [[nodiscard]] std::string line(std::string_view title) const {
    return text("{:<20} {:>5} cases {:>7} runs  {}", title, cases, runs,
                failures == 0 ? "ok" : text("{} FAILED", failures));
  }
};

void show(const Case& spec, const measure::CaseOutcome& outcome, Console& console) {
  if (!outcome.skipped.empty()) console.line(text("skipped {}: {}: {}", spec.suite, summary(spec), outcome.skipped));
  if (outcome.failures.empty()) return;
  console.line(
      text("FAILED {}: {}: {} of {} candidates", spec.suite, summary(spec), outcome.failures.size(), outcome.runs));
  for (const measure::Failure& failure :
       std::span(outcome.failures).first(std::min(outcome.failures.size(), kFailuresShownPerCase))) {
    console.line(text("  {}: {}", failure.contender, failure.fault));
  }
}

void show_totals(const measure::Checker& checker, const Counts& all, Console& console) {
  console.end_progress();
  console.line("");
  for (const auto& [backend, totals] : checker.totals()) {
    console.line(text("{:<9} {} runs, {} failed, {} cases not taken; at most {:.0f}% of the bound used", name(backend),
                      totals.runs, totals.failures, totals.refusals, 100 * totals.worst_share));
  }
  console.line(all.line("all"));
}

}  // namespace

std::vector<std::string_view> hazard_kind_names() {
  std::vector<std::string_view> names;
  for (const HazardKind& kind : measure::all_hazards()) names.push_back(kind.name);
  return names;
}

Exit run_check(const CheckOptions& options, Console& console) {
  if (!options.kernel_folder.empty()) return compile_ahead(options, console);
  const Selection& selection = options.selection;
  const Device device = selected_device(selection);
  const measure::ModelPlan model = selected_model(selection);
  const std::vector<Case> cases = cases_of(options, model, device);
  const measure::CandidateFilter filter = filter_of(options);
  console.line(device_line(selection, device));
  for (const std::string& line : model_summary(model.facts())) console.line(line);
  if (options.replays > 0) console.line(text("each run has {} replays beside a busy stream", options.replays));
  const DeviceScope scope(device);
  console.progress(0, cases.size(), "compiling kernels");
  measure::precompile_cases(device, cases, filter);

  measure::Checker checker(device, filter, options.replays);
  Counts all;
  Counts kind;
  std::string shortage;
  try {
    for (std::size_t i = 0; i < cases.size(); ++i) {
      const Case& spec = cases[i];
      console.progress(i, cases.size(), spec.suite);
      if (options.verbose) console.line(text("{}: {}", spec.suite, summary(spec)));
      const measure::CaseOutcome outcome = checker.run(spec, [&](const std::string& contender) {
        if (options.verbose) console.line("  " + contender);
      });
      show(spec, outcome, console);
      all.add(outcome);
      kind.add(outcome);
      if (!outcome.skipped.empty() && spec.suite != measure::kLargeOffsetsKind) {
        shortage = text("{}: {}", summary(spec), outcome.skipped);
      }
      if (i + 1 < cases.size() && cases[i + 1].suite == spec.suite) continue;
      if (!options.quiet) console.line(kind.line(spec.suite));
      kind = {};
    }
  } catch (const measure::DeviceFault&) {
    ++all.failures;
    show_totals(checker, all, console);
    throw;
  }
  show_totals(checker, all, console);
  if (all.failures > 0) return Exit::wrong_result;
  if (!shortage.empty()) fail(ErrorCode::out_of_memory, "{}", shortage);
  if (all.runs == 0) fail(ErrorCode::unsupported, "no candidate ran; widen --backend or --config");
  return Exit::fine;
}

}  // namespace matmill::cli
