// The variants of the mixture-of-experts layer.
#include <gmock/gmock.h>

#include <array>
#include <cmath>
#include <set>

#include "backends/cases.hpp"
#include "backends/hopper/hopper.hpp"
#include "backends/steps/chunked_layer.hpp"
#include "dispatch/dispatch.hpp"
#include "kernels/moe/arrange.cuh"
#include "matmill/matmill.hpp"
#include "measure/cases/hazards.hpp"
#include "runtime/device.hpp"
#include "support/simt_emulator.hpp"

namespace matmill {
namespace {

using measure::Case;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr Device kCpu = Device::cpu();

/// One token of one value, 2, which goes with weight 0.5 to an expert whose gate is 1.5 x, up -4 x and down 3 x.
struct TinyLayer {
  std::array<uint16_t, 1> x = {encode_f16(2)};
  std::array<uint16_t, 2> gate_up = {encode_f16(1.5F), encode_f16(-4)};
  std::array<uint16_t, 1> down = {encode_f16(3)};
  int32_t id = 0;
  float weight = 0.5F;
  float out = NAN;
  MoeProblem problem;

  explicit TinyLayer(Activation activation, int64_t rows = 2) {
    problem.x = matrix(x.data(), DType::f16, 1, 1);
    problem.w_gate_up = matrix(gate_up.data(), DType::f16, rows, 1);
    problem.w_down = matrix(down.data(), DType::f16, 1, 1);
    problem.out = matrix(&out, DType::f32, 1, 1);
    problem.top_k = 1;
    problem.topk_ids = {&id, DType::i32};
    problem.topk_weights = {&weight};
    problem.activation = activation;
  }

