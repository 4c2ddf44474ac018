// Groups that divide k and a layer's training passes: on the CPU, and their kernels in the emulator.
#include <gmock/gmock.h>

#include <array>
#include <cmath>
#include <cstring>

#include "backends/cases.hpp"
#include "backends/training/pass_plan.hpp"
#include "kernels/generic_matmul.cuh"
#include "matmill/matmill.h"
#include "measure/cases/hazards.hpp"
#include "measure/verify/pass_workload.hpp"
#include "support/simt_emulator.hpp"

namespace matmill {
namespace {

using measure::Case;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;
using PreparedPass = test::Prepared<measure::PassWorkload>;

constexpr Device kCpu = Device::cpu();

std::vector<Case> cases_of(std::string_view kind) {
  return std::ranges::find(measure::gradient_hazards(), kind, &measure::HazardKind::name)->cases(true);
}

/// x is 1, 2, 4, 8 and NaN, and w is all ones.
struct TinyGradient {
  std::array<float, 5> x = {1, 2, 4, 8, NAN};
  std::array<float, 5> w = {1, 1, 1, 1, 1};
  std::array<float, 3> out = {100, 100, 100};
  std::array<int32_t, 4> offsets = {-3, 1, 1, 4};
  Problem problem;

  TinyGradient() {
    problem.x = matrix(x.data(), DType::f32, 1, 5);
    problem.w = matrix(w.data(), DType::f32, 1, 5);
    problem.out = place(describe({.type = DType::f32}, 3, 1, 1), out.data());
    problem.groups = {.grouping = Grouping::offsets, .index = offsets.data(), .divides_k = true};
  }
};

TEST(GroupsThatDivideK, SumEachRange) {
  TinyGradient gradient;
  matmul(gradient.problem);
  EXPECT_THAT(gradient.out, ElementsAre(1, 0, 14));
  gradient.problem.groups.grouping = Grouping::ends;
  gradient.offsets = {2, 1, 3};
  gradient.problem.epilogue.accumulate = true;
  matmul(gradient.problem);
  EXPECT_THAT(gradient.out, ElementsAre(1 + 3, 0, 14 + 6));
}

TEST(GroupsThatDivideK, HaveTheirBoundsRaisedToWholeGroups) {
  const std::array<int32_t, 4> offsets = {0, 1, 128, 257};
  const KRanges ranges = {{IndexKind::offsets, offsets.data(), 3, 300}, 128};
  const auto bounds = [&](int32_t expert) {
    return std::pair(ranges.range(expert).first_row, ranges.range(expert).rows);
  };
  EXPECT_THAT((std::array{bounds(0), bounds(1), bounds(2)}),
              ElementsAre(std::pair(0, 128), std::pair(128, 0), std::pair(128, 172)));
}

TEST(GroupsThatDivideK, RefuseWhatMakesNoSense) {
  const auto refuses = [](const char* message, auto change) {
    TinyGradient gradient;
    change(gradient.problem);
    EXPECT_THAT([&] { matmul(gradient.problem); }, ThrowsMessage<Error>(HasSubstr(message)));
  };
  refuses("the grouping is masked", [](Problem& p) { p.groups.grouping = Grouping::masked; });
  refuses("the grouping is none", [](Problem& p) { p.groups.grouping = Grouping::none; });
  refuses("w has 3", [](Problem& p) { p.w.batches = 3; });
  refuses("no bias or activation", [](Problem& p) { p.bias = p.w.values; });
  refuses("no bias or activation", [](Problem& p) { p.epilogue.activation = Activation::silu; });
  refuses("both in fp8-group", [](Problem& p) { p.w = describe({.encoding = Encoding::fp8_row}, 1, 1, 5); });
  refuses("takes f16 or bf16 to fp8-group", [](Problem& p) { p.quantize_x.encoding = Encoding::fp8_group; });
}

TEST(GenericKernel, TakesGroupsThatDivideK) {
  for (const Format format : {Format::bf16, Format::fp8_block}) {
    test::Product product(measure::weight_gradient_case(format, Grouping::offsets, std::array{3, 0, 70}, 5, 130, 9),
                          kCpu);
    const Problem& problem = product.workload.problem();
    emulate<kernels::GenericOverRanges>(4, {{problem.x, problem.w, problem.out, {}, {}}, k_ranges(problem)});
    EXPECT_EQ(product.verify().fault, "") << name(format);
  }
}

TEST(TrainingCasts, ScaleAsTheQuantizersPowersOfTwoDo) {
  Recipe recipe = {};
  recipe.target.values.type = DType::e4m3;
  recipe.rule = Rule::ue8m0;
  recipe.least_amax = kernels::kLeastTrainingAmax;
  const auto bits = [](Fp8Scaling scaling) {
    return std::pair{float_bits(with_canonical_nan(scaling.scale)), float_bits(with_canonical_nan(scaling.multiplier))};
  };
  for (uint32_t leading = 0; leading <= 0x7FFF; ++leading) {
    for (const uint32_t trailing : {0U, 1U, 0xFFFFU}) {
      const uint32_t amax = leading << 16U | trailing;
      ASSERT_EQ(bits(kernels::training_scaling(amax)), bits(Fp8Codec::scaling(recipe, {amax, 0}))) << amax;
    }
  }
}

struct Emulator {
  void operator()(const kernels::SortStep& step) const { emulate<kernels::SortPairs>(step.blocks(), step); }
  void operator()(const kernels::TileListStep& step) const { emulate<kernels::ListTiles>(1, step); }

