// `matmill tune` and `matmill warm`.
#include <algorithm>
#include <chrono>
#include <limits>
#include <map>
#include <memory>
#include <set>

#include "cli/command.hpp"
#include "cli/interrupt.hpp"
#include "core/text.hpp"
#include "measure/cases/cost.hpp"
#include "measure/cases/routing.hpp"
#include "measure/tune/jobs.hpp"
#include "measure/tune/problem_file.hpp"
#include "measure/tune/tuner.hpp"
#include "runtime/kernel_cache.hpp"

namespace matmill::cli {
namespace {

using measure::Case;
using measure::Job;
using measure::Popularity;
using measure::Rank;

void ignore(const std::string& /*warning*/) {}

/// Reports the lines that it cannot use, and throws if that is all of them.
std::vector<Case> read_problems(const std::string& path, const Popularity& popularity, Console& console) {
  measure::ProblemFile file = measure::parse_problem_file(tuning::read_text(path), popularity);
  constexpr std::size_t kMostShown = 20;
  for (const auto& [number, reason] : std::span(file.bad_lines).first(std::min(file.bad_lines.size(), kMostShown))) {
    console.error(text("{}:{}: skipped: {}", path, number, reason));
  }
  if (file.bad_lines.size() > kMostShown) {
    console.error(text("{}: skipped {} more lines", path, file.bad_lines.size() - kMostShown));
  }
  require(!file.problems.empty() || file.bad_lines.empty(), "{} has no line that can be used", path);
  return std::move(file.problems);
}

/// A name is drawn anew for each count of experts; a file must have that many counts.
Popularity popularity_of(const Selection& selection) {
  const auto known = std::make_shared<std::map<int32_t, std::vector<int32_t>>>();
  const auto popularity = [selection, known](int32_t experts) {
    if (known->contains(experts)) return known->at(experts);
    Selection drawn = selection;
    drawn.experts = experts;
    return (*known)[experts] = selected_rows(drawn, selection.routing.empty() ? "recorded" : selection.routing);
  };
  if (!selection.routing.empty()) popularity(1);  // a mistake in the flag is not a line's fault
  return popularity;
}

/// The products and layers that the flags select.
std::vector<Case> selected_problems(const Selection& selection, Device device, Console& console) {
  const measure::ModelPlan model = selected_model(selection);
  for (const std::string& part : model.model.not_derived) console.error("warning: not derived: " + part);
  std::vector<Case> problems;
  for (const Case& spec : selected_cases(selection, device)) {
    if (spec.task == measure::Task::chain) {
      std::ranges::move(links_of(spec), std::back_inserter(problems));
    } else if (spec.task != measure::Task::quantize) {
      problems.push_back(spec);
    }
  }
  std::ranges::move(model.cases_to_tune(), std::back_inserter(problems));
  return problems;
}

std::vector<Case> wanted_problems(const TuneOptions& options, Device device, const Popularity& popularity,
                                  Console& console) {
  Selection selection = options.selection;
  if (!selection.names_cases() && options.files.empty()) selection.suites = {"quick"};
  if (selection.grouped_shapes.empty()) selection.routing.clear();
  std::vector<Case> cases = selected_problems(selection, device, console);
  for (Case& spec : cases) {
    // Suites and models route their layers evenly, as no real model does.
    if (spec.task == measure::Task::layer) {
      const int64_t calls = spec.calls;
      spec = measure::unrouted_case_of(signature_of(spec), popularity);
      spec.calls = calls;
    }
  }
  const std::vector<Format> formats = selected_formats(selection);
  for (const std::string& path : options.files) {
    for (Case& spec : read_problems(path, popularity, console)) {
      if (formats.empty() || std::ranges::count(formats, spec.format) > 0) cases.push_back(std::move(spec));
    }
  }
  require(!cases.empty(), "there is no product or layer to tune among these; change the files, --suite or --format");
  for (std::size_t i = 0, count = cases.size(); options.constant_weights && i < count; ++i) {
    cases.push_back(cases[i]);
    cases.back().options.constant_weights = true;
  }
  apply_modes(selection, cases);
  return cases;
}

Device device_of(const Selection& selection, const Rank& rank) {
  const Device device = selected_device(selection);
  if (device.is_cpu() || gpu_count() == 0 || (!selection.device.empty() && selection.device != "cuda")) return device;
  return Device::cuda(rank.local % gpu_count());
}

std::string columns(const std::string& before, const std::string& after, const std::string& speedup,
                    const std::string& tflops, const std::string& watts, const std::string& tried,
                    const std::string& rest) {
  return text("{:>10} {:>10} {:>8} {:>8} {:>5} {:>7}  {}", before, after, speedup, tflops, watts, tried, rest);
}

std::string line_of(const Case& spec, const measure::Tuned& tuned) {
  if (!tuned.entry) {
    const std::string why = tuned.skipped.empty() ? "the default is wrong" : tuned.skipped;
    return columns("-", "-", "-", "-", "-", "-", text("{}: not tuned: {}", summary(spec), why));
  }
  const tuning::Entry& entry = *tuned.entry;
  const double tflops = flops(spec) / entry.tuned_us / 1e6;
  const std::string pick =
      entry.beats_default ? text("{} [{}]", name(entry.backend), entry.config) : "the default stays";
  return columns(text("{:.2f}", entry.default_us), text("{:.2f}", entry.tuned_us),
                 text("{:.3f}x", entry.default_us / entry.tuned_us), text("{:.{}f}", tflops, tflops < 1 ? 3 : 1),
                 tuned.power ? text("{:.0f}", tuned.power->watts) : "-", text("{}/{}", tuned.tried, tuned.offered),
                 text("{}: {}", summary(spec), pick));
}

struct Tally {
  std::size_t known = 0;  ///< from an earlier run
  std::size_t invariant = 0;
  std::size_t skipped = 0;
  std::size_t beaten = 0;
  std::size_t partial = 0;
  std::size_t wrong = 0;
  std::vector<double> speedups;  ///< of each new entry

