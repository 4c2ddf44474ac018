#include "kernels/fp8_decoders.cuh"

#include <gtest/gtest.h>

#include <array>
#include <cmath>

#include "kernels/packed_layout.cuh"
#include "kernels/quantize/interleave.cuh"

namespace matmill::kernels {
namespace {

/// With `first` from 0 to 15, every place of a step sees every code.
uint32_t code_at(int first, int row, int col) { return (first + 7 * row + 3 * col + col / 16) % 16; }

/// A lane's share of the first step of rows 0 and 8.
Words<2> packed_step(Encoding encoding, int first, int lane) {
  Words<2> words = {};
  for (int i = 0; i < 2 * 32; ++i) {
    const packed::CodePlace place = packed::code_place(8 * (i / 32), i % 32);
    if (place.word / 4 == lane)
      words.word[place.word % 4] |= packed::deposit_code(encoding, place, code_at(first, i / 32, i % 32));
  }
  return words;
}

/// Calls expect(byte, row, code) for every byte of a step, with the code of the column that it will be multiplied by.
template <class Decode, class Expect>
void for_each_weight(Encoding encoding, Decode decode, Expect expect) {
  const Words<4> columns = interleaved({{0x03020100, 0x07060504, 0x0B0A0908, 0x0F0E0D0C}});
  for (int i = 0; i < 16 * 4; ++i) {
    const int lane = i % 4;
    Fp8Step step;
    decode(step, packed_step(encoding, i / 4, lane));
    for (int j = 0; j < 16; ++j) {
      const int reg = j / 4;
      const int col = 16 * (reg / 2) + static_cast<uint8_t>(columns.word[lane] >> j % 4 * 8);
      expect(static_cast<uint8_t>(step[reg] >> j % 4 * 8), reg % 2, code_at(i / 4, reg % 2, col));
    }
  }
}

TEST(Fp8Decoders, EveryInt4CodeAndZeroPointIsExact) {
  const auto expect_with = [](std::array<uint32_t, 2> zeros, auto decode) {
    for_each_weight(
        Encoding::int4, [&](Fp8Step& step, Words<2> words) { decode(step, words, zeros[0] | zeros[1] << 8); },
        [&](uint8_t byte, int row, uint32_t code) {
          ASSERT_EQ(512 * decode_e4m3(byte), static_cast<float>(code) - static_cast<float>(zeros.at(row)));
        });
  };
  expect_with({8, 8}, Int4AsFp8::decode<false>);
  for (uint32_t zero = 0; zero < 16; ++zero) expect_with({zero, 15 - zero}, Int4AsFp8::decode<true>);
}

TEST(Fp8Decoders, Mxfp4IsExactUnlessItSaysThatScalesLieTooFarApart) {
  for (const int greatest : {0, 13, 40, 127, 254}) {
    for (int i = 0; i < 4 * std::min(greatest + 1, 30); ++i) {
      const int group = i % 4;
      const std::array own = {greatest - i / 4, greatest / 2};
      const std::array others = {greatest, greatest / 2 + 1};
      Words<2> scales = {};
      for (int j = 0; j < 8; ++j)
        scales.word[j / 4] |= static_cast<uint32_t>((j / 2 == group ? own : others).at(j % 2)) << j % 4 * 8;
      const Mxfp4AsFp8 decoder = Mxfp4AsFp8::fitted(scales);
      const bool is_too_wide = i / 4 > 26;
      ASSERT_EQ(decoder.is_too_wide({{0, 1}}, group), is_too_wide);
      ASSERT_TRUE(Mxfp4AsFp8::usual(scales).misses_a_scale() || !is_too_wide);
      ASSERT_FALSE(decoder.is_too_wide({}, group));
      for_each_weight(
          Encoding::mxfp4,
          [&](Fp8Step& step, Words<2> words) { decoder.decode(step, is_too_wide ? Words<2>{} : words, group); },
          [&](uint8_t byte, int row, uint32_t code) {
            const double value = is_too_wide ? 0 : std::ldexp(double{decode_e2m1(code)}, own.at(row) - 127);
            ASSERT_EQ(double{decode_e5m2(byte)} * decoder.scale(row), value);
          });
    }
  }
}

TEST(Fp8Decoders, TheUsualMxfp4CeilingIsExactUnlessItSaysThatItMissesAScale) {
  for (int i = 0; i < 8 * 256; ++i) {
    const int place = i % 8;
    const int scale = i / 8;
    Words<2> scales = {{0x78787878, 0x78787878}};
    scales.word[place / 4] ^= static_cast<uint32_t>(scale ^ 0x78) << place % 4 * 8;
    const Mxfp4AsFp8 decoder = Mxfp4AsFp8::usual(scales);
    ASSERT_EQ(decoder.misses_a_scale(), scale < 107 || scale > 133);
    if (decoder.misses_a_scale()) continue;
    for_each_weight(
        Encoding::mxfp4, [&](Fp8Step& step, Words<2> words) { decoder.decode(step, words, place / 2); },
        [&](uint8_t byte, int row, uint32_t code) {
          ASSERT_EQ(double{decode_e5m2(byte)} * decoder.scale(row),
                    std::ldexp(double{decode_e2m1(code)}, (row == place % 2 ? scale : 0x78) - 127));
        });
  }
}

TEST(Fp8Decoders, AnMxfp4ScaleOf255MakesOnlyItsRowNan) {
  const Mxfp4AsFp8 decoder = Mxfp4AsFp8::fitted({{0x7F7F7F7F, 0x7FFF7F7F}});
  EXPECT_TRUE(std::isnan(decoder.scale(0)));
  EXPECT_FALSE(std::isnan(decoder.scale(1)));
}

}  // namespace
}  // namespace matmill::kernels
