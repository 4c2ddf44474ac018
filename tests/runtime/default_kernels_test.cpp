#include <gmock/gmock.h>

#include <sstream>

#include "dispatch/dispatch.hpp"
#include "runtime/kernel_cache.hpp"
#include "runtime/parallel.hpp"

namespace matmill {
namespace {

using testing::HasSubstr;

/// The lines of ptxas's report that show a slow kernel: a spill, or a C75xx note, which means that wgmma stalls.
std::string faults_in(const std::string& log) {
  if (log.find("spill stores") == std::string::npos) return "no report from ptxas: " + log;
  std::istringstream lines(log);
  std::string faults;
  for (std::string line; std::getline(lines, line);) {
    const auto has = [&](const char* piece) { return line.find(piece) != std::string::npos; };
    if (has("(C75") || (has("spill") && !has(", 0 bytes spill stores, 0 bytes spill loads"))) faults += line + '\n';
  }
  return faults;
}

class DefaultKernels : public testing::TestWithParam<int> {};

TEST_P(DefaultKernels, CompileCleanly) {
  const int compute_capability = GetParam();
  const std::vector<KernelSpec> specs = default_kernels(compute_capability);
  ASSERT_FALSE(specs.empty());
  run_jobs(specs.size(), [&](std::size_t index) {
    const CompilerInput input = compiler_input(specs[index], compute_capability);
    const CompiledKernel kernel = compile(input);
    keep_cubin(input, kernel.cubin, kernel_cache_folder());  // spares a wheel's build the same work
    EXPECT_EQ(faults_in(kernel.log), "") << specs[index].type;
    EXPECT_THAT(kernel.log, HasSubstr("entry function '" + entry_name(specs[index]) + "'"));
    if (entry_name(specs[index]) == "matmill_Stream") {  // with fewer registers, its twin could share its SM
      EXPECT_GT(std::stoi(kernel.log.substr(kernel.log.find("Used ") + 5)), 32) << specs[index].type;
    }
  });
}

INSTANTIATE_TEST_SUITE_P(Cards, DefaultKernels, testing::ValuesIn(kShippedCards), testing::PrintToStringParamName());

std::string log_of(const std::string& source) {
  CompilerInput input = compiler_input({"kernels/portable.cuh", "Planted"}, 90);
  input.source = source;
  return compile(input).log;
}

TEST(KernelLogCheck, CatchesASpill) {
  EXPECT_THAT(faults_in(log_of(R"(
    extern "C" __global__ void __launch_bounds__(1024, 2) planted(volatile float* data) {
      float held[100];
      _Pragma("unroll") for (int i = 0; i < 100; ++i) held[i] = data[i];
      _Pragma("unroll") for (int i = 0; i < 100; ++i) data[i] = held[99 - i];
    })")),
              HasSubstr("spill stores"));
}

TEST(KernelLogCheck, CatchesAStalledWgmma) {
  EXPECT_THAT(faults_in(log_of(R"(
    extern "C" __global__ void planted(float* out, unsigned long a, unsigned long b) {
      float d[4] = {};
      for (int i = 0; i < 2; ++i) {  // reads the sums with no wait
        asm volatile("wgmma.fence.sync.aligned;\n"
                     "wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {%0, %1, %2, %3}, %4, %5, 1, 1, 1, 0, 0;"
                     : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "l"(a), "l"(b) : "memory");
        out[i] = d[0] + d[1] + d[2] + d[3];
      }
      asm volatile("wgmma.commit_group.sync.aligned;\nwgmma.wait_group.sync.aligned 0;" ::: "memory");
    })")),
              HasSubstr("(C75"));
}

TEST(KernelLogCheck, CatchesAMissingReport) { EXPECT_THAT(faults_in(""), HasSubstr("no report")); }

}  // namespace
}  // namespace matmill
