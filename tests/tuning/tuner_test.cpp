// The race on a simulated track, the files that list problems, and `matmill tune` on the CPU.
#include "measure/tune/tuner.hpp"

#include <sys/wait.h>
#include <unistd.h>

#include <cmath>
#include <csignal>
#include <cstdlib>
#include <set>
#include <thread>

#include "backends/cases.hpp"
#include "cli/table.hpp"
#include "core/file.hpp"
#include "core/text.hpp"
#include "measure/bench.hpp"
#include "measure/cases/dice.hpp"
#include "measure/cases/hazards.hpp"
#include "measure/cases/suites.hpp"
#include "measure/cases/tunableop.hpp"
#include "measure/tune/jobs.hpp"
#include "measure/tune/problem_file.hpp"
#include "support/command.hpp"
#include "support/full_disk.hpp"
#include "support/gpu.hpp"
#include "support/scratch_folder.hpp"

namespace matmill::cli {
namespace {

using measure::Case;
using measure::case_of;
using measure::Job;
using measure::parse_problem_file;
using measure::plan_jobs;
using measure::Popularity;
using measure::ProblemFile;
using measure::Runners;
using testing::ElementsAre;
using testing::HasSubstr;

/// Candidates with known times, measured with noise, on a clock that only the work advances.
struct FakeTrack final : measure::Track {
  std::vector<double> us;
  double noise = 0;
  double seconds = INFINITY;
  std::set<std::size_t> wrong;
  std::set<std::size_t> unsteady;
  std::vector<Runners> rounds;
  measure::Dice dice;

  explicit FakeTrack(std::vector<double> times, uint64_t seed = 0) : us(std::move(times)), dice(seed) {}
  [[nodiscard]] std::size_t size() const override { return us.size(); }
  [[nodiscard]] double seconds_left() const override { return seconds; }
  void compile(const Runners& runners) override { seconds -= 0.25 * static_cast<double>(runners.size()); }
  bool admit(std::size_t runner) override { return !wrong.contains(runner); }
  bool confirm(std::size_t runner) override { return !unsteady.contains(runner); }

