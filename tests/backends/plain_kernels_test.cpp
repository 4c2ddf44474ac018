// The generic kernel and the layer's steps in the emulator, and the unfused layer on the CPU.
#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "backends/cases.hpp"
#include "backends/steps/moe_step_params.hpp"
#include "core/problem.hpp"
#include "dispatch/dispatch.hpp"
#include "kernels/generic_matmul.cuh"
#include "kernels/moe/gather.cuh"
#include "matmill/matmill.hpp"
#include "runtime/device.hpp"
#include "support/simt_emulator.hpp"

namespace matmill {
namespace {

using kernels::GenericMatmul;
using measure::Case;
using test::with;

void emulate_generic(const Problem& problem, int64_t most_blocks) {
  const GenericMatmul::Params params = {problem.x, problem.w, problem.out, problem.bias, group_index(problem)};
  emulate<GenericMatmul>(std::min(GenericMatmul::most_tiles(params), most_blocks), params);
}

void expect_generic_right(const Case& spec) {
  test::Product product(spec, Device::cpu());
  emulate_generic(product.workload.problem(), 3);
  EXPECT_EQ(product.verify().fault, "") << summary(spec);
}

TEST(GenericKernel, TakesEveryFormatAndLayout) {
  for (const Format format : measure::all_formats()) {
    for (const Case& spec : test::variants(format, 5, 19, 150)) expect_generic_right(spec);
    expect_generic_right(test::variants(format, 70, 131, 37).front());
    expect_generic_right(with(measure::dense_case(format, 3, 5, 0), [](Case& c) { c.bias_type = DType::f16; }));
  }
}

TEST(GenericKernel, TakesEveryGrouping) {
  const std::vector<int32_t> rows = {3, 0, 70, 1, 0};
  for (const Grouping grouping :
       {Grouping::offsets, Grouping::starts, Grouping::ends, Grouping::aligned, Grouping::masked}) {
    for (const Format format : {Format::fp8_block, Format::nvfp4_a16}) {
      expect_generic_right(
          with(measure::grouped_case(format, grouping, rows, 130, 40, 5), [](Case& c) { c.bias_type = DType::f32; }));
    }
  }
  expect_generic_right(with(measure::grouped_case(Format::bf16, Grouping::offsets, rows, 8, 8),
                            [](Case& c) { c.index = {-4, 9, 9, 1000, 74, -1}; }));
}

/// A layer of which only the routing and the output exist.
struct RoutingCase {
  MoeProblem layer;
  std::vector<int64_t> wide_ids;
  std::vector<int32_t> narrow_ids;

  /// Ids run from -2 to `id_limit`, and `spare` unused ones follow each token's.
  RoutingCase(int64_t tokens, int32_t top_k, int32_t experts, int32_t id_limit, DType type, int64_t spare = 0)
      : wide_ids(tokens * (top_k + spare)) {
    std::mt19937 random(tokens);
    for (int64_t& id : wide_ids) id = static_cast<int64_t>(random() % (id_limit + 3)) - 2;
    narrow_ids.assign(wide_ids.begin(), wide_ids.end());
    if (!wide_ids.empty()) wide_ids.back() = int64_t{1} << 32;
    layer.x.rows = tokens;
    layer.top_k = top_k;
    layer.w_gate_up.batches = experts;
    layer.topk_ids = {type == DType::i64 ? static_cast<void*>(wide_ids.data()) : narrow_ids.data(), type, 0,
                      top_k + spare, 1};
  }

  [[nodiscard]] int64_t expert(int64_t pair) const {
    const int64_t at = element_offset(layer.topk_ids, 0, pair / layer.top_k, pair % layer.top_k);
    int64_t id = layer.topk_ids.type == DType::i64 ? wide_ids[at] : narrow_ids[at];
    if (layer.expert_map != nullptr) id = id >= 0 && id < layer.global_experts ? layer.expert_map[id] : -1;
    return id >= 0 && id < layer.w_gate_up.batches ? id : -1;
  }
};

struct RoutingMemory {
  std::vector<int32_t> offsets;
  std::vector<int32_t> token_of_slot;
  std::vector<int32_t> slot_of_pair;

  explicit RoutingMemory(const MoeProblem& layer)
      : offsets(layer.w_gate_up.batches + 1, -77),
        token_of_slot(layer.x.rows * layer.top_k, -77),
        slot_of_pair(token_of_slot) {}

