// The refit, on sweeps that a planted model of the card makes up.
#include "measure/fit/fit.hpp"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <set>

#include "backends/hopper/cost.hpp"
#include "backends/hopper/hopper.hpp"
#include "core/file.hpp"
#include "measure/cases/suites.hpp"
#include "measure/verify/product_workload.hpp"
#include "support/command.hpp"
#include "support/scratch_folder.hpp"
#include "support/shared_data.hpp"

namespace matmill::measure {
namespace {

using hopper::shipped_heuristics;
using testing::HasSubstr;

const GpuInfo kCard = {"NVIDIA H100 80GB HBM3", 90, 132, 0, 0, ""};

/// A card on which streaming and exchanging sums are dear, tiles start quickly, and cuBLASLt wins from 17 rows.
hopper::Heuristics planted() {
  hopper::Heuristics heuristics = shipped_heuristics();
  heuristics.costs.exchange *= 24;
  heuristics.costs.tiled_launch /= 4;
  heuristics.costs.tensor_per_token *= 2;
  heuristics.crossovers.fill({16, 16, {1, 100, 1e9, 1, 1, 1, 1e9}});
  return heuristics;
}

template <class Use>
auto with_problem(const Case& spec, const Use& use) {
  Memory memory(Device::cpu(), Memory::Kind::pretend);
  return use(ProductWorkload(spec, memory).problem());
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
    row.backend = "hopper";
    double best_us = 1e9;
    for (const hopper::DenseConfig& config : hopper::dense_shortlist(sizes)) {
      row.config = name_of(config);
      row.time_us = std::visit([&](const auto& c) { return expected_ns(c, sizes, planted().costs) / 1e3; }, config);
      best_us = std::min(best_us, *row.time_us);
      report.results.push_back(row);
    }
    row.backend = "cublaslt";
    row.baseline = true;
    row.time_us = best_us * (planted().favour_ours(spec.format, sizes) ? 1.3 : 0.9);
    report.results.push_back(row);
  }
  return report;
}

double mean_regret(const std::vector<Sample>& samples, const hopper::Heuristics& heuristics) {
  double sum = 0;
  for (const Sample& sample : samples) sum += regret(sample, heuristics);
  return sum / static_cast<double>(samples.size());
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

TEST(Fit, JudgesTheChoiceThatTheLibraryMakes) {
  const Samples samples = samples_of(planted_sweep({}).results, kCard);
  ASSERT_EQ(samples.fitted.size() + samples.left_out.size(), broad({}).size());
  EXPECT_GE(samples.left_out.size(), 60U);
  for (const Sample& sample : samples.fitted) {
    const Case spec = dense_case(sample.format, sample.sizes.m, sample.sizes.n, sample.sizes.k);
    const TimedConfig& picked = default_config(sample, shipped_heuristics().costs);
    with_problem(spec, [&](const Problem& problem) {
      EXPECT_EQ(hopper::offer(problem, kCard, Breadth::default_only).candidates.at(0)->config(), name_of(picked.config))
          << summary(spec);
      EXPECT_EQ(regret(sample, shipped_heuristics()),
                (hopper::beats_cublaslt(problem, kCard) ? picked.us : sample.cublaslt_us) / sample.best_us);
      std::set<std::string> swept;
      for (const auto& candidate : hopper::offer(problem, kCard, Breadth::all).candidates)
        swept.insert(candidate->config());
      for (const TimedConfig& timed : sample.shortlist) {
        EXPECT_THAT(swept, testing::Contains(name_of(timed.config)));
      }
    });
  }
}

TEST(Fit, LearnsAPlantedCardOnWeightsItHasNotSeen) {
  const Samples samples = samples_of(planted_sweep({Format::bf16, Format::int4}).results, kCard);
  for (const Sample& unseen : samples.left_out) {
    for (const Sample& seen : samples.fitted)
      ASSERT_FALSE(seen.sizes.n == unseen.sizes.n && seen.sizes.k == unseen.sizes.k);
  }
  const hopper::Heuristics fitted = fit_heuristics(samples.fitted, shipped_heuristics());
  EXPECT_GT(mean_regret(samples.left_out, shipped_heuristics()), 1.03);
  EXPECT_GT(mean_regret(samples.left_out, {shipped_heuristics().costs, fitted.crossovers}), 1.02);
  EXPECT_LT(mean_regret(samples.left_out, fitted), 1.01);
  EXPECT_EQ(fitted.crossovers[0].narrow_rows, 16);
  EXPECT_EQ(fitted.crossovers[3].narrow_rows, shipped_heuristics().crossovers[3].narrow_rows);
  EXPECT_EQ(fitted.costs.tiled_flipped, shipped_heuristics().costs.tiled_flipped);
}

TEST(Fit, WritesTheShippedHeuristicsAsTheyStand) {
  const std::string shipped = read_whole_file(source_path("src/backends/hopper/fitted.cpp")).value_or("");
  const std::string written = source_of(shipped_heuristics(), "card");
  EXPECT_EQ(written.substr(written.find('\n')), shipped.substr(shipped.find('\n')));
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
  EXPECT_THAT(outcome.out, testing::ContainsRegex("fp8-block +15 +1\\.[0-9]+ / 1\\.[0-9]+ +1\\.0"));
  EXPECT_THAT(outcome.err, HasSubstr("1 cases lack"));
  EXPECT_THAT(read_whole_file(folder / "fitted.cpp").value_or(""), HasSubstr(kCard.name));

  const auto expect_refused = [&](const auto& change, const std::string& words) {
    report::Report changed = sweep;
    change(changed);
    cli::expect_refusal("fit " + saved("bad.json", changed), cli::Exit::bad_usage, words);
  };
  expect_refused([](report::Report& r) { r.device = {{"name", "CPU"}}; }, "H100 or H200");
  expect_refused([](report::Report& r) { r.device.erase("sms"); }, "device.sms");
  expect_refused([](report::Report& r) { r.results.resize(3); }, "--all-candidates");
  expect_refused(
      [](report::Report& r) {
        r.results[0].status = report::Status::wrong;
        r.results[0].time_us.reset();
      },
      "wrong result");
  sweep.device["name"] = "NVIDIA H200";
  EXPECT_THAT(cli::command("fit " + good + " " + saved("other.json", sweep)).out,
              testing::AllOf(HasSubstr(kCard.name + " and NVIDIA H200"), testing::ContainsRegex("fp8-block +30 ")));
  cli::expect_refusal("fit " + good + " -o " + good, cli::Exit::bad_usage, "is also an input");
}

}  // namespace
}  // namespace matmill::measure
