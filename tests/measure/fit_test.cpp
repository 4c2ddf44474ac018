// The refit, on the recorded timings and on sweeps that a planted model of the card makes up.
#include "measure/fit/fit.hpp"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <filesystem>
#include <set>

#include "backends/hopper/hopper.hpp"
#include "core/file.hpp"
#include "measure/cases/suites.hpp"
#include "measure/fit/constants.hpp"
#include "measure/timing/statistics.hpp"
#include "measure/verify/product_workload.hpp"
#include "support/command.hpp"
#include "support/scratch_folder.hpp"
#include "support/shared_data.hpp"

namespace matmill::measure {
namespace {

using hopper::CostModel;
using hopper::shipped_costs;
using testing::ContainsRegex;
using testing::HasSubstr;
using testing::IsEmpty;

const GpuInfo kCard = {"NVIDIA H100 80GB HBM3", 90, 132, 0, 0, ""};
const std::string kHeader = "matmill-timings 1\ncard 132 3352 H100\n";

/// A card on which streaming and exchanging sums are dear, tiles start quickly, and cuBLASLt is at its best.
CostModel planted() {
  CostModel model = shipped_costs();
  model.exchange = 1900;
  model.tiled_launch = 600;
  model.tensor_per_token = 1.9;
  model.rivals.fill({1100, 1, 0.95, 20, 2000, 0.02});
  return model;
}

template <class Read>
auto with_problem(const Case& spec, const Read& read) {
  Memory memory(Device::cpu(), Memory::Kind::pretend);
  return read(ProductWorkload(spec, memory).problem());
}

std::vector<Case> broad(const std::vector<Format>& formats, uint64_t seed = 0) {
  SuiteOptions options;
  options.formats = formats;
  options.seed = seed;
  return suite_cases("broad", options);
}

report::Report planted_sweep(const std::vector<Format>& formats) {
  report::Report report;
  report.device = {{"name", kCard.name}, {"compute_capability", "9.0"}, {"sms", "132"}};
  for (const Case& spec : broad(formats)) {
    const auto sizes = with_problem(spec, [](const Problem& problem) { return hopper::sizes_of(problem, kCard); });
    report::ResultRow row;
    row.suite = spec.suite;
    row.format = name(spec.format);
    std::tie(row.m, row.n, row.k) = std::tie(spec.m, spec.n, spec.k);
    const auto add = [&](const char* backend, const std::string& config, const hopper::Estimate& ns) {
      std::tie(row.backend, row.config, row.time_us) = std::tuple(backend, config, ns(planted()) / 1e3);
      report.results.push_back(row);
    };
    for (const hopper::DenseConfig& config : hopper::dense_shortlist(sizes))
      add("hopper", name_of(config), estimate(config, sizes));
    if (!hopper::favoured_by_rule(spec.format, sizes).value_or(false))
      add("cublaslt", "direct #0 algo=1", estimate(hopper::rival_of(spec.format), sizes));
  }
  return report;
}

std::vector<TimedCase> planted_cases(const std::vector<Format>& formats) {
  return timed_cases_of(planted_sweep(formats), "planted");
}

std::vector<double> regrets(const Samples& samples, const CostModel& model) {
  std::vector<double> all;
  for (const Sample& sample : samples.left_out) all.push_back(regret(sample, model));
  return all;
}

std::set<std::string> recorded_paths() {
  std::set<std::string> paths;
  for (const auto& entry : std::filesystem::directory_iterator(source_path("src/backends/hopper/timings")))
    paths.insert(entry.path());
  return paths;
}

std::vector<TimedCase> recorded_cases() {
  std::vector<TimedCase> cases;
  for (const std::string& path : recorded_paths()) std::ranges::move(read_timings(path), std::back_inserter(cases));
  return cases;
}

TEST(Fit, TheBroadSuiteSpansTheSizesAndFollowsItsSeed) {
  const std::vector<Case> cases = broad({});
  EXPECT_LE(std::ranges::min(cases, {}, &Case::m).m, 2);
  EXPECT_GT(std::ranges::max(cases, {}, &Case::m).m, 4096);
  EXPECT_LT(std::ranges::min(cases, {}, &Case::n).n, 1024);
  EXPECT_GT(std::ranges::max(cases, {}, &Case::n).n, 16384);
  EXPECT_NE(summary(broad({}, 1).front()), summary(cases.front()));
  EXPECT_EQ(summary(broad({cases.back().format}).back()), summary(cases.back()));
}

TEST(Fit, TheRecordedTimingsGiveTheShippedFile) {
  const ScratchFolder folder;
  std::string line = "fit -o " + folder / "fitted.cpp" + " --timings";
  for (const std::string& path : recorded_paths()) line += " " + path;
  const cli::Outcome outcome = cli::command(line);
  ASSERT_EQ(outcome.status, cli::Exit::fine) << outcome.err;
  EXPECT_EQ(outcome.err, "");
  EXPECT_EQ(read_whole_file(folder / "fitted.cpp").value(),
            read_whole_file(source_path("src/backends/hopper/fitted.cpp")).value())
      << "run scripts/refit --recorded";
}

TEST(Fit, TheShippedModelKeepsTheStatedSpeedsAndChoosesWellOnUnseenWeights) {
  const std::vector<TimedCase> cases = recorded_cases();
  const Samples samples(cases);
  ASSERT_GT(samples.kept.size(), 400U);
  ASSERT_GT(samples.left_out.size(), 200U);
  EXPECT_THAT(slowed_samples(samples, shipped_costs()), IsEmpty());
  EXPECT_LT(geometric_mean(regrets(samples, shipped_costs())), 1.05);
  std::set<std::tuple<Format, int64_t, int64_t>> seen;
  for (const TimedCase& timed : cases) {
    if (timed.use != Use::test) seen.emplace(timed.format, timed.sizes.n, timed.sizes.k);
  }
  for (const TimedCase& timed : cases)
    ASSERT_EQ(seen.contains({timed.format, timed.sizes.n, timed.sizes.k}), timed.use != Use::test)
        << Sample(timed).name;
}

TEST(Fit, JudgesTheChoiceThatTheLibraryMakes) {
  for (const TimedCase& timed : planted_cases({})) {
    const Sample sample(timed);
    SCOPED_TRACE(sample.name);
    std::map<std::string, std::string> names;
    for (const hopper::DenseConfig& config : hopper::dense_shortlist(timed.sizes))
      ASSERT_TRUE(names.emplace(label_of(config), name_of(config)).second);
    with_problem(dense_case(timed.format, timed.sizes.m, timed.sizes.n, timed.sizes.k), [&](const Problem& problem) {
      const std::string& label = sample.choice(shipped_costs()).label;
      std::vector<std::string> swept;
      for (const auto& candidate : hopper::offer(problem, kCard, Breadth::all).candidates)
        swept.push_back(candidate->config());
      EXPECT_EQ(hopper::beats_cublaslt(problem, kCard) ? swept.front() : "",
                label == kRivalLabel ? "" : names.at(label));
      for (const auto& [listed, config] : names) EXPECT_THAT(swept, testing::Contains(config));
    });
  }
}

TEST(Fit, LearnsAPlantedCardOnWeightsItHasNotSeen) {
  Samples samples(planted_cases({Format::bf16, Format::fp16}));
  const CostModel fitted = fit_costs(samples);
  EXPECT_GT(geometric_mean(regrets(samples, shipped_costs())), 1.03);
  EXPECT_LT(geometric_mean(regrets(samples, fitted)), 1.01);
  std::vector<double> start;
  for (const Unknown& unknown : unknown_constants()) start.push_back(unknown.start);
  EXPECT_EQ(fitted.tiled_flipped, model_of(start).tiled_flipped);
}

TEST(Fit, KeepsADefaultThatTheOtherTimingsWouldChange) {
  std::vector<TimedCase> cases = planted_cases({Format::fp8_block});
  const CostModel unconstrained = fit_costs(Samples(cases));
  TimedCase kept = cases.front();
  const Sample sample(kept);
  std::vector<Option> ranked = sample.options;
  std::ranges::sort(ranked, {}, [&](const Option& option) { return option.expected_ns(unconstrained); });
  kept.use = Use::keep;
  kept.timings = {{ranked.at(1).label, 10}, {ranked.at(0).label, 10.1}};
  cases.push_back(kept);
  const Samples samples(cases);
  EXPECT_EQ(slowed_samples(samples, unconstrained).size(), 1U);
  EXPECT_EQ(sample.choice(fit_costs(samples)).label, ranked.at(1).label);
}

TEST(Fit, TheSearchStopsAtBounds) {
  const std::vector<Unknown> unknowns = {{1, 2, 3}, {1, 2, 100}};
  const auto residuals = [](std::span<const double> v) { return std::vector{10 * (v[0] - 5), v[0] * v[1] - 60}; };
  std::vector<double> values = {2, 2};
  descend(unknowns, residuals, 30, values);
  EXPECT_THAT(values, testing::ElementsAre(3, 20));
}

TEST(Fit, TheCommandReportsRegretAndRefusesWhatItCannotFit) {
  const ScratchFolder folder;
  const auto saved = [&](const char* file, const report::Report& report) {
    write_file_atomically(folder / file, to_json(report));
    return folder / file;
  };
  report::Report sweep = planted_sweep({Format::fp8_block});
  sweep.results.pop_back();
  const std::string good = saved("good.json", sweep);
  const cli::Outcome outcome = cli::command("fit " + good + " -o " + folder / "fitted.cpp");
  EXPECT_EQ(outcome.status, cli::Exit::fine) << outcome.err;
  EXPECT_THAT(outcome.out, ContainsRegex("fp8-block +31 +1\\.[0-9]+ / 1\\.[0-9]+ +1\\.0"));
  EXPECT_THAT(outcome.err, HasSubstr("1 cases lack"));
  EXPECT_THAT(read_whole_file(folder / "fitted.cpp").value_or(""), HasSubstr(kCard.name));

  const auto expect_refused = [&](const auto& change, const std::string& words) {
    report::Report changed = sweep;
    change(changed);
    cli::expect_refusal("fit " + saved("bad.json", changed), cli::Exit::bad_usage, words);
  };
  expect_refused([](report::Report& r) { r.device = {{"name", "CPU"}}; }, "H100 or H200");
  expect_refused([](report::Report& r) { r.device.erase("sms"); }, "device.sms");
  expect_refused([](report::Report& r) { r.device["name"] = "H100\\"; }, "not the name of a card");
  expect_refused([](report::Report& r) { r.results.resize(2); }, "--all-candidates");
  expect_refused(
      [](report::Report& r) {
        r.results[0].status = report::Status::wrong;
        r.results[0].time_us.reset();
      },
      "wrong result");
  cli::expect_refusal("fit", cli::Exit::bad_usage, "nothing to fit");
  cli::expect_refusal("fit " + good + " -o " + good, cli::Exit::bad_usage, "is also an input");

  sweep.device["name"] = "NVIDIA H200";
  ASSERT_EQ(cli::command("fit " + saved("other.json", sweep) + " --save " + folder / "other.txt").out, "");
  EXPECT_THAT(cli::command("fit " + good + " --timings " + folder / "other.txt").out,
              testing::AllOf(HasSubstr(kCard.name + " and NVIDIA H200"), ContainsRegex("fp8-block +62 ")));
}

TEST(Fit, WritesNothingIfItCannotKeepEverySpeed) {
  const ScratchFolder folder;
  write_file_atomically(folder / "t.txt", kHeader +
                                              "fit bf16 direct 1 2000 512 640 256t=9 128t=8 lt=7\n"
                                              "keep bf16 direct 1 2000 512 640 256t=9\n"
                                              "keep bf16 direct 1 2000 512 640 lt=9\n");
  const cli::Outcome outcome = cli::command("fit -o " + folder / "fitted.cpp" + " --timings " + folder / "t.txt");
  EXPECT_EQ(outcome.status, cli::Exit::wrong_result);
  EXPECT_THAT(outcome.err, HasSubstr("bf16 2000x512x640 would run"));
  EXPECT_FALSE(std::filesystem::exists(folder / "fitted.cpp"));
}

TEST(Timings, ResultsOfTheStatedSuitesAreKeptWithTheirDefaultFirst) {
  report::Report results = planted_sweep({Format::bf16});
  results.results.resize(4);
  for (report::ResultRow& row : results.results) row.suite = "decode";
  results.results[0].config = "none of the shortlist";
  results.results[0].time_us = 0.5;
  results.results[2].time_us = 12.3456;
  results.results[2].chosen = true;
  EXPECT_THAT(to_text(timed_cases_of(results, "")),
              ContainsRegex("\nfit bf16 direct 1 .*\nkeep bf16 direct 1 [0-9 ]+ [0-9a-z]+=12.35 other=0.5 "));
}

TEST(Timings, ReadAsPeopleSaveThemAndNameTheLineThatIsWrong) {
  const ScratchFolder folder;
  const std::string path = folder / "t.txt";
  write_file_atomically(path,
                        "\xEF\xBB\xBF# mine\r\nmatmill-timings 1\r\n\r\nCard 132 3352 H100\r\n"
                        "KEEP\tBF16 Gated 2 300 512 640  256T=9.5 # why\r\n");
  EXPECT_EQ(to_text(read_timings(path)), kHeader + "keep bf16 gated 2 300 512 640 256t=9.5\n");
  const auto expect_refused = [&](const std::string& contents, const std::string& words) {
    write_file_atomically(path, contents);
    cli::expect_refusal("fit --timings " + path, cli::Exit::bad_usage, words);
  };
  expect_refused("{}", "t.txt:1: timings start with");
  expect_refused("matmill-timings 2", "version 2");
  expect_refused(kHeader, "holds no timings");
  expect_refused("matmill-timings 1\nfit bf16 direct 1 8 8 8 lt=1", "t.txt:2: a line `card");
  expect_refused(kHeader + "fit bf16 direct 1 8 8 8 lt=0", "t.txt:3: a time");
  expect_refused(kHeader + "fit bf16 direct 1 8 8 8 lt", "not LABEL=TIME");
  expect_refused(kHeader + "fit bf16 direct 1 8 8 8 lt=1 LT=2", "two times");
  expect_refused(kHeader + "fit fp32 direct 1 8 8 8 lt=1", "no Hopper kernel");
  expect_refused(kHeader + "keep bf16 direct 1 8 8 8 lt=1", "measure it again");
  expect_refused(kHeader + std::string(5 << 20, '#'), "4 MiB");
}

}  // namespace
}  // namespace matmill::measure