  void operator()(const kernels::RouterGradientStep& step) const {
    emulate<kernels::SumRouterGradient>(step.blocks(), step);
  }

  void operator()(const kernels::BiasGradientStep& step) const {
    (step.has_vectors() ? emulate<kernels::SumBiasGradient<true>>
                        : emulate<kernels::SumBiasGradient<false>>)(step.blocks(), step);
  }

  /// The variants that the cases below reach.
  template <class Step>
  void operator()(const Step& step) const {
    ASSERT_EQ(step.has_vectors(), step.grid.type == DType::bf16);
    using Vectors = kernels::SlotTiles<Step, DType::bf16, true>;
    const auto run = step.has_vectors() ? Vectors::run : kernels::SlotTiles<Step, DType::f16, false>::run;
    emulate_grid(
        step.grid.tile_count * step.grid.across(), Vectors::kThreads, [&] { run(step); }, 1, stash_bytes(step));
  }
};

/// Stands in for a product that gathers as it fetches.
void multiply(const training::SlotProduct& product) {
  Problem problem = product.problem;
  if (product.gathered == nullptr) return matmul(problem);
  const bool along_k = problem.groups.divides_k;
  const Tensor tokens = along_k ? transposed(problem.*product.gathered) : problem.x;
  const int64_t slots = problem.groups.index[along_k ? problem.out.batches : problem.w.batches];
  std::vector<uint16_t> rows(slots * tokens.cols);
  for (int64_t slot = 0; slot < slots; ++slot) {
    const auto* token =
        static_cast<uint16_t*>(tokens.values.data) + product.token_of_slot[slot] * tokens.values.row_stride;
    std::copy_n(token, tokens.cols, &rows[slot * tokens.cols]);
  }
  const Tensor gathered = matrix(rows.data(), tokens.values.type, slots, tokens.cols);
  problem.*product.gathered = along_k ? transposed(gathered) : gathered;
  matmul(problem);
}

struct Route {
  bool emulates = false;
  Gatherer gatherer = Gatherer::step;
  std::size_t most_decoded_bytes = training::kMostDecodedBytes;
};

/// Gives the bytes of the workspace.
std::size_t run_plan(const MoePassProblem& problem, const Route& route) {
  Arena measured;
  training::plan_pass(problem, measured, route.gatherer, route.most_decoded_bytes);
  const Buffer workspace(kCpu, measured.used());
  std::memset(workspace.data(), 0xFF, workspace.size());
  Arena arena(workspace.data());
  for (const training::Stage& stage : training::plan_pass(problem, arena, route.gatherer, route.most_decoded_bytes)) {
    if (const auto* product = std::get_if<training::SlotProduct>(&stage)) {
      multiply(*product);
    } else if (const auto* step = std::get_if<training::Step>(&stage); step != nullptr && route.emulates) {
      std::visit(Emulator{}, *step);
    } else {
      training::launch(kCpu, stage, nullptr);
    }
  }
  return arena.used();
}

Case small_layer(Format format, Pass pass, int64_t hidden = 64, int64_t intermediate = 32) {
  Case spec = measure::layer_case(format, 3, hidden, intermediate, measure::random_routing(9, 2, 3, 1));
  spec.epilogue.swiglu = measure::kTightSwiglu;
  spec.bias_type = DType::f32;
  return measure::pass_case(measure::varied(spec), pass);
}

TEST(Pass, ItsKernelsAreRightInTheEmulator) {
  std::vector<Case> cases = cases_of("layer-passes");
  cases.resize(16);  // both formats in three variants, and then f16 at odd sizes
  std::erase_if(cases, [](const Case& spec) { return spec.format == Format::bf16 && spec.m > 9; });
  for (const Case& spec : cases) {
    PreparedPass pass(spec, kCpu);
    run_plan(pass.workload.pass(), {.emulates = true});
    EXPECT_EQ(pass.verify().fault, "") << summary(spec);
  }
}

TEST(Pass, ItsSortIsStableAndSkipsWhatItMust) {
  constexpr int32_t kExperts = 5;
  constexpr int32_t kPairs = 4500;
  std::vector<int64_t> ids(kPairs);
  std::vector<float> weights(kPairs);
  for (int64_t pair = 0; pair < kPairs; ++pair)
    ids[pair] = pair * pair % 7 * 2 - 1, weights[pair] = static_cast<float>(pair);
  const auto sorted = [&](auto run) {
    std::vector<int32_t> found(kExperts + 1 + 2 * kPairs);
    std::vector<float> found_weights(kPairs);
    const kernels::Choices choices = {{ids.data(), DType::i64, 0, 3}, 3, kPairs, nullptr, 0, kExperts};
    run(kernels::SortStep{{choices, &found[0], &found[kExperts + 1], &found[kExperts + 1 + kPairs]},
                          {weights.data(), DType::f32, 0, 3},
                          found_weights.data()});
    return std::pair(found, found_weights);
  };
  const auto emulated = sorted(Emulator{});
  EXPECT_EQ(emulated, sorted(training::run_on_cpu));
  EXPECT_TRUE(std::is_sorted(emulated.second.begin(), emulated.second.begin() + emulated.first[2]));
}

TEST(Pass, ItsCastsHaveTheQuantizersBits) {
  constexpr int32_t kCols = 136;
  const std::array<int32_t, 4> offsets = {0, 131, 131, 140};
  measure::Memory memory(kCpu);
  const measure::Operand source(memory, measure::lay_out({.type = DType::bf16}, {1, 140, kCols}));
  source.fill({measure::Data::varied, 1, 1e-7F});
  const Tensor plain = source.tensor();
  const Tensor expected_rows = measure::cast_for_training(memory, plain);
  for (const bool emulates : {false, true}) {
    Arena arena(memory.take(1 << 18));
    const training::Tiling tiling({IndexKind::offsets, offsets.data(), 3, 140}, arena);
    const Tensor rows = arena.take(describe({.encoding = Encoding::fp8_group}, 1, 140, kCols));
    const Tensor columns = tiling.take_columns(arena, kCols);
    const kernels::CopyStep copy = {{plain.values, nullptr, nullptr},
                                    tiling.grid(kCols, DType::bf16),
                                    {{{}, {rows.values, rows.scales}, {columns.values, columns.scales}}}};
    for (const training::Step& step : {training::Step(tiling.listing()), training::Step(copy)}) {
      emulates ? std::visit(Emulator{}, step) : training::run_on_cpu(step);
    }
    ASSERT_THAT(std::vector(tiling.padded_groups().index, tiling.padded_groups().index + 4),
                ElementsAre(0, 256, 256, 384));
    const auto differences = [](const Tensor& found, const Tensor& expected) {
      int count = 0;
      for (int64_t i = 0; i < found.rows * found.cols; ++i) {
        const int64_t row = i / found.cols;
        const int64_t col = i % found.cols;
        count += decode_element<float>(found, 0, row, col) !=
                 (col < expected.cols ? decode_element<float>(expected, 0, row, col) : 0);
      }
      return count;
    };
    EXPECT_EQ(differences(rows, expected_rows), 0);
    for (const auto& [slots, padded] :
         {std::pair{Segment{0, 0, 131}, Segment{0, 0, 256}}, {{2, 131, 9}, {2, 256, 128}}}) {
      const Tensor expected = measure::cast_for_training(memory, columns_in(transposed(plain), slots));
      EXPECT_EQ(differences(columns_in(columns, padded), expected), 0);
    }
  }
}

TEST(Pass, ProductsThatGatherGiveTheSameBits) {
  for (const Pass direction : {Pass::forward, Pass::backward}) {
    PreparedPass pass(small_layer(Format::bf16, direction), kCpu);
    const std::size_t bytes = run_plan(pass.workload.pass(), {});
    const uint64_t expected = pass.verify().checksum;
    EXPECT_LE(run_plan(pass.workload.pass(), {.gatherer = Gatherer::product}), bytes);
    EXPECT_EQ(pass.verify().checksum, expected);
  }
}

TEST(Pass, FrozenWeightsAreDecodedInPieces) {
  for (const Format format : {Format::int4, Format::nvfp4_a16, Format::fp8_a16}) {
    PreparedPass pass(small_layer(format, Pass::backward), kCpu);
    const std::size_t whole = run_plan(pass.workload.pass(), {});
    EXPECT_EQ(pass.verify().fault, "") << name(format);
    EXPECT_LT(run_plan(pass.workload.pass(), {.most_decoded_bytes = 10000}), whole - 10000);
    EXPECT_EQ(pass.verify().fault, "") << name(format);
  }
}

TEST(PlantedPassFault, EachWrongTermIsCaughtInTheGradientsThatItEnters) {
  for (const Format format : {Format::bf16, Format::fp8_block}) {
    PreparedPass pass(small_layer(format, Pass::backward), kCpu);
    const auto fault = [&](auto change) {
      MoePassProblem problem = pass.workload.pass();
      change(problem);
      moe_pass(problem);
      return pass.verify().fault;
    };
    EXPECT_EQ(fault([](MoePassProblem&) {}), "");
    const std::string unclamped = fault([](MoePassProblem& p) { p.swiglu.limit = 0; });
    const std::string reweighed = fault([](MoePassProblem& p) { p.topk_weights.col_stride = 0; });
    for (const auto& [member, name, extents] : gradient_parts({})) {
      EXPECT_THAT(member == &MoeGradients::down_bias ? reweighed : unclamped, HasSubstr(std::string(name)));
    }
    EXPECT_THAT(fault([](MoePassProblem& p) { p.down_bias = {}; }), HasSubstr("gradients.topk_weights"));
  }
}

TEST(Pass, RefusesWhatMakesNoSense) {
  const PreparedPass pass(small_layer(Format::bf16, Pass::backward), kCpu);
  const auto refuses = [&](const char* message, auto change) {
    MoePassProblem problem = pass.workload.pass();
    change(problem);
    EXPECT_THAT([&] { moe_pass(problem); }, ThrowsMessage<Error>(HasSubstr(message)));
  };
  const int32_t order = 0;
  refuses("the pass is 2", [](MoePassProblem& p) { p.pass = Pass{2}; });
  refuses("kept has type f32", [](MoePassProblem& p) { p.kept.type = DType::f32; });
  refuses("kept has a null pointer", [](MoePassProblem& p) { p.kept.data = nullptr; });
  refuses("the output's gradient, has type f16", [](MoePassProblem& p) { p.out.values.type = DType::f16; });
  refuses("act-order", [&](MoePassProblem& p) { p.down_order = &order; });
  refuses("gradients.down_bias has values of shape", [](MoePassProblem& p) { p.gradients.down_bias.batch_stride = 0; });
  refuses("overlap the values of out", [](MoePassProblem& p) { p.gradients.x = p.out.values; });
  refuses("overlap the values of w_down", [](MoePassProblem& p) { p.gradients.w_down = p.w_down.values; });
  refuses("overlap the values of gradients.x",
          [](MoePassProblem& p) { p.gradients.down_bias.data = p.gradients.x.data; });
}

TEST(Pass, RunsFromC) {
  // One token, 2, goes with weight 0.5 to an expert that gives 3 * (1.5 x)^2. The output's gradient is 1.
  std::array<uint16_t, 5> halves = {encode_f16(2), encode_f16(1.5F), encode_f16(3), 0, 0};
  int32_t id = 0;
  float weight = 0.5F;
  std::array<float, 4> gradients = {};
  matmill_moe_pass_problem problem = {};
  matmill_moe_problem& layer = problem.layer;
  for (auto* half = halves.data(); matmill_tensor * tensor : {&layer.x, &layer.w_gate_up, &layer.w_down, &layer.out}) {
    ASSERT_EQ(matmill_matrix(half++, MATMILL_F16, 1, 1, tensor), MATMILL_OK);
  }
  layer.device = MATMILL_CPU;
  layer.top_k = 1;
  layer.activation = MATMILL_ACTIVATION_RELU2;
  layer.topk_ids = {&id, MATMILL_I32, 0, 0, 0, 1};
  layer.topk_weights = {&weight, MATMILL_F32, 0, 0, 0, 1};
  problem.kept = {&halves[4], MATMILL_F16, 0, 0, 0, 1};
  ASSERT_EQ(matmill_moe_pass(&problem, nullptr), MATMILL_OK) << matmill_last_error();
  EXPECT_EQ(decode_f16(halves[3]), 13.5);

  halves[3] = encode_f16(1);
  problem.pass = MATMILL_PASS_BACKWARD;
  auto& wanted = problem.gradients;
  for (float* value = gradients.data();
       matmill_view * view : {&wanted.x, &wanted.topk_weights, &wanted.w_gate_up, &wanted.w_down}) {
    *view = {value++, MATMILL_F32, 0, 0, 0, 1};
  }
  ASSERT_EQ(matmill_moe_pass(&problem, nullptr), MATMILL_OK) << matmill_last_error();
  EXPECT_THAT(gradients, ElementsAre(13.5, 27, 18, 4.5));
}

}  // namespace
}  // namespace matmill