  std::vector<measure::Timing> time(const Runners& runners, const report::Method& method) override {
    rounds.push_back(runners);
    std::vector<measure::Timing> timings;
    for (const std::size_t runner : runners) {
      EXPECT_FALSE(wrong.contains(runner));
      std::vector<double> samples(method.windows);
      for (double& sample : samples)
        sample = us[runner] * (1 + noise * static_cast<double>(dice.between(-99, 99)) / 99);
      seconds -= method.windows * (method.window_ms + method.rest_ms) / 1e3;
      timings.push_back({measure::estimate(samples), {}});
    }
    return timings;
  }
};

/// The default takes 10 us, and the others are slower.
std::vector<double> field(std::size_t count) {
  std::vector<double> us(count);
  for (std::size_t i = 0; i < count; ++i) us[i] = 10 + 0.1 * static_cast<double>(i);
  return us;
}

TEST(Race, FindsTheFastestAndDropsLosersEarly) {
  for (uint64_t seed = 0; seed < 100; ++seed) {
    FakeTrack track(field(40), seed);
    track.noise = 0.02;
    track.us[37] = 9;
    const measure::RaceResult result = race(track, {}).value();
    ASSERT_EQ(result.winner, 37);
    EXPECT_NEAR(result.before.us.median / result.after.us.median, 10 / 9.0, 0.05);
    ASSERT_EQ(track.rounds.size(), 5);
    EXPECT_LE(track.rounds[3].size(), 6);
    EXPECT_THAT(track.rounds[4], ElementsAre(0, 37));
  }
}

TEST(Race, LuckDoesNotUnseatTheDefault) {
  for (uint64_t seed = 0; seed < 200; ++seed) {
    FakeTrack track(std::vector(40, 10.2), seed);
    track.us[0] = 10;
    track.noise = 0.03;
    EXPECT_EQ(race(track, {})->winner, 0) << seed;
  }
  FakeTrack barely({10, 9.95});
  EXPECT_EQ(race(barely, {})->winner, 0);
}

TEST(Race, OnlyAVerifiedCandidateWins) {
  FakeTrack track({10, 1, 8, 9});
  track.wrong = {1};
  track.unsteady = {2};
  EXPECT_EQ(race(track, {})->winner, 3);
  track.wrong = {0};
  EXPECT_FALSE(race(track, {}));
}

TEST(Race, StopsSearchingWhenTheBudgetEndsButStillHoldsItsFinal) {
  FakeTrack track(field(160));
  track.us[20] = 9;
  track.seconds = 8.5;
  const measure::RaceResult result = race(track, {}).value();
  EXPECT_EQ(result.tried, 32);
  EXPECT_EQ(result.winner, 20);
  EXPECT_GT(track.seconds, -measure::final_seconds({}));
}

TEST(Tuner, ReportsAFastWrongCandidateAndPicksTheRightOne) {
  const Case spec = measure::dense_case(Format::bf16, 2, 8, 16);
  measure::Memory memory(Device::cpu());
  measure::ProductWorkload workload(spec, memory);
  std::vector contenders(3, workload.lineup(Backend::cpu, Breadth::all).contenders.at(0));
  contenders[0].call = [call = contenders[0].call](int copy, const Context& context) {
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    call(copy, context);
  };
  contenders[1].config = "idle";
  contenders[1].call = [](int, const Context&) {};
  contenders[2].config = "prompt";
  measure::Tuner tuner(Device::cpu(), {}, {9, 0, 0, 0, {}}, [] { return 1e9; });
  const measure::Tuned tuned = tuner.run(spec, workload, contenders, 1);
  ASSERT_EQ(tuned.failures.size(), 1);
  EXPECT_EQ(tuned.failures[0].contender, "cpu [idle]");
  EXPECT_EQ(tuned.entry.value().config, "prompt");
  EXPECT_TRUE(tuned.entry->beats_default);
}

TEST(ProblemFile, EveryKindOfCaseIsRebuiltFromItsSignature) {
  std::vector<Case> cases;
  for (const std::string_view suite : {"train", "moe", "moe-layer", "moe-train", "moe-passes"}) {
    std::ranges::move(measure::suite_cases(suite, {{}, true, {}, {}, {}}), std::back_inserter(cases));
  }
  for (const Format format : measure::all_formats()) {
    for (const int64_t m : {1, 40}) std::ranges::move(test::variants(format, m, 256, 256), std::back_inserter(cases));
  }
  for (const Grouping grouping : {Grouping::starts, Grouping::ends, Grouping::aligned, Grouping::masked}) {
    Case spec = measure::grouped_case(Format::fp8_block, grouping, std::array{300, 0, 7}, 256, 128, 3);
    spec.epilogue.activation = Activation::swiglu;
    spec.quantized_out = true;
    spec.options = {Backend::cpu, false, true, true, true, 12};
    cases.push_back(spec);
  }
  for (const measure::HazardKind& kind : measure::variant_hazards()) {
    std::ranges::move(kind.cases(true), std::back_inserter(cases));
  }
  std::erase_if(cases, [](const Case& spec) { return spec.k == 0; });
  cases.push_back(measure::layer_case(Format::bf16, 2, 64, 64, {1, {0, 3}, {0, -1, -1, 1}}));
  for (const Case& spec : cases) {
    const tuning::Signature signature = signature_of(spec);
    EXPECT_EQ(signature_of(case_of(signature, measure::recorded_rows)).words, signature.words);
  }
  EXPECT_THROW(case_of({"bf16 n=8 k=8 x=bf16 x.strides=16x2 w=bf16 out=bf16", 4}, measure::recorded_rows), Error);
}

TEST(ProblemFile, ExpertsAreAsPopularAsTheRoutingSays) {
  const Popularity popularity = [](int32_t) { return std::vector{1, 0, 8, 1}; };
  const std::string words = "bf16 n=64 k=64 x=bf16 w=bf16 out=bf16 ";
  EXPECT_THAT(case_of({words + "grouping=offsets experts=4", 50}, popularity).index, ElementsAre(0, 5, 5, 45, 50));
  const std::vector<int32_t> ids = case_of({words + "layer experts=4 top-k=2", 500}, popularity).routing.ids;
  EXPECT_EQ(std::ranges::count(ids, 1), 0);
  EXPECT_THAT(std::ranges::count(ids, 2), testing::AllOf(testing::Gt(470), testing::Le(500)));
}

TEST(ProblemFile, LayersAreRankedBeforeAnyIsRouted) {
  std::string lines;
  for (const int m : {100, 4000}) {
    lines += text(R"({{"matmill_problem":1,"problem":"bf16 n=64 k=64 x=bf16 w=bf16 out=bf16 layer experts=4 top-k=2",)"
                  R"("m":{},"calls":1}})"
                  "\n",
                  m);
  }
  Case first = plan_jobs(parse_problem_file(lines, measure::recorded_rows).problems).at(0).spec;
  EXPECT_THAT(first.routing.ids, testing::IsEmpty());
  route(first, measure::recorded_rows);
  EXPECT_EQ(total_rows(first), 8000);
}

TEST(ProblemFile, TunableOpKeepsItsLayouts) {
  const ProblemFile file = parse_problem_file(
      "\xEF\xBB\xBFValidator,PT_VERSION,2.13.0\r\n"
      "GemmTunableOp_BFloat16_TN,tn_1000_16_2048_ld_2048_2048_1000,Default,0.01\r\n\r\n"
      "GemmAndBiasTunableOp_Half_NN,nn_24_8_16_ld_32_20_40,BLAS_PARAMS: { function: matmul }\n"
      "\"GemmStridedBatchedTunableOp_tf32_NT\";\"nt_24_8_16_B_3_ld_24_10_24\"\n"
      "4, tt_24_8_16, gemmtunableop_float_tt\n"
      "ScaledGemmTunableOp_Float8_e4m3fn_Float8_e5m2_Half_TN,tn_32_8_16_ld_16_16_32_rw_1_bias_BFloat16",
      measure::recorded_rows);
  EXPECT_THAT(file.bad_lines, testing::IsEmpty());
  std::vector<std::string> summaries;
  for (const Case& spec : file.problems) summaries.push_back(summary(spec));
  EXPECT_THAT(summaries, ElementsAre("bf16 16x1000x2048",
                                     "fp16 8x24x16 bias=f16 x.padding=4 w.transposed w.padding=8 out.padding=16",
                                     "tf32 8x24x16 batches=3 x.transposed x.padding=2 w.transposed",
                                     "fp32 8x24x16 x.transposed", "fp8-row 8x32x16 x=e5m2 out=f16 bias=bf16"));
}

TEST(ProblemFile, TunableOpGivesItsScalingsAndEpilogues) {
  const auto scaled = [](const char* w, const char* scalings, const char* rest) {
    return text(
        "ScaledGemmTunableOp_{0}_{0}_Half_TN,tn_256_8_128_ld_128_128_256_a_{0}_b_{0}_c_Half_as_Float_bs_Float_{1}_"
        "dscale_0_{2}",
        w, scalings, rest);
  };
  const std::vector<std::pair<std::string, const char*>> lines = {
      {scaled("Float8_e4m3fn", "ast_0_bst_0", "fast_0_bias_None"), "fp8-tensor 8x256x128 out=f16"},
      {scaled("Float8_e4m3fn", "ast_1_bst_1", "fast_1_bias_Half"),
       "fp8-row 8x256x128 out=f16 bias=f16 fast-accumulation"},
      {scaled("Float8_e4m3fn", "ast_5_bst_4", "fast_0_bias_None"), "fp8-block 8x256x128 out=f16"},
      {scaled("Float4_e2m1fn_x2", "ast_2_bst_2", "fast_0_bias_None_swz_1_1"), "nvfp4 8x256x128 out=f16"},
      {scaled("Float4_e2m1fn_x2", "ast_3_bst_3", "fast_0_bias_None"), "mxfp4 8x256x128 out=f16"},
      {"GemmAndBiasTunableOp_Half_TN,tn_24_8_16_act_GELU", "fp16 8x24x16 bias=f16 gelu-tanh"},
      {"GemmAndBiasTunableOp_Half_TN,tn_24_8_16_act_RELU", "fp16 8x24x16 bias=f16"},
      {"GemmAndBiasTunableOp_Half_TN,tn_24_8_16_bias_None", "fp16 8x24x16"},
      {"GemmTunableOp_float_TN,tn_24_8_16_compute_bf16x9_r", "fp32 8x24x16"}};
  for (const auto& [line, expected] : lines) EXPECT_EQ(summary(measure::tunableop_case(line).value()), expected);
  EXPECT_THAT([&] { measure::tunableop_case(scaled("Float8_e4m3fn", "ast_4_bst_4", "fast_0")); },
              testing::ThrowsMessage<Error>(HasSubstr("no format with the scalings ast_4 and bst_4")));
}

TEST(ProblemFile, ABadLineHasItsNumberAndReason) {
  const std::vector<std::pair<const char*, const char*>> lines = {
      {"GemmTunableOp_double_TN,tn_8_8_8", "no double products"},
      {"GemmTunableOp_Half_TN,tn_8_8_8_ld_4_8_8", "lda is 4"},
      {"GemmTunableOp_Half_TN,tn_8_8_8_ld_8", "cut short"},
      {"GemmTunableOp_Half_TN,nn_8_8_8", "both tn and nn"},
      {"GemmTunableOp_Half_TN,tn_0_8_8", "m is '0'"},
      {"GemmTunableOp_Half_TN,tn_2000000000_2000000000_8", "too large"},
      {"GemmTunableOp_Half_TN", "sizes are missing"},
      {"ScaledGemmTunableOp_Float8_e4m3fnuz_Float8_e4m3fnuz_Half_TN,tn_8_8_8_rw_0_bias_None", "fnuz"},
      {R"({"matmill_problem":1,"problem":"bf16 n=8","m":1,"calls":1})", "lacks k="},
      {R"({"matmill_problem":1,"problem":"bf16)", "whole JSON object"},
      {R"({"matmill_problem":1,"problem":"BF16 n=8 k=8","m":1,"calls":1})", "not as matmill writes it"},
      {R"({"matmill_problem":1,"problem":"bf16 n=8 k=8 layer experts=65536 top-k=8","m":2000000,"calls":1})",
       "too many tokens"},
      {"op,params", "neither"}};
  for (const auto& [line, reason] : lines) {
    const ProblemFile file = parse_problem_file(text("\nGemmTunableOp_Half_TN,tn_8_8_8\n{}", line), {});
    EXPECT_EQ(file.problems.size(), 1);
    ASSERT_EQ(file.bad_lines.size(), 1) << line;
    EXPECT_EQ(file.bad_lines[0].number, 3);
    EXPECT_THAT(file.bad_lines[0].reason, HasSubstr(reason));
  }
}

TEST(TunePlan, TheCostliestBucketComesFirst) {
  const auto called = [](int64_t m, int64_t n, int64_t calls) {
    return test::with(measure::dense_case(Format::bf16, m, n, 4096), [&](Case& c) { c.calls = calls; });
  };
  std::vector<int64_t> order;
  for (const Job& job :
       plan_jobs({called(1, 65536, 1), called(2, 4096, 100), called(9, 4096, 50), called(12, 4096, 70)})) {
    order.push_back(job.spec.m);
  }
  EXPECT_THAT(order, ElementsAre(12, 2, 1));
}

class TuneCommand : public testing::Test {
 protected:
  [[nodiscard]] std::string tune(const std::string& flags) const {
    return text("tune {} --device cpu --window-ms 0 -o {}", flags, path);
  }
  [[nodiscard]] std::vector<tuning::Entry> entries() const {
    return tuning::parse(read_whole_file(path).value_or("")).entries;
  }

