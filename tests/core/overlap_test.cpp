#include "core/overlap.hpp"

#include <gmock/gmock.h>

#include <array>
#include <random>
#include <set>
#include <vector>

#include "matmill/matmill.hpp"
#include "matmill/quantize.hpp"

namespace matmill {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr Device kCpu = Device::cpu();

struct Array {
  View view;
  Extents extents;

  [[nodiscard]] std::set<const std::byte*> bytes() const {
    std::set<const std::byte*> all;
    const int bits = bits_of(view.type);
    for (int64_t i = 0; i < extents.batches * extents.rows * extents.cols; ++i) {
      const int64_t offset =
          element_offset(view, i / extents.cols / extents.rows, i / extents.cols % extents.rows, i % extents.cols);
      for (int bit = 0; bit < bits; bit += 8)
        all.insert(static_cast<std::byte*>(view.data) + (offset * bits + bit) / 8);
    }
    return all;
  }
};

TEST(Overlap, IsExactForAnyStrides) {
  std::vector<std::byte> memory(4096);
  std::mt19937 random(1);
  const auto below = [&](int limit) { return static_cast<int64_t>(random() % limit); };
  const auto draw = [&] {
    const DType type = std::array{DType::f32, DType::bf16, DType::e4m3, DType::u4}[below(4)];
    const bool nibbles = type == DType::u4;
    return Array{{&memory[below(64)], type, 2 * below(30), 2 * below(12), nibbles ? 1 : below(6)},
                 {1 + below(3), below(4), 1 + below(4)}};
  };
  int interleaved = 0;
  for (int trial = 0; trial < 5000; ++trial) {
    const Array a = draw();
    const Array b = draw();
    const auto of_a = a.bytes();
    const bool shares = std::ranges::any_of(b.bytes(), [&](const std::byte* byte) { return of_a.contains(byte); });
    const Footprint first = Footprint::of(a.view, a.extents);
    const Footprint second = Footprint::of(b.view, b.extents);
    ASSERT_EQ(overlap(first, second), shares) << trial;
    interleaved += !shares && first.start < second.end && second.start < first.end;
  }
  EXPECT_GT(interleaved, 200);
}

TEST(Overlap, TellsSlicesOfAHugeBufferApart) {
  constexpr int64_t kRows = 1 << 30;
  std::array<float, 1> start = {};
  const auto slice = [&](int first, int64_t cols, int64_t step = 1) {
    return Footprint::of({&start[0] + first, DType::f32, 0, 6144, step}, {1, kRows, cols});
  };
  EXPECT_FALSE(overlap(slice(0, 1), slice(1, 6143)));
  EXPECT_TRUE(overlap(slice(0, 2), slice(1, 6143)));
  EXPECT_TRUE(overlap(slice(0, 1), slice(1, 6144)));
  EXPECT_FALSE(overlap(slice(0, 3072, 2), slice(1, 3072, 2)));
}

auto overlaps(const char* input) {
  return ThrowsMessage<Error>(AllOf(HasSubstr("overlap the"), HasSubstr(std::string("of ") + input + " (at")));
}

TEST(Overlap, AProductWritesBesideItsInputsButNotOverThem) {
  std::array<float, 8> buffer = {1, 2, 0, 0, 3, 4, 0, 0};
  std::array<float, 4> w = {1, 10, 100, 1000};
  Problem problem;
  problem.x = matrix(buffer.data(), DType::f32, 2, 2);
  problem.x.values.row_stride = 4;
  problem.w = matrix(w.data(), DType::f32, 2, 2);
  problem.out = problem.x;
  problem.out.values.data = &buffer[2];
  matmul(problem);
  const std::array before = buffer;
  EXPECT_THAT(buffer, ElementsAre(1, 2, 21, 2100, 3, 4, 43, 4300));

  const auto changed = [&](auto change) {
    Problem other = problem;
    change(other);
    return [other] { matmul(other); };
  };
  EXPECT_THAT(changed([&](Problem& p) { p.out.values.data = &buffer[1]; }), overlaps("x"));
  EXPECT_THAT(changed([&](Problem& p) { p.out = p.w; }), overlaps("w"));
  EXPECT_THAT(changed([&](Problem& p) { p.bias.data = &buffer[5]; }), overlaps("bias"));
  EXPECT_THAT(changed([&](Problem& p) {
                p.groups = {Grouping::offsets, reinterpret_cast<int32_t*>(&buffer[1])};
              }),
              overlaps("the group index"));
  EXPECT_EQ(buffer, before);
}

TEST(Overlap, ConversionsRefuseIt) {
  alignas(256) std::array<std::byte, 16384> memory = {};
  const Tensor plain = matrix(&memory[8192], DType::bf16, 8, 64);
  const Tensor codes = place(describe({.encoding = Encoding::int4}, 1, 8, 64), memory.data());
  Tensor scales_in_source = codes;
  scales_in_source.scales.data = &memory[8192 + 1022];
  EXPECT_THAT([&] { quantize(kCpu, plain, scales_in_source); }, overlaps("the source"));
  EXPECT_THAT([&] { dequantize(kCpu, scales_in_source, plain); }, overlaps("the source"));
  Tensor scales_in_codes = codes;
  scales_in_codes.scales.data = &memory[254];
  EXPECT_THAT([&] { quantize(kCpu, plain, scales_in_codes); }, overlaps("the target"));

  QuantizeOptions search;
  search.scale_rule = ScaleRule::search;
  search.importance = static_cast<const float*>(codes.scales.data);
  EXPECT_THAT([&] { quantize(kCpu, plain, codes, search); }, overlaps("importance"));

  for (const int start : {0, 256}) {
    const Tensor packed = place(describe_packed(codes), &memory[start]);
    EXPECT_THAT([&] { pack(kCpu, codes, packed); }, overlaps("the source"));
    EXPECT_THAT([&] { unpack(kCpu, packed, codes); }, overlaps("the source"));
  }
  EXPECT_NO_THROW(pack(kCpu, codes, place(describe_packed(codes), &memory[512])));
  EXPECT_NO_THROW(pack(kCpu, plain, describe_packed(plain)));
}

}  // namespace
}  // namespace matmill
