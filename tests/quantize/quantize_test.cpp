// What the formats promise, on the CPU. kernels_test.cpp shows that a GPU gives the same bits.
#include <gmock/gmock.h>

#include <limits>

#include "quantize/host_tensor.hpp"

namespace matmill {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr Storage kNvfp4 = {.encoding = Encoding::nvfp4};
constexpr Storage kMxfp4 = {.encoding = Encoding::mxfp4};

/// Checks the codes up to `last`, and the ties and near-ties between them.
template <class Code>
void expect_nearest_even(float (*decode)(Code), Code (*encode)(float), unsigned last, unsigned sign) {
  for (unsigned code = 0; code < last; ++code) {
    const float low = decode(code);
    const float middle = low + (decode(code + 1) - low) / 2;
    ASSERT_EQ(encode(low), code);
    ASSERT_EQ(encode(std::nextafter(middle, 0.0F)), code);
    ASSERT_EQ(encode(middle), code + code % 2);
    ASSERT_EQ(encode(-std::nextafter(middle, kInfinity)), sign + code + 1);
    ASSERT_EQ(decode(sign + code), -low);
  }
}

TEST(Codecs, RoundToNearestEven) {
  expect_nearest_even(decode_bf16, encode_bf16, 0x7F7F, 0x8000);
  expect_nearest_even(decode_f16, encode_f16, 0x7BFF, 0x8000);
  expect_nearest_even(decode_e4m3, encode_e4m3, 0x7E, 0x80);
  expect_nearest_even(decode_e5m2, encode_e5m2, 0x7B, 0x80);
  expect_nearest_even(decode_e2m1, encode_e2m1, 7, 8);
}

TEST(Codecs, KeepToTheirRanges) {
  EXPECT_EQ(decode_f16(encode_f16(65519)), 65504);
  EXPECT_EQ(decode_f16(encode_f16(65520)), kInfinity);
  EXPECT_EQ(decode_f16(1), 0x1p-24F);
  EXPECT_EQ(decode_e4m3(encode_e4m3(-kInfinity)), -448);
  EXPECT_EQ(decode_e5m2(encode_e5m2(kInfinity)), 57344);
  EXPECT_EQ(decode_e2m1(encode_e2m1(100)), 6);
  EXPECT_EQ(encode_e4m3(-0.0F), 0x80);
  EXPECT_EQ(encode_e2m1(-0.0F), 0);
  EXPECT_EQ(decode_e8m0(0), 0x1p-127F);
  EXPECT_EQ(decode_e8m0(encode_e8m0(2.5F)), 4);
  const float nan = std::nanf("");
  for (const float value : {decode_bf16(encode_bf16(nan)), decode_f16(encode_f16(nan)), decode_e4m3(encode_e4m3(nan)),
                            decode_e5m2(encode_e5m2(nan)), decode_e8m0(encode_e8m0(nan))}) {
    EXPECT_TRUE(std::isnan(value));
  }
}

TEST(Dequantize, DecodesEveryNvfp4ScaleExactly) {
  const HostTensor tensor(describe(kNvfp4, 1, 127, 16));
  store_float(tensor->tensor_scale, 0, 0, 0, 1);
  for (int row = 0; row < 127; ++row) {
    const uint64_t every_code = 0xFEDCBA9876543210U;
    std::memcpy(&tensor.bytes()[std::size_t{8} * row], &every_code, sizeof every_code);
    static_cast<uint8_t*>(tensor->scales.data)[row] = row;
  }
  const HostTensor decoded(plain(DType::bf16, 1, 127, 16));
  dequantize(Device::cpu(), packed_copy(tensor), decoded);
  decoded.for_each([&](int64_t, int64_t row, int64_t col) {
    const double scale = row < 8 ? std::ldexp(row, -9) : std::ldexp(8 + row % 8, static_cast<int>(row / 8) - 10);
    const double value = std::array{0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0}[col % 8] * (col < 8 ? 1 : -1);
    ASSERT_EQ(decoded.at(0, row, col), value * scale) << row << ", " << col;
  });
}

TEST(Quantize, HasTheKnownErrorOnNormalData) {
  const HostTensor source = normal_values(plain(DType::bf16, 1, 512, 1024));
  for (const auto& [storage, rule, expected] : {std::tuple{kNvfp4, ScaleRule::static_6, 9.08},
                                                {kNvfp4, ScaleRule::static_4, 9.66},
                                                {kNvfp4, ScaleRule::mse, 7.56},
                                                {kNvfp4, ScaleRule::mae, 7.80},
                                                {kNvfp4, ScaleRule::abs_max, 7.98},
                                                {kMxfp4, ScaleRule::static_6, 13.3},
                                                {kMxfp4, ScaleRule::static_4, 20.7},
                                                {kMxfp4, ScaleRule::ocp_floor, 13.2}}) {
    const HostTensor result = quantized(source, storage, with_rule(rule));
    double sum = 0;
    source.for_each([&](int64_t, int64_t row, int64_t col) {
      sum += std::pow(result.at(0, row, col) - source.at(0, row, col), 2);
    });
    EXPECT_NEAR(1000 * sum / (512 * 1024), expected, expected / 100) << name(storage.encoding) << " " << name(rule);
  }
}

TEST(Quantize, Int4IsWithinHalfAStep) {
  const HostTensor source = normal_values(plain(DType::f32, 2, 20, 203));
  for (int64_t col = 0; col < source->cols; ++col) {
    source.set(0, 0, col, 0);
    source.set(0, 1, col, 5 + source.at(0, 1, col));
    source.set(0, 2, col, 1e-7F * source.at(0, 2, col));
  }
  for (const Storage& storage : quantized_storages()) {
    if (storage.encoding != Encoding::int4) continue;
    const HostTensor result = quantized(source, storage);
    source.for_each([&](int64_t batch, int64_t row, int64_t col) {
      const float step = block_scale(result, batch, row, col);
      ASSERT_LE(std::abs(result.at(batch, row, col) - source.at(batch, row, col)), step * 0.50001F);
      ASSERT_LT(step, storage.asymmetric ? 0.6F : 1.2F);
    });
  }
}

TEST(Quantize, StochasticRoundingKeepsTheMean) {
  constexpr int kDraws = 20000;
  const HostTensor pattern = normal_values(plain(DType::f32, 1, 1, 32));
  Tensor repeated = pattern;
  repeated.rows = kDraws;
  repeated.values.row_stride = 0;
  for (const auto& [storage, rounding] :
       {std::pair{kNvfp4, Rounding::stochastic_unbiased}, {kMxfp4, Rounding::stochastic}}) {
    QuantizeOptions options = with_rule(ScaleRule::static_6);
    options.rounding = rounding;
    const HostTensor result = quantized(repeated, storage, options);
    for (int64_t col = 0; col < 32; ++col) {
      double sum = 0;
      for (int64_t row = 0; row < kDraws; ++row) sum += result.at(0, row, col);
      const double deviation_bound = block_scale(result, 0, 0, col) * outer_scale(result, 0, 0) / std::sqrt(kDraws);
      EXPECT_NEAR(sum / kDraws, pattern.at(0, 0, col), 4 * deviation_bound) << col;
    }
    EXPECT_TRUE(same_bytes(quantized(repeated, storage, options).bytes(), result.bytes()));
    options.seed = 1;
    EXPECT_FALSE(same_bytes(quantized(repeated, storage, options).bytes(), result.bytes()));
  }
}

TEST(Quantize, NonFiniteValuesSpoilOnlyWhatSharesTheirScale) {
  for (const Storage& storage : quantized_storages()) {
    for (const float poison : {std::nanf(""), -kInfinity}) {
      const HostTensor source = normal_values(plain(DType::bf16, 2, 130, 144));
      const HostTensor clean = quantized(source, storage);
      source.set(0, 0, 0, poison);
      const HostTensor result = quantized(source, storage);
      const ScaleBlock block = storage.encoding == Encoding::nvfp4 ? ScaleBlock{0, 0} : scale_block(result);
      int wrong = 0;
      source.for_each([&](int64_t batch, int64_t row, int64_t col) {
        const bool shares = batch == 0 && block_of(row, block.rows) == 0 && block_of(col, block.cols) == 0;
        const float value = result.at(batch, row, col);
        wrong += (shares ? std::isnan(value) : value == clean.at(batch, row, col)) ? 0 : 1;
      });
      EXPECT_EQ(wrong, 0) << describe_for_failure(result);
    }
  }
}

TEST(Quantize, AGivenAmaxSaturatesAndKeepsNvfp4ScalesFinite) {
  const HostTensor source = normal_values(plain(DType::f32, 1, 2, 16));
  source.set(0, 0, 0, std::nanf(""));
  source.set(0, 0, 1, -kInfinity);
  source.set(0, 1, 0, 1000);
  const float amax = 4;
  QuantizeOptions options = with_rule(ScaleRule::static_6);
  options.amax = &amax;
  const HostTensor result = quantized(source, kNvfp4, options);
  EXPECT_EQ(result.at(0, 0, 0), 0);
  EXPECT_EQ(result.at(0, 0, 1), -amax);
  EXPECT_EQ(result.at(0, 1, 0), amax);
}

TEST(Quantize, KeepsZerosAndTinyTensorsFinite) {
  const HostTensor source(plain(DType::f32, 1, 256, 256));
  for (const float lone : {0.0F, 1.0F, 1e-42F}) {
    std::ranges::fill(source.bytes(), 0);
    source.set(0, 200, 3, lone);
    for (const Storage& storage : quantized_storages()) {
      const HostTensor result = quantized(source, storage);
      double sum = 0;
      source.for_each([&](int64_t, int64_t row, int64_t col) { sum += std::abs(result.at(0, row, col)); });
      EXPECT_EQ(sum, result.at(0, 200, 3)) << describe_for_failure(result);
      EXPECT_NEAR(sum, lone, 0.07) << describe_for_failure(result);
    }
  }
}

TEST(Quantize, GivesATensorWithoutColumnsFiniteScales) {
  EXPECT_EQ(outer_scale(quantized(plain(DType::bf16, 2, 3, 0), {.encoding = Encoding::fp8_row}), 1, 2), 0);
  EXPECT_EQ(outer_scale(quantized(plain(DType::bf16, 2, 3, 0), kNvfp4), 1, 2), 0);
  const Tensor nothing = plain(DType::bf16, 1, 0, 64);
  EXPECT_NO_THROW(quantize(Device::cpu(), nothing, describe_quantized(kNvfp4, nothing)));
}

TEST(Pack, KeepsEveryBitAndCanBeRefilled) {
  for (const Storage& storage : quantized_storages()) {
    const Tensor shape = plain(DType::bf16, 2, 70, 233);
    const HostTensor weight = quantized(normal_values(shape), storage);
    const HostTensor packed = packed_copy(quantized(normal_values(shape, 2), storage));
    pack(Device::cpu(), weight, packed);
    SCOPED_TRACE(describe_for_failure(packed));
    EXPECT_EQ(packed->packed, traits(storage.encoding).packs);
    weight.for_each(
        [&](int64_t b, int64_t row, int64_t col) { ASSERT_EQ(packed.at(b, row, col), weight.at(b, row, col)); });
    const HostTensor restored(describe_unpacked(packed));
    unpack(Device::cpu(), packed, restored);
    EXPECT_TRUE(same_bytes(restored.bytes(), weight.bytes()));
    if (!packed->packed) continue;
    for (int64_t col = 0; col < 256; ++col) {
      const int64_t row = col < 233 ? 127 : 0;
      EXPECT_EQ(is_fp8(storage.encoding) ? element_value(packed, 1, row, col) : load_code(packed, 1, row, col), 0);
      EXPECT_LE(std::abs(block_scale(packed, 1, 127, col)), 0x1p-127F);
    }
  }
}

TEST(Swizzle, GoesBothWays) {
  for (const Storage& storage : {kNvfp4, kMxfp4, Storage{.encoding = Encoding::mxfp8}}) {
    const HostTensor source = normal_values(plain(DType::bf16, 2, 130, 80));
    const HostTensor original = quantized(source, storage);
    std::vector<uint8_t> swizzled(swizzled_scale_bytes(original));
    swizzle_scales(Device::cpu(), packed_copy(original), swizzled.data());
    const HostTensor restored = quantized(source, storage);
    std::memset(restored->scales.data, 0, 2 * restored->scales.batch_stride);
    unswizzle_scales(Device::cpu(), swizzled.data(), restored);
    EXPECT_TRUE(same_bytes(restored.bytes(), original.bytes()));
  }
}

TEST(Quantize, ExplainsBadCallsAndWritesNothing) {
  const HostTensor source = normal_values(plain(DType::bf16, 1, 4, 24));
  const HostTensor target(describe_quantized(kNvfp4, source));
  const auto expect_error = [&](const Tensor& to, const QuantizeOptions& options, const char* reason,
                                Device device = Device::cpu()) {
    EXPECT_THAT([&] { quantize(device, source, to, options); },
                testing::ThrowsMessage<Error>(testing::HasSubstr(reason)));
  };
  const auto with = [](bool QuantizeOptions::*flag) {
    QuantizeOptions options;
    options.*flag = true;
    return options;
  };
  expect_error(target, with_rule(ScaleRule::static_6), "these options need 2688");
  expect_error(target, with_rule(ScaleRule::ocp_floor), "does not apply to nvfp4");
  expect_error(target, with(&QuantizeOptions::hadamard), "multiple of 16 columns, not 24");
  expect_error(target, with(&QuantizeOptions::transpose), "the result has shape [1, 24, 4]");
  expect_error(target, {}, "ask quantize_workspace_bytes()", Device::cuda());
  expect_error(source, {}, "the target is plain");
  expect_error(describe_packed(target), {}, "then call pack");
  expect_error(describe_quantized(kNvfp4, source), {}, "null pointer");
  expect_error(describe({.encoding = Encoding::int4}, 1, 4, 24), with(&QuantizeOptions::square_blocks),
               "only to nvfp4");
  EXPECT_THROW(pack(Device::cpu(), target, HostTensor(describe_packed(describe(kMxfp4, 1, 4, 24)))), Error);
  EXPECT_THAT(target.bytes(), testing::Each(HostTensor::kFiller));
}

}  // namespace
}  // namespace matmill
