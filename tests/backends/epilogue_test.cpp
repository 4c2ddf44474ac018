// The activations, the unfused epilogue on the CPU and in the emulator, and whether verification sees their faults.
#include <gmock/gmock.h>

#include <array>
#include <cmath>
#include <cstring>
#include <limits>

#include "backends/cases.hpp"
#include "core/problem.hpp"
#include "kernels/finish_sums.cuh"
#include "matmill/matmill.hpp"
#include "matmill/quantize.hpp"
#include "measure/cases/hazards.hpp"
#include "support/simt_emulator.hpp"

namespace matmill {
namespace {

using measure::Case;
using test::Product;
using testing::ElementsAre;
using testing::FloatNear;
using testing::HasSubstr;

constexpr Device kCpu = Device::cpu();

TEST(Activations, HaveFactorsWithinAMillionth) {
  for (int step = -40000; step <= 40000; ++step) {
    const float x = static_cast<float>(step) / 2000;
    const double u = std::sqrt(2 / M_PI) * (x + 0.044715 * std::pow(x, 3));
    const double allowed = 1e-6 * std::abs(x);
    ASSERT_NEAR(kernels::gelu(x), x * (1 + std::erf(x / std::sqrt(2.0))) / 2, allowed) << x;
    ASSERT_NEAR(kernels::gelu_tanh(x), x * (1 + std::tanh(u)) / 2, allowed) << x;
    ASSERT_NEAR(kernels::silu(x), x / (1 + std::exp(-double{x})), allowed) << x;
  }
}

TEST(Activations, TakeTheLargestValuesAndKeepNan) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  for (const Activation activation : {Activation::gelu, Activation::gelu_tanh, Activation::swiglu}) {
    const kernels::Activator activate(activation, {});
    EXPECT_EQ(activate(3e38F, 1), 3e38F);
    EXPECT_EQ(activate(-3e38F, 1), 0);
    EXPECT_EQ(activate(kInfinity, 1), kInfinity);
    EXPECT_TRUE(std::isnan(activate(NAN, 1)));
  }
}

TEST(Activations, KeepNanThroughAClampOrAZero) {
  const kernels::Activator clamped(Activation::swiglu, {1.702F, 7, 1});
  EXPECT_TRUE(std::isnan(clamped(NAN, 1)));
  EXPECT_TRUE(std::isnan(clamped(1, NAN)));
  EXPECT_NEAR(clamped(INFINITY, -INFINITY), 7 * -6, 1e-3);
  EXPECT_TRUE(std::isnan(kernels::Activator(Activation::relu2, {})(NAN, 1)));
}

TEST(Epilogue, AddsTheBiasThenActivatesThenAccumulates) {
  std::array<float, 1> x = {2};
  std::array<float, 4> w = {0.25F, -1, 3, 5};
  std::array<float, 4> bias = {0.5F, 1, 4, -6};
  std::array<float, 2> out = {100, 200};
  Problem problem;
  problem.x = matrix(x.data(), DType::f32, 1, 1);
  problem.w = matrix(w.data(), DType::f32, 4, 1);
  problem.out = matrix(out.data(), DType::f32, 1, 2);
  problem.bias.data = bias.data();
  problem.epilogue = {Activation::swiglu, true};
  matmul(problem);
  EXPECT_THAT(out, ElementsAre(FloatNear(107.310586F, 2e-5F), FloatNear(198.924234F, 2e-5F)));
}

Case ending(Activation activation, bool accumulate, bool quantized, int64_t n = 400) {
  Case spec = measure::dense_case(Format::bf16, 5, n, 128);
  spec.epilogue = {activation, accumulate};
  spec.quantized_out = quantized;
  return spec;
}

/// The problem with a dense f32 output of `cols` columns in `memory`.
Problem into_f32(Problem problem, int64_t cols, measure::Memory& memory) {
  problem.out =
      measure::Operand(memory, describe({.type = DType::f32}, problem.out.batches, problem.out.rows, cols)).tensor();
  return problem;
}

TEST(Epilogue, QuantizesToTheBitsOfTheQuantizer) {
  Product product(ending(Activation::swiglu, false, true), kCpu);
  const Tensor& out = product.workload.problem().out;
  const Problem plain = into_f32(product.workload.problem(), out.cols, product.memory);
  const Tensor expected = measure::Operand(product.memory, out).tensor();
  matmul(product.workload.problem());
  matmul(plain);
  quantize(kCpu, plain.out, expected);
  EXPECT_EQ(std::memcmp(out.values.data, expected.values.data, out.rows * out.cols), 0);
  EXPECT_EQ(std::memcmp(out.scales.data, expected.scales.data, out.rows * scale_cols(out) * sizeof(float)), 0);
}

TEST(FinishKernel, GivesTheBitsOfTheCpuOnTheHardCases) {
  std::vector<Case> cases = measure::epilogue_hazards().front().cases(true);
  std::erase_if(cases, [](const Case& spec) { return spec.format != Format::bf16; });
  cases.push_back(ending(Activation::gelu, false, true, 1100));
  cases.push_back(measure::grouped_case(Format::bf16, Grouping::ends, std::vector<int32_t>(70, 1), 8, 8, 2));
  cases.back().epilogue.accumulate = true;
  for (const Case& spec : cases) {
    Product product(spec, kCpu);
    const Problem& problem = product.workload.problem();
    matmul(problem);
    const measure::Verdict on_cpu = product.verify();
    Problem bare = into_f32(problem, spec.n, product.memory);
    bare.epilogue = {};
    matmul(bare);
    const kernels::FinishStep step = {bare.out.values,
                                      problem.out,
                                      {spec.epilogue.activation, spec.epilogue.swiglu},
                                      spec.epilogue.accumulate,
                                      group_index(problem)};
    emulate<kernels::FinishSums>(kernels::FinishSums::blocks(step), step);
    const measure::Verdict emulated = product.verify();
    EXPECT_EQ(on_cpu.fault + emulated.fault, "") << summary(spec);
    EXPECT_EQ(emulated.checksum, on_cpu.checksum) << summary(spec);
  }
}

TEST(Epilogue, AccumulatesOnceIntoARowThatTwoExpertsClaim) {
  std::array<float, 3> ones = {1, 1, 1};
  std::array<float, 2> out = {10, 20};
  const std::array<int32_t, 4> offsets = {0, 1, 0, 1};
  Problem problem;
  problem.x = matrix(ones.data(), DType::f32, 2, 1);
  problem.w = place(describe({.type = DType::f32}, 3, 1, 1), ones.data());
  problem.out = matrix(out.data(), DType::f32, 2, 1);
  problem.groups = {Grouping::offsets, offsets.data()};
  problem.epilogue.accumulate = true;
  matmul(problem);
  EXPECT_THAT(out, ElementsAre(11, 20));
}

/// What verification says of a call that `change` has made the wrong one.
template <class Change>
std::string fault_with(const Case& spec, Change change) {
  Product product(spec, kCpu);
  Problem problem = product.workload.problem();
  change(problem);
  matmul(problem);
  return product.verify().fault;
}

TEST(PlantedEpilogueFault, AWrongActivationOrCountOfAdditionsIsCaught) {
  Case gelu = ending(Activation::gelu, false, false);
  gelu.out_type = DType::f32;
  const Case adding = ending(Activation::none, true, false);
  EXPECT_THAT(fault_with(gelu, [](Problem& p) { p.epilogue.activation = Activation::gelu_tanh; }), HasSubstr("wrong"));
  EXPECT_THAT(fault_with(adding, [](Problem& p) { p.epilogue.accumulate = false; }), HasSubstr("wrong"));
  EXPECT_THAT(fault_with(adding, [](Problem& p) { matmul(p); }), HasSubstr("wrong"));

  Product product(adding, kCpu);
  for (const int claimed : {3, 2}) {
    for (int call = 0; call < 3; ++call) matmul(product.workload.problem());
    EXPECT_EQ(product.workload.verify_after(claimed).ok(), claimed == 3);
  }
}

TEST(PlantedEpilogueFault, AWrongCodeOrScaleIsCaught) {
  Product product(ending(Activation::swiglu, false, true), kCpu);
  const Problem& problem = product.workload.problem();
  auto* const codes = static_cast<uint8_t*>(problem.out.values.data);
  auto* const scales = static_cast<float*>(problem.out.scales.data);
  const auto fault_after = [&](const auto& plant) {
    matmul(problem);
    plant();
    return product.verify().fault;
  };
  EXPECT_EQ(fault_after([] {}), "");
  EXPECT_THAT(fault_after([&] { codes[201] -= 2; }), HasSubstr("1 of 1000 elements are wrong, first [0, 1, 1]"));
  EXPECT_THAT(fault_after([&] { scales[3] *= 1.002F; }), HasSubstr("among the scales, 1 of 10"));
  EXPECT_THAT(fault_after([&] { scales[10] = 1; }), HasSubstr("outside the result"));
}

TEST(Epilogue, RefusesWhatMakesNoSense) {
  const auto refusal = [](const Case& spec, auto change) {
    try {
      return "accepted " + fault_with(spec, change);
    } catch (const Error& error) {
      return std::string(error.what());
    }
  };
  const Case plain = ending(Activation::none, false, false);
  const Case quantized = ending(Activation::none, false, true);
  EXPECT_THAT(refusal(plain, [](Problem& p) { p.epilogue.activation = Activation::swiglu; }),
              HasSubstr("here [5, 200]"));
  EXPECT_THAT(refusal(ending(Activation::swiglu, false, false, 7), [](Problem&) {}), HasSubstr("w has 7 rows"));
  EXPECT_THAT(refusal(plain, [](Problem& p) { p.epilogue.activation = Activation{44}; }),
              HasSubstr("activation is 44"));
  EXPECT_THAT(refusal(plain, [](Problem& p) { p.options.max_sms = -1; }), HasSubstr("max_sms is -1"));
  EXPECT_THAT(refusal(quantized, [](Problem& p) { p.epilogue.accumulate = true; }), HasSubstr("accumulated into"));
  EXPECT_THAT(refusal(quantized, [](Problem& p) { p.out.values.type = DType::e5m2; }), HasSubstr("fp8-group of e4m3"));
  EXPECT_THAT(refusal(quantized, [](Problem& p) { p.out.scales.row_stride = 0; }), HasSubstr("overlap"));
  EXPECT_THAT(refusal(quantized, [](Problem& p) { p.out.scales.data = nullptr; }),
              HasSubstr("null pointer for its scales"));
}

TEST(KeptWeights, ServeOnlyCasesThatWouldMakeTheSameOnes) {
  const Case first = measure::dense_case(Format::int4, 1, 128, 256);
  const measure::KeptWeights kept(kCpu, first, 3);
  const Case taller = test::with(first, [](Case& c) { c.m = 9; });
  ASSERT_TRUE(kept.serve(taller, 2));
  EXPECT_FALSE(kept.serve(taller, 4));
  EXPECT_FALSE(kept.serve(test::with(first, [](Case& c) { c.group_size = 64; }), 1));
  EXPECT_FALSE(kept.serve(test::with(first, [](Case& c) { c.seed = 1; }), 1));
  EXPECT_FALSE(kept.serve(test::with(first, [](Case& c) { c.n = 256; }), 1));

  Product fresh(taller, kCpu);
  measure::ProductWorkload reusing(taller, fresh.memory, 2, &kept.weights());
  reusing.prepare();
  matmul(fresh.workload.problem());
  matmul(reusing.problem());
  EXPECT_EQ(reusing.verify().checksum, fresh.verify().checksum);
}

}  // namespace
}  // namespace matmill
