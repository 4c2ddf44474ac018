// The tile kernel in the emulator, with the parameters that the back end would launch it with.
#include "kernels/mma/tiles.cuh"

#include <gmock/gmock.h>

#include "backends/cases.hpp"
#include "backends/mma/tile_launch.hpp"
#include "backends/steps/activations.hpp"
#include "support/simt_emulator.hpp"

namespace matmill::mma {
namespace {

using enum DType;
using kernels::Operands;
using kernels::TileShape;
using measure::Case;
using measure::dense_case;
using test::with;

constexpr Operands kBf16 = {bf16, bf16};
constexpr Operands kInt4 = {bf16, u4, Encoding::int4, bf16, 128};
constexpr Operands kFp8Block = {e4m3, e4m3, Encoding::fp8_block};

template <TileShape kShape>
void run(const Problem& problem, int splits = 1, const int32_t* gather = nullptr) {
  ASSERT_EQ(tile_refusal(problem), "");
  ASSERT_EQ(tile_kernel({tile_sizes_of(problem).operands}), tile_kernel({kShape.operands}));
  const GpuInfo card = {.name = "a small card", .compute_capability = 89, .sm_count = 2, .pci_bus_id = ""};
  const TileProduct product(problem, card, {kShape, splits});
  const Buffer workspace(Device::cpu(), product.workspace_bytes());
  fill_bytes(Device::cpu(), workspace.data(), 0xFF, workspace.size());
  Arena arena(workspace.data());
  const Activations x(problem, arena);
  x.prepare(nullptr);
  const TileProduct::Params params = product.params(problem, x.tensor(), arena, gather);
  const LaunchShape& shape = product.shape();
  emulate_grid(
      shape.grid[0], static_cast<int>(shape.threads), [&params] { kernels::Tiles<kShape>::run(params.tiles); },
      static_cast<int>(shape.grid[1]), shape.shared_bytes);
  if (params.ending) emulate<kernels::AddSplits>(kernels::AddSplits::blocks(*params.ending), *params.ending);
}

template <TileShape kShape>
void expect_right(Case spec, int splits = 1) {
  spec.data = measure::Data::varied;
  test::Product product(spec, Device::cpu());
  run<kShape>(product.workload.problem(), splits);
  EXPECT_EQ(product.verify().fault, "") << summary(spec);
}

/// No size is a multiple of a tile's, and k ends within a chunk of x.
Case ragged(Format format, int64_t m, int64_t n, int64_t k) {
  return with(dense_case(format, m, n, k - 3), [](Case& c) {
    c.x.padding = 3;
    c.w.padding = traits(traits(c.format).w).packs ? 0 : 3;
    c.bias_type = f32;
  });
}

TEST(TileKernel, DecodesEveryKindOfWeight) {
  expect_right<TileShape{kInt4, 16, 128, 3}>(ragged(Format::int4, 19, 70, 560));
  expect_right<TileShape{{f16, u4, Encoding::int4, f16, 32, true}, 16, 256}>(
      with(ragged(Format::int4, 5, 90, 304),
           [](Case& c) { c.activation_type = f16, c.group_size = 32, c.asymmetric = true; }));
  expect_right<TileShape{{bf16, e2m1, Encoding::nvfp4}, 16, 64}>(ragged(Format::nvfp4_a16, 9, 70, 592));
  expect_right<TileShape{{bf16, e2m1, Encoding::mxfp4}, 32, 128}>(ragged(Format::mxfp4_a16, 27, 40, 304));
  expect_right<TileShape{{bf16, e4m3, Encoding::mxfp8}, 16, 128}>(ragged(Format::mxfp8_a16, 9, 70, 304));
  expect_right<TileShape{{bf16, e4m3, Encoding::fp8_block}, 16, 256}>(
      with(ragged(Format::fp8_a16, 9, 150, 304), [](Case& c) { c.w_encoding = Encoding::fp8_block; }));
  expect_right<TileShape{kBf16, 16, 128}>(ragged(Format::bf16, 9, 131, 208));
}

TEST(TileKernel, KeepsTheOuterScaleOfTokensThatWereDecodedFirst) {
  expect_right<TileShape{{bf16, e2m1, Encoding::nvfp4}, 16, 64}>(
      with(dense_case(Format::nvfp4, 5, 40, 96), [](Case& c) { c.batches = 2, c.bias_type = f32; }));
}

TEST(TileKernel, RoundsNoFourBitWeightThatMeetsFp8Tokens) {
  constexpr auto kExact = kernels::Operands{e4m3, u4, Encoding::int4, bf16, 32, true}.with_widened_x();
  const auto base = [](Format format) {
    return with(dense_case(format, 9, 70, 304), [](Case& c) { c.out_type = c.bias_type.emplace(f32); });
  };
  expect_right<TileShape{kExact, 16, 128}>(
      with(base(Format::int4_a8), [](Case& c) { c.group_size = 32, c.asymmetric = true; }));
  expect_right<TileShape{{bf16, e2m1, Encoding::mxfp4}, 32, 128}>(base(Format::mxfp4_a8));
}

TEST(TileKernel, ScalesTheSumsOfEachGroupWhereInt4MustStayExact) {
  expect_right<TileShape{Operands{e4m3, u4, Encoding::int4, bf16, 32}.with_widened_x(), 16, 128}>(
      with(dense_case(Format::int4_a8, 5, 40, 288), [](Case& c) { c.group_size = 32; }));
}

TEST(TileKernel, ScalesFp8SumsByTensorRowOrBlock) {
  for (const Format format : {Format::fp8_tensor, Format::fp8_row})
    expect_right<TileShape{{e4m3, e4m3, Encoding::fp8_row}, 16, 128}>(ragged(format, 11, 70, 304));
  expect_right<TileShape{kFp8Block, 16, 256}>(ragged(Format::fp8_block, 11, 150, 304));
}

template <DType kTo>
void expect_exact_widening() {
  for (uint32_t code = 0; code < 256; ++code) {
    const auto pairs = kernels::widen_four<e4m3, kTo>((code * 0x01010101U) ^ 0x55AAFF00U);
    for (int i = 0; i < 4; ++i) {
      EXPECT_THAT(decode_half<kTo>(pairs.word[i / 2], i % 2),
                  testing::NanSensitiveFloatEq(decode_e4m3(static_cast<uint8_t>(code ^ 0x55AAFF00U >> 8 * i))));
    }
  }
}

TEST(TileKernel, WidensEveryFp8CodeWithoutTheInstruction) {
  expect_exact_widening<f16>();
  expect_exact_widening<bf16>();
}

TEST(TileKernel, FinishesEveryEpilogueItselfOrAfterASplit) {
  const Case gated = with(dense_case(Format::int4, 5, 160, 256), [](Case& c) {
    c.epilogue = {Activation::swiglu, true};
    c.bias_type = bf16;
  });
  for (const Case& spec : {gated, with(gated, [](Case& c) { c.n = 74, c.out.transposed = true; }),
                           with(gated, [](Case& c) { c.epilogue = {Activation::gelu}, c.quantized_out = true; })}) {
    for (const int splits : {1, 2}) expect_right<TileShape{kInt4, 16, 128, 3}>(spec, splits);
  }
  expect_right<TileShape{kFp8Block, 16, 256}>(with(dense_case(Format::fp8_block, 3, 288, 128), [](Case& c) {
    c.epilogue.activation = Activation::swiglu;
    c.quantized_out = true;
  }));
}

TEST(TileKernel, TallTilesWriteTheirTokensInTwoParts) {
  expect_right<TileShape{kInt4, 128, 256}>(dense_case(Format::int4, 101, 200, 64));
}

TEST(TileKernel, FindsTheTilesOfEveryGroupingOnFewBlocks) {
  using enum Grouping;
  const std::vector<int32_t> rows = {3, 0, 18, 1};
  for (const Grouping grouping : {offsets, starts, ends, aligned, masked}) {
    const Case spec = measure::grouped_case(Format::bf16, grouping, rows, 24, 128, grouping == starts ? 0 : 2);
    expect_right<TileShape{kBf16, 16, 128}>(with(spec, [](Case& c) { c.options.max_sms = 2; }),
                                            grouping == masked ? 2 : 1);
  }
  std::vector<int32_t> many(300);
  many[1] = many[2] = many[299] = 2;
  expect_right<TileShape{kBf16, 16, 128}>(measure::grouped_case(Format::bf16, offsets, many, 8, 8));
}

TEST(TileKernel, NumbersTheTilesOfSeveralBands) {
  expect_right<TileShape{kBf16, 16, 128}>(dense_case(Format::bf16, 150, 136, 8));
}

TEST(TileKernel, TakesTheGradientsOfExperts) {
  const std::vector<int32_t> rows = {3, 0, 70};
  expect_right<TileShape{{.w_transposed = true}, 32, 128}>(with(
      measure::grouped_case(Format::bf16, Grouping::offsets, rows, 40, 72), [](Case& c) { c.w.transposed = true; }));
  expect_right<TileShape{{.x_transposed = true, .w_transposed = true}, 64, 128}>(
      measure::weight_gradient_case(Format::bf16, Grouping::offsets, rows, 40, 56, 2));
  expect_right<TileShape{{e4m3, e4m3, Encoding::fp8_group}, 16, 128}>(
      measure::weight_gradient_case(Format::fp8_block, Grouping::offsets, std::vector{3, 0, 130}, 12, 40));
}

TEST(TileKernel, AGatheredRowHasTheSameBitsInAnyInvariantTile) {
  test::Product product(with(dense_case(Format::int4, 20, 32, 384), [](Case& c) { c.out_type = f32; }), Device::cpu());
  Problem problem = product.workload.problem();
  const auto* const out = static_cast<const float*>(problem.out.values.data);
  run<TileShape{kInt4, 32, 128}>(problem);
  const std::vector<float> last_row(out + 19 * 32, out + 20 * 32);
  const int32_t gather = 19;
  problem.out.rows = 1;
  run<TileShape{kInt4, 16, 128, 3}>(problem, 1, &gather);
  EXPECT_EQ(std::vector(out, out + 32), last_row);
}

}  // namespace
}  // namespace matmill::mma
