// Saved results: reading them back, the page, and comparing two runs.
#include <fcntl.h>

#include <filesystem>
#include <fstream>
#include <utility>

#include "core/file.hpp"
#include "core/json.hpp"
#include "core/text_file.hpp"
#include "support/command.hpp"
#include "support/full_disk.hpp"
#include "support/scratch_folder.hpp"

namespace matmill::cli {
namespace {

using testing::HasSubstr;
using testing::Not;

class Reports : public testing::Test {
 protected:
  static report::Report timed(double us, double ci95_us) {
    report::Report report;
    report.device["name"] = "H100";
    for (const int m : {1, 16}) {
      report::ResultRow& row = report.results.emplace_back();
      row.m = row.n = row.k = m;
      row.chosen = true;
      row.time_us = m == 1 ? us : 10;
      row.ci95_us = m == 1 ? ci95_us : 0.05;
    }
    return report;
  }

  std::string saved(const std::string& name, const report::Report& report) {
    write_file_atomically(folder / name, to_json(report));
    return folder / name;
  }

  Outcome compare(const report::Report& after, const std::string& flags = " --fail-over 3%") {
    return command("compare " + saved("a.json", timed(100, 1)) + " " + saved("b.json", after) + flags);
  }

  const std::string bench = std::string("bench --device cpu --shape 2x8x8,3x8x8") + kBriefly;
  ScratchFolder folder;
};

TEST_F(Reports, SavedResultsGiveTheSameFiles) {
  const auto outputs = [&](const std::string& name) {
    return " --html " + folder / name + ".html --csv " + folder / name;
  };
  ASSERT_EQ(command(std::string("bench --device cpu --shape 2x8x8 --grouped 8x8 --experts 2") + kBriefly +
                    outputs("a") + " --json " + folder / "r.json")
                .status,
            Exit::fine);
  ASSERT_EQ(command("report " + folder / "r.json" + outputs("b")).status, Exit::fine);
  EXPECT_EQ(read_whole_file(folder / "a.html").value(), read_whole_file(folder / "b.html").value());
  EXPECT_EQ(read_whole_file(folder / "a").value(), read_whole_file(folder / "b").value());
  expect_refusal("report " + folder / "r.json --html " + folder / "./r.json", Exit::bad_usage, "is also an input");
  expect_refusal("report " + folder / "a --html " + folder / "c", Exit::bad_usage, "not valid JSON");
}

TEST_F(Reports, LabelsStayText) {
  report::Report report = timed(1, 0);
  report.results[0].label = "</script><!--<b>";
  report.results[1].label = "=1+2";
  EXPECT_THAT(to_html(report), Not(HasSubstr("<b>")));
  EXPECT_THAT(to_html(report), HasSubstr("\\u003c/script>\\u003c!--"));
  EXPECT_THAT(to_csv(report), HasSubstr(",'=1+2,"));
}

TEST_F(Reports, TheGateAllowsForNoise) {
  EXPECT_EQ(compare(timed(104.9, 1)).status, Exit::fine);
  EXPECT_EQ(compare(timed(105.1, 1)).status, Exit::wrong_result);
  EXPECT_THAT(compare(timed(101.5, 1), "").out, HasSubstr("0 slower, 0 faster, 2 within noise"));
  EXPECT_THAT(compare(timed(50, 1)).out, HasSubstr("-50.0%"));
  EXPECT_EQ(compare(timed(200, 1), "").status, Exit::fine);
  EXPECT_EQ(compare(timed(100, 1), " --fail-over 0.03").status, Exit::bad_usage);
}

TEST_F(Reports, TheGateFailsWhatIsTooNoisyToJudge) {
  for (const double us : {100, 200}) {
    const Outcome outcome = compare(timed(us, 120));
    EXPECT_EQ(outcome.status, Exit::wrong_result);
    EXPECT_THAT(outcome.err, HasSubstr("1 too noisy to judge"));
  }
  EXPECT_THAT(compare(timed(200, 120), "").out, HasSubstr("\nnoisy "));
  EXPECT_EQ(compare(timed(50, 20)).status, Exit::fine);
}

TEST_F(Reports, AComparisonLeadsWithWhatChangedInEveryForm) {
  report::Report after = timed(100, 1);
  after.results[1].time_us = 20;
  after.results[1].backend = "a|<b>";
  const Outcome outcome = compare(after, " --json " + folder / "c.json --markdown " + folder / "c.md");
  EXPECT_THAT(outcome.out, testing::ContainsRegex("^1 slower, 0 faster.*\nslower [^\n]*16x16x16.*\nsame "));
  const std::vector<Json> cases = Json::read(folder / "c.json")["cases"].items();
  ASSERT_EQ(cases.size(), 2);
  EXPECT_EQ(cases[0]["verdict"].string(), "slower");
  EXPECT_EQ(cases[0]["change"].number(), 1);
  EXPECT_THAT(read_whole_file(folder / "c.md").value(),
              testing::AllOf(HasSubstr("| slower | 10.00 | 20.00 | +100.0% |"), HasSubstr(R"(a\|\<b\>)")));
  EXPECT_THAT(compare(after, " --json " + folder / "b.json").err, HasSubstr("is also an input"));
}

TEST_F(Reports, TheGateFailsOnLostAndWrongCases) {
  report::Report after = timed(100, 1);
  report::ResultRow wrong = after.results[0];
  wrong.chosen = false;
  wrong.status = report::Status::wrong;
  wrong.time_us.reset();
  after.results.push_back(wrong);
  EXPECT_THAT(compare(after).err, HasSubstr("0 lost, 1 wrong"));
  EXPECT_EQ(compare(after, "").status, Exit::wrong_result);
  after.results.resize(1);
  EXPECT_THAT(compare(after).err, HasSubstr("1 lost, 0 wrong"));
  after.results[0].format = "int4";
  EXPECT_THAT(compare(after).err, HasSubstr("no case in common"));
}

TEST_F(Reports, AnotherCardGetsAWarning) {
  report::Report after = timed(100, 1);
  EXPECT_EQ(compare(after).err, "");
  after.device["name"] = "H200";
  EXPECT_THAT(compare(after).err, HasSubstr("the cards differ: H100 and H200"));
}

TEST_F(Reports, NoOutputReplacesAnInputOrAnotherOutput) {
  write_file_atomically(folder / "rows", "1 2");
  expect_refusal(bench + " --grouped 8x8 --routing " + folder / "rows --csv " + folder / "./rows", Exit::bad_usage,
                 "is also an input");
  expect_refusal(bench + " --tuning " + folder / "rows --json " + folder / "rows", Exit::bad_usage, "is also an input");
  expect_refusal(bench + " --json " + folder / "new --csv " + folder / "./new", Exit::bad_usage, "its own file");
  std::filesystem::create_symlink("new", folder / "link");
  expect_refusal(bench + " --json " + folder / "new --csv " + folder / "link", Exit::bad_usage, "its own file");
  EXPECT_EQ(read_whole_file(folder / "rows"), "1 2");
}

TEST_F(Reports, AFileThatCannotBeWrittenCostsNeitherTheOthersNorTheResults) {
  const Outcome outcome = command(bench + " --json /dev/full --csv " + folder / "r.csv");
  EXPECT_EQ(outcome.status, Exit::machine_lacks);
  EXPECT_THAT(outcome.err, HasSubstr("cannot write /dev/full: No space left"));
  EXPECT_THAT(read_whole_file(folder / "r.csv").value(), HasSubstr("shape,,bf16,3,8,8"));
  const std::size_t start = outcome.err.find('/');
  const std::string rescued = outcome.err.substr(start, outcome.err.find(',') - start);
  EXPECT_EQ(report::read_report(rescued).results.size(), 2);
  EXPECT_EQ(std::filesystem::status(rescued).permissions(), std::filesystem::perms{0600});
  std::remove(rescued.c_str());
}

TEST_F(Reports, AFullDiskOrAKillLeavesTheOldFile) {
  for (const std::string flag : {" --json ", " --csv ", " --html "}) {
    const ScratchFolder disk;
    write_file_atomically(disk / "r", "old");
    const auto run = [&] { return command(bench + flag + disk / "r"); };
    const Outcome outcome = with_room_for(100, run);
    EXPECT_EQ(outcome.status, Exit::machine_lacks);
    EXPECT_EQ(Json::parse(outcome.out.substr(outcome.out.find('{')), "the output")["results"].items().size(), 2);
    EXPECT_THAT(disk.list(), testing::ElementsAre("r"));
    EXPECT_TRUE(is_killed_writing(100, run));
    EXPECT_EQ(read_whole_file(disk / "r"), "old");
  }
}

TEST_F(Reports, StandardOutputOnAFullDiskIsAnError) {
  std::ofstream out("/dev/full");
  std::ostringstream err;
  Console console(out, err, false);
  EXPECT_EQ(run_command({"--version"}, console), Exit::machine_lacks);
  EXPECT_EQ(err.str(), "matmill: cannot write to standard output: No space left on device\n");
}

TEST_F(Reports, OneSentToStandardOutputIsAddedToItsLog) {
  const std::string results = saved("r.json", timed(1, 0));
  write_file_atomically(folder / "log", "earlier\n");
  const auto run_redirected = [&] {
    dup2(open((folder / "log").c_str(), O_WRONLY | O_APPEND), STDOUT_FILENO);
    _exit(static_cast<int>(command("report " + results + " --csv /dev/stdout").status));
  };
  EXPECT_EXIT(run_redirected(), testing::ExitedWithCode(0), "");
  EXPECT_THAT(read_whole_file(folder / "log").value(), testing::StartsWith("earlier\nsuite,label"));
}

/// Raises a signal when the first row of a table is written.
struct SignallingBuffer final : std::stringbuf {
  int signal = 0;
  int sync() override { return str().find("2x8x8") == std::string::npos ? 0 : raise(std::exchange(signal, 0)); }
};

TEST_F(Reports, ASignalEndsTheRunAndKeepsItsRows) {
  for (const int signal : {SIGINT, SIGTERM, SIGHUP, SIGPIPE}) {
    const auto run = [&] {
      std::signal(signal, SIG_DFL);
      SignallingBuffer buffer;
      buffer.signal = signal;
      std::ostream out(&buffer);
      Console console(out, out, false);
      _exit(static_cast<int>(run_command(split(bench + " --json " + folder / "r.json", " "), console)));
    };
    std::remove((folder / "r.json").c_str());
    EXPECT_EXIT(run(), testing::ExitedWithCode(130), "");
    EXPECT_EQ(report::read_report(folder / "r.json").interrupted, "interrupted after 1 of 2 cases");
  }
}

TEST_F(Reports, NoCommentHidesDeepNesting) {
  const std::string deep = std::string(100000, '[') + std::string(100000, ']');
  write_file_atomically(folder / "r.json", std::string("//  \0", 5) + deep);
  expect_refusal("report " + folder / "r.json --csv " + folder / "r.csv", Exit::bad_usage, "64 levels");
}

}  // namespace
}  // namespace matmill::cli
