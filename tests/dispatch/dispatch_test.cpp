#include "dispatch/dispatch.hpp"

#include <gmock/gmock.h>

#include <array>
#include <cstring>
#include <functional>
#include <new>
#include <set>
#include <thread>

#include "dispatch/bounded_cache.hpp"
#include "dispatch/problem_key.hpp"
#include "matmill/matmill.hpp"
#include "runtime/gpu.hpp"

namespace matmill {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::Not;
using testing::ThrowsMessage;

/// out = [1 2; 3 4] * [1 1; 0 1]^T.
struct Small {
  alignas(256) std::array<float, 4> x = {1, 2, 3, 4};
  alignas(256) std::array<float, 4> w = {1, 1, 0, 1};
  alignas(256) std::array<float, 4> out = {};

  Problem problem() {
    Problem p;
    p.x = matrix(x.data(), DType::f32, 2, 2);
    p.w = matrix(w.data(), DType::f32, 2, 2);
    p.out = matrix(out.data(), DType::f32, 2, 2);
    return p;
  }
};

class Probe final : public Candidate {
 public:
  explicit Probe(Backend backend, std::size_t bytes = 0) : backend_(backend), bytes_(bytes) {}
  [[nodiscard]] Backend backend() const override { return backend_; }
  [[nodiscard]] std::string config() const override { return "probe"; }
  [[nodiscard]] std::size_t workspace_bytes() const override { return bytes_; }
  void launch(const Problem& /*problem*/, const Context& context) const override { launches.push_back(context); }

  mutable std::vector<Context> launches;

