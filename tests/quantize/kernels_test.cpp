// The conversion kernels, emulated and on a GPU, against the CPU's bits.
#include <array>
#include <limits>

#include "measure/verify/stream.hpp"
#include "quantize/any_device.hpp"
#include "quantize/mirrors.hpp"
#include "quantize/plans.hpp"
#include "support/gpu.hpp"
#include "support/simt_emulator.hpp"

namespace matmill {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

enum class Data { normal, hard, tiny, huge, non_finite };

/// Runs of 32 with their own size: Gaussian, on a grid full of ties, or mostly zeros of both signs.
HostTensor make_values(const Tensor& description, Data data) {
  HostTensor tensor = normal_values(description);
  if (data == Data::normal) return tensor;
  std::mt19937 random(2);
  const bool f16 = description.values.type == DType::f16;
  const int top = data == Data::tiny ? (f16 ? -16 : -105) : data == Data::huge ? (f16 ? 13 : 124) : 3;
  unsigned kind = 0;
  int exponent = 0;
  tensor.for_each([&](int64_t batch, int64_t row, int64_t col) {
    if (col % 32 == 0) {
      kind = random() % 6;
      exponent = top - static_cast<int>(random() % (kind == 0 ? 140 : 24));
    }
    float value = tensor.at(batch, row, col);
    if (kind == 1) value = col % 16 == 0 ? 6 : std::round(value * 8) / 4;
    if (kind == 2 && random() % 16 != 0) value *= random() % 2 == 0 ? 0.0F : 0x1p-100F;
    tensor.set(batch, row, col, std::ldexp(value, exponent));
  });
  if (data == Data::non_finite) {
    tensor.set(0, 0, 0, -std::nanf(""));
    tensor.set(tensor->batches - 1, tensor->rows - 1, tensor->cols - 1, -kInfinity);
  }
  return tensor;
}

std::vector<QuantizeOptions> options_for(Encoding encoding) {
  using enum ScaleRule;
  std::vector<ScaleRule> rules = {automatic};
  if (encoding == Encoding::nvfp4) rules = {static_6, static_4, mse, mae, abs_max, search};
  if (is_microscaled(encoding)) rules = {static_6, static_4, ocp_floor};
  if (encoding == Encoding::fp8_group) rules = {automatic, ue8m0, deepgemm_2025};
  std::vector<QuantizeOptions> all(rules.size());
  std::ranges::transform(rules, all.begin(), with_rule);
  if (has_batch_scale(encoding)) {
    static std::array kAmax = {2.5F, -40.0F};
    all.emplace_back().amax = kAmax.data();
  }
  return all;
}

class Kernels : public testing::TestWithParam<bool> {
 protected:
  void SetUp() override {
    if (!on_gpu()) return;
    MATMILL_SKIP_WITHOUT_GPU();
    std::vector<KernelSpec> specs = quantizing::default_kernels();
    for (const Storage& storage : quantized_storages()) {
      for (const DType type : {DType::bf16, DType::f16}) {
        const Tensor dense = plain(type, 1, 128, 128);
        const Tensor target = describe_quantized(storage, dense);
        const auto add = [&](const std::vector<KernelSpec>& more) {
          specs.insert(specs.end(), more.begin(), more.end());
        };
        for (const auto& options : options_for(storage.encoding))
          add(quantizing::quantize_kernels(dense, target, options));
        for (const Tensor& source : {target, describe_packed(target)}) {
          add(quantizing::dequantize_kernels(source, dense, quantizing::Scales::all));
        }
      }
    }
    precompile(Device::cuda(), specs);
  }

  static bool on_gpu() { return GetParam(); }

  static void run_quantize(const HostTensor& source, const HostTensor& target, const QuantizeOptions& options) {
    if (on_gpu()) return quantize_on(Device::cuda(), source, target, options);
    std::vector<float> workspace(quantizing::quantize_workspace_bytes(Device::cuda(), target, options) / 4, kInfinity);
    Emulation launch;
    quantizing::QuantizePlan(launch, source, target, options, workspace.data()).run();
  }

