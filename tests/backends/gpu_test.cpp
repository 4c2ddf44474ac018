// The guarantees of the public API on a GPU, for every back end that offers, and what the cuBLASLt back end takes.
#include "support/gpu.hpp"

#include <gmock/gmock.h>

#include <algorithm>
#include <cstdlib>
#include <future>
#include <iostream>
#include <map>

#include "backends/cases.hpp"
#include "dispatch/dispatch.hpp"
#include "matmill/matmill.hpp"
#include "measure/verify/stream.hpp"
#include "measure/verify/trial.hpp"
#include "runtime/driver.hpp"

namespace matmill {
namespace {

using measure::Case;
using measure::Stream;
using test::Layer;
using test::Product;
using test::with;

constexpr Device kGpu = Device::cuda();

void call(const Problem& problem, const Context& context) { matmul(problem, context); }
void call(const MoeProblem& problem, const Context& context) { moe(problem, context); }

template <class P>
void call(const P& problem, Workspace& workspace, void* stream = nullptr) {
  call(problem, workspace.context(workspace_bytes(problem), stream));
}

/// Calls `test` with the prepared case and its problem, once for each back end that offers.
template <class Prepared, class Test>
void for_each_backend_of(const Case& spec, Device device, const Test& test) {
  Prepared prepared(spec, device);
  for (const Backend backend : backends_for(device)) {
    auto problem = prepared.workload.problem();
    problem.options.backend = backend;
    if (offer(backend, problem, Breadth::default_only).candidates.empty()) {
      EXPECT_NE(backend, Backend::generic);
      continue;
    }
    SCOPED_TRACE(summary(spec) + " on " + std::string(name(backend)) + " " + explain(problem).config);
    test(prepared, problem);
  }
}

const std::vector<std::int32_t> kRows = {5, 0, 140, 17};

Case grouped(Format format, Grouping grouping) { return measure::grouped_case(format, grouping, kRows, 256, 512); }

Case layer(Format format) { return measure::layer_case(format, 8, 512, 256, measure::random_routing(40, 4, 8, 1)); }

/// Between them they use split-K, staging, decoding, grouping and an epilogue.
std::vector<Case> products() {
  return {with(measure::dense_case(Format::bf16, 4, 256, 8192), [](Case& c) { c.bias_type = DType::bf16; }),
          measure::dense_case(Format::fp8_block, 1, 512, 8192), measure::dense_case(Format::int4, 1, 512, 8192),
          grouped(Format::fp8_block, Grouping::offsets),
          with(measure::dense_case(Format::bf16, 4, 512, 8192), [](Case& c) {
            c.epilogue.activation = Activation::swiglu;
            c.quantized_out = true;
          })};
}

template <class Test>
void for_each_call(const Test& test, Device device = kGpu) {
  std::vector<Case> cases = products();
  cases.push_back(layer(Format::fp8_block));
  measure::precompile_cases(kGpu, cases, {});
  for (const Case& spec : products()) for_each_backend_of<Product>(spec, device, test);
  for_each_backend_of<Layer>(cases.back(), device, test);
}

class GpuGuarantees : public testing::Test {
 protected:
  void SetUp() override {
    MATMILL_SKIP_WITHOUT_GPU();
    scope_.emplace(kGpu);
  }

