#include "core/problem.hpp"

#include <gmock/gmock.h>

#include <array>
#include <functional>
#include <limits>

#include "kernels/packed_layout.cuh"

namespace matmill {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

alignas(256) std::array<std::byte, 4096> memory;

Tensor tensor(Encoding encoding, int64_t batches, int64_t rows, int64_t cols) {
  return describe({.encoding = encoding}, batches, rows, cols);
}

Tensor plain(int64_t batches, int64_t rows, int64_t cols) { return tensor(Encoding::plain, batches, rows, cols); }

Problem product(const Tensor& x = plain(1, 4, 64), const Tensor& w = plain(1, 8, 64)) {
  Problem problem;
  problem.x = x;
  problem.w = w;
  problem.out = plain(x.batches, x.rows, w.rows);
  return problem;
}

MoeProblem layer(Encoding weights = Encoding::plain) {
  MoeProblem problem;
  problem.x = problem.out = plain(1, 4, 64);
  problem.w_gate_up = tensor(weights, 3, 32, 64);
  problem.w_down = tensor(weights, 3, 64, 16);
  problem.top_k = 2;
  problem.topk_ids = {.type = DType::i32, .row_stride = 2};
  problem.topk_weights = {.row_stride = 2};
  return problem;
}

template <class P>
struct Fault {
  const char* message;
  std::function<void(P&)> plant;
};

template <class P>
void expect_rejected(const P& valid, const std::vector<Fault<P>>& faults) {
  validate(valid);
  for (const auto& fault : faults) {
    P problem = valid;
    fault.plant(problem);
    EXPECT_THAT([&] { validate(problem); }, ThrowsMessage<Error>(HasSubstr(fault.message)));
  }
}

TEST(Describe, LaysOutEachPartDenselyAndApart) {
  const Tensor described = describe({.encoding = Encoding::int4, .group_size = 32, .asymmetric = true}, 2, 5, 65);
  EXPECT_EQ(described.values.row_stride, 66);
  EXPECT_EQ(described.values.batch_stride, 330);
  EXPECT_EQ(described.scales.row_stride, 3);
  EXPECT_EQ(described.zero_points.batch_stride, 15);
  EXPECT_EQ(storage_bytes(described), 512 + 256 + 256);
  const Tensor placed = place(described, memory.data());
  EXPECT_EQ(placed.values.data, memory.data());
  EXPECT_EQ(placed.scales.data, &memory[512]);
  EXPECT_EQ(placed.zero_points.data, &memory[768]);
  EXPECT_EQ(placed.tensor_scale.data, nullptr);
}

TEST(Describe, StorageFollowsStridesAndPacking) {
  Tensor padded = plain(1, 3, 8);
  padded.values.row_stride = 128;
  EXPECT_EQ(storage_bytes(padded), 768);
  EXPECT_EQ(storage_bytes(plain(1, 0, 8)), 0);

  Tensor weight = tensor(Encoding::nvfp4, 2, 65, 130);
  weight.packed = true;
  EXPECT_EQ(storage_bytes(weight), 2 * 2 * 2 * (4096 + 512) + 256);
  const Tensor placed = place(weight, nullptr);
  EXPECT_EQ(placed.scales.data, nullptr);
  EXPECT_EQ(reinterpret_cast<std::intptr_t>(placed.tensor_scale.data), packed::total_bytes(weight));
}

TEST(Describe, TransposesOnlyWhatHasNoScalesAlongRows) {
  const Tensor flipped = transposed(matrix(memory.data(), DType::f32, 3, 5));
  EXPECT_EQ(flipped.rows, 5);
  EXPECT_EQ(flipped.values.row_stride, 1);
  EXPECT_EQ(flipped.values.col_stride, 5);
  EXPECT_THROW(transposed(tensor(Encoding::fp8_row, 1, 3, 5)), Error);
}

TEST(Pairing, EveryPairOfEncodingsHasItsFormatOrIsRefused) {
  // Rows are x and columns w, in Encoding's order.
  const std::array<std::array<std::string_view, kEncodings.size()>, kEncodings.size()> expected = {{
      {"bf16", "fp8-a16", "fp8-a16", "", "fp8-a16", "int4", "nvfp4-a16", "mxfp4-a16", "mxfp8-a16"},
      {"", "fp8-tensor"},
      {"", "", "fp8-row", "", "", "int4-a8", "", "mxfp4-a8"},
      {"", "", "", "fp8-block", "fp8-block"},
      {},
      {},
      {"", "", "", "", "", "", "nvfp4"},
      {"", "", "", "", "", "", "", "mxfp4"},
      {"", "", "", "", "", "", "", "", "mxfp8"},
  }};
  for (int x = 0; x < std::ssize(expected); ++x) {
    for (int w = 0; w < std::ssize(expected); ++w) {
      const Problem problem = product(tensor(Encoding{x}, 1, 4, 64), tensor(Encoding{w}, 1, 8, 64));
      if (expected[x][w].empty()) {
        EXPECT_THROW(format_of(problem), Error) << x << " " << w;
      } else {
        EXPECT_EQ(name(format_of(problem)), expected[x][w]);
      }
    }
  }
}

TEST(Pairing, Tf32IsOptInAndLayersMatchFp8Weights) {
  Problem problem = product(matrix(nullptr, DType::f32, 4, 64), matrix(nullptr, DType::f32, 8, 64));
  EXPECT_EQ(format_of(problem), Format::fp32);
  problem.options.allow_tf32 = true;
  EXPECT_EQ(format_of(problem), Format::tf32);

  MoeProblem fp8 = layer(Encoding::fp8_block);
  EXPECT_EQ(activation_encoding(fp8), Encoding::fp8_group);
  EXPECT_EQ(format_of(fp8), Format::fp8_block);
  fp8.quantize_activations = false;
  EXPECT_EQ(format_of(fp8), Format::fp8_a16);
  EXPECT_EQ(format_of(layer(Encoding::nvfp4)), Format::nvfp4_a16);
}

TEST(Validate, NamesWhatIsWrongWithAProduct) {
  constexpr int64_t kHuge = std::numeric_limits<int64_t>::max();
  expect_rejected(product(), {{"device is -2", [](Problem& p) { p.device.index = -2; }},
                              {"back end is 9", [](Problem& p) { p.options.backend = Backend{9}; }},
                              {"w has encoding 99", [](Problem& p) { p.w.encoding = Encoding{99}; }},
                              {"values of type unknown", [](Problem& p) { p.x.values.type = DType{-1}; }},
                              {"sizes cannot be negative", [](Problem& p) { p.x.rows = -1; }},
                              {"at most 2^48", [](Problem& p) { p.x.rows = p.x.cols = kHuge; }},
                              {"strides cannot be negative", [](Problem& p) { p.w.values.row_stride = -64; }},
                              {"past 2^48", [](Problem& p) { p.w.values.row_stride = kHuge; }},
                              {"multiple of 2 bytes", [](Problem& p) { p.x.values.data = &memory[1]; }},
                              {"x is f16 and w is bf16", [](Problem& p) { p.x.values.type = DType::f16; }},
                              {"x has 63 columns", [](Problem& p) { p.x.cols = 63; }},
                              {"here [4, 8]", [](Problem& p) { p.out.cols = 7; }},
                              {"w has 2 batches", [](Problem& p) { p.w.batches = 2; }},
                              {"which overlap", [](Problem& p) { p.out.values.row_stride = 7; }},
                              {"which overlap", [](Problem& p) { p.out.values.col_stride = 0; }},
                              {"out is fp8-row", [](Problem& p) { p.out = tensor(Encoding::fp8_row, 1, 4, 8); }},
                              {"bias has type i32",
                               [](Problem& p) {
                                 p.bias = {memory.data(), DType::i32};
                               }},
                              {"only 4-bit and mxfp8 weights", [](Problem& p) { p.w.packed = true; }},
                              {"grouping is 6", [](Problem& p) { p.groups.grouping = Grouping{6}; }}});
}

TEST(Validate, NamesWhatIsWrongWithQuantizedOperands) {
  const Tensor fp4 = tensor(Encoding::nvfp4, 1, 8, 64);
  expect_rejected(product(fp4, fp4),
                  {{"x is packed", [](Problem& p) { p.x.packed = true; }},
                   {"needs e4m3", [](Problem& p) { p.w.scales.type = DType::e8m0; }},
                   {"even row and batch strides", [](Problem& p) { p.w.values.row_stride = 65; }},
                   {"tensor divisor 0", [](Problem& p) { p.w.tensor_divisor = 0; }},
                   {"multiple of 16 bytes", [](Problem& p) { p.w.packed = true, p.w.values.data = &memory[8]; }},
                   {"group size 48",
                    [](Problem& p) { p.w = describe({.encoding = Encoding::int4}, 1, 8, 64), p.w.group_size = 48; }}});
}

TEST(Validate, NamesWhatIsWrongWithGroups) {
  Problem grouped = product(plain(1, 4, 64), plain(3, 8, 64));
  grouped.groups.grouping = Grouping::offsets;
  expect_rejected(grouped, {{"both need 3", [](Problem& p) { p.groups.grouping = Grouping::masked; }},
                            {"both need 1", [](Problem& p) { p.x.batches = p.out.batches = 3; }},
                            {"w has 0 experts", [](Problem& p) { p.w.batches = 0; }},
                            {"fewer than 2^31", [](Problem& p) { p.x.rows = p.out.rows = int64_t{1} << 31; }}});
}

TEST(Validate, NamesWhatIsWrongWithALayer) {
  expect_rejected(layer(), {{"x is f32", [](MoeProblem& p) { p.x.values.type = DType::f32; }},
                            {"x is f16 and w is bf16", [](MoeProblem& p) { p.x.values.type = DType::f16; }},
                            {"the same way", [](MoeProblem& p) { p.w_down = tensor(Encoding::mxfp4, 3, 64, 16); }},
                            {"w_gate_up has 31 rows", [](MoeProblem& p) { p.w_gate_up.rows = 31; }},
                            {"here [3, 64, 16]", [](MoeProblem& p) { p.w_down.cols = 15; }},
                            {"shaped like x", [](MoeProblem& p) { p.out.rows = 3; }},
                            {"top_k is -1", [](MoeProblem& p) { p.top_k = -1; }},
                            {"below 2^31", [](MoeProblem& p) { p.top_k = 1 << 30; }},
                            {"topk_ids has type f32", [](MoeProblem& p) { p.topk_ids.type = DType::f32; }},
                            {"global_experts is 0",
                             [](MoeProblem& p) { p.expert_map = reinterpret_cast<int32_t*>(memory.data()); }}});
}

TEST(Validate, AcceptsBroadcastsTransposesAndEmptyWork) {
  Problem broadcast = product(plain(3, 4, 64), transposed(plain(1, 64, 8)));
  broadcast.out = transposed(plain(3, 8, 4));
  EXPECT_NO_THROW(validate(broadcast));
  EXPECT_THAT([&] { require_data(broadcast); }, ThrowsMessage<Error>(HasSubstr("x has a null pointer")));

  EXPECT_NO_THROW(require_data(product(plain(1, 0, 64))));
  Problem no_depth = product(plain(1, 4, 0), plain(1, 8, 0));
  EXPECT_THROW(require_data(no_depth), Error);
  no_depth.out.values.data = memory.data();
  EXPECT_NO_THROW(require_data(no_depth));
}

}  // namespace
}  // namespace matmill