  static void expect_same_quantized(const HostTensor& source, const Tensor& description,
                                    const QuantizeOptions& options) {
    const HostTensor expected(description);
    const HostTensor got(description);
    quantize(Device::cpu(), source, expected, options);
    run_quantize(source, got, options);
    EXPECT_TRUE(same_bytes(got.bytes(), expected.bytes()))
        << describe_for_failure(source) << " to " << describe_for_failure(got) << ", rule " << name(options.scale_rule)
        << ", given amax " << (options.amax != nullptr) << "; scales start at byte "
        << static_cast<uint8_t*>(got->scales.data) - got.bytes().data();
  }

  static void expect_same_for_all_formats(const Tensor& description, Data data) {
    SCOPED_TRACE(testing::Message() << "data " << static_cast<int>(data));
    const HostTensor source = make_values(description, data);
    for (const Storage& storage : quantized_storages()) {
      for (const QuantizeOptions& options : options_for(storage.encoding)) {
        expect_same_quantized(source, describe_quantized(storage, source, options), options);
      }
    }
  }

  static void expect_same_decoded(const HostTensor& source, const Tensor& description, quantizing::Scales scales) {
    const HostTensor expected(description);
    const HostTensor got(description);
    quantizing::dequantize(Device::cpu(), source, expected, scales, nullptr);
    if (on_gpu()) {
      const DeviceScope scope(Device::cuda());
      Mirrors mirrors(Device::cuda());
      quantizing::dequantize(Device::cuda(), mirrors.of(source), mirrors.of(got), scales, nullptr);
      mirrors.finish();
    } else {
      Emulation launch;
      quantizing::plan_dequantize(launch, source, got, scales == quantizing::Scales::all);
    }
    EXPECT_TRUE(same_bytes(got.bytes(), expected.bytes()))
        << describe_for_failure(source) << " to " << describe_for_failure(got) << ", scales "
        << static_cast<int>(scales);
  }