 private:
  std::optional<DeviceScope> scope_;
};

TEST_F(GpuGuarantees, TheSameBitsWhateverTheWorkspaceHoldsAndWhereverItStarts) {
  for_each_call([](auto& prepared, const auto& problem) {
    const std::size_t bytes = workspace_bytes(problem);
    const Buffer memory(kGpu, bytes + 3);
    std::vector<std::uint64_t> checksums;
    for (const std::uint8_t garbage : {0x00, 0xFF, 0x01}) {
      fill_bytes(kGpu, memory.data(), garbage, memory.size());
      call(problem, Context{nullptr, static_cast<std::byte*>(memory.data()) + checksums.size(), bytes});
      const measure::Verdict verdict = prepared.verify();
      EXPECT_EQ(verdict.fault, "") << "workspace of " << int{garbage};
      checksums.push_back(verdict.checksum);
    }
    EXPECT_THAT(checksums, testing::Each(checksums.front()));
  });
}

TEST_F(GpuGuarantees, AGraphHoldsAllTheWorkAndOutlivesAGrowingWorkspace) {
  Product larger(measure::dense_case(Format::nvfp4, 512, 1024, 8192), kGpu);
  for_each_call([&](auto& prepared, const auto& problem) {
    const Stream stream(kGpu);
    Workspace workspace(kGpu);
    const auto replay = stream.capture([&] { call(problem, workspace, stream.handle()); });
    EXPECT_FALSE(prepared.verify().ok()) << "the work ran outside the captured stream";
    workspace.context(2 * workspace_bytes(problem) + 1);
    call(larger.workload.problem(), workspace, stream.handle());
    replay();
    EXPECT_EQ(prepared.verify().fault, "");
    EXPECT_EQ(larger.verify().fault, "");
  });
}

/// Nothing of the back ends, cuBLASLt included, has been loaded when this starts.
int first_calls_inside_a_capture() {
  Product product(measure::dense_case(Format::fp8_block, 1, 512, 8192), kGpu);
  Layer whole(layer(Format::fp8_block), kGpu);
  const auto capture = [](auto& prepared, Backend backend) {
    auto problem = prepared.workload.problem();
    problem.options.backend = backend;
    const Stream stream(kGpu);
    Workspace workspace(kGpu);
    const auto replay = stream.capture([&] { call(problem, workspace, stream.handle()); });
    replay();
    const std::string fault = prepared.verify().fault;
    std::cerr << name(backend) << ": " << fault << "\n";
    return fault.empty() ? 0 : 1;
  };
  int faults = 0;
  for (const Backend backend : {Backend::cublaslt, Backend::automatic, Backend::generic}) {
    faults += capture(product, backend);
  }
  return faults + capture(whole, Backend::automatic);
}

TEST_F(GpuGuarantees, TheFirstCallOfAProcessCanBeCaptured) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");  // starts the program afresh
  EXPECT_EXIT(std::_Exit(first_calls_inside_a_capture()), testing::ExitedWithCode(0), "");
}

TEST_F(GpuGuarantees, TwoThreadsOnTwoStreamsShareACandidate) {
  for_each_call([](auto& prepared, const auto& problem) {
    std::remove_reference_t<decltype(prepared)> other(with(prepared.spec, [](Case& c) { c.seed += 1; }), kGpu);
    auto other_problem = other.workload.problem();
    other_problem.options = problem.options;
    ASSERT_EQ(choose(other_problem), choose(problem));
    const std::array streams = {Stream(kGpu), Stream(kGpu)};
    std::array<Workspace, 2> workspaces = {Workspace(kGpu), Workspace(kGpu)};
    const auto repeat = [&](const auto& own, int side) {
      return std::async(std::launch::async, [&, side] {
        for (int i = 0; i < 20; ++i) call(own, workspaces[side], streams[side].handle());
      });
    };
    std::array threads = {repeat(problem, 0), repeat(other_problem, 1)};
    for (auto& thread : threads) thread.get();
    EXPECT_EQ(prepared.verify().fault, "");
    EXPECT_EQ(other.verify().fault, "");
  });
}

TEST_F(GpuGuarantees, ACallRunsOnItsOwnDeviceAndLeavesTheCurrentOne) {
  if (gpu_count() < 2) GTEST_SKIP() << "needs two GPUs";
  for_each_call(
      [](auto& prepared, const auto& problem) {
        Workspace workspace(problem.device);
        call(problem, workspace);
        CUdevice current = -1;
        check(driver().cuCtxGetDevice(&current), "cuCtxGetDevice");
        EXPECT_EQ(current, 0);
        EXPECT_EQ(prepared.verify().fault, "");
      },
      Device::cuda(1));
}

/// Captures under `first`, then puts `real` in its place.
template <class Prepared, class P>
void expect_replay_follows(Prepared& prepared, const P& problem, const void* index,
                           const std::vector<std::int32_t>& first, const std::vector<std::int32_t>& real) {
  const auto write = [&](const std::vector<std::int32_t>& values) {
    copy_and_wait(kGpu, const_cast<void*>(index), values.data(), values.size() * sizeof(std::int32_t));
  };
  ASSERT_EQ(first.size(), real.size());
  const Stream stream(kGpu);
  Workspace workspace(kGpu);
  write(first);
  const auto replay = stream.capture([&] { call(problem, workspace, stream.handle()); });
  replay();
  EXPECT_FALSE(prepared.verify().ok()) << "the first routing should give another result";
  write(real);
  replay();
  EXPECT_EQ(prepared.verify().fault, "");
}

TEST_F(GpuGuarantees, AGraphFollowsRoutingThatChangesBetweenReplays) {
  measure::precompile_cases(kGpu, {layer(Format::fp8_block), layer(Format::fp8_tensor), layer(Format::bf16)}, {});
  const std::vector<std::int32_t> other_rows = {140, 5, 0, 17};
  for (const Grouping grouping : {Grouping::offsets, Grouping::aligned, Grouping::masked}) {
    const Case other = measure::grouped_case(Format::fp8_block, grouping, other_rows, 256, 512);
    for_each_backend_of<Product>(grouped(Format::fp8_block, grouping), kGpu, [&](Product& product, const Problem& p) {
      expect_replay_follows(product, p, p.groups.index, other.index, product.spec.index);
    });
  }
  for (const Format format : {Format::fp8_block, Format::fp8_tensor, Format::bf16}) {
    for_each_backend_of<Layer>(layer(format), kGpu, [](Layer& whole, const MoeProblem& p) {
      expect_replay_follows(whole, p, p.topk_ids.data, measure::random_routing(40, 4, 8, 2).ids,
                            whole.spec.routing.ids);
    });
  }
}

/// Runs cases on one back end's default, and prints how often each format took each route.
class GpuBackends : public GpuGuarantees {
 protected:
  void expect_right(Backend backend, const std::vector<Case>& cases) {
    measure::precompile_cases(kGpu, cases, {{backend}, Breadth::default_only, {}});
    for (const Case& spec : cases) expect_right(backend, spec);
  }

