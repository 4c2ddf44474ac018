// What the host does when the driver, a library or the card fails, on the fake driver.
#include "core/text.hpp"
#include "driver/fixture.hpp"
#include "runtime/driver.hpp"
#include "runtime/gpu.hpp"
#include "runtime/kernel.hpp"
#include "support/scratch_folder.hpp"

namespace matmill {
namespace {

using cli::command;
using cli::Exit;
using cli::Outcome;
using testing::ContainsRegex;
using testing::HasSubstr;

constexpr int kSomeError = 1;  // of the driver and of cuBLASLt
constexpr int kCublasNotInitialized = 1;
constexpr int kNvrtcInvalidOption = 5;
constexpr int kNvrtcCompilationError = 6;

/// The command's only complaint is one line with the `words`.
void expect_one_line(const fake::Machine& machine, const fake::Failure& failure, Exit status,
                     const std::string& words) {
  for (const std::string& line : {kCheck, kBench}) {
    const auto run = [&] {
      fake::machine() = machine;
      fake::planted_failure() = failure;
      const Outcome outcome = command(line);
      std::cerr << outcome.err;
      return static_cast<int>(outcome.status);
    };
    expect_in_new_process(run, static_cast<int>(status), "^matmill: [^\n]*" + words + "[^\n]*\n$");
  }
}

void expect_unavailable(const char* function, int status, const std::string& words) {
  expect_one_line({}, {function, status, 0, true}, Exit::machine_lacks, words);
}

/// Makes the first call of `function` fail, then the second and so on, until the command no longer gets that far.
void fail_each_call(const std::string& line, const fake::Failure& failure,
                    const std::function<void(const Outcome&)>& judge) {
  for (int calls_before = 0;; ++calls_before) {
    SCOPED_TRACE(text("{}: call {} of {} fails", line, calls_before + 1, failure.function));
    fake::planted_failure() = failure;
    fake::planted_failure().calls_before = calls_before;
    const Outcome outcome = command(line);
    ASSERT_EQ(fake::live_objects(), 0);
    if (fake::planted_failure().calls_before >= 0) {
      EXPECT_EQ(outcome.status, Exit::fine) << outcome.out << outcome.err;
      return;
    }
    judge(outcome);
  }
}

TEST_F(FakeDriver, RunningOutOfMemoryAtAnyPointIsReportedAndLeaksNothing) {
  for (const std::string& line : {kCheck + " --kind moving-workspace --replays 1", kBench}) {
    for (const bool lasting : {false, true}) {
      int failures = 0;
      fail_each_call(line, {"cuMemAlloc", CUDA_ERROR_OUT_OF_MEMORY, 0, lasting}, [&](const Outcome& outcome) {
        ++failures;
        EXPECT_EQ(outcome.status, Exit::machine_lacks) << outcome.out << outcome.err;
        EXPECT_THAT(outcome.err, testing::MatchesRegex("matmill: [^\n]*cannot allocate [^\n]* on cuda:0[^\n]*\n"));
      });
      EXPECT_GT(failures, 5);
    }
  }
}

TEST_F(FakeDriver, TheTunerRunsOutOfMemoryWithoutBlamingAKernel) {
  const ScratchFolder folder;
  int failures = 0;
  fail_each_call(
      "tune --device cuda --shape 16x256x512 --retune --window-ms 0 --rest-ms 0 -o " + folder / "tuning.jsonl",
      {"cuMemAlloc", CUDA_ERROR_OUT_OF_MEMORY, 0, true}, [&](const Outcome& outcome) {
        ++failures;
        EXPECT_EQ(outcome.status, Exit::machine_lacks) << outcome.out << outcome.err;
        EXPECT_THAT(outcome.out, HasSubstr("cannot allocate"));
      });
  EXPECT_GT(failures, 5);
}

TEST_F(FakeDriver, AWorkspaceOnANearlyFullCardTakesNoMoreThanItNeeds) {
  fake::machine().memory_bytes = 2500;
  Workspace workspace(kCard);
  workspace.context(1000);
  EXPECT_EQ(workspace.context(1200).workspace_bytes, 1200);
  EXPECT_THAT([&] { workspace.context(1300); },
              testing::ThrowsMessage<Error>(HasSubstr("cannot allocate 1300 bytes on cuda:0, which has 300 bytes")));
  EXPECT_EQ(workspace.context(1100).workspace_bytes, 1200);
}

TEST_F(FakeDriver, ACaseThatDoesNotFitIsARowAndTheRestGoOn) {
  fake::machine().memory_bytes = 200 << 20;
  const Outcome outcome = command(std::string("bench --device cuda --shape 16x65536x8192,16x64x64") + cli::kBriefly);
  EXPECT_EQ(outcome.status, Exit::machine_lacks);
  EXPECT_THAT(outcome.out, ContainsRegex("needs about [0-9.]+ GiB"));
  EXPECT_THAT(outcome.out, HasSubstr("3 verified and timed, 1 unsupported, 0 wrong"));
}

TEST_F(FakeDriver, AFullCardIsOneLineAndStatusThree) {
  for (const std::size_t bytes : {0, 1000}) expect_one_line({.memory_bytes = bytes}, {}, Exit::machine_lacks, "free");
  for (const char* function : {"cuDevicePrimaryCtxRetain", "cuLibraryLoadData", "cuGraphInstantiateWithFlags"}) {
    expect_unavailable(function, CUDA_ERROR_OUT_OF_MEMORY, "out of memory.*free some");
  }
}

TEST_F(FakeDriver, AnOldOrFailingMachineIsOneLineAndStatusThree) {
  expect_one_line({.driver_version = 11080}, {}, Exit::machine_lacks, "for CUDA 11.8.*upgrade it");
  expect_one_line({.compute_capability = 75}, {}, Exit::machine_lacks, "compute capability 7.5.*Ampere");
  expect_unavailable("cuInit", CUDA_ERROR_SYSTEM_DRIVER_MISMATCH, "did not start.*nvidia-smi");
  expect_unavailable("cuDeviceGetAttribute", CUDA_ERROR_UNKNOWN, "cuDeviceGetAttribute failed");
  expect_unavailable("cuDevicePrimaryCtxRetain", CUDA_ERROR_DEVICE_UNAVAILABLE, "another process");
  expect_unavailable("cuLibraryLoadData", CUDA_ERROR_INVALID_IMAGE, "older than NVRTC");
  expect_unavailable("nvrtcCompileProgram", kNvrtcInvalidOption, "cannot compile for this card");
}

TEST_F(FakeDriver, WithoutADeviceNamedAnOldDriverLeavesTheCpu) {
  const auto run = [] {
    fake::machine().driver_version = 11080;
    const Outcome outcome = command("check --shape 2x8x8");
    std::cerr << outcome.out;
    return static_cast<int>(outcome.status);
  };
  expect_in_new_process(run, 0, "CPU back end.*for CUDA 11.8");
}

TEST_F(FakeDriver, TheOtherBackEndsGoOnIfCublasLtDoesNotStart) {
  const auto run = [] {
    fake::planted_failure() = {"cublasLtCreate", kCublasNotInitialized, 0, true};
    const Outcome outcome = command(kBench);
    std::cerr << outcome.out;
    return static_cast<int>(outcome.status);
  };
  expect_in_new_process(run, 0, "did not start.*2 verified and timed, 1 unsupported");
}

TEST_F(FakeDriver, AKernelThatFailedToLoadIsTriedAgain) {
  const KernelSpec spec = {"kernels/simt.cuh", "LoadedByNoOtherTest"};
  for (const fake::Failure& failure : {fake::Failure{"nvrtcCompileProgram", kNvrtcCompilationError},
                                       {"cuKernelGetFunction", CUDA_ERROR_OUT_OF_MEMORY},
                                       {"cuKernelSetAttribute", CUDA_ERROR_UNKNOWN}}) {
    fake::planted_failure() = failure;
    EXPECT_THROW(Kernel::load(kCard, spec), Error) << failure.function;
  }
  const DeviceScope scope(kCard);
  Kernel::load(kCard, spec).launch({{1, 1, 1}, 32, 200 << 10}, 0, nullptr);
  EXPECT_THAT(launched_kernels(), testing::ElementsAre("matmill_LoadedByNoOtherTest"));
}

TEST_F(FakeDriver, AnyFailedCallIsStatusOneAndLeaksNothing) {
  for (const char* function :
       {"cuLaunchKernelEx", "cuTensorMapEncodeTiled", "cuMemsetD8Async", "cuMemcpy", "cuStreamCreate", "cuEventCreate",
        "cuStreamBeginCapture", "cuGraphInstantiateWithFlags", "cuGraphLaunch", "cublasLtMatmul"}) {
    int failures = 0;
    fail_each_call(kCheck, {function, kSomeError}, [&](const Outcome& outcome) {
      ++failures;
      EXPECT_EQ(outcome.status, Exit::wrong_result);
      EXPECT_THAT(outcome.out + outcome.err, HasSubstr("FAKE_ERROR"));
    });
    EXPECT_GT(failures, 0) << function;
  }
}

TEST_F(FakeDriver, AFaultOnTheCardEndsTheRunAndNamesTheCase) {
  for (const std::string& line : {kCheck, kBench}) {
    fail_each_call(line, {"cuCtxSynchronize", CUDA_ERROR_ILLEGAL_ADDRESS, 0, true}, [&](const Outcome& outcome) {
      EXPECT_EQ(outcome.status, Exit::wrong_result);
      EXPECT_THAT(outcome.err, testing::MatchesRegex("matmill: the GPU faulted in shape [^\n]*16x256x512[^\n]*\n"));
    });
  }
}

}  // namespace
}  // namespace matmill