  Routing routing() { return {offsets.data(), token_of_slot.data(), slot_of_pair.data()}; }
};

void expect_sorted(const RoutingCase& given, const RoutingMemory& result) {
  std::vector<bool> taken(result.token_of_slot.size());
  for (int64_t pair = 0; pair < std::ssize(result.slot_of_pair); ++pair) {
    const int32_t slot = result.slot_of_pair[pair];
    const int64_t expert = given.expert(pair);
    ASSERT_TRUE(expert < 0 ? slot == -1 : slot >= result.offsets[expert] && slot < result.offsets[expert + 1]) << pair;
    if (expert < 0) continue;
    ASSERT_FALSE(taken.at(slot)) << pair;
    taken[slot] = true;
    ASSERT_EQ(result.token_of_slot[slot], pair / given.layer.top_k);
  }
  EXPECT_TRUE(std::ranges::is_sorted(result.offsets));
  EXPECT_EQ(result.offsets.front(), 0);
  EXPECT_EQ(result.offsets.back(), std::ranges::count(taken, true));
}

template <class Id, bool kDense>
void expect_routed(const RoutingCase& given, int64_t most_blocks = 64) {
  RoutingMemory on_cpu(given.layer);
  route(given.layer, on_cpu.routing(), nullptr);
  expect_sorted(given, on_cpu);
  RoutingMemory emulated(given.layer);
  const kernels::RouteParams params = route_params(given.layer, emulated.routing());
  ASSERT_EQ(params.choices.is_dense(), kDense);
  emulate<kernels::Route<Id, kDense>>(std::min<int64_t>(params.blocks(), most_blocks), params);
  expect_sorted(given, emulated);
}

TEST(Route, SortsPairsByExpert) {
  expect_routed<int32_t, true>({1, 8, 256, 256, DType::i32});
  expect_routed<int32_t, true>({1, 0, 4, 4, DType::i32});
  expect_routed<int64_t, true>({300, 6, 50, 52, DType::i64});
  expect_routed<int32_t, false>({200, 3, 2500, 2500, DType::i32, 2});
  expect_routed<int64_t, false>({400, 8, 1, 1, DType::i64, 1});
}

TEST(Route, TakesMoreIdsThanItsRegistersHold) {
  expect_routed<int32_t, true>({4096, 8, 1024, 1024, DType::i32}, 2);
  expect_routed<int32_t, true>({9001, 8, 7, 7, DType::i32}, 3);
}

TEST(Route, FollowsTheExpertMap) {
  const std::vector<int32_t> map = {-1, 2, -1, 0, 1, 9, -1, 2};
  RoutingCase given(333, 4, 3, 9, DType::i32);
  given.layer.expert_map = map.data();
  given.layer.global_experts = static_cast<int32_t>(map.size());
  expect_routed<int32_t, true>(given);
}

template <DType kType, bool kVectors>
void expect_combined_as_on_the_cpu(int32_t top_k, int64_t hidden, DType out_type) {
  constexpr int64_t kTokens = 3;
  RoutingCase given(kTokens, top_k, 4, 4, DType::i32);
  MoeProblem& layer = given.layer;
  RoutingMemory memory(layer);
  route(layer, memory.routing(), nullptr);

  std::mt19937 random(1);
  std::normal_distribution<float> normal;
  std::vector<float> weights;
  for (const int32_t slot : memory.slot_of_pair) weights.push_back(slot < 0 ? NAN : normal(random));
  const Buffer rows(Device::cpu(), kTokens * top_k * hidden * 2);
  fill_bytes(Device::cpu(), rows.data(), 0xFF, rows.size());
  for (int64_t i = 0; i < memory.offsets.back() * hidden; ++i) store_float(rows.data(), kType, i, normal(random));
  layer.x.values.type = kType;
  layer.topk_weights = {weights.data(), DType::f32, 0, top_k, 1};

  std::vector<float> expected(kTokens * hidden);
  std::vector<float> actual(expected);
  layer.out = matrix(expected.data(), out_type, kTokens, hidden);
  combine(layer, memory.routing(), matrix(rows.data(), kType, kTokens * top_k, hidden), nullptr);
  layer.out.values.data = actual.data();
  const kernels::CombineParams params = combine_params(layer, memory.routing(), rows.data());
  ASSERT_EQ(params.has_vector_rows(), kVectors);
  emulate<kernels::Combine<kType, kVectors>>(kTokens * params.blocks_per_token(kVectors), params);
  for (int64_t i = 0; i < kTokens * hidden; ++i) {
    ASSERT_EQ(load_float(actual.data(), out_type, i), load_float(expected.data(), out_type, i)) << i;
  }
  // The emulator poisons what is discarded, which must be whole lines.
  for (int64_t i = 0; i < memory.offsets.back() * hidden; ++i)
    ASSERT_EQ(std::isnan(load_float(rows.data(), kType, i)), hidden % 64 == 0) << i;
}

TEST(Combine, GivesTheBitsOfTheCpuAndIgnoresSkippedChoices) {
  expect_combined_as_on_the_cpu<DType::bf16, true>(8, 1040, DType::bf16);
  expect_combined_as_on_the_cpu<DType::bf16, true>(3, 1088, DType::bf16);
  expect_combined_as_on_the_cpu<DType::bf16, true>(11, 64, DType::f32);
  expect_combined_as_on_the_cpu<DType::f16, true>(2, 8, DType::f16);
  expect_combined_as_on_the_cpu<DType::f16, false>(9, 131, DType::bf16);
}

TEST(Gather, SharesASlotBetweenThreadsAndStopsAtTheLastUsedOne) {
  constexpr int64_t kCols = 300;
  const std::vector<int32_t> token_of_slot = {1, 0, 12345};
  const int32_t used_slots = 2;
  std::vector<uint16_t> tokens(2 * kCols);
  for (std::size_t i = 0; i < tokens.size(); ++i) tokens[i] = i + 1;
  std::vector<uint16_t> slots(3 * kCols);
  emulate<kernels::GatherSlots>(3, {matrix(tokens.data(), DType::bf16, 2, kCols),
                                    matrix(slots.data(), DType::bf16, 3, kCols), token_of_slot.data(), &used_slots});
  std::rotate(tokens.begin(), tokens.begin() + kCols, tokens.end());
  tokens.resize(slots.size());
  EXPECT_EQ(slots, tokens);
}

Case small_layer(Format format) {
  Case spec = measure::layer_case(format, 5, 144, 136, measure::random_routing(7, 3, 5, 1));
  spec.routing.ids[0] = spec.routing.ids[4] = -1;
  spec.routing.ids[6] = spec.routing.ids[7];
  return spec;
}

TEST(UnfusedLayer, IsRightInEveryFormat) {
  for (const Format format : measure::all_formats()) {
    if (!measure::has_layers(format)) continue;
    const Case strided = with(small_layer(format), [](Case& c) {
      c.x.transposed = true, c.out.padding = 3, c.out_type = DType::f32, c.activation_type = DType::f16;
      c.routing.id_type = DType::i64, c.routing.weight_type = DType::bf16, c.routing.expert_map = {4, -1, 2, 1, 0};
    });
    for (const Case& spec : {small_layer(format), strided}) {
      test::Layer layer(spec, Device::cpu());
      moe(layer.workload.problem());
      EXPECT_EQ(layer.verify().fault, "") << summary(spec);
    }
  }
}

TEST(UnfusedLayer, WritesZerosWhenThereIsNothingToSum) {
  test::Layer layer(small_layer(Format::fp8_block), Device::cpu());
  MoeProblem no_choices = layer.workload.problem();
  no_choices.top_k = 0;
  MoeProblem no_width = layer.workload.problem();
  no_width.w_gate_up.rows = no_width.w_down.cols = 0;
  for (const MoeProblem& problem : {no_choices, no_width}) {
    fill_bytes(Device::cpu(), problem.out.values.data, 0xFF, 7 * 144 * 2);
    moe(problem);
    for (int64_t i = 0; i < 7 * 144; ++i) ASSERT_EQ(load_float(problem.out.values, 0, 0, i), 0) << i;
  }
}

TEST(UnfusedLayer, WorkspaceFollowsTheSlotsAndNotTheExperts) {
  const auto bytes = [](int64_t tokens, int32_t experts) {
    measure::Memory memory(kAbsentH100, measure::Memory::Kind::pretend);
    const Case spec =
        measure::layer_case(Format::fp8_block, experts, 7168, 256, measure::random_routing(tokens, 8, 8, 1));
    const MoeOffer offered = offer(Backend::generic, measure::LayerWorkload(spec, memory).problem(), Breadth::all);
    return static_cast<double>(offered.candidates.at(0)->workspace_bytes());
  };
  EXPECT_NEAR(bytes(64, 1024), bytes(64, 8), 1024 * sizeof(int32_t));
  EXPECT_NEAR(bytes(128, 8) / bytes(64, 8), 2, 0.01);
}

}  // namespace
}  // namespace matmill