  void add(const measure::Tuned& tuned) {
    wrong += tuned.failures.size();
    skipped += tuned.entry ? 0 : 1;
    if (!tuned.entry) return;
    beaten += tuned.entry->beats_default ? 1 : 0;
    partial += tuned.entry->partial ? 1 : 0;
    speedups.push_back(tuned.entry->default_us / tuned.entry->tuned_us);
  }

  [[nodiscard]] std::string line(std::size_t unreached, const std::string& path) const {
    std::string words = text("\n{} tuned into {}", speedups.size(), path);
    if (!speedups.empty()) {
      words += text(", {} of them faster than the default; geometric mean {:.3f}x", beaten,
                    measure::geometric_mean(speedups));
    }
    const auto mention = [&](std::size_t count, const char* what) {
      if (count > 0) words += text("; {} {}", count, what);
    };
    mention(known, "already there");
    mention(invariant, "batch-invariant, which always keep their default");
    mention(skipped, "not tuned");
    mention(wrong, "candidates WRONG");
    mention(unreached + partial, "left for the next run");
    return words;
  }
};

/// Those that the file does not settle. One whose search was cut short comes last, so that reruns always get further.
std::vector<Job> open_jobs(const std::vector<Job>& jobs, const TuneOptions& options, Device device, Tally& tally) {
  const tuning::Table table(options.output, ignore);
  std::vector<Job> open;
  std::vector<Job> begun;
  for (const Job& job : jobs) {
    const tuning::Entry* entry = options.retune ? nullptr : table.find(device, job.signature).entry;
    if (job.spec.options.batch_invariant) {
      ++tally.invariant;
    } else if (entry == nullptr || entry->partial) {
      (entry == nullptr ? open : begun).push_back(job);
    } else {
      ++tally.known;
    }
  }
  open.insert(open.end(), begun.begin(), begun.end());
  return open;
}

struct Warming {
  Device device;
  Console& console;
  std::set<KernelSpec> kernels{};
  std::size_t problems = 0;