  void expect_right(Backend backend, Case spec) {
    spec.options.backend = backend;
    try {
      Product product(spec, kGpu);
      const std::string config = explain(product.workload.problem()).config;
      call(product.workload.problem(), workspace_);
      EXPECT_EQ(product.verify().fault, "") << summary(spec) << " by " << config;
      ++routes_[spec.format][config.substr(0, config.find(' '))];
    } catch (const Error& error) {
      ADD_FAILURE() << summary(spec) << ": " << error.what();
    }
  }

  void TearDown() override {
    for (const auto& [format, routes] : routes_) {
      std::cout << name(format) << ":";
      for (const auto& [route, count] : routes) std::cout << " " << route << " (" << count << ")";
      std::cout << "\n";
    }
  }

 private:
  Workspace workspace_{kGpu};
  std::map<Format, std::map<std::string, int>> routes_;
};

TEST_F(GpuBackends, CublasLtTakesEveryDenseCombination) {
  constexpr std::array kTypes = {DType::bf16, DType::f16, DType::f32};
  for (const Format format : {Format::fp32, Format::tf32, Format::fp16, Format::bf16, Format::fp8_tensor,
                              Format::fp8_row, Format::fp8_block}) {
    for (int combination = 0; combination < 3 * 4 * 2 * 2 * 2; ++combination) {
      Case spec = measure::dense_case(format, 48, 144, 272);
      spec.data = measure::Data::varied;
      spec.x.transposed = combination % 2 == 1;
      spec.w.transposed = combination / 2 % 2 == 1;
      spec.batches = 1 + combination / 4 % 2;
      if (const int bias = combination / 8 % 4; bias < 3) spec.bias_type = kTypes[bias];
      spec.out_type = kTypes[combination / 32];
      expect_right(Backend::cublaslt, spec);
    }
  }
}

TEST_F(GpuBackends, CublasLtStagesWhatItCannotTake) {
  std::vector<Case> cases;
  for (const Format format : measure::all_formats()) {
    std::ranges::move(test::variants(format, 1, 130, 150), std::back_inserter(cases));
    cases.push_back(
        with(measure::dense_case(format, 256, 256, 512), [](Case& c) { c.options.fast_accumulation = true; }));
    cases.push_back(with(measure::dense_case(format, 256, 256, 512), [](Case& c) { c.epilogue.accumulate = true; }));
  }
  expect_right(Backend::cublaslt, cases);
}

TEST_F(GpuBackends, CublasLtRunsFp8OnTheTensorCoresOfHopper) {
  if (gpu_info(kGpu).compute_capability != 90) GTEST_SKIP() << "needs Hopper";
  const auto config = [](Format format, std::int64_t m) {
    Case spec = measure::dense_case(format, m, 1280, 8192);
    spec.options.backend = Backend::cublaslt;
    measure::Memory memory(kGpu, measure::Memory::Kind::pretend);
    return explain(measure::ProductWorkload(spec, memory).problem()).config;
  };
  EXPECT_THAT(config(Format::fp8_tensor, 1), testing::StartsWith("direct "));
  EXPECT_THAT(config(Format::fp8_row, 1), testing::StartsWith("direct "));
  EXPECT_THAT(config(Format::fp8_block, 1), testing::StartsWith("copy-x+x-scales+epilogue "));
  EXPECT_THAT(config(Format::fp8_block, 64), testing::StartsWith("x-scales "));
}

TEST_F(GpuBackends, CublasLtSumsTheTailOfASplitK) {
  for (std::int64_t blocks = 120; blocks <= 1080; blocks += 12) {
    expect_right(Backend::cublaslt, with(measure::dense_case(Format::fp16, 8, 8, 64 * blocks + 8),
                                         [](Case& c) { c.data = measure::Data::ones, c.out_type = DType::f32; }));
  }
}

TEST_F(GpuBackends, GenericTakesEveryFormat) {
  std::vector<Case> cases;
  for (const Format format : measure::all_formats()) {
    std::ranges::move(test::variants(format, 70, 130, 150), std::back_inserter(cases));
  }
  expect_right(Backend::generic, cases);
}

TEST_F(GpuBackends, LayersRouteMoreIdsThanOneBlockHolds) {
  for (const DType id_type : {DType::i32, DType::i64}) {
    Case spec = measure::layer_case(Format::bf16, 300, 64, 64, measure::random_routing(4200, 8, 300, 1));
    spec.routing.id_type = id_type;
    spec.options.backend = Backend::generic;
    Layer whole(spec, kGpu);
    Workspace workspace(kGpu);
    call(whole.workload.problem(), workspace);
    EXPECT_EQ(whole.verify().fault, "") << name(id_type);
  }
}

}  // namespace
}  // namespace matmill
