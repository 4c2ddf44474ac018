// The strip kernel in the emulator, with the parameters that the back end would launch it with.
#include "kernels/mma/strips.cuh"

#include <gmock/gmock.h>

#include "backends/cases.hpp"
#include "backends/mma/mma.hpp"
#include "backends/mma/strip_layer.hpp"
#include "backends/operands.hpp"
#include "backends/steps/moe_steps.hpp"
#include "support/simt_emulator.hpp"

namespace matmill::mma {
namespace {

using kernels::Operands;
using kernels::StripParams;
using kernels::StripRole;
using kernels::StripShape;
using measure::Case;
using test::with;

const GpuInfo kCard = {.name = "a small card", .compute_capability = 90, .sm_count = 4, .pci_bus_id = ""};

template <Operands kOperands, StripRole kRole,
          StripShape kShape = StripShape{.operands = kOperands, .role = kRole, .strips = 2, .depth = 2}>
bool emulate_if(const StripLaunch& launch, const StripParams& params) {
  if (launch.kernel() != strip_kernel(kShape)) return false;
  emulate_grid(
      launch.shape().grid[0], static_cast<int>(launch.shape().threads),
      [&params] { kernels::Strips<kShape>::run(params); }, static_cast<int>(launch.shape().grid[1]),
      launch.shape().shared_bytes);
  return true;
}

template <Operands... kAll>
void emulate_any(const StripLaunch& launch, const StripParams& params) {
  using enum StripRole;
  const bool known = ((emulate_if<kAll, dense>(launch, params) || emulate_if<kAll, by_expert>(launch, params) ||
                       emulate_if<kAll, by_token>(launch, params)) ||
                      ...);
  ASSERT_TRUE(known) << launch.kernel().type;
}

void emulate_strips(const StripLaunch& launch, const StripParams& params) {
  using enum DType;
  emulate_any<Operands{bf16, bf16}, Operands{e4m3, e4m3, Encoding::fp8_row}, Operands{e4m3, e4m3, Encoding::fp8_block},
              Operands{bf16, e4m3, Encoding::fp8_block}, Operands{bf16, u4, Encoding::int4, bf16, 128},
              Operands{f16, u4, Encoding::int4, f16, 32, true}, Operands{bf16, e2m1, Encoding::nvfp4},
              Operands{bf16, e2m1, Encoding::mxfp4}, Operands{e4m3, u4, Encoding::int4, bf16, 32, true}>(launch,
                                                                                                         params);
}

StripConfig config_of(const StripSizes& sizes, int capacity, int teams, int parts) {
  return {{.operands = sizes.operands, .role = sizes.role, .strips = 2, .depth = 2}, capacity, teams, parts, 1};
}

/// The same sizes in every format that the emulator has.
std::vector<Case> in_every_format(const std::function<Case(Format)>& make) {
  std::vector<Case> cases;
  for (const Format format : {Format::bf16, Format::fp8_tensor, Format::fp8_row, Format::fp8_block, Format::int4,
                              Format::nvfp4_a16, Format::mxfp4_a16}) {
    cases.push_back(make(format));
  }
  cases.push_back(with(make(Format::fp8_a16), [](Case& c) { c.w_encoding = Encoding::fp8_block; }));
  cases.push_back(with(make(Format::int4),
                       [](Case& c) { c.activation_type = DType::f16, c.group_size = 32, c.asymmetric = true; }));
  cases.push_back(with(make(Format::int4_a8), [](Case& c) { c.group_size = 32, c.asymmetric = true; }));
  for (Case& spec : cases) spec.data = measure::Data::varied;
  return cases;
}

void expect_product_right(const Case& spec, int capacity, int teams, int parts) {
  test::Product product(spec, Device::cpu());
  const Problem& problem = product.workload.problem();
  ASSERT_EQ(strip_refusal(problem), "") << summary(spec);
  const StripSizes sizes = sizes_of(problem, kCard);
  const StripLaunch launch(sizes, config_of(sizes, capacity, teams, parts));
  emulate_strips(launch, launch.params(problem));
  EXPECT_EQ(product.verify().fault, "") << summary(spec);
}

TEST(StripKernel, MultipliesRaggedSizesInEveryFormat) {
  for (Case spec : in_every_format([](Format format) { return measure::dense_case(format, 11, 80, 656); })) {
    spec.bias_type = DType::f32;
    expect_product_right(spec, 8, 2, 2);
  }
}

TEST(StripKernel, AppliesAGateAndAddsToTheOutput) {
  for (Case spec : in_every_format([](Format format) { return measure::dense_case(format, 3, 288, 160); })) {
    spec.epilogue = {Activation::swiglu, true};
    spec.bias_type = DType::bf16;
    expect_product_right(spec, 3, 1, 2);
  }
}

void expect_layer_right(const Case& spec, StripRole down_role) {
  test::Layer prepared(spec, Device::cpu());
  const MoeProblem& layer = prepared.workload.problem();
  const StripSizes down = down_sizes(layer, kCard, down_role);
  const StripLayer candidate(
      layer, kCard,
      {config_of(gate_up_sizes(layer, kCard), 2, 1, 2),
       down_role == StripRole::by_token ? config_of(down, 1, layer.top_k, 2) : config_of(down, 2, 2, 1)});
  const Buffer workspace(Device::cpu(), candidate.workspace_bytes());
  fill_bytes(Device::cpu(), workspace.data(), 0xFF, workspace.size());
  const auto [first, second] = candidate.params(layer, workspace.data());
  emulate_strips(candidate.launches()[0], first);
  emulate_strips(candidate.launches()[1], second);
  if (down_role == StripRole::by_expert) {
    combine(layer, {nullptr, nullptr, first.routing.slot_of_pair},
            matrix(second.epilogue.out.data, layer.x.values.type, layer.x.rows * layer.top_k, layer.x.cols), nullptr);
  }
  EXPECT_EQ(prepared.verify().fault, "") << summary(spec);
}

TEST(StripKernel, RunsALayerWhoseChoicesRepeatOrAreSkipped) {
  measure::LayerRouting routing;
  routing.top_k = 2;
  routing.ids = {3, 3, 0, -1, 3, 1, 9, 2};
  routing.expert_map = {1, -1, 2, 0};
  for (const Case& spec :
       in_every_format([&](Format format) { return measure::layer_case(format, 3, 144, 48, routing); })) {
    expect_layer_right(spec, StripRole::by_token);
    expect_layer_right(spec, StripRole::by_expert);
  }
}

}  // namespace
}  // namespace matmill::mma
