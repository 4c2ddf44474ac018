// Casting a matrix and its transpose at once: on the CPU, emulated and on a GPU, against two calls of quantize().
#include <gmock/gmock.h>

#include <limits>

#include "quantize/any_device.hpp"
#include "quantize/mirrors.hpp"
#include "quantize/plans.hpp"

namespace matmill {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

/// Its rows and its columns differ in size, so that a scale in the wrong place shows.
HostTensor uneven_values(const Tensor& description) {
  HostTensor tensor = normal_values(description);
  tensor.for_each([&](int64_t batch, int64_t row, int64_t col) {
    tensor.set(batch, row, col, std::ldexp(tensor.at(batch, row, col), static_cast<int>(batch + row % 7 - col % 5)));
  });
  return tensor;
}

class BothWays : public OnEachProcessor {
 protected:
  static void run(const HostTensor& source, const HostTensor& target, const HostTensor& turned,
                  QuantizeOptions options) {
    std::vector<float> workspace(quantize_workspace_bytes(Device::cuda(), source, target, options) / 4, kInfinity);
    if (is_emulated()) {
      Emulation launch;
      return quantizing::QuantizePlan(launch, source, target, options, workspace.data()).run_both_ways(turned);
    }
    Mirrors mirrors(device());
    options = mirrors.of(options, target);
    quantize_both_ways(device(), mirrors.of(source), mirrors.of(target), mirrors.of(turned), options,
                       {nullptr, mirrors.of(std::span(workspace)), workspace.size() * sizeof(float)});
    mirrors.finish();
  }

  /// `state` holds the scales and histories of delayed scaling, or nothing.
  static void expect_as_twice(const HostTensor& source, const Storage& storage, const QuantizeOptions& options,
                              std::vector<float>& state) {
    const auto with_state = [&](std::vector<float>& floats) {
      QuantizeOptions result = options;
      if (!floats.empty()) result.delayed = {floats.data(), floats.data() + source->batches, 2, 1, false};
      return result;
    };
    Tensor padded = describe(storage, source->batches, source->cols, round_up(source->rows, 16));
    padded.cols = source->rows;
    const HostTensor target(describe_quantized(storage, source));
    const HostTensor turned(padded);
    const HostTensor expected_turned(padded);
    std::vector<float> spare_state = state;
    std::vector<float> expected_state = state;
    const HostTensor expected = quantized(source, storage, with_state(expected_state));
    quantize(Device::cpu(), transposed(source), expected_turned, with_state(spare_state));

    run(source, target, turned, with_state(state));
    EXPECT_TRUE(same_bytes(target.bytes(), expected.bytes())) << describe_for_failure(target);
    EXPECT_TRUE(same_bytes(turned.bytes(), expected_turned.bytes())) << describe_for_failure(turned);
    EXPECT_EQ(state, expected_state);
  }

  static void expect_each_encoding(const HostTensor& source) {
    SCOPED_TRACE(describe_for_failure(source));
    std::vector<float> none;
    QuantizeOptions powers = with_rule(ScaleRule::ue8m0);
    powers.least_amax = 1e-20F;
    expect_as_twice(source, {.encoding = Encoding::fp8_tensor}, {}, none);
    expect_as_twice(source, {.encoding = Encoding::fp8_tensor, .fp8_type = DType::e5m2}, {}, none);
    for (const Encoding encoding : {Encoding::fp8_group, Encoding::fp8_block}) {
      for (const QuantizeOptions& options : {QuantizeOptions{}, powers}) {
        expect_as_twice(source, {.encoding = encoding}, options, none);
      }
    }
  }
};

TEST_P(BothWays, TakeDenseRowsOfEachTypeAndAnyNumberOfThem) {
  expect_each_encoding(uneven_values(plain(DType::bf16, 2, 133, 264)));
  expect_each_encoding(uneven_values(plain(DType::f16, 1, 256, 128)));
  expect_each_encoding(uneven_values(plain(DType::f32, 1, 9, 136)));
}

TEST_P(BothWays, TakeAnyStridesAndRaggedRows) {
  expect_each_encoding(uneven_values(column_major(plain(DType::f32, 1, 130, 13))));
  expect_each_encoding(uneven_values(plain(DType::bf16, 1, 1, 129)));
}

TEST_P(BothWays, PassOnInfAndNan) {
  const HostTensor source = uneven_values(plain(DType::bf16, 2, 130, 136));
  source.set(0, 129, 3, kInfinity);
  source.set(1, 5, 130, std::nanf(""));
  expect_each_encoding(source);
}

TEST_P(BothWays, TakeOneStepOfDelayedScaling) {
  const HostTensor source = uneven_values(plain(DType::bf16, 2, 140, 136));
  std::vector<float> state(6);
  for (const float value : {1.0F, 1e4F, kInfinity, 1.0F}) {
    source.set(1, 135, 7, value);
    expect_as_twice(source, {.encoding = Encoding::fp8_tensor}, {}, state);
  }
}

INSTANTIATE_TEST_SUITE_P(Cpu, BothWays, testing::Values(Processor::cpu));
INSTANTIATE_TEST_SUITE_P(Emulated, BothWays, testing::Values(Processor::emulator));
INSTANTIATE_TEST_SUITE_P(GpuConversions, BothWays, testing::Values(Processor::gpu));

TEST(BothWaysArguments, AreRefusedByName) {
  const HostTensor source = normal_values(plain(DType::bf16, 1, 8, 8));
  const HostTensor rows(describe({.encoding = Encoding::fp8_row}, 1, 8, 8));
  const HostTensor groups(describe({.encoding = Encoding::fp8_group}, 1, 8, 8));
  const auto expect_refused = [&](const Tensor& target, const Tensor& turned, const char* words) {
    EXPECT_THAT([&] { quantize_both_ways(Device::cpu(), source, target, turned); },
                testing::ThrowsMessage<Error>(testing::HasSubstr(words)));
  };
  expect_refused(rows, rows, "call quantize twice");
  expect_refused(groups, rows, "they must agree");
  expect_refused(groups, groups, "overlap");
}

}  // namespace
}  // namespace matmill