  void expect(double value) {
    moe(problem);
    EXPECT_NEAR(out, value, 0x1p-10 * std::abs(value)) << name(problem.activation);
  }
};

TEST(Layer, AppliesEachActivation) {
  using enum Activation;
  struct Curve {
    Activation alone;
    Activation gated;
    double at_three;
  };
  for (const auto& [alone, gated, at_three] : {Curve{silu, swiglu, 2.857722}, Curve{gelu, geglu, 2.995950},
                                               Curve{gelu_tanh, geglu_tanh, 2.996363}, Curve{relu2, reglu2, 9}}) {
    TinyLayer(alone, 1).expect(0.5 * 3 * at_three);
    TinyLayer(gated).expect(0.5 * 3 * at_three * -8);
  }
}

TEST(Layer, ClampsBeforeItActivatesAndWeighsTheBias) {
  TinyLayer layer(Activation::swiglu);
  layer.problem.swiglu = {.slope = 0.5F, .limit = 2, .up_offset = 1};
  layer.expect(0.5 * 3 * (2 / (1 + std::exp(-1))) * (-2 + 1));

  std::array<float, 3> biases = {-4, 7.5F, 10};
  layer.problem.gate_up_bias = {&biases[0]};
  layer.problem.down_bias = {&biases[2]};
  layer.expect(0.5 * (3 * (-1 / (1 + std::exp(0.5))) * (-0.5 + 1) + 10));
  layer.problem.w_gate_up.rows = layer.problem.w_down.cols = 0;
  layer.expect(0.5 * 10);
}

TEST(Layer, CanWeighTheInputInstead) {
  TinyLayer layer(Activation::reglu2);
  layer.problem.weights_on_input = true;
  layer.expect(3 * 1.5 * 1.5 * -4);
}

TEST(Layer, RefusesWhatMakesNoSense) {
  const auto refuses = [](const char* message, auto change) {
    TinyLayer layer(Activation::swiglu);
    change(layer.problem);
    EXPECT_THAT([&] { moe(layer.problem); }, ThrowsMessage<Error>(HasSubstr(message)));
  };
  float amax = 1;
  refuses("a layer needs one", [](MoeProblem& p) { p.activation = Activation::none; });
  refuses("here [1, 1, 2]", [](MoeProblem& p) { p.activation = Activation::relu2; });
  refuses("only swiglu takes", [](MoeProblem& p) { p.activation = Activation::geglu, p.swiglu.limit = 7; });
  refuses("limit -7", [](MoeProblem& p) { p.swiglu.limit = -7; });
  refuses("slope nan", [](MoeProblem& p) { p.swiglu.slope = NAN; });
  refuses("down_bias has type i32", [&](MoeProblem& p) { p.down_bias = {&amax, DType::i32}; });
  refuses("a static scale needs", [&](MoeProblem& p) { p.activation_amax = &amax; });
  refuses("overlap the values of x", [](MoeProblem& p) { p.out = p.x; });
  refuses("overlap the values of topk_weights", [](MoeProblem& p) { p.out.values = p.topk_weights; });
}

TEST(PlantedLayerFault, EachVariantThatIsLeftOutIsCaught) {
  Case spec = measure::layer_case(Format::nvfp4_a16, 3, 64, 32, measure::random_routing(4, 2, 3, 1));
  spec.epilogue.swiglu = measure::kTightSwiglu;
  spec.bias_type = DType::f32;
  spec.variant = {true, true, true, {}};
  spec.w.tensor_scale_per_row = true;
  test::Layer layer(spec, kCpu);
  const auto passes = [&](auto change) {
    MoeProblem problem = layer.workload.problem();
    change(problem);
    moe(problem);
    return layer.verify().ok();
  };
  EXPECT_TRUE(passes([](MoeProblem&) {}));
  EXPECT_FALSE(passes([](MoeProblem& p) { p.swiglu.slope = 1; }));
  EXPECT_FALSE(passes([](MoeProblem& p) { p.swiglu.limit = 0; }));
  EXPECT_FALSE(passes([](MoeProblem& p) { p.swiglu.up_offset = 0; }));
  EXPECT_FALSE(passes([](MoeProblem& p) { p.gate_up_bias = {}; }));
  EXPECT_FALSE(passes([](MoeProblem& p) { p.down_bias.batch_stride = 0; }));
  EXPECT_FALSE(passes([](MoeProblem& p) { p.weights_on_input = false; }));
  EXPECT_FALSE(passes([](MoeProblem& p) { p.gate_up_order = nullptr; }));
  EXPECT_FALSE(passes([](MoeProblem& p) { p.down_order = nullptr; }));
  EXPECT_FALSE(passes([](MoeProblem& p) { p.w_gate_up.tensor_scale_per_row = false; }));
}

TEST(Arrange, WeighsReordersAndClearsUnusedSlots) {
  std::array<float, 6> tokens = {1, 2, 3, 10, 20, 30};
  std::array<float, 4> weights = {2, NAN, 3, 5};
  const std::array<int32_t, 9> order = {2, 0, 1, 0, 0, 0, -5, 99, 1};
  const std::array<int32_t, 4> offsets = {0, 1, 1, 3};
  const std::array<int32_t, 4> slot_of_pair = {2, -1, 0, 1};
  std::vector<float> slots(12, NAN);
  emulate<kernels::ArrangeSlots>(
      4, {matrix(tokens.data(), DType::f32, 2, 3).values, false, matrix(slots.data(), DType::f32, 4, 3),
          matrix(weights.data(), DType::f32, 2, 2).values, order.data(), offsets.data(), slot_of_pair.data(), 3, 2});
  EXPECT_THAT(slots, ElementsAre(90, 30, 60, 50, 150, 100, 2, 6, 4, 0, 0, 0));
}

MoeProblem problem_of(const Case& spec) {
  measure::Memory memory(kAbsentH100, measure::Memory::Kind::pretend);
  return measure::LayerWorkload(spec, memory).problem();
}

MoeOffer on_hopper(const MoeProblem& layer, Breadth breadth = Breadth::default_only) {
  GpuInfo gpu;
  gpu.compute_capability = 90;
  gpu.sm_count = 132;
  return chunked_layer::offer(layer, [&](const MoeProblem& chunk) { return hopper::offer(chunk, gpu, breadth); });
}

TEST(LayerWorkspace, StaysWithinTheDocumentedBoundForAnyBatch) {
  constexpr int64_t kHidden = 7168;
  constexpr int64_t kIntermediate = 256;
  MoeProblem layer = problem_of(
      measure::layer_case(Format::fp8_block, 256, kHidden, kIntermediate, measure::random_routing(1, 8, 8, 1)));
  for (const int64_t tokens : {4096, 8192, 8193, 1000000}) {
    layer.x.rows = layer.out.rows = tokens;
    const int64_t slots = std::min(8 * tokens, chunked_layer::kMostSlots);
    const auto fused = on_hopper(layer).candidates.at(0);
    EXPECT_EQ(fused->config().ends_with("in chunks"), tokens > 8192);
    EXPECT_GE(fused->workspace_bytes(), 4096 * 8 * 2 * kHidden);
    EXPECT_LE(fused->workspace_bytes(), slots * (2 * kHidden + 4 * kIntermediate) + slots / 8 * 2 * kHidden);
    EXPECT_LE(offer(Backend::generic, layer, Breadth::all).candidates.at(0)->workspace_bytes(),
              slots * (6 * kHidden + 14 * kIntermediate));
  }
}

TEST(FusedLayer, TakesEveryVariantAndOffersConfigsOfBothProducts) {
  for (const measure::HazardKind& kind : measure::variant_hazards()) {
    for (const Case& spec : kind.cases(false)) {
      if (spec.task != measure::Task::layer || spec.k % 16 != 0) continue;
      const MoeOffer offered = on_hopper(problem_of(spec));
      ASSERT_EQ(offered.refusal, "") << summary(spec);
      const bool straddles_scales =
          spec.format == Format::fp8_block && out_cols(spec) % 64 != 0 && spec.n != out_cols(spec);
      EXPECT_EQ(offered.candidates.at(0)->config().find("unfused") != std::string::npos, straddles_scales)
          << summary(spec);
    }
  }
  const Case spec = measure::layer_case(Format::bf16, 8, 1024, 512, measure::random_routing(64, 2, 8, 1));
  std::set<std::string> gate_ups;
  std::set<std::string> downs;
  for (const auto& candidate : on_hopper(problem_of(spec), Breadth::all).candidates) {
    const std::string config = candidate->config();
    gate_ups.insert(config.substr(0, config.find("down:")));
    downs.insert(config.substr(config.find("down:")));
  }
  EXPECT_GT(gate_ups.size(), 3);
  EXPECT_GT(downs.size(), 3);
}

}  // namespace
}  // namespace matmill
