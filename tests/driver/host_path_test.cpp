// The host's side of GPU work, on the fake driver. No kernel runs here, so nothing is shown about results.
#include <gmock/gmock.h>

#include <cstdlib>
#include <filesystem>
#include <iostream>
#include <set>
#include <thread>

#include "backends/cases.hpp"
#include "core/file.hpp"
#include "core/text.hpp"
#include "dispatch/dispatch.hpp"
#include "driver/fixture.hpp"
#include "matmill/matmill.hpp"
#include "measure/verify/stream.hpp"
#include "runtime/compiler.hpp"
#include "runtime/driver.hpp"
#include "runtime/shared_library.hpp"
#include "support/command.hpp"
#include "support/scratch_folder.hpp"

namespace matmill {
namespace {

using cli::command;
using cli::Exit;
using cli::Outcome;
using measure::dense_case;
using testing::Contains;
using testing::ContainsRegex;
using testing::Each;
using testing::Field;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;

void expect_fine(const std::string& line) {
  const Outcome outcome = command(line);
  EXPECT_EQ(outcome.status, Exit::fine) << line << "\n" << outcome.out << outcome.err;
  EXPECT_THAT(outcome.out, Not(HasSubstr("skipped")));
}

TEST_F(FakeDriver, NoticesBrokenRules) {
  const DeviceScope scope(kCard);
  const Kernel kernel = Kernel::load(kCard, default_kernels(90).front());
  const auto expect_noted = [](const char* rule) { EXPECT_THAT(fake::take_broken_rules(), Contains(HasSubstr(rule))); };
  EXPECT_THROW(kernel.launch({{1, 65536, 1}, 32}, 0, nullptr), Error);
  expect_noted("the grid is below");
  EXPECT_THROW(kernel.launch({{1, 1, 1}, 32, 228 << 10}, 0, nullptr), Error);
  expect_noted("shared memory");
  EXPECT_THROW(kernel.launch({{3, 1, 1}, 32, 0, 2}, 0, nullptr), Error);
  expect_noted("clusters divide");

  const test::Product product(dense_case(Format::bf16, 4, 64, 64), kCard);
  Workspace workspace(kCard);
  for (const Backend backend : {Backend::hopper, Backend::cublaslt}) {
    Problem longer = product.workload.problem();
    longer.options.backend = backend;
    longer.x.rows = longer.out.rows = 5;
    EXPECT_THROW(matmul(longer, workspace.context(workspace_bytes(longer))), Error);
    expect_noted("within one allocation");
  }
  EXPECT_THROW(static_cast<void>(measure::Stream(kCard).capture([] { synchronize(kCard); })), Error);
  expect_noted("not during a capture");
}

TEST_F(FakeDriver, EveryCandidateOfEveryHardCaseLaunchesLegally) { expect_fine("check --device cuda"); }

TEST_F(FakeDriver, EveryCandidateOfRandomCasesLaunchesLegally) {
  expect_fine("check --device cuda --random 5000 --seed 1");
}

TEST_F(FakeDriver, EverySuiteLaunchesLegally) {
  expect_fine(
      "check --device cuda --defaults-only --suite decode,chain,prefill,train,tflops,moe,moe-layer,fp4,quantize");
  expect_fine("check --device cuda --defaults-only --suite moe-train,moe-passes");
  expect_fine(std::string("bench --device cuda --suite quick") + cli::kBriefly);
}

TEST_F(FakeDriver, OlderCardsAndLibrariesGetOnlyWhatTheyHave) {
  const auto check_on = [](const fake::Machine& machine) {
    fake::machine() = machine;
    expect_fine("check --device cuda --kind kernel-families,strided-views --random 100 --defaults-only");
    EXPECT_THAT(fake::take_launches(), Each(Field(&fake::Launch::overlaps_previous, false)));
    return 0;
  };
  expect_in_new_process([&] { return check_on({.compute_capability = 80}); }, 0, "");
  expect_in_new_process([&] { return check_on({.driver_version = 12020, .cublaslt_version = 120205}); }, 0, "");
}

TEST_F(FakeDriver, TheBaselineIsWhatAUserWouldRun) {
  const ScratchFolder folder;
  expect_fine("bench --device cuda --shape 16x256x512 --grouped 256x512 --suite chain --format int4,fp8-block --json " +
              folder / "r" + cli::kBriefly);
  std::set<std::string> baselines;
  for (const report::ResultRow& row : report::read_report(folder / "r").results) {
    if (row.chosen) baselines.insert(text("{} {}: {}", row.suite, row.format, row.baseline_name));
    EXPECT_FALSE(row.baseline && row.format == "int4");
  }
  EXPECT_THAT(baselines, testing::ElementsAre("chain fp8-block: cuBLASLt fp8-block", "chain int4: cuBLASLt bf16",
                                              "grouped fp8-block: roofline", "grouped int4: roofline",
                                              "shape fp8-block: cuBLASLt fp8-block", "shape int4: cuBLASLt bf16"));
}

TEST_F(FakeDriver, HopperKeepsTheScalesThatAnOldCublasLtWouldEmulate) {
  const auto expect_choice = [](std::size_t version, Backend expected) {
    fake::machine().cublaslt_version = version;
    measure::Case spec = dense_case(Format::fp8_block, 4096, 4096, 4096);
    spec.out_type = DType::f32;
    measure::Memory memory(kCard, measure::Memory::Kind::pretend);
    EXPECT_EQ(explain(measure::ProductWorkload(spec, memory).problem()).backend, expected);
    return 0;
  };
  expect_in_new_process([&] { return expect_choice(120804, Backend::hopper); }, 0, "");
  expect_in_new_process([&] { return expect_choice(130100, Backend::cublaslt); }, 0, "");
}

TEST_F(FakeDriver, ADriverForCuda12IsToldOfItsOwnLibraries) {
  const auto ask = [] {
    fake::machine().driver_version = 12080;
    const LibrarySearch search = toolkit_library("NVRTC", "libnvrtc", "MATMILL_NVRTC", "cuda-nvrtc");
    EXPECT_THAT(search.sonames, testing::ElementsAre("libnvrtc.so.12"));
    EXPECT_THAT(search.remedy, HasSubstr("nvidia-cuda-nvrtc-cu12"));
    EXPECT_EQ(command("info").out.find("too old to load") != std::string::npos, CUDA_VERSION >= 13000);
    return 0;
  };
  expect_in_new_process(ask, 0, "");
}

TEST_F(FakeDriver, TheLibrariesOfAnInstalledPyTorchComeFirst) {
  const ScratchFolder environment;
  const std::string torch = environment / "lib/python3.12/site-packages/torch";
  std::filesystem::create_directories(torch);
  setenv("VIRTUAL_ENV", environment.path().c_str(), 1);
  for (const int major : {12, 13}) {
    write_file_atomically(torch + "/version.py", text("debug = False\ncuda: Optional[str] = '{}.0'\n", major));
    EXPECT_EQ(toolkit_library("cuBLASLt", "libcublasLt", "", "cublas").sonames.front(),
              text("libcublasLt.so.{}", major));
  }
  unsetenv("VIRTUAL_ENV");
}

TEST_F(FakeDriver, TheSampleForSanitizersLaunchesEveryFamilyOfKernels) {
  expect_fine("check --device cuda --kind kernel-families --defaults-only");
  std::set<std::string> missed;
  for (const KernelSpec& spec : default_kernels(90)) missed.insert(entry_name(spec));
  EXPECT_THAT(missed, Each(testing::StartsWith("matmill_")));
  for (const std::string& name : launched_kernels()) missed.erase(name);
  // The tests named GpuConversions have these, and scripts/stress-gpu runs them under the sanitizers too.
  EXPECT_THAT(missed, testing::IsSubsetOf({"matmill_CastBothWays", "matmill_ClearUnownedRows",
                                           "matmill_MeasureOwnedAmax", "matmill_UpdateDelayedScale"}));
  for (const KernelSpec& spec : measure::measuring_kernels()) {
    EXPECT_THAT(entry_name(spec), testing::StartsWith("measuring_"));
  }
}

TEST_F(FakeDriver, WarmFailsWhereTheCacheCannotKeepItsKernels) {
  const auto warm = [] {
    const ScratchFolder folder;
    const std::string problems = folder / "untuned.csv";
    write_file_atomically(problems, "GemmTunableOp_BFloat16_TN,tn_256_16_512\n");
    setenv("MATMILL_CACHE_DIR", problems.c_str(), 1);  // no folder can be made below a file
    const Outcome outcome = command("warm --device cuda " + problems);
    std::cerr << outcome.err;
    return static_cast<int>(outcome.status);
  };
  expect_in_new_process(warm, static_cast<int>(Exit::machine_lacks), "kernels could not be kept");
}

TEST_F(FakeDriver, WhatWasCompiledAheadIsNotCompiledAgain) {
  const auto compile_and_run = [] {
    const std::string line =
        "check --kind kernel-families,moving-workspace,layers,layer-passes --random 60 --replays 1";
    const ScratchFolder folder;
    expect_fine(line + " --compile-into " + folder.path());
    const std::vector<std::string> ahead = fake::take_compiled_sources();
    EXPECT_EQ(folder.list().size(), ahead.size());
    EXPECT_THAT(fake::take_launches(), IsEmpty());
    expect_fine(line + " --compile-into " + folder.path());
    EXPECT_THAT(fake::take_compiled_sources(), IsEmpty());
    expect_fine(line);
    const std::vector<std::string> loaded = fake::take_compiled_sources();
    EXPECT_THAT(loaded, Not(IsEmpty()));
    for (const std::string& source : loaded) EXPECT_EQ(std::ranges::count(ahead, source), 1) << source;
    return 0;
  };
  expect_in_new_process(compile_and_run, 0, "");
}

Explanation explained(const measure::Case& spec) {
  measure::Memory memory(kCard, measure::Memory::Kind::pretend);
  return explain(measure::ProductWorkload(spec, memory).problem());
}

TEST_F(FakeDriver, NoLayoutOfAnOperandKeepsAProductOffOurKernels) {
  using measure::Case;
  using test::with;
  const std::array<int32_t, 2> rows = {3, 200};
  std::vector<Case> cases = {dense_case(Format::bf16, 64, 50257, 768)};
  for (const Format format : {Format::bf16, Format::fp8_row, Format::fp8_block, Format::int4}) {
    for (const Case& base : {dense_case(format, 16, 512, 4096), dense_case(format, 4096, 4096, 4096),
                             measure::grouped_case(format, Grouping::offsets, rows, 512, 512)}) {
      cases.push_back(with(base, [](Case& c) { c.k -= 1; }));
      cases.push_back(with(base, [](Case& c) { c.x.offset = 1; }));
      cases.push_back(with(base, [](Case& c) { c.x.transposed = true, c.x.padding = 2; }));
      if (format != Format::int4) cases.push_back(with(base, [](Case& c) { c.w.transposed = true, c.w.offset = 1; }));
    }
  }
  for (const Case& spec : cases) {
    EXPECT_THAT(explained(spec).backend, testing::AnyOf(Backend::hopper, Backend::mma)) << summary(spec);
  }
}

TEST_F(FakeDriver, QuantizingXKeepsTheChoiceAndSparesCublasLtACopy) {
  std::set<Backend> chosen;
  for (const Format format : {Format::fp8_tensor, Format::fp8_row, Format::fp8_block}) {
    for (const int64_t m : {100, 384, 2048, 8192}) {
      measure::Case spec = dense_case(format, m, 4096, 7168);
      const Backend bare = explained(spec).backend;
      chosen.insert(bare);
      spec.quantizes_x = true;
      EXPECT_EQ(explained(spec).backend, bare) << summary(spec);
      spec.options.backend = Backend::cublaslt;
      EXPECT_THAT(explained(spec).config, Not(HasSubstr("x-scales"))) << summary(spec);
    }
  }
  EXPECT_EQ(chosen.size(), 2);
}

TEST_F(FakeDriver, AfterWarmingNoSmallerCallCompiles) {
  const auto warm_and_run = [] {
    const DeviceScope scope(kCard);
    const test::Product product(dense_case(Format::int4, 300, 1024, 1024), kCard);
    Problem problem = product.workload.problem();
    Workspace workspace(kCard);
    fake::take_compiled_sources();
    warm(problem);
    EXPECT_GT(fake::take_compiled_sources().size(), 2);
    for (; problem.x.rows > 0; problem.out.rows = --problem.x.rows) {
      matmul(problem, workspace.context(workspace_bytes(problem)));
    }
    EXPECT_THAT(fake::take_compiled_sources(), IsEmpty());
    return 0;
  };
  expect_in_new_process(warm_and_run, 0, "");
}

TEST_F(FakeDriver, ReplaysAlternateWithASecondStream) {
  expect_fine("check --device cuda --shape 4x64x64 --backend generic --replays 50");
  int after_other_stream = 0;
  const void* previous = nullptr;
  for (const fake::Launch& launch : fake::take_launches()) {
    after_other_stream += launch.kernel == "matmill_GenericMatmul" && previous != nullptr && previous != launch.stream;
    previous = launch.stream;
  }
  EXPECT_EQ(after_other_stream, 50);
}

TEST_F(FakeDriver, AllWorkGoesToTheCallersStreamAndCard) {
  const auto expect_placed = [](const auto& prepared, const auto& call) {
    for (const Backend backend : backends_for(kCard)) {
      auto problem = prepared.workload.problem();
      problem.options.backend = backend;
      if (offer(backend, problem, Breadth::default_only).candidates.empty()) continue;
      const DeviceScope own_card(problem.device);
      const measure::Stream stream(problem.device);
      Workspace workspace(problem.device);
      fake::take_launches();
      std::jthread([&] {  // with no context, then with the other card's
        call(problem, workspace.context(workspace_bytes(problem), stream.handle()));
        const DeviceScope other_card(kCard);
        call(problem, workspace.context(workspace_bytes(problem), stream.handle()));
        CUdevice current = -1;
        check(driver().cuCtxGetDevice(&current), "cuCtxGetDevice");
        EXPECT_EQ(current, kCard.index);
      })
          .join();
      const std::vector<fake::Launch> launches = fake::take_launches();
      EXPECT_THAT(launches, Not(IsEmpty()));
      for (const fake::Launch& launch : launches) {
        EXPECT_TRUE(launch.device == 1 && launch.stream == stream.handle()) << launch.kernel;
      }
    }
  };
  for (const Format format : {Format::fp8_tensor, Format::fp8_block, Format::nvfp4}) {
    expect_placed(test::Product(dense_case(format, 1, 256, 512), Device::cuda(1)),
                  [](const Problem& problem, const Context& context) { matmul(problem, context); });
    if (!measure::has_layers(format)) continue;
    expect_placed(
        test::Layer(measure::layer_case(format, 4, 256, 128, measure::random_routing(9, 2, 4, 1)), Device::cuda(1)),
        [](const MoeProblem& problem, const Context& context) { moe(problem, context); });
  }
}

TEST_F(FakeDriver, TheFirstCallLoadsAllThatItNeedsInsideACapture) {
  const auto capture_first_calls = [] {
    const DeviceScope scope(kCard);
    const test::Product product(dense_case(Format::fp8_block, 1, 256, 512), kCard);
    for (const Backend backend : backends_for(kCard)) {
      Problem problem = product.workload.problem();
      problem.options.backend = backend;
      const measure::Stream stream(kCard);
      Workspace workspace(kCard);
      fake::take_launches();
      const auto replay =
          stream.capture([&] { matmul(problem, workspace.context(workspace_bytes(problem), stream.handle())); });
      EXPECT_THAT(launched_kernels(), IsEmpty());
      replay();
      EXPECT_THAT(launched_kernels(), Not(IsEmpty()));
    }
    return 0;
  };
  expect_in_new_process(capture_first_calls, 0, "");
}

TEST_F(FakeDriver, ThreadsMakeTheirFirstCallsAtOnce) {
  const auto call_on = [](Device card) {
    const test::Product product(dense_case(Format::fp8_block, 1, 256, 512), card);
    Workspace workspace(card);
    for (const Backend backend : backends_for(card)) {
      Problem problem = product.workload.problem();
      problem.options.backend = backend;
      matmul(problem, workspace.context(workspace_bytes(problem)));
    }
  };
  const auto race = [&] {
    std::vector<std::jthread> threads(8);
    for (int i = 0; std::jthread & thread : threads) thread = std::jthread(call_on, Device::cuda(i++ % 2));
    threads.clear();
    const std::vector<std::string> sources = fake::take_compiled_sources();
    EXPECT_EQ(sources.size(), 2 * std::set(sources.begin(), sources.end()).size()) << "once for each card";
    EXPECT_THAT(launched_kernels(), testing::IsSupersetOf({"matmill_Stream", "cublasLtMatmul"}));
    return 0;
  };
  expect_in_new_process(race, 0, "");
}

TEST_F(FakeDriver, OddWidthsWithWholeVectorsTakeTheFastKernels) {
  for (const char* shape : {"5x464x232", "33x64x192", "3x192x64", "12x136x2880"}) {
    EXPECT_THAT(command(text("check --device cuda --format bf16,int4,nvfp4-a16 --shape {}", shape)).out,
                ContainsRegex("hopper +[0-9]+ runs, 0 failed, 0 cases not taken"));
  }
}

TEST_F(FakeDriver, AnAlgorithmThatMayDropTheTailOfKIsNeverChosen) {
  const auto config_at = [](std::int64_t k) {
    Problem problem = test::Product(dense_case(Format::fp16, 8, 8, k), kCard).workload.problem();
    problem.options.backend = Backend::cublaslt;
    return explain(problem).config;
  };
  EXPECT_THAT(config_at(3 * 64 * 40), HasSubstr("split_k=3"));
  EXPECT_THAT(config_at(3 * 64 * 40 + 8), HasSubstr("split_k=1"));
}

}  // namespace
}  // namespace matmill

int main(int count, char** arguments) {
  for (const char* library : {"MATMILL_CUDA_DRIVER", "MATMILL_NVRTC", "MATMILL_CUBLASLT"}) {
    setenv(library, "libmatmill_fake_cuda.so", 1);
  }
  // Without a cache folder, the fake's kernels reach no real run.
  for (const char* variable : {"MATMILL_CACHE_DIR", "XDG_CACHE_HOME", "HOME", "MATMILL_TUNING"}) unsetenv(variable);
  testing::InitGoogleMock(&count, arguments);
  GTEST_FLAG_SET(death_test_style, "threadsafe");  // starts the program afresh
  return RUN_ALL_TESTS();
}
