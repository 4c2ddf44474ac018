// The workloads and the timing method.
#include "measure/cases/suites.hpp"

#include <gmock/gmock.h>

#include <algorithm>
#include <numeric>
#include <set>
#include <sstream>

#include "core/file.hpp"
#include "core/text.hpp"
#include "measure/cases/cost.hpp"
#include "measure/cases/hazards.hpp"
#include "measure/cases/routing.hpp"
#include "measure/cases/routing_file.hpp"
#include "measure/timing/roofline.hpp"
#include "measure/timing/timer.hpp"
#include "measure/verify/trial.hpp"
#include "measure/verify/workload.hpp"
#include "runtime/device.hpp"
#include "support/shared_data.hpp"

namespace matmill::measure {
namespace {

using testing::ElementsAre;

std::vector<int32_t> rows_of(const Case& spec) {
  std::vector<int32_t> rows(spec.experts);
  for (const Segment segment : segments_of(spec)) rows[segment.expert] += segment.rows;
  return rows;
}

TEST(Suites, HoldEveryCaseThatPeersWereTimedOn) {
  MATMILL_SKIP_WITHOUT_SHARED_DATA("peers/h100.csv");
  std::set<std::string> ours;
  for (const std::string_view suite : suite_names()) {
    for (const Case& spec : suite_cases(suite)) {
      ours.insert(text("{},{},{},{},{},{},", spec.suite,
                       spec.task == Task::quantize ? spec.quantizer : name(spec.format), total_rows(spec), spec.n,
                       spec.k, spec.experts));
    }
  }
  std::istringstream table(read_whole_file(shared_path("peers/h100.csv")).value_or(""));
  int lines = 0;
  for (std::string line; std::getline(table, line);) {
    const bool is_heading = lines++ == 0;
    EXPECT_TRUE(is_heading || std::ranges::any_of(ours, [&](const std::string& key) { return line.starts_with(key); }))
        << line;
  }
  EXPECT_GT(lines, 100);
}

TEST(Suites, UseTheRecordedRouting) {
  MATMILL_SKIP_WITHOUT_SHARED_DATA("peers/moe_rows.txt");
  EXPECT_EQ(rows_of(suite_cases("moe").front()), measure::read_routing_file(shared_path("peers/moe_rows.txt")));
}

TEST(Suites, LayersHaveTheCountsOfTheMoeSuite) {
  const std::vector<Case> layers = suite_cases("moe-layer");
  std::vector<int64_t> tokens;
  for (const Case& spec : std::span(layers).first(9)) tokens.push_back(spec.m);
  EXPECT_THAT(tokens, ElementsAre(1698, 1, 4, 16, 64, 256, 1024, 4096, 1698));
  EXPECT_EQ(rows_of(layers[0]), recorded_rows(256));
  EXPECT_EQ(rows_of(layers[16]), recorded_rows(128));
  const std::vector<Case> products = suite_cases("moe");
  EXPECT_EQ(flops(layers[0]), flops(products[0]) + flops(products[1]));
}

TEST(Suites, TrainingStepsHaveTheirRealLayouts) {
  const std::vector<Case> cases = suite_cases("train");
  EXPECT_THAT(summary(cases[0]), testing::StartsWith("bf16 16384x6144x4096 w.transposed ("));
  EXPECT_THAT(summary(cases[1]), testing::StartsWith("bf16 8192x4096x6144 batches=2 w.broadcast ("));
  EXPECT_THAT(summary(cases[2]), testing::StartsWith("bf16 16384x4096x6144 ("));
  EXPECT_THAT(summary(cases[3]), testing::StartsWith("bf16 6144x4096x16384 x.transposed w.transposed ("));
}

TEST(Suites, TheSweepKeepsTheRowsOfOneWeightTogether) {
  const std::vector<Case> cases = suite_cases("sweep");
  ASSERT_EQ(cases.size(), 7 * 6 * 16);
  for (std::size_t i = 0; i < cases.size(); ++i) {
    const Case& first = cases[i / 16 * 16];
    EXPECT_TRUE(cases[i].format == first.format && cases[i].n == first.n && cases[i].k == first.k) << i;
    EXPECT_EQ(cases[i].m, cases[i % 16].m);
  }
  EXPECT_EQ(cases[0].m, 1);
  EXPECT_EQ(cases[15].m, 4096);
}

TEST(Suites, EveryFullSizeCaseIsAValidProblem) {
  std::vector<Case> cases = random_cases(all_formats(), 500, 1);
  for (const std::string_view suite : suite_names()) std::ranges::move(suite_cases(suite), std::back_inserter(cases));
  for (const HazardKind& kind : all_hazards()) std::ranges::move(kind.cases(false), std::back_inserter(cases));
  for (const Case& spec : cases) {
    Memory memory(Device::cpu(), Memory::Kind::pretend);
    try {
      EXPECT_EQ(make_workload(spec, memory)->lineup(Backend::cpu, Breadth::default_only).refusal, "") << summary(spec);
    } catch (const Error& error) {
      ADD_FAILURE() << summary(spec) << ": " << error.what();
    }
  }
}

TEST(Suites, EveryLargeCasePassesTwoToThe31) {
  for (const Case& spec : std::ranges::find(grouped_hazards(), kLargeOffsetsKind, &HazardKind::name)->cases(false)) {
    const int64_t rows = spec.m * (spec.grouping == Grouping::masked ? spec.experts : 1);
    EXPECT_GT(std::max({rows * spec.n, rows * spec.k, spec.experts * spec.n * spec.k}), int64_t{1} << 31);
  }
}

TEST(Suites, ACheckedCandidateSumsALayerInSlices) {
  const std::vector<HazardKind> kinds = all_hazards();
  const Case spec = std::ranges::find(kinds, "weighted-sums", &HazardKind::name)->cases(false).back();
  Memory memory(kAbsentH100, Memory::Kind::pretend);
  const Breadth breadth = CandidateFilter{{}, Breadth::all, {}}.breadth_for(spec);
  const Lineup lineup = make_workload(spec, memory)->lineup(Backend::hopper, breadth);
  EXPECT_THAT(lineup.contenders, testing::Contains(testing::Field(&Contender::config, testing::EndsWith(" sums=1"))));
}

TEST(Groups, EveryGroupingKeepsItsCounts) {
  const std::vector<int32_t> rows = {3, 0, 130, 128, 1};
  for (const Grouping grouping :
       {Grouping::offsets, Grouping::starts, Grouping::ends, Grouping::aligned, Grouping::masked}) {
    EXPECT_EQ(rows_of(grouped_case(Format::bf16, grouping, rows, 8, 8, 5)), rows) << name(grouping);
  }
}

TEST(Routing, DistributionsFollowTheirSeedAndMean) {
  for (const std::string_view distribution : {"unbalanced", "random", "zipf"}) {
    EXPECT_EQ(draw_rows(distribution, 64, 50, 1), draw_rows(distribution, 64, 50, 1));
    EXPECT_NE(draw_rows(distribution, 64, 50, 1), draw_rows(distribution, 64, 50, 2));
  }
  for (const std::string_view distribution : {"uniform", "random", "zipf"}) {
    const std::vector<int32_t> rows = draw_rows(distribution, 1000, 50, 1);
    EXPECT_NEAR(std::accumulate(rows.begin(), rows.end(), 0), 50000, 3000) << distribution;
  }
}

TEST(Cost, WeightsRotateThroughFourHundredMegabytes) {
  EXPECT_EQ(weight_copies(dense_case(Format::bf16, 1, 1280, 8192)), 20);
  EXPECT_EQ(weight_copies(dense_case(Format::int4, 256, 8192, 1024)), 96);
  EXPECT_EQ(weight_copies(dense_case(Format::fp8_block, 1, 128, 128)), 128);
  EXPECT_EQ(weight_copies(dense_case(Format::bf16, 1024, 1024, 1024)), 2);
  EXPECT_EQ(weight_copies(grouped_case(Format::fp8_block, Grouping::offsets, recorded_rows(128), 4096, 256)), 3);
}

TEST(Cost, CountsOnlyWhatMustMove) {
  EXPECT_EQ(traffic_bytes(dense_case(Format::nvfp4_a16, 2, 16, 32)), 2 * 32 * 2 + 16 * (16 + 2) + 2 * 16 * 2);
  const Case masked = grouped_case(Format::bf16, Grouping::masked, std::vector{3, 0}, 16, 32, 100);
  EXPECT_EQ(traffic_bytes(masked), 2 * (3 * 32 + 16 * 32 + 3 * 16));
  EXPECT_EQ(flops(masked), 2 * 3 * 16 * 32);
}

TEST(Roofline, TakesThePeakOfTheInstructionsThatTheCardUses) {
  EXPECT_EQ(arithmetic_of(Format::fp8_block, 90), Format::fp8_tensor);
  EXPECT_EQ(arithmetic_of(Format::fp8_block, 80), Format::bf16);
  EXPECT_EQ(arithmetic_of(Format::fp8_a16, 90), Format::bf16);
  EXPECT_EQ(arithmetic_of(Format::nvfp4, 90), Format::bf16);
  EXPECT_EQ(arithmetic_of(Format::nvfp4, 100), Format::nvfp4);
}

TEST(Statistics, TheIntervalOfNineSamplesIgnoresOneOutlierOnEachSide) {
  const Estimate nine = estimate({5, 900, 3, 7, -50, 2, 8, 4, 6});
  EXPECT_EQ(nine.median, 5);
  EXPECT_EQ(nine.ci95, 3);
  EXPECT_EQ(estimate({4}).ci95, 0);
  EXPECT_EQ(estimate({1, 2}).median, 1.5);
  EXPECT_EQ(estimate({1, 2, 9}).ci95, 4);
  EXPECT_DOUBLE_EQ(geometric_mean(std::vector{2.0, 8.0}), 4);
}

TEST(Statistics, TheIntervalOfAHundredSamplesRunsFromThe40thToThe61st) {
  std::vector<double> samples(100);
  std::iota(samples.begin(), samples.end(), 1);
  EXPECT_EQ(estimate(samples).ci95, (61 - 40) / 2.0);
}

TEST(Timer, ContendersWarmUpThenTakeTurnsWindowByWindow) {
  Method method;
  method.windows = 3;
  method.rest_ms = 0;
  method.warmup = 4;
  method.iterations = 7;
  std::string order;
  const auto timings = time_in_turns(Stream(Device::cpu()), {[&] { order += 'a'; }, [&] { order += 'b'; }}, 4, method);
  EXPECT_EQ(order, "aabb" + std::string("aabbaabbaabb"));
  EXPECT_EQ(timings.size(), 2);
}

}  // namespace
}  // namespace matmill::measure