 private:
  Backend backend_;
  std::size_t bytes_;
};

std::string key_of(const Problem& problem) { return std::string(ProblemKey(problem).bytes()); }

TEST(ProblemKey, SeesEveryFieldThatAChoiceMayDependOn) {
  Small small;
  Problem base = small.problem();
  base.w = describe({.encoding = Encoding::int4, .asymmetric = true}, 1, 2, 128);
  const std::vector<std::function<void(Problem&)>> changes = {
      [](Problem& p) { p.device = Device::cuda(1); },
      [](Problem& p) { p.x.rows = 3; },
      [](Problem& p) { p.x.values.type = DType::f16; },
      [](Problem& p) { p.x.values.row_stride = 8; },
      [&](Problem& p) { p.x.values.data = &small.x[1]; },
      [&](Problem& p) { p.x.values.data = &small.x[2]; },
      [](Problem& p) { p.w.scales.col_stride = 2; },
      [](Problem& p) { p.w.zero_points.row_stride = 5; },
      [](Problem& p) { p.w.group_size = 64; },
      [](Problem& p) { p.w.packed = true; },
      [](Problem& p) { p.out.values.batch_stride = 99; },
      [&](Problem& p) { p.bias.data = small.x.data(); },
      [](Problem& p) { p.groups.grouping = Grouping::ends; },
      [](Problem& p) { p.options.backend = Backend::generic; },
      [](Problem& p) { p.options.allow_tf32 = true; },
      [](Problem& p) { p.options.fast_accumulation = true; },
      [](Problem& p) { p.options.constant_weights = true; },
      [](Problem& p) { p.options.batch_invariant = true; },
  };
  std::set<std::string> keys = {key_of(base)};
  for (std::size_t i = 0; i < changes.size(); ++i) {
    Problem changed = base;
    changes[i](changed);
    EXPECT_TRUE(keys.insert(key_of(changed)).second) << "change " << i;
  }
}

TEST(ProblemKey, IgnoresAddressesAndPadding) {
  Small small;
  Problem null = small.problem();
  null.x.values.data = null.w.values.data = null.out.values.data = nullptr;
  EXPECT_EQ(key_of(null), key_of(small.problem()));

  alignas(Problem) std::array<std::byte, sizeof(Problem)> memory;
  memory.fill(std::byte{0xA5});
  EXPECT_EQ(key_of(*new (memory.data()) Problem), key_of(Problem{}));
}

TEST(BoundedCache, KeepsWhatIsUsedAndForgetsTheRest) {
  BoundedCache<int> cache(4);
  int made = 0;
  const auto get = [&](const std::string& key) {
    return cache.get(key, [&] { return std::make_shared<int>(++made); });
  };
  const auto used = get("used");
  const std::weak_ptr<const int> unused = get("unused");
  for (int i = 0; i < 20; ++i) {
    get(std::to_string(i));
    EXPECT_EQ(get("used"), used);
  }
  EXPECT_EQ(made, 22);
  EXPECT_TRUE(unused.expired());
}

TEST(BoundedCache, ThreadsGetTheirValuesWhileOthersAreForgotten) {
  BoundedCache<std::string> cache(4);
  std::vector<std::jthread> threads;
  for (const int step : {1, 3, 5, 7}) {
    threads.emplace_back([&cache, step] {
      for (int i = 0; i < 5000; ++i) {
        const std::string key = std::to_string(i * step % 13);
        ASSERT_EQ(*cache.get(key, [&] { return std::make_shared<const std::string>(key); }), key);
      }
    });
  }
}

TEST(Dispatch, ThreadsShareOneChoice) {
  std::array<std::shared_ptr<const Choice<Problem>>, 4> choices;
  Problem problem = Small().problem();
  problem.options.constant_weights = true;
  {
    std::vector<std::jthread> threads;
    for (auto& choice : choices) threads.emplace_back([&] { choice = choose(problem); });
  }
  EXPECT_THAT(choices, testing::Each(choose(problem)));
}

TEST(Dispatch, AlignsTheWorkspaceAndRefusesOneThatIsTooSmall) {
  Small small;
  const Probe probe(Backend::cpu, 512);
  alignas(256) std::array<std::byte, 1024> memory{};
  const std::size_t asked = caller_workspace_bytes<Problem>(probe);
  run<Problem>(probe, small.problem(), {nullptr, &memory[1], asked});
  ASSERT_EQ(probe.launches.size(), 1U);
  EXPECT_EQ(probe.launches[0].workspace, &memory[256]);
  EXPECT_EQ(probe.launches[0].workspace_bytes, 512U);

  const auto run_with = [&](void* data, std::size_t bytes) {
    return [=, &probe, &small] { run<Problem>(probe, small.problem(), {nullptr, data, bytes}); };
  };
  EXPECT_THAT(run_with(&memory[1], asked - 1),
              ThrowsMessage<Error>(HasSubstr("has 766 bytes, but this call needs 767")));
  EXPECT_THAT(run_with(nullptr, asked), ThrowsMessage<Error>(HasSubstr("has 0 bytes")));
  EXPECT_EQ(probe.launches.size(), 1U);
}

TEST(Dispatch, AnEmptyOutputLaunchesNothing) {
  Problem problem = Small().problem();
  problem.x = problem.out = matrix(nullptr, DType::f32, 0, 2);
  const Probe probe(Backend::cpu, 512);
  run<Problem>(probe, problem, {});
  EXPECT_TRUE(probe.launches.empty());
  problem.device = Device::cuda();
  for (const Backend backend : backends_for(problem.device)) {
    EXPECT_EQ(offer(backend, problem, Breadth::all).candidates.size(), 1U) << name(backend);
  }
}

TEST(Api, MultipliesAndExplains) {
  Small small;
  matmul(small.problem());
  EXPECT_THAT(small.out, testing::ElementsAre(3, 2, 7, 4));
  EXPECT_EQ(workspace_bytes(small.problem()), 0U);
  const Explanation explanation = explain(small.problem());
  EXPECT_EQ(explanation.backend, Backend::cpu);
  EXPECT_THAT(explanation.reason, AllOf(HasSubstr("cpu"), Not(HasSubstr("refused"))));
}

TEST(Api, BadCallsFailEvenAfterAGoodOneWasRemembered) {
  Small small;
  matmul(small.problem());
  Problem problem = small.problem();
  problem.w.values.data = nullptr;
  EXPECT_THAT([&] { matmul(problem); }, ThrowsMessage<Error>(HasSubstr("w has a null pointer")));
  problem = small.problem();
  problem.w.cols = 3;
  EXPECT_THAT([&] { matmul(problem); }, ThrowsMessage<Error>(HasSubstr("w has 3")));
  problem = small.problem();
  problem.options.backend = Backend::hopper;
  EXPECT_THAT([&] { matmul(problem); },
              testing::Throws<Error>(AllOf(testing::Property(&Error::code, ErrorCode::unsupported),
                                           testing::Property(&Error::what, HasSubstr("tensors are on the CPU")))));
}

TEST(Api, AMissingDeviceIsUnavailable) {
  Problem problem = Small().problem();
  problem.device = Device::cuda(gpu_count());
  EXPECT_THAT([&] { explain(problem); },
              testing::Throws<Error>(testing::Property(&Error::code, ErrorCode::unavailable)));
}

TEST(Api, AWorkspaceKeepsOutgrownMemory) {
  Workspace workspace(Device::cpu());
  EXPECT_EQ(workspace.context(0).workspace, nullptr);
  const Context first = workspace.context(100);
  std::memset(first.workspace, 7, 100);
  EXPECT_EQ(workspace.context(50).workspace, first.workspace);
  const Context second = workspace.context(1000, &workspace);
  EXPECT_GE(second.workspace_bytes, 1000U);
  EXPECT_EQ(second.stream, &workspace);
  std::memset(second.workspace, 9, 1000);
  EXPECT_EQ(std::string_view(static_cast<const char*>(first.workspace), 100), std::string(100, 7));
}

}  // namespace
}  // namespace matmill
