// MATMILL_TREAT_AS, on a fake H100.
#include <gmock/gmock.h>

#include "core/text.hpp"
#include "dispatch/dispatch.hpp"
#include "driver/fixture.hpp"
#include "runtime/kernel_cache.hpp"
#include "support/scratch_folder.hpp"

namespace matmill {
namespace {

using cli::command;
using testing::AllOf;
using testing::Each;
using testing::HasSubstr;

TEST_F(FakeDriver, ACardTreatedAsAnOlderOneRunsItsPtxWithinItsLimits) {
  const auto run = [] {
    setenv("MATMILL_TREAT_AS", "8.9", 1);
    EXPECT_THAT(command("info").out, AllOf(HasSubstr("treated as 8.9, compute capability 8.9, 132 SMs, 99 KiB"),
                                           HasSubstr(" mma, cublaslt, generic, cpu"), Not(HasSubstr("hopper"))));
    const ScratchFolder folder;
    EXPECT_EQ(command(kBench + " --json " + folder / "r").status, cli::Exit::fine);
    const report::Report results = report::read_report(folder / "r");
    EXPECT_THAT(results.device.at("name"), HasSubstr("treated as 8.9"));
    EXPECT_THAT(results.results.at(0).reason, HasSubstr("need compute capability 9.0, and this card has 8.9"));
    EXPECT_THAT(fake::take_compiled_sources(),
                AllOf(Not(testing::IsEmpty()), Each(testing::StartsWith("compute_89\n"))));
    EXPECT_THAT(fake::take_launches(), Each(testing::Field(&fake::Launch::overlaps_previous, false)));

    const DeviceScope scope(kCard);
    const KernelSpec spec = default_kernels(89).front();
    EXPECT_NE(content_key(compiler_input(spec, 89, Code::ptx)), content_key(compiler_input(spec, 89)));
    const Kernel kernel = Kernel::load(kCard, spec);
    EXPECT_THROW(kernel.launch({{2, 1, 1}, 32, 0, 2}, 0, nullptr), Error);
    EXPECT_THROW(kernel.launch({{1, 1, 1}, 32, 100 << 10}, 0, nullptr), Error);
    EXPECT_THAT(fake::take_broken_rules(), testing::ElementsAre(HasSubstr("shared memory")));
    return 0;
  };
  expect_in_new_process(run, 0, "");
}

TEST_F(FakeDriver, AnOlderCardsPtxCanBeCompiledAhead) {
  const auto run = [] {
    setenv("MATMILL_TREAT_AS", "8.0", 1);
    const std::string line = "check --shape 16x256x512 --format int4,fp8-block";
    const ScratchFolder folder;
    EXPECT_EQ(command(line + " --compile-into " + folder.path()).status, cli::Exit::fine);
    const std::vector<std::string> ahead = fake::take_compiled_sources();
    EXPECT_EQ(command(line).status, cli::Exit::fine);
    EXPECT_THAT(fake::take_compiled_sources(), AllOf(Not(testing::IsEmpty()), testing::IsSubsetOf(ahead)));
    return 0;
  };
  expect_in_new_process(run, 0, "");
}

TEST_F(FakeDriver, ACardCannotBeTreatedAsALaterOrAnUnknownOne) {
  for (const char* setting : {"8.9", "12.0", "ampere"}) {
    const auto run = [&] {
      fake::machine().compute_capability = 86;
      setenv("MATMILL_TREAT_AS", setting, 1);
      const cli::Outcome outcome = command("check --shape 8x8x8");
      std::cerr << outcome.err;
      return static_cast<int>(outcome.status);
    };
    expect_in_new_process(run, 2, text("MATMILL_TREAT_AS is '{}', but .* own 8.6", setting));
  }
}

}  // namespace
}  // namespace matmill
