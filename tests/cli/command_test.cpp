// The command as a user meets it.
#include "cli/command.hpp"

#include <gmock/gmock.h>

#include <nlohmann/json.hpp>

#include "cli/machine.hpp"
#include "cli/parse.hpp"
#include "cli/sweep_summary.hpp"
#include "cli/table.hpp"
#include "core/file.hpp"
#include "measure/cases/routing_file.hpp"
#include "measure/cases/suites.hpp"
#include "support/command.hpp"
#include "support/gpu.hpp"
#include "support/scratch_folder.hpp"

namespace matmill::cli {
namespace {

using nlohmann::json;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

json bench(const std::string& flags, Exit expected = Exit::fine) {
  const ScratchFolder folder;
  const Outcome outcome = command("bench " + flags + " --json " + folder / "r.json");
  EXPECT_EQ(outcome.status, expected) << flags << '\n' << outcome.out << outcome.err;
  return json::parse(read_whole_file(folder / "r.json").value_or("{}"));
}

json cpu_rows(const std::string& flags, Exit expected = Exit::fine) {
  return bench(flags + " --device cpu" + kBriefly, expected)["results"];
}

TEST(Parsing, ShapesInAnyUsualSpelling) {
  for (const char* word : {"16x8192x1024", "16X8192X1024", "16 x 8192 x 1024", "16\u00D78192\u00D71024"}) {
    EXPECT_THAT(parse_shape(word, "MxNxK"), ElementsAre(16, 8192, 1024));
  }
  for (const char* word : {"", "1x2", "1x2x3x4", "1x2x", "0x2x3", "-1x2x3", "1.5x2x3", "1x2x99999999999999999999"}) {
    EXPECT_THROW(parse_shape(word, "MxNxK"), Error) << word;
  }
}

TEST(Parsing, FormatsByTheirOwnNamesAndPyTorchs) {
  for (const Format format : measure::all_formats()) EXPECT_EQ(parse_format(name(format)), format);
  EXPECT_EQ(parse_format("FP8_Block"), Format::fp8_block);
  EXPECT_EQ(parse_format("torch.bfloat16"), Format::bf16);
  EXPECT_EQ(parse_format("half"), Format::fp16);
  EXPECT_EQ(parse_format("float32"), Format::fp32);
  EXPECT_EQ(parse_format("float8_e4m3fn"), Format::fp8_tensor);
}

TEST(RoutingFile, ReadsAsPeopleSaveIt) {
  const ScratchFolder folder;
  for (const char* contents :
       {"3\n0\n12\n", "\xEF\xBB\xBF\x33\r\n\r\n 0\r\n12", "3, 0,\t12", "[3, 0, 12]\n", "# rows\n3 # hot\n0\n12\n#",
        "3.000000e+00\r0.0\r1.2E+01\r", "\"3\";\"0\";\"12\";\r\n;;;\r\n", "[\n 3,\n 0,\n 12\n]"}) {
    write_file_atomically(folder / "rows", contents);
    EXPECT_THAT(measure::read_routing_file(folder / "rows"), ElementsAre(3, 0, 12)) << contents;
  }
}

TEST(RoutingFile, ABadOneIsRefusedWithItsLine) {
  const ScratchFolder folder;
  const std::string flags = "bench --device cpu --grouped 64x64 --routing ";
  const auto expect = [&](const std::string& contents, const char* words) {
    write_file_atomically(folder / "rows", contents);
    expect_refusal(flags + folder / "rows", Exit::bad_usage, words);
  };
  expect("1\r\n\r\n-2\r\n", "line 3: '-2' is not a count");
  expect("1.5", "line 1: '1.5'");
  expect("3\r1,024\r5", "line 2: '024'");
  expect("3\n2.000\n5", "thousands separator");
  expect("3\n1,500\n5", "line 2: '1' and '500' may be one count or two");
  expect("3\n#N/A\n5", "line 2: #N/A is a spreadsheet's error");
  expect(std::string("3\0\n\0", 4), "not UTF-8 text");
  expect("3\n\"\"\n5", "line 2: a cell is empty");
  expect("3,,5", "a cell is empty");
  expect("1,14\n2,16\n3,6", "first column");
  expect("99999999999", "line 1");
  expect("2147483647 5", "at most 2147483647");
  expect("\n\n", "holds 0 counts");
  expect("0 0", "nothing to multiply");
  expect(std::string("\xFF\xFE\x31\0", 4), "UTF-16");
  expect(std::string("3\n4\n5\0", 6), "line 3: '5' is not a count of rows; write");
  expect(std::string((1 << 20) + 1, ' '), "larger than 1 MiB");
  expect_refusal(flags + folder / "absent", Exit::bad_usage, "No such file");
  expect_refusal(flags + folder.path(), Exit::bad_usage, "Is a directory");
}

TEST(Command, BadUsageIsOneLineAndStatusTwo) {
  const auto expect = [](const char* line, const char* words) { expect_refusal(line, Exit::bad_usage, words); };
  expect("", "name a command");
  expect("bnech", "did you mean bench?");
  expect("bench --shape 16x16", "bad shape '16x16'; write MxNxK");
  expect("bench --format fp8-blok", "did you mean fp8-block?");
  expect("bench --dtype bf61", "did you mean bf16?");
  expect("bench --suite decod", "did you mean decode?");
  expect("bench --backend cublas", "did you mean cublaslt?");
  expect("bench --device gpu", "write cpu, cuda or cuda:N");
  expect("bench --device cpu --backend hopper", "does not run on the CPU");
  expect("bench --windows 0", "--windows is '0'; give a whole number from 1");
  expect("bench --rest-ms nan", "--rest-ms is 'nan'");
  expect("bench --experts 8", "--grouped NxK");
  expect("bench --grouped 8x8 --routing zipff", "did you mean zipf?");
  expect("bench --frobnicate", "see matmill bench --help");
  expect("bench --json /no/such/folder/r.json", "its folder is missing");
  expect("bench --device cpu --shape 1x1x1 --config absent", "no candidate matches");
  expect("bench --suite moe-layer --format mxfp4", "no case in the formats named");
  expect("check --kind odd-width", "did you mean odd-widths?");
}

TEST(Command, AMissingDeviceIsStatusThree) {
  expect_refusal("bench --device cuda:99", Exit::machine_lacks, "matmill: ");
  expect_refusal("check --device cuda:99", Exit::machine_lacks, "matmill: ");
}

TEST(Command, AProblemTooLargeIsARowAndTheRestGoOn) {
  const std::string shapes = "--shape 2000000000x2000000000x2000000000,2x8x8";
  const json rows = cpu_rows(shapes, Exit::machine_lacks);
  EXPECT_EQ(rows.at(0)["status"], "unsupported");
  EXPECT_THAT(rows.at(0)["reason"].get<std::string>(), HasSubstr("GiB is free"));
  EXPECT_EQ(rows.at(1)["status"], "ok");
  expect_refusal("check --device cpu " + shapes, Exit::machine_lacks, "use a smaller shape");
}

TEST(Command, HelpVersionAndInfo) {
  EXPECT_THAT(command("bench --help").out, HasSubstr("--all-candidates"));
  EXPECT_THAT(command("--version").out, HasSubstr("matmill "));
  const Outcome info = command("info");
  EXPECT_EQ(info.status, Exit::fine);
  for (const char* title : {"driver", "NVRTC", "cuBLASLt", "kernel cache"}) EXPECT_THAT(info.out, HasSubstr(title));
}

TEST(Bench, WritesTheFixedSchema) {
  json file = bench("--device cpu --shape 3x40x64 --dtype float16 --warmup 2 --iterations 5 --rest-ms 0");
  EXPECT_EQ(file["schema"], 1);
  EXPECT_EQ(file["device"]["name"], "CPU");
  EXPECT_EQ(file["method"]["windows"], 9);
  EXPECT_EQ(file["method"]["iterations"], 5);
  const json row = file["results"].at(0);
  const json fixed = json::parse(R"({"suite": "shape", "format": "fp16", "m": 3, "n": 40, "k": 64, "groups": 1,
                                     "backend": "cpu", "chosen": true, "mode": "default", "status": "ok"})");
  for (const auto& field : fixed.items()) EXPECT_EQ(row.at(field.key()), field.value());
  for (const char* key : {"label", "config", "ci95_us", "gbps", "roofline_us"}) EXPECT_TRUE(row.contains(key)) << key;
  EXPECT_NEAR(row["tflops"].get<double>() * row["time_us"].get<double>() * 1e6, 2 * 3 * 40 * 64, 1e-6);
  EXPECT_THAT(row["error"].get<double>(), testing::AllOf(testing::Gt(1e-5), testing::Lt(1e-3)));
}

TEST(Bench, WritesCsvWithQuotedLabels) {
  const ScratchFolder folder;
  EXPECT_EQ(command("bench --device cpu --hidden 32 --format bf16 --csv " + folder / "r.csv" + kBriefly).status,
            Exit::fine);
  const std::string file = read_whole_file(folder / "r.csv").value_or("");
  EXPECT_THAT(file, testing::StartsWith("suite,label,format,m,n,k,groups,"));
  EXPECT_THAT(file, HasSubstr("\ntflops,\"batch 1, sequence 64, hidden 32\",bf16,64,32,32,1,"));
  EXPECT_THAT(folder.list(), ElementsAre("r.csv"));
}

TEST(Bench, SaysThatItRunsOnTheCpuAndShowsProgressOnlyOnATerminal) {
  const std::string line = std::string("bench --device cpu --shape 2x8x8") + kBriefly;
  EXPECT_THAT(command(line).out, HasSubstr("CPU back end, with small shapes"));
  EXPECT_THAT(command(line).out, HasSubstr("2x8x8"));
  EXPECT_THAT(command(line + " --quiet").out, Not(HasSubstr("2x8x8")));
  EXPECT_EQ(command(line).err, "");
  EXPECT_THAT(command(line, true).err, HasSubstr("] 0/1 bf16 2x8x8"));
}

TEST(Bench, EverySuiteRunsOnTheCpu) {
  for (const std::string_view suite : measure::suite_names()) {
    const json rows = cpu_rows("--format fp8-block --suite " + std::string(suite));
    EXPECT_FALSE(rows.empty()) << suite;
    for (const json& row : rows) EXPECT_EQ(row["status"], "ok") << row;
  }
}

TEST(Bench, TakesAnEpilogueAndALimitOnSms) {
  const json row = cpu_rows("--shape 5x64x100 --epilogue Bias,gelu_tanh,accumulate --max-sms 3").at(0);
  EXPECT_EQ(row["mode"], "bias+gelu-tanh+accumulate+max-sms=3");
  EXPECT_EQ(cpu_rows("--grouped 64x32 --rows 2 --epilogue swiglu,fp8-group").at(0)["mode"], "swiglu+out=fp8-group");
  EXPECT_EQ(command("check --device cpu --kind odd-widths,moving-workspace --format bf16 --epilogue swiglu,accumulate")
                .status,
            Exit::fine);
  expect_refusal("bench --epilogue swiglo", Exit::bad_usage, "did you mean swiglu?");
  expect_refusal("bench --epilogue gelu,swiglu", Exit::bad_usage, "choose one activation");
  expect_refusal("bench --epilogue accumulate,fp8-group", Exit::bad_usage, "only a plain output");
  expect_refusal("bench --shape 1x7x8 --epilogue swiglu", Exit::bad_usage, "N is 7");
  expect_refusal("check --max-sms 1.5", Exit::bad_usage, "whole number");
}

TEST(Bench, SummarisesTheSweep) {
  std::vector<report::ResultRow> rows;
  const auto add = [&](const char* format, int64_t m, int64_t n, double our_us, double baseline_us) {
    for (const bool baseline : {true, false}) {
      report::ResultRow& row = rows.emplace_back();
      row.suite = "sweep", row.format = format, row.m = m, row.n = n, row.k = 8;
      row.baseline = baseline, row.chosen = !baseline;
      row.time_us = baseline ? baseline_us : our_us;
      row.baseline_name = "cuBLASLt bf16";
      row.speedup = baseline_us / (baseline ? baseline_us : our_us);
    }
  };
  EXPECT_THAT(sweep_summary(rows), testing::IsEmpty());
  add("bf16", 1, 64, 12, 12);
  add("bf16", 256, 64, 10, 40);
  add("bf16", 257, 64, 50, 45);
  add("bf16", 999, 32, 1, 1);
  add("int4", 1, 64, 4, 20);
  const std::vector<std::string> lines = sweep_summary(rows);
  ASSERT_EQ(lines.size(), 5);
  EXPECT_THAT(lines[3],
              testing::MatchesRegex(" +bf16 +2.000x cuBLASLt bf16 +0.900x at 257x64x8 +1.200 at 1x64x8 over m = 256"));
  EXPECT_THAT(lines[4], testing::MatchesRegex(" +int4 +5.000x cuBLASLt bf16 +5.000x at 1x64x8 +-"));
}

TEST(Bench, TflopsTakesItsSizesAndRunsEveryFormat) {
  const json rows = cpu_rows("--suite tflops --batch 2 --sequence 5 --hidden 64");
  ASSERT_EQ(rows.size(), measure::all_formats().size());
  EXPECT_EQ(rows[0]["m"], 10);
  EXPECT_EQ(rows[0]["k"], 64);
}

TEST(Bench, QuantizeReportsTheKnownErrors) {
  std::map<std::string, double> mse;
  for (const json& row : cpu_rows("--suite quantize")) mse[row["format"]] = row["mse"].get<double>() * 1000;
  EXPECT_NEAR(mse["nvfp4"], 9.08, 0.1);
  EXPECT_NEAR(mse["nvfp4-4over6"], 7.56, 0.1);
  EXPECT_NEAR(mse["mxfp4"], 13.3, 0.2);
  EXPECT_NEAR(mse["mxfp8"], 0.70, 0.02);
  EXPECT_LT(mse["nvfp4-search"], 0.88 * mse["nvfp4-4over6"]);
}

TEST(Bench, TakesTheUsersExpertsAndRouting) {
  const json uniform = cpu_rows("--grouped 32x64 --experts 5 --rows 3 --grouping masked").at(0);
  EXPECT_EQ(uniform["m"], 15);
  EXPECT_EQ(uniform["groups"], 5);
  const ScratchFolder folder;
  write_file_atomically(folder / "rows.txt", "4\n0\n7\n");
  EXPECT_EQ(cpu_rows("--grouped 32x64 --routing " + folder / "rows.txt").at(0)["m"], 11);
  EXPECT_NE(cpu_rows("--grouped 8x8 --routing random --seed 1").at(0)["m"],
            cpu_rows("--grouped 8x8 --routing random --seed 2").at(0)["m"]);
}

TEST(Bench, OtherModesAreNamedAndConstantWeightsStandBesideTheDefault) {
  const json rows = cpu_rows("--shape 2x8x8 --constant-weights");
  EXPECT_EQ(rows.at(0)["mode"], "default");
  EXPECT_EQ(rows.at(1)["mode"], "constant-weights");
  EXPECT_EQ(cpu_rows("--shape 2x8x8 --eager --batch-invariant").at(0)["mode"], "eager+batch-invariant");
}

TEST(Bench, FlagsGiveABatchGroupsOfScalesAndAQuantizingCall) {
  const json rows = cpu_rows("--shape 2x8x128 --batch 3 --format fp8-row,bf16 --quantize-x");
  ASSERT_EQ(rows.size(), 2);
  EXPECT_EQ(rows[0]["m"], 6);
  EXPECT_EQ(rows[0]["mode"], "quantize-x");
  EXPECT_EQ(rows[1]["mode"], "default");
  EXPECT_THAT(command("check --device cpu --verbose --shape 2x8x128 --format int4 --group-size 32 --asymmetric").out,
              HasSubstr("group=32 asymmetric"));
  expect_refusal("bench --group-size 48", Exit::bad_usage, "--group-size is 48");
}

TEST(Bench, TheHeadlineComparesChosenRowsWithCublasLt) {
  std::vector<report::ResultRow> rows(3);
  for (double speedup = 1; report::ResultRow & row : rows) {
    row.suite = "decode";
    row.format = "bf16";
    row.chosen = speedup < 10;
    row.speedup = std::exchange(speedup, speedup * 4);
    row.baseline_name = "cuBLASLt bf16";
    row.time_us = 10;
    row.roofline_us = 9;
  }
  EXPECT_THAT(headline(rows).back(),
              HasSubstr("2.00x cuBLASLt bf16       (1.00x to 4.00x in 2 cases), 90% of the roofline"));
}

TEST(Check, PassesItsHardCasesOnTheCpu) {
  const Outcome outcome = command("check --device cpu");
  EXPECT_EQ(outcome.status, Exit::fine) << outcome.out << outcome.err;
  EXPECT_THAT(outcome.out, HasSubstr("padded-routing"));
  EXPECT_THAT(outcome.out, HasSubstr("random                 100 cases"));
}

TEST(Check, TakesKindsSuitesAndSeeds) {
  const Outcome kind = command("check --device cpu --kind atomics --format int4 --defaults-only");
  EXPECT_THAT(kind.out, HasSubstr("cpu       1 runs, 0 failed"));
  EXPECT_THAT(command("check --device cpu --suite fp4 --format mxfp4").out,
              HasSubstr("fp4                      3 cases"));
  const std::string random = "check --device cpu --verbose --random 2 --seed ";
  EXPECT_EQ(command(random + "7").out, command(random + "7").out);
  EXPECT_NE(command(random + "7").out, command(random + "8").out);
}

TEST(GpuBench, TimesTheChoiceBesideCublasLt) {
  MATMILL_SKIP_WITHOUT_GPU();
  const json rows = bench("--shape 16x4096x4096 --grouped 512x1024 --format bf16 --windows 3 --rest-ms 0")["results"];
  int chosen = 0;
  int baselines = 0;
  for (const json& row : rows) {
    if (row["status"] != "ok") continue;
    chosen += row["chosen"].get<bool>() ? 1 : 0;
    baselines += row["baseline"].get<bool>() ? 1 : 0;
    EXPECT_GT(row["roofline_us"].get<double>(), 0) << row;
    EXPECT_GT(row["speedup"].get<double>(), 0) << row;
  }
  EXPECT_EQ(chosen, 2) << rows;
  EXPECT_EQ(baselines, 1) << rows;
}

TEST(GpuBench, SustainedRowsReportPower) {
  MATMILL_SKIP_WITHOUT_GPU();
  if (nvml_fact().starts_with("missing")) GTEST_SKIP() << nvml_fact();
  const json row = bench("--shape 2048x2048x2048 --backend cublaslt --sustained --windows 2")["results"].at(0);
  EXPECT_EQ(row["mode"], "sustained");
  for (const char* key : {"watts", "clock_mhz", "joules"}) EXPECT_GT(row[key], 0) << row;
}

}  // namespace
}  // namespace matmill::cli
