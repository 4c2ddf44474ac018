#include "backends/steps/staged_operands.hpp"

#include <gmock/gmock.h>

#include "core/formats.hpp"
#include "kernels/align_rows.cuh"
#include "matmill/quantize.hpp"
#include "support/simt_emulator.hpp"

namespace matmill {
namespace {

using kernels::AlignRows;

TEST(AlignRows, CopiesRowsOfEveryAlignmentAndLength) {
  constexpr int64_t kBatches = 2;
  constexpr int64_t kRows = 9;  // with an odd stride, the rows of both batches meet every alignment
  for (const int64_t bytes : {1, 15, 16, 33, 48, 2047, 2048, 2100}) {
    const int64_t stride = bytes | 1;
    const int64_t padded = round_up(bytes, 16);
    std::vector<uint8_t> source((kBatches * kRows - 1) * stride + bytes);
    for (std::size_t i = 0; i < source.size(); ++i) source[i] = 1 + i % 251;
    std::vector<uint8_t> expected(kBatches * kRows * padded + 16, 0);
    for (int64_t row = 0; row < kBatches * kRows; ++row) {
      std::copy_n(&source[row * stride], bytes, &expected[row * padded]);
    }
    std::fill_n(expected.end() - 16, 16, 0xFF);
    std::vector<uint8_t> target(expected.size(), 0xFF);
    const AlignRows::Params params = {source.data(), kRows * stride, stride, target.data(), kBatches, kRows, bytes};
    emulate<AlignRows>(AlignRows::blocks(params), params);
    EXPECT_EQ(target, expected) << bytes;
  }
}

TEST(StagedOperands, AWeightThatIsCopiedIsNoLongerConstantAndAHugeOneIsNotCopied) {
  Problem problem;
  problem.device = Device::cuda();
  problem.x = matrix(nullptr, DType::bf16, 4, 4095);
  problem.w = transposed(matrix(nullptr, DType::bf16, 4095, 100));
  problem.options.constant_weights = true;
  std::vector<Problem> asked;
  const auto refuse = [&](const Problem& product) {
    asked.push_back(product);
    return Offer{};
  };
  staged_operands::offer(problem, refuse);
  ASSERT_EQ(asked.size(), 2);
  EXPECT_EQ(asked[0].x.values.row_stride, 4096);
  EXPECT_EQ(std::pair(asked[0].w.values.row_stride, asked[0].w.values.col_stride), std::pair(1L, 104L));
  EXPECT_EQ(std::pair(asked[1].w.values.row_stride, asked[1].w.values.col_stride), std::pair(4096L, 1L));
  EXPECT_FALSE(asked[0].options.constant_weights);

  problem.w = matrix(nullptr, DType::bf16, 140000, 4095);
  staged_operands::offer(problem, refuse);
  EXPECT_EQ(asked.size(), 2);
}

TEST(StagedOperands, APackedWeightOfAnyEncodingIsLeftAsItIs) {
  alignas(256) static std::byte slabs[256];
  for (const Encoding encoding : kEncodings) {
    if (!traits(encoding).packs) continue;
    Problem problem;
    problem.device = Device::cuda();
    problem.x = matrix(nullptr, DType::bf16, 3, 51);
    problem.w = describe_packed(describe({.encoding = encoding}, 1, 37, 51));
    problem.w.values.data = slabs;
    std::vector<const void*> weights;
    const auto refuse = [&](const Problem& product) {
      weights.push_back(product.w.values.data);
      return Offer{};
    };
    staged_operands::offer(problem, refuse);
    EXPECT_THAT(weights, testing::AllOf(testing::Not(testing::IsEmpty()), testing::Each(slabs))) << name(encoding);

    problem.x.values.row_stride = 56;
    EXPECT_FALSE(staged_operands::has_awkward_matrix(problem)) << name(encoding);
  }
}

}  // namespace
}  // namespace matmill
