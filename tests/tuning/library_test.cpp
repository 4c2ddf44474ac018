// Tuning files as the library meets them.
#include <gmock/gmock.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>
#include <set>
#include <thread>

#include "backends/cases.hpp"
#include "core/file.hpp"
#include "matmill/matmill.h"
#include "matmill/matmill.hpp"
#include "matmill/tuning.hpp"
#include "support/full_disk.hpp"
#include "support/scratch_folder.hpp"
#include "tuning/choice.hpp"
#include "tuning/session.hpp"

namespace matmill::tuning {
namespace {

using namespace std::string_literals;
using testing::HasSubstr;

constexpr Device kCpu = Device::cpu();

Problem product(int64_t m, int64_t n = 8) {
  static std::vector<float> x(1 << 12), w(1 << 12), out(1 << 12);
  Problem problem;
  problem.x = matrix(x.data(), DType::f32, m, 16);
  problem.w = matrix(w.data(), DType::f32, n, 16);
  problem.out = matrix(out.data(), DType::f32, m, n);
  return problem;
}

Entry entry_for(const Problem& problem, const std::string& config) {
  return {signature_of(problem), origin_of(kCpu, Backend::cpu), Backend::cpu, config, true, 2, 1};
}

class Named final : public Candidate {
 public:
  explicit Named(std::string config) : config_(std::move(config)) {}
  [[nodiscard]] Backend backend() const override { return Backend::cpu; }
  [[nodiscard]] std::string config() const override { return config_; }
  void launch(const Problem& /*problem*/, const Context& /*context*/) const override {}

 private:
  std::string config_;
};

class TuningFile : public testing::Test {
 protected:
  void TearDown() override {
    use_tuning("");
    record_problems("");
  }

  void add(const Entry& entry) const { merge_into(path, std::span(&entry, 1)); }
  [[nodiscard]] Contents contents() const { return parse(read_text(path)); }
  Table table() {
    return {path, [&](const std::string& message) { warnings.push_back(message); }};
  }

  /// With a back end that offers "default" and "fast".
  static std::string config_by(const Table& table, const Problem& problem) {
    const Offer offered{{std::make_shared<Named>("default"), std::make_shared<Named>("fast")}, {}};
    return consult(table, problem, {offered.candidates[0], ""}, [&](Backend) { return offered; }).candidate->config();
  }