  static void expect_same_relayout(const HostTensor& source, const HostTensor& expected) {
    const HostTensor got(expected.description());
    if (on_gpu()) {
      Mirrors mirrors(Device::cuda());
      (got->packed ? pack : unpack)(Device::cuda(), mirrors.of(source), mirrors.of(got), {});
      mirrors.finish();
    } else {
      Emulation launch;
      quantizing::plan_relayout([&](const auto& job) { quantizing::launch_job(launch, job); }, source, got);
    }
    EXPECT_TRUE(same_bytes(got.bytes(), expected.bytes())) << describe_for_failure(got);
  }
};

TEST_P(Kernels, QuantizeDenseValues) {
  for (const Data data : {Data::hard, Data::tiny, Data::huge, Data::non_finite}) {
    expect_same_for_all_formats(plain(DType::bf16, data == Data::non_finite ? 2 : 1, 23, 160), data);
  }
  expect_same_for_all_formats(plain(DType::f16, 2, 9, 288), Data::hard);
  expect_same_for_all_formats(plain(DType::bf16, 1, 130, 24), Data::normal);
}

TEST_P(Kernels, QuantizeAnyStridesAndRaggedRows) {
  expect_same_for_all_formats(column_major(plain(DType::f32, 2, 5, 141)), Data::non_finite);
  expect_same_for_all_formats(plain(DType::f16, 1, 3, 7), Data::hard);
}

TEST_P(Kernels, QuantizeRowsLongerThanTheRegisters) {
  for (const DType type : {DType::bf16, DType::f32}) {
    const HostTensor source = make_values(plain(type, 1, 2, 17000), Data::normal);
    expect_same_quantized(source, describe_quantized({.encoding = Encoding::fp8_row}, source), {});
    expect_same_quantized(source, describe_quantized({.encoding = Encoding::int4, .group_size = 0}, source), {});
  }
}

TEST_P(Kernels, QuantizeIntoPaddedRowsAndColumnMajorScales) {
  Tensor padded = plain(DType::bf16, 1, 6, 256);
  padded.values.row_stride = 384;
  const HostTensor source = make_values(padded, Data::hard);
  for (const Storage& storage : quantized_storages()) {
    Tensor target = describe_quantized(storage, source);
    target.values.row_stride = 272;
    target.scales.row_stride = 1;
    target.scales.col_stride = 8;
    expect_same_quantized(source, target, {});
  }
}

TEST_P(Kernels, QuantizeWithFp4Options) {
  const HostTensor source = make_values(plain(DType::bf16, 2, 48, 80), Data::hard);
  for (const Encoding encoding : {Encoding::nvfp4, Encoding::mxfp4}) {
    for (const int chosen : {1, 2, 4, 8, 15}) {
      QuantizeOptions options;
      options.transpose = (chosen & 1) != 0;
      options.hadamard = (chosen & 2) != 0;
      options.square_blocks = (chosen & 4) != 0;
      options.rounding = (chosen & 8) != 0 ? Rounding::stochastic : Rounding::nearest;
      options.seed = 7;
      SCOPED_TRACE(chosen);
      expect_same_quantized(source, describe_quantized({.encoding = encoding}, source, options), options);
    }
  }
}

TEST_P(Kernels, SearchForScales) {
  for (const auto& [cols, data] :
       {std::pair{160, Data::hard}, {141, Data::non_finite}, {64, Data::tiny}, {64, Data::huge}}) {
    const HostTensor source = make_values(plain(DType::bf16, 2, 5, cols), data);
    std::vector<float> importance(2 * source->cols);
    for (std::size_t i = 0; i < importance.size(); ++i) importance[i] = static_cast<float>(i * i % 23) / 3;
    for (const Storage& storage : quantized_storages()) {
      if (!is_four_bit(storage.encoding)) continue;
      QuantizeOptions options = with_rule(ScaleRule::search);
      const Tensor target = describe_quantized(storage, source, options);
      expect_same_quantized(source, target, options);
      options.importance = importance.data();
      options.importance_per_batch = cols != 64;
      expect_same_quantized(source, target, options);
    }
  }
}

// Enough for bands of several rows, and for blocks that take several tiles each.
TEST_P(Kernels, QuantizeLargeTensors) {
  const HostTensor source = make_values(plain(DType::bf16, 1, 2051, 4128), Data::normal);
  for (const Encoding encoding : {Encoding::nvfp4, Encoding::fp8_tensor, Encoding::mxfp4, Encoding::fp8_group}) {
    if (!on_gpu() && encoding != Encoding::nvfp4) continue;
    expect_same_quantized(source, describe_quantized({.encoding = encoding}, source), {});
  }
}

TEST_P(Kernels, DelayedScaling) {
  constexpr int kLength = 1030;
  std::vector<float> cpu_state(2 + 2 * kLength);
  for (std::size_t i = 2; i < cpu_state.size(); ++i) cpu_state[i] = static_cast<float>(i) / 256;
  std::vector<float> state = cpu_state;
  const auto with_state = [](std::vector<float>& floats) {
    QuantizeOptions options;
    options.delayed = {floats.data(), floats.data() + 2, kLength, 1, false};
    return options;
  };
  for (const Data data : {Data::normal, Data::hard, Data::non_finite}) {
    const HostTensor source = make_values(plain(DType::bf16, 2, 9, 64), data);
    const HostTensor expected = quantized(source, {.encoding = Encoding::fp8_tensor}, with_state(cpu_state));
    const HostTensor got(expected.description());
    run_quantize(source, got, with_state(state));
    EXPECT_TRUE(same_bytes(got.bytes(), expected.bytes()));
    EXPECT_EQ(std::memcmp(state.data(), cpu_state.data(), state.size() * sizeof(float)), 0);
  }
}

TEST_P(Kernels, DequantizePackAndUnpack) {
  for (const Storage& storage : quantized_storages()) {
    for (const auto& [cols, data] :
         {std::pair{168, Data::hard}, {136, Data::non_finite}, {32, Data::tiny}, {37, Data::hard}}) {
      const Tensor shape = plain(DType::bf16, 2, cols == 168 ? 133 : 9, cols);
      const HostTensor canonical = quantized(make_values(shape, data), storage);
      const HostTensor packed = packed_copy(canonical);
      for (const HostTensor* source : {&canonical, &packed}) {
        expect_same_decoded(*source, shape, quantizing::Scales::all);
        expect_same_decoded(*source, plain(DType::f16, 2, shape.rows, cols), quantizing::Scales::blocks_only);
      }
      expect_same_decoded(packed, column_major(plain(DType::f32, 2, shape.rows, cols)), quantizing::Scales::all);
      expect_same_relayout(canonical, packed);
      expect_same_relayout(packed, canonical);
    }
  }
}

TEST_P(Kernels, ReachRowsPast2To31Elements) {
  const Device device = on_gpu() ? Device::cuda() : Device::cpu();
  const HostTensor values = make_values(plain(DType::bf16, 1, 2, 128), Data::normal);
  const std::size_t row_bytes = 2 * values->cols;
  Tensor far = values;
  far.values.row_stride = (int64_t{1} << 31) + 128;
  const Buffer memory(device, storage_bytes(far));
  far = place(far, memory.data());
  void* far_row = static_cast<uint16_t*>(memory.data()) + far.values.row_stride;
  for (const Storage& storage : quantized_storages()) {
    copy_and_wait(device, memory.data(), values->values.data, row_bytes);
    copy_and_wait(device, far_row, &values.bytes()[row_bytes], row_bytes);
    const HostTensor expected(values.description());
    dequantize(Device::cpu(), quantized(values, storage), expected);

    const HostTensor codes(describe_quantized(storage, far));
    std::vector<float> workspace(256);
    Mirrors mirrors(device);
    const Tensor target = mirrors.of(codes);
    if (on_gpu()) {
      quantize(device, far, target, {}, {nullptr, mirrors.of(std::span(workspace)), workspace.size() * sizeof(float)});
      dequantize(device, target, far);
    } else {
      Emulation launch;
      quantizing::QuantizePlan(launch, far, target, {}, workspace.data()).run();
      quantizing::plan_dequantize(launch, target, far, true);
    }
    std::vector<uint8_t> got(row_bytes);
    copy_and_wait(device, got.data(), far_row, row_bytes);
    EXPECT_TRUE(same_bytes(got, expected.bytes().subspan(row_bytes, row_bytes))) << describe_for_failure(target);
  }
}

INSTANTIATE_TEST_SUITE_P(Emulated, Kernels, testing::Values(false));
INSTANTIATE_TEST_SUITE_P(Gpu, Kernels, testing::Values(true));

TEST(GpuConversions, DelayedScalingAdvancesWithEachReplayOfAGraph) {
  MATMILL_SKIP_WITHOUT_GPU();
  const HostTensor source = make_values(plain(DType::bf16, 1, 64, 256), Data::normal);
  const auto state_after_two_replays = [&](Device device) {
    const DeviceScope scope(device);
    const HostTensor target(describe_quantized({.encoding = Encoding::fp8_tensor}, source));
    std::vector<float> state(5);
    std::vector<float> workspace(256);
    Mirrors mirrors(device);
    float* floats = mirrors.of(std::span(state));
    QuantizeOptions options;
    options.delayed = {floats, floats + 1, 4, 0, false};
    const measure::Stream stream(device);
    const Context context = {stream.handle(), mirrors.of(std::span(workspace)), workspace.size() * sizeof(float)};
    const auto replay = stream.capture(
        [=, from = mirrors.of(source), to = mirrors.of(target)] { quantize(device, from, to, options, context); });
    replay();
    replay();
    mirrors.finish();
    state.push_back(outer_scale(target, 0, 0));
    return state;
  };
  EXPECT_EQ(state_after_two_replays(Device::cuda()), state_after_two_replays(Device::cpu()));
}

TEST(GpuConversions, SwizzleLikeTheCpu) {
  MATMILL_SKIP_WITHOUT_GPU();
  const HostTensor source =
      quantized(make_values(plain(DType::bf16, 2, 130, 80), Data::hard), {.encoding = Encoding::nvfp4});
  const auto tiles_and_scales = [&](Device device) {
    std::vector<uint8_t> bytes(swizzled_scale_bytes(source), HostTensor::kFiller);
    const HostTensor restored(source.description());
    Mirrors mirrors(device);
    uint8_t* tiles = mirrors.of(std::span(bytes));
    swizzle_scales(device, mirrors.of(source), tiles);
    unswizzle_scales(device, tiles, mirrors.of(restored));
    mirrors.finish();
    std::ranges::copy(restored.bytes(), std::back_inserter(bytes));
    return bytes;
  };
  EXPECT_TRUE(same_bytes(tiles_and_scales(Device::cuda()), tiles_and_scales(Device::cpu())));
}

template <Rule kRule>
void expect_shortcuts_change_no_bits() {
  std::mt19937 random(3);
  std::normal_distribution<float> normal;
  for (int trial = 0; trial < 60000; ++trial) {
    const int exponent = trial % 8 == 0 ? static_cast<int>(random() % 200) - 96 : 0;
    const float amax = std::ldexp(trial % 2 == 0 ? 6 : round_to(DType::bf16, 4 + std::abs(normal(random))), exponent);
    const int size = exponent - (trial % 5 == 0 ? static_cast<int>(random() % 20) : 0);
    Fp4Run run = {};
    for (float& value : run.values) {
      value =
          round_to(DType::bf16, std::ldexp(trial % 3 == 0 ? std::round(normal(random) * 4) / 4 : normal(random), size));
    }
    const auto scaler = Nvfp4Scaler::make(kRule, false, amax);
    const Fp4Scale scale = scaler.choose(amax_bits_of(run.values), [&](auto visit) { visit(run); });
    const kernels::EncodedRun fast = kernels::FastNvfp4<kRule>{scaler}.encode(run, amax_bits_of(run.values));
    ASSERT_EQ(fast.scale, scale.code) << "trial " << trial;
    ASSERT_TRUE(std::ranges::equal(fast.codes.word, encode_run(run, scale).word)) << "trial " << trial;
  }
}

TEST(FastArithmetic, FourOverSixChoosesAsDefined) {
  expect_shortcuts_change_no_bits<Rule::mse>();
  expect_shortcuts_change_no_bits<Rule::mae>();
  expect_shortcuts_change_no_bits<Rule::abs_max>();
}

TEST(FastArithmetic, TheSearchChoosesAsDefined) { expect_shortcuts_change_no_bits<Rule::search>(); }

TEST(FastArithmetic, RoundsToE2m1AroundEveryBoundary) {
  for (int quarters = 1; quarters < 28; ++quarters) {
    Fp4Run run = {};
    for (int i = 0; i < kRun; ++i) {
      run.values[i] =
          bits_float(float_bits(static_cast<float>(quarters) / 4) + i / 2 - 4) * (i % 2 == 0 ? 1.0F : -1.0F);
    }
    EXPECT_TRUE(std::ranges::equal(kernels::RoundedRun::make(run, 1).codes().word, encode_run(run, {0, 1, 0}).word))
        << quarters;
  }
}

TEST(FastArithmetic, TensorScalesRoundLikeADivision) {
  std::mt19937 random(4);
  const auto any_mantissa = [&] { return bits_float(0x3F800000U | (random() & 0x7FFFFFU)); };
  for (int trial = 0; trial < 200000; ++trial) {
    const float scale = any_mantissa();
    const float divisor = std::array{1536.0F, 2688.0F, 1792.0F, 0x1.FFFFFEp0F, any_mantissa()}[trial % 5];
    float values[kChunk];
    float expected[kChunk];
    for (int i = 0; i < kChunk; ++i) {
      values[i] = decode_e2m1(random() % 16) * decode_e4m3(random() % 127);
      expected[i] = values[i] * scale / divisor;
    }
    kernels::TensorScale(scale, divisor).apply(values);
    ASSERT_TRUE(std::ranges::equal(values, expected, {}, float_bits, float_bits)) << scale << " / " << divisor;
  }
}

TEST(Emulator, ReportsWhatWouldHangOrFault) {
  const auto run = [](auto body) {
    emulate_grid(1, 64, [&] {
      kernels::wait_for_previous_kernel();
      body();
    });
  };
  alignas(16) std::array<uint32_t, 8> words = {};
  EXPECT_THROW(run([] { kernels::thread_index() < 32 ? kernels::sync_block() : void(); }), std::logic_error);
  EXPECT_THROW(run([] { kernels::thread_index() > 0 ? kernels::sync_warp() : void(); }), std::logic_error);
  EXPECT_THROW(run([&] { kernels::load_words<4>(&words[1]); }), std::logic_error);
  EXPECT_THROW(emulate_grid(1, 32, [] {}), std::logic_error);
}

}  // namespace
}  // namespace matmill