  void add(const std::vector<Case>& cases, const tuning::Table* table) {
    for (const Case& spec : cases) {
      try {
        for (const KernelSpec& kernel : measure::tuned_choice(spec, device, table).kernels) kernels.insert(kernel);
        ++problems;
      } catch (const Error& error) {
        if (error.code() != ErrorCode::unsupported) throw;
        console.error(text("skipped {}: {}", summary(spec), error.what()));
      }
    }
  }
};

std::function<double()> countdown(std::optional<double> seconds) {
  using Clock = std::chrono::steady_clock;
  return [start = Clock::now(), budget = seconds.value_or(std::numeric_limits<double>::infinity())] {
    return budget - std::chrono::duration<double>(Clock::now() - start).count();
  };
}

}  // namespace

Exit run_tune(const TuneOptions& options, Console& console) {
  constexpr int kLeastWindows = 5;
  const std::function<double()> seconds_left = countdown(options.budget_seconds);
  const Selection& selection = options.selection;
  require(options.method.windows >= kLeastWindows, "--windows is {}; telling a gain from noise takes at least {}",
          options.method.windows, kLeastWindows);
  const Rank rank = Rank::from_environment();
  const Device device = device_of(selection, rank);
  const Popularity popularity = popularity_of(selection);
  std::vector<Job> all = plan_jobs(wanted_problems(options, device, popularity, console));
  for (Job& job : all) route(job.spec, popularity);
  const std::string where = device_line(selection, device);
  tuning::merge_into(options.output, {});
  const std::vector<tuning::BadLine> damaged = tuning::parse(tuning::read_text(options.output)).bad_lines;
  if (!damaged.empty()) {
    console.error(text("warning: {}: line {} is ignored: {}", options.output, damaged[0].number, damaged[0].reason));
  }
  Tally tally;
  const std::vector<Job> share = rank.share_of(all);
  const std::vector<Job> jobs = open_jobs(share, options, device, tally);

  const DeviceScope scope(device);
  const measure::CandidateFilter filter{selected_backends(selection), Breadth::all, selection.config};
  measure::Tuner tuner(device, filter, options.method, seconds_left);
  console.line(where);
  if (rank.count > 1)
    console.line(text("Rank {} of {} takes {} of {} problems.", rank.index, rank.count, share.size(), all.size()));
  if (!jobs.empty() && !options.quiet)
    console.line(columns("before us", "after us", "speed-up", "TFLOP/s", "W", "tried", "problem"));
  if (!options.budget_seconds) {  // under a budget, each heat compiles only its own
    console.progress(0, jobs.size(), "compiling kernels");
    std::vector<Case> cases;
    std::ranges::transform(jobs, std::back_inserter(cases), &Job::spec);
    measure::precompile_cases(device, cases, filter);
  }

  const InterruptWatch watch;
  std::size_t done = 0;
  for (; done < jobs.size() && !watch.seen() && seconds_left() > measure::final_seconds(options.method); ++done) {
    const Case& spec = jobs[done].spec;
    console.progress(done, jobs.size(), summary(spec));
    const measure::Tuned tuned = tuner.run(spec);
    tally.add(tuned);
    if (!options.quiet) console.line(line_of(spec, tuned));
    for (const auto& [contender, fault] : tuned.failures)
      console.line(text("WRONG {} in {}: {}", contender, summary(spec), fault));
    if (tuned.entry) tuning::merge_into(options.output, std::span(&*tuned.entry, 1));
  }
  console.end_progress();
  console.line(tally.line(jobs.size() - done, options.output));
  if (tally.wrong > 0) return Exit::wrong_result;
  if (watch.seen()) return Exit::interrupted;
  if (tally.skipped > 0 && tally.speedups.empty() && tally.known == 0) {
    fail(ErrorCode::unsupported, "none of the problems could be tuned");
  }
  return Exit::fine;
}

Exit run_warm(const WarmOptions& options, Console& console) {
  const Device device = selected_device(options.selection);
  const std::string where = device_line(options.selection, device);
  const DeviceScope scope(device);
  require(!options.files.empty() || options.selection.names_cases(),
          "name a file of problems, or a model with --model");
  std::vector<Case> selected = selected_problems(options.selection, device, console);
  apply_modes(options.selection, selected);
  Warming warming{device, console};
  warming.add(selected, nullptr);
  for (const std::string& path : options.files) {
    const std::vector<Case> wanted = read_problems(path, measure::recorded_rows, console);
    // Bad lines have been reported, and a file without entries is warmed with its defaults.
    bool loaded = false;
    const tuning::Table table(path, [&](const std::string& message) {
      if (loaded) console.error("warning: " + message);
    });
    loaded = true;
    warming.add(wanted, &table);
  }
  const std::set<KernelSpec>& kernels = warming.kernels;
  console.line(where);
  console.progress(0, kernels.size(), "compiling kernels");
  const int unkept_before = unkept_kernel_count();
  precompile(device, std::vector(kernels.begin(), kernels.end()));
  console.end_progress();
  const std::string folder = kernel_cache_folder();
  if (const int unkept = unkept_kernel_count() - unkept_before; unkept > 0) {
    fail(ErrorCode::unavailable,
         "{} kernels could not be kept: the cache '{}' is full, read-only or open to others; set MATMILL_CACHE_DIR",
         unkept, folder);
  }
  console.line(text("{} kernels for {} problems are shipped or compiled; the cache is {}", kernels.size(),
                    warming.problems, folder));
  return Exit::fine;
}

}  // namespace matmill::cli
