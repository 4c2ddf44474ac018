// What runs on cards other than Hopper, as explain() tells it.
#include <gmock/gmock.h>

#include "backends/cases.hpp"
#include "driver/fixture.hpp"

namespace matmill {
namespace {

using measure::Case;
using measure::dense_case;
using test::with;
using testing::Not;
using testing::StartsWith;

constexpr fake::Machine kA100 = {.compute_capability = 80, .sm_count = 108, .l2_mib = 40};
constexpr fake::Machine kL40S = {.compute_capability = 89, .sm_count = 142, .l2_mib = 96};
constexpr fake::Machine kRtx4090 = {.compute_capability = 89, .sm_count = 128, .l2_mib = 72};
constexpr fake::Machine kB200 = {.cublaslt_version = 130400, .compute_capability = 100, .sm_count = 148, .l2_mib = 126};
constexpr fake::Machine kRtx5090 = {
    .cublaslt_version = 130400, .compute_capability = 120, .sm_count = 170, .l2_mib = 96};

void on(const fake::Machine& machine, const std::function<void()>& body) {
  const auto run = [&] {
    fake::machine() = machine;
    body();
    return 0;
  };
  expect_in_new_process(run, 0, "");
}

/// The back end, then the config.
std::string choice_for(const Case& spec) {
  measure::Memory memory(kCard, measure::Memory::Kind::pretend);
  const Explanation chosen = spec.task == measure::Task::layer
                                 ? explain(measure::LayerWorkload(spec, memory).problem())
                                 : explain(measure::ProductWorkload(spec, memory).problem());
  return std::string(name(chosen.backend)) + " " + chosen.config;
}

Case experts_of(Format format, int32_t rows) {
  return measure::grouped_case(format, Grouping::offsets, std::vector(32, rows), 1536, 2048);
}

Case layer_of(Format format, int64_t tokens) {
  return measure::layer_case(format, 32, 2048, 768, measure::random_routing(tokens, 4, 32, 1));
}

/// What a model in that format asks for in a step of `tokens` tokens.
std::vector<Case> ordinary_calls(Format format, int32_t tokens) {
  std::vector<Case> calls = {dense_case(format, tokens, 6144, 4096), dense_case(format, tokens, 2880, 2880),
                             dense_case(format, tokens, 7168, 18432), experts_of(format, tokens)};
  calls.push_back(with(calls.front(), [](Case& c) { c.epilogue = {Activation::swiglu}, c.bias_type = DType::bf16; }));
  calls.push_back(with(calls.front(), [](Case& c) { c.quantizes_x = true; }));
  if (measure::has_layers(format)) calls.push_back(layer_of(format, tokens));
  for (const Case& call : std::vector(calls)) {
    calls.push_back(
        with(call, [](Case& c) { c.activation_type = DType::f16, c.asymmetric = true, c.group_size = 64; }));
    if (!has_batch_scale(traits(format).x))
      calls.push_back(with(call, [](Case& c) { c.options.batch_invariant = true; }));
  }
  return calls;
}

void expect_no_slow_route() {
  for (const Format format : measure::all_formats()) {
    if (format == Format::fp32 || format == Format::tf32) continue;
    for (const int32_t tokens : {1, 5, 16, 64, 2048}) {
      for (const Case& call : ordinary_calls(format, tokens)) {
        const std::string choice = choice_for(call);
        const bool is_slow =
            choice.starts_with("generic") || (tokens <= 64 && choice.find("decode-w") != std::string::npos);
        ASSERT_FALSE(is_slow) << summary(call) << " runs on " << choice;
      }
    }
  }
}

TEST_F(FakeDriver, NoOrdinaryCallOnAnyCardIsGenericOrDecodesAllWeightsForFewTokens) {
  for (const fake::Machine& machine : {kA100, kL40S, kRtx4090, kB200, kRtx5090, {.compute_capability = 100}}) {
    on(machine, expect_no_slow_route);
  }
}

TEST_F(FakeDriver, EveryCandidateFitsACardWithLittleSharedMemory) {
  on(kRtx4090, [] {
    const cli::Outcome outcome = cli::command("check --device cuda --kind kernel-families --random 300");
    EXPECT_EQ(outcome.status, cli::Exit::fine) << outcome.out << outcome.err;
  });
}

TEST_F(FakeDriver, BlackwellScalesBlocksNativelyWithManyRows) {
  for (const fake::Machine& machine : {kB200, kRtx5090}) {
    on(machine, [] {
      for (const Format format : {Format::nvfp4, Format::mxfp8}) {
        Case spec = dense_case(format, 512, 4096, 4096);
        spec.quantizes_x = true;
        EXPECT_THAT(choice_for(spec), testing::ContainsRegex("^cublaslt .*x-scales.copy-w.w-scales"));
      }
    });
  }
}

TEST_F(FakeDriver, OnlyAB200WithARecentCublasLtHandsItGroups) {
  on(kB200, [] {
    for (const Format format : {Format::bf16, Format::fp8_tensor, Format::fp8_row, Format::nvfp4, Format::mxfp8}) {
      EXPECT_THAT(choice_for(experts_of(format, 256)), StartsWith("cublaslt groups"));
    }
    EXPECT_THAT(choice_for(layer_of(Format::bf16, 4096)), StartsWith("cublaslt unfused (groups"));
    EXPECT_THAT(choice_for(layer_of(Format::bf16, 2)), StartsWith("mma"));
    EXPECT_THAT(choice_for(experts_of(Format::int4, 256)), Not(StartsWith("cublaslt")));
  });
  const auto expect_refused = [](Format format) {
    return [format] { EXPECT_THAT(choice_for(experts_of(format, 256)), Not(StartsWith("cublaslt"))); };
  };
  on(kRtx5090, expect_refused(Format::bf16));
  on({.cublaslt_version = 130200, .compute_capability = 100}, expect_refused(Format::bf16));
  on({.cublaslt_version = 130300, .compute_capability = 100}, expect_refused(Format::nvfp4));
}

TEST_F(FakeDriver, CublasLtsRoutesOnBlackwellKeepItsRules) {
  on(kB200, [] {
    const cli::Outcome outcome = cli::command(
        "check --device cuda --backend cublaslt --kind kernel-families,empty-experts,input-gradients,weight-gradients "
        "--shape 130x264x288 --grouped 264x288 --random 400 --format bf16,fp8-tensor,fp8-row,fp8-block,nvfp4,mxfp8");
    EXPECT_EQ(outcome.status, cli::Exit::fine) << outcome.out << outcome.err;
    EXPECT_THAT(launched_kernels(),
                testing::IsSupersetOf({"matmill_StageBlocks", "matmill_WriteGroups", "matmill_FinishGroups"}));
  });
}

}  // namespace
}  // namespace matmill