  ScratchFolder folder;
  std::string path = folder / "tuning.jsonl";
  std::vector<std::string> warnings;
};

TEST(TuningKey, BucketsEndAtOrSoonAfterEachM) {
  for (const auto& [m, end] : {std::pair{1, 1}, {3, 4}, {9, 16}, {17, 24}, {64, 64}, {65, 80}, {4097, 5120}}) {
    EXPECT_EQ((Signature{"", m}.bucket().m), end);
    EXPECT_EQ((Signature{"", end}.bucket().m), end);
  }
}

TEST(TuningKey, TellsFormatsAndLayoutsApart) {
  std::set<std::string> seen;
  for (const Format format : measure::all_formats()) {
    for (const measure::Case& spec : test::variants(format, 40, 256, 256)) {
      measure::Memory memory(kCpu, measure::Memory::Kind::pretend);
      const std::string words = signature_of(measure::ProductWorkload(spec, memory).problem()).words;
      const bool may_be_like_the_first = spec.w.scale_offset != 0;
      EXPECT_TRUE(seen.insert(words).second || may_be_like_the_first) << summary(spec);
    }
  }
}

TEST_F(TuningFile, AnEntryServesItsBucketAndNothingElse) {
  add(entry_for(product(12), "fast"));
  const Table loaded = table();
  for (const int64_t m : {9, 12, 16}) EXPECT_EQ(config_by(loaded, product(m)), "fast");
  Problem padded = product(12);
  padded.x.values.row_stride += 8;
  Problem limited = product(12);
  limited.options.max_sms = 4;
  for (const Problem& other : {product(8), product(17), product(12, 9), padded, limited}) {
    EXPECT_EQ(config_by(loaded, other), "default");
  }
  EXPECT_THAT(warnings, testing::IsEmpty());
}

TEST_F(TuningFile, NeverChangesABatchInvariantProblem) {
  Problem problem = product(12);
  problem.options.batch_invariant = true;
  add(entry_for(problem, "fast"));
  EXPECT_EQ(config_by(table(), problem), "default");
}

TEST_F(TuningFile, AStaleOrForeignEntryIsAMissWithOneWarning) {
  const std::vector<std::pair<std::function<void(Entry&)>, const char*>> changes = {
      {[](Entry& e) { e.origin.card = "NVIDIA A100"; }, "made on NVIDIA A100"},
      {[](Entry& e) { e.origin.library = "0.0.1"; }, "matmill 0.0.1"},
      {[](Entry& e) { e.origin.kernels = "0"; }, "other kernels"},
      {[](Entry& e) { e.origin.cublaslt = "12.0.0"; }, "cuBLASLt 12.0.0"},
      {[](Entry& e) { e.config = "gone"; }, "not offered"}};
  for (const auto& [change, words] : changes) {
    write_file_atomically(path, "");
    warnings.clear();
    for (const int64_t m : {1, 2}) {
      Entry entry = entry_for(product(m), "fast");
      change(entry);
      add(entry);
    }
    const Table loaded = table();
    for (const int64_t m : {1, 2, 1}) EXPECT_EQ(config_by(loaded, product(m)), "default");
    EXPECT_THAT(warnings, testing::ElementsAre(HasSubstr(words)));
  }
}

TEST_F(TuningFile, EntriesOfOtherCardsLiveBesideOurs) {
  Entry foreign = entry_for(product(1), "theirs");
  foreign.origin.card = "NVIDIA A100";
  for (const Entry& entry : {entry_for(product(1), "replaced"), entry_for(product(1), "fast"), foreign}) add(entry);
  EXPECT_EQ(contents().entries.size(), 2);
  EXPECT_EQ(config_by(table(), product(1)), "fast");
  EXPECT_THAT(warnings, testing::IsEmpty());
}

TEST_F(TuningFile, DamagedLinesCostOnlyThemselves) {
  add(entry_for(product(1), "fast"));
  const std::string good = read_text(path);
  std::string newer = good;
  newer.replace(newer.find(":1,"), 3, ":2,");
  std::string mistyped = good;
  mistyped.replace(mistyped.find("true"), 4, "\"yes\"");
  write_file_atomically(path, "\xEF\xBB\xBF" + good + "\r\n" + good.substr(0, 50) + "\r\n" + newer + mistyped + "[]");
  add(entry_for(product(2), "fast"));
  const Table loaded = table();
  EXPECT_EQ(config_by(loaded, product(1)), "fast");
  EXPECT_EQ(config_by(loaded, product(2)), "fast");
  EXPECT_THAT(warnings, testing::ElementsAre(HasSubstr("line 2 is ignored, like 3 more")));
  EXPECT_THAT(contents().bad_lines.at(1).reason, HasSubstr("version 2"));
}

TEST_F(TuningFile, SomeOtherFileIsLeftAlone) {
  add(entry_for(product(1), "fast"));
  const std::string quoting = "An entry:\n\n    " + read_text(path);
  for (const std::string& other : {"notes\n"s, quoting, "def f(m):\n    return m[\"matmill_tuning\"]\n"s,
                                   R"({"matmill_tuning": "h100.jsonl", "ranks": 8})"s}) {
    write_file_atomically(path, other);
    EXPECT_THROW(add(entry_for(product(1), "fast")), Error);
    EXPECT_THROW(record_problems(path), Error);
    EXPECT_EQ(read_text(path), other);
  }
}

TEST_F(TuningFile, ARecordingOutlivesWorkersThatEndWithoutNotice) {
  const auto calls_at = [&](int64_t m) {
    int64_t calls = 0;
    for (const Recorded& recorded : contents().problems) calls += recorded.problem.m == m ? recorded.calls : 0;
    return calls;
  };
  record_problems(path);
  for (int i = 0; i < 3; ++i) matmul(product(1));
  const pid_t brief = fork();
  if (brief == 0) {
    matmul(product(2));
    _exit(0);
  }
  const pid_t idle = fork();
  if (idle == 0) {
    for (int i = 0; i < 5; ++i) matmul(product(3));
    while (true) pause();
  }
  for (int i = 0; i < 3000 && calls_at(3) < 5; ++i) std::this_thread::sleep_for(std::chrono::milliseconds(10));
  kill(idle, SIGTERM);
  for (const pid_t worker : {brief, idle}) waitpid(worker, nullptr, 0);
  record_problems("");
  EXPECT_THAT((std::array{calls_at(1), calls_at(2), calls_at(3)}), testing::ElementsAre(3, 1, 5));
}

TEST_F(TuningFile, EightWritersLoseNothing) {
  constexpr int kEach = 10;
  std::vector<pid_t> writers;
  for (int writer = 0; writer < 8; ++writer) {
    writers.push_back(fork());
    if (writers.back() != 0) continue;
    for (int i = 1; i <= kEach; ++i) {
      merge_into(path, std::array{entry_for(product(1, writer * kEach + i), "fast")},
                 std::array{Recorded{signature_of(product(1))}});
    }
    _exit(0);
  }
  for (const pid_t writer : writers) waitpid(writer, nullptr, 0);
  EXPECT_EQ(contents().entries.size(), 8 * kEach);
  EXPECT_EQ(contents().problems.at(0).calls, 8 * kEach);
  EXPECT_THAT(folder.list(), testing::ElementsAre("tuning.jsonl"));
}

TEST_F(TuningFile, TheApiFollowsItUntilToldToStop) {
  const Explanation untuned = explain(product(4));
  add(entry_for(product(4), untuned.config));
  use_tuning(path);
  EXPECT_EQ(explain(product(4)).reason, "tuned in " + path);
  EXPECT_THAT(explain(product(5)).reason, HasSubstr("no entry"));
  for (const int64_t m : {3, 4, 5}) matmul(product(m));
  EXPECT_EQ(tuning_hits().calls, 3);
  EXPECT_EQ(tuning_hits().hits, 2);
  EXPECT_EQ(matmill_use_tuning((folder / "missing").c_str()), MATMILL_INVALID_ARGUMENT);
  EXPECT_EQ(explain(product(4)).reason, "tuned in " + path);
  EXPECT_EQ(matmill_use_tuning(nullptr), MATMILL_OK);
  EXPECT_EQ(explain(product(4)).reason, untuned.reason);
  EXPECT_FALSE(may_be_in_use);
}

TEST_F(TuningFile, RecordingCountsCallsButNotQuestions) {
  for (int run = 0; run < 2; ++run) {
    ASSERT_EQ(matmill_record_problems(path.c_str()), MATMILL_OK);
    for (const int64_t m : {3, 3, 3, 7, 0}) matmul(product(m));
    workspace_bytes(product(9));
    record_problems("");
    matmul(product(3));
  }
  const std::vector<Recorded> problems = contents().problems;
  ASSERT_EQ(problems.size(), 2);
  EXPECT_EQ(problems[0].problem, signature_of(product(3)));
  EXPECT_EQ(problems[0].calls, 6);
  EXPECT_EQ(problems[1].calls, 2);
}

TEST_F(TuningFile, AFullDiskOrAKillLeavesItAsItWas) {
  add(entry_for(product(1), "fast"));
  const std::string before = read_text(path);
  const auto add_another = [&] { add(entry_for(product(2), "fast")); };
  EXPECT_THAT([&] { with_room_for(before.size(), add_another); },
              testing::ThrowsMessage<Error>(HasSubstr("cannot write " + path)));
  EXPECT_TRUE(is_killed_writing(before.size(), add_another));
  EXPECT_EQ(read_text(path), before);
  add_another();  // the dead writer holds no lock
  EXPECT_EQ(contents().entries.size(), 2);
}

TEST_F(TuningFile, ARecordingOnAFullDiskSaysSoAndKeepsItsEarlierCounts) {
  record_problems(path);
  matmul(product(3));
  const std::string before = read_text(path);
  const auto call_and_stop = [] {
    matmul(product(4));
    return matmill_record_problems(nullptr);
  };
  EXPECT_EQ(with_room_for(before.size() + 10, call_and_stop), MATMILL_UNAVAILABLE);
  EXPECT_EQ(read_text(path), before);
}

TEST_F(TuningFile, AnEndlessFileAndADeepLineAreRefused) {
  EXPECT_THAT([] { use_tuning("/dev/zero"); }, testing::ThrowsMessage<Error>(HasSubstr("larger than 100 MB")));
  const std::string deep = std::string(500000, '[') + std::string(500000, ']');
  EXPECT_EQ(parse(R"({"a":)" + deep + R"(,"b":1})").bad_lines.size(), 1);
}

TEST_F(TuningFile, ThreadsCallWhileItAndTheRecordingChange) {
  constexpr int kThreads = 4;
  constexpr int kCalls = 1000;
  const std::array recordings = {folder / "a.jsonl", folder / "b.jsonl"};
  add(entry_for(product(1), "gone"));
  add(entry_for(product(2), explain(product(2)).config));
  record_problems(recordings[0]);
  std::atomic<int> running = kThreads;
  std::vector<std::jthread> threads(kThreads);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      const std::vector<float> ones(64 * 16, 1);
      for (int call = 0; call < kCalls; ++call) {
        Problem problem = product(1 + call % 64);
        std::vector<float> out(problem.out.rows * problem.out.cols);
        problem.x.values.data = problem.w.values.data = const_cast<float*>(ones.data());
        problem.out.values.data = out.data();
        matmul(problem);
        EXPECT_EQ(out.back(), 16);
        EXPECT_EQ(explain(problem).backend, Backend::cpu);
      }
      --running;
    });
  }
  for (int turn = 1; turn < 3 || running > 0; ++turn) {
    use_tuning(turn % 3 == 0 ? "" : path);
    record_problems(recordings[turn % 2]);
  }
  threads.clear();
  record_problems("");
  int64_t calls = 0;
  for (const std::string& recording : recordings) {
    for (const Recorded& recorded : parse(read_text(recording)).problems) calls += recorded.calls;
  }
  EXPECT_EQ(calls, kThreads * kCalls);
}

}  // namespace
}  // namespace matmill::tuning