  /// In a process of its own, with these variables.
  static pid_t start(const std::string& line, const std::vector<std::pair<const char*, const char*>>& variables = {}) {
    const pid_t child = fork();
    if (child != 0) return child;
    for (const auto& [name, value] : variables) setenv(name, value, 1);
    _exit(static_cast<int>(command(line).status));
  }
  static int status_of(pid_t child) {
    int status = 0;
    waitpid(child, &status, 0);
    return WIFEXITED(status) ? WEXITSTATUS(status) : -1;
  }

  const std::string six = "--shape 1x8x8,2x8x8,4x8x8,8x8x8,16x8x8,32x8x8";
  ScratchFolder folder;
  std::string path = folder / "tuning.jsonl";
};

TEST_F(TuneCommand, TunesFilesAndSelectionsAndThenResumes) {
  write_file_atomically(folder / "ops.csv", "GemmTunableOp_Half_NN,nn_24_8_16\nGemmTunableOp_double_NN,nn_8_8_8\n");
  const std::string line = tune(folder / "ops.csv --grouped 128x128 --experts 4 --rest-ms 0");
  const Outcome first = command(line, /*on_terminal=*/true);
  EXPECT_EQ(first.status, Exit::fine);
  EXPECT_THAT(first.err, testing::AllOf(HasSubstr("ops.csv:2: skipped"), HasSubstr("] 1/2 fp16")));
  EXPECT_THAT(first.out,
              testing::ContainsRegex("1.000x +[0-9.]+ +- +1/1  fp16 8x24x16 w.transposed: the default stays"));
  const std::string saved = tuning::read_text(path);
  EXPECT_THAT(command(line).out, HasSubstr("2 already there"));
  EXPECT_EQ(tuning::read_text(path), saved);
  EXPECT_THAT(command(line + " --retune").out, HasSubstr("2 tuned"));
  EXPECT_THAT(command(line + " --batch-invariant").out, HasSubstr("2 batch-invariant"));
  EXPECT_EQ(entries().size(), 2);
  EXPECT_THAT(command("warm --device cpu " + path).out, HasSubstr("for 2 problems"));
  write_file_atomically(path, saved.substr(0, saved.size() - 9));
  const Outcome mended = command(line);
  EXPECT_THAT(mended.err, HasSubstr("line 2 is ignored"));
  EXPECT_THAT(mended.out, HasSubstr("1 tuned"));
}

TEST_F(TuneCommand, StartsNothingThatTheBudgetCannotHold) {
  EXPECT_THAT(command(tune(six + " --budget 0.1s")).out, HasSubstr("6 left for the next run"));
  EXPECT_THAT(entries(), testing::IsEmpty());
}

TEST_F(TuneCommand, NeitherCtrlCNorAKillLosesAnEntry) {
  for (const int signal : {SIGINT, SIGKILL}) {
    write_file_atomically(path, "");
    const pid_t child = start(tune(six + " --rest-ms 30"));
    for (int i = 0; i < 10000 && entries().empty(); ++i) std::this_thread::sleep_for(std::chrono::milliseconds(2));
    kill(child, signal);
    EXPECT_EQ(status_of(child), signal == SIGINT ? 130 : -1);
    const std::size_t kept = entries().size();
    EXPECT_THAT(command(tune(six + " --rest-ms 0")).out, HasSubstr(text("; {} already there", kept)));
    EXPECT_EQ(entries().size(), 6);
  }
}

TEST_F(TuneCommand, AFullDiskStopsItAndTheSameCommandResumes) {
  const std::string line = tune(six + " --rest-ms 0");
  const Outcome outcome = with_room_for(600, [&] { return command(line); });
  EXPECT_EQ(outcome.status, Exit::machine_lacks);
  EXPECT_THAT(outcome.err, HasSubstr("cannot write " + path));
  EXPECT_THAT(command(line).out, HasSubstr("; 2 already there"));
}

TEST_F(TuneCommand, SomeOtherFileGivesAFewHarmlessLines) {
  std::string log;
  for (int line = 0; line < 100; ++line) log += "\x1B[31mred\n";
  write_file_atomically(folder / "log", log);
  EXPECT_THAT(command(tune(folder / "log")).err, testing::AllOf(HasSubstr("'?[31mred'"), HasSubstr("80 more lines")));
}

TEST_F(TuneCommand, RanksShareTheProblemsAndOneFile) {
  const std::string line = tune(six + " --rest-ms 0");
  EXPECT_EQ(status_of(start(line, {{"SLURM_PROCID", "1"}, {"SLURM_STEP_NUM_TASKS", "3"}})), 0);
  EXPECT_EQ(entries().size(), 2);
  const pid_t first = start(line, {{"RANK", "0"}, {"WORLD_SIZE", "2"}});
  const pid_t second = start(line, {{"RANK", "1"}, {"WORLD_SIZE", "2"}});
  EXPECT_EQ(status_of(first) | status_of(second), 0);
  EXPECT_EQ(entries().size(), 6);
  EXPECT_EQ(status_of(start(line, {{"RANK", "2"}, {"WORLD_SIZE", "2"}})), 2);
}

TEST_F(TuneCommand, BenchShowsTunedBesideUntuned) {
  command(tune("--shape 2x8x8 --rest-ms 0"));
  tuning::Entry stale = entries().at(0);
  stale.origin.library = "0.0.1";
  stale.problem.m = 1;
  tuning::merge_into(path, std::array{stale});
  const Outcome outcome = command("bench --device cpu --shape 1x8x8,2x8x8 --tuning " + path + kBriefly);
  EXPECT_THAT(outcome.out, HasSubstr("the file changes 0 of 2 cases"));
  EXPECT_THAT(outcome.err, HasSubstr("made by matmill 0.0.1"));
}

TEST_F(TuneCommand, APickOtherThanTheDefaultGetsARowOfItsOwn) {
  command(tune("--shape 2x8x8 --rest-ms 0"));
  const Case spec = measure::dense_case(Format::bf16, 2, 8, 8);
  measure::Memory memory(Device::cpu());
  measure::ProductWorkload workload(spec, memory);
  std::vector contenders = workload.lineup(Backend::cpu, Breadth::all).contenders;
  contenders.at(0).config = "another default";
  add_tuned(spec, workload, Device::cpu(), tuning::Table(path, {}), contenders);
  std::vector<report::ResultRow> rows;
  measure::Bench(Device::cpu(), {}, {1, 0, 0, 0, {}})
      .run(spec, workload, contenders, 1, [&](const report::ResultRow& row) { rows.push_back(row); });
  ASSERT_EQ(rows.size(), 2);
  EXPECT_EQ(rows[1].tuned_speedup, rows[0].time_us.value() / rows[1].time_us.value());
  EXPECT_THAT(Table().lines_for(rows[1]).back(), HasSubstr("+cpu"));
  EXPECT_THAT(tuned_summary(rows).back(), HasSubstr("changes 1 of 1"));
  rows[0].time_us = 4;
  rows[1].time_us = 5;
  EXPECT_THAT(tuned_summary(rows), testing::Contains(HasSubstr("fastest row of its case: 1.250")));
}

TEST_F(TuneCommand, RefusesBadInputBeforeAnyWork) {
  expect_refusal(tune("--budget soon"), Exit::bad_usage, "--budget is 'soon'");
  expect_refusal(tune("--windows 2"), Exit::bad_usage, "at least 5");
  expect_refusal(tune("--suite quantize"), Exit::bad_usage, "no product or layer");
  expect_refusal(tune("--suite moe-layer --routing zpif"), Exit::bad_usage, "did you mean zipf");
  expect_refusal(tune(folder / "missing.csv"), Exit::bad_usage, "cannot read");
  expect_refusal("tune --device cpu -o " + folder / "no/such.jsonl", Exit::bad_usage, "cannot write");
  EXPECT_THAT(folder.list(), testing::IsEmpty());
}

TEST(GpuTuner, ItsEntryLeadsBackToTheWinner) {
  MATMILL_SKIP_WITHOUT_GPU();
  const ScratchFolder folder;
  const std::string flags = " --shape 16x1024x1024 --backend cublaslt --rest-ms 1 ";
  const Outcome tuned = command("tune" + flags + "-o " + folder / "t.jsonl");
  ASSERT_EQ(tuned.status, Exit::fine) << tuned.out << tuned.err;
  // Whichever won, the file is made to prefer the last of cuBLASLt's algorithms.
  const DeviceScope scope(Device::cuda());
  const Case spec = measure::dense_case(Format::bf16, 16, 1024, 1024);
  measure::Memory memory(Device::cuda(), measure::Memory::Kind::pretend);
  const measure::ProductWorkload workload(spec, memory);
  tuning::Entry entry = tuning::parse(tuning::read_text(folder / "t.jsonl")).entries.at(0);
  entry.backend = Backend::cublaslt;
  entry.origin = tuning::origin_of(Device::cuda(), entry.backend);
  entry.config = workload.lineup(entry.backend, Breadth::all).contenders.back().config;
  entry.beats_default = true;
  tuning::merge_into(folder / "t.jsonl", std::array{entry});
  const Outcome benched = command("bench --shape 16x1024x1024 --tuning " + folder / "t.jsonl" + kBriefly);
  EXPECT_THAT(benched.out, testing::AllOf(HasSubstr("+cublaslt"), HasSubstr("changes 1 of 1"))) << benched.err;
  EXPECT_EQ(command("warm " + folder / "t.jsonl").status, Exit::fine);
}

}  // namespace
}  // namespace matmill::cli
