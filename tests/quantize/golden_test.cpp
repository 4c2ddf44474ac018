// The quantizers against the output of other projects' own code.
#include <gmock/gmock.h>

#include <string>

#include "checkpoint/safetensors.hpp"
#include "matmill/matmill.hpp"
#include "quantize/mirrors.hpp"
#include "support/gpu.hpp"
#include "support/shared_data.hpp"

namespace matmill {
namespace {

using checkpoint::Arrays;

std::vector<uint8_t> bytes_of(const checkpoint::StoredArray& array) {
  std::vector<uint8_t> bytes(array.size);
  array.copy_to(bytes.data());
  return bytes;
}

HostTensor load_matrix(const checkpoint::StoredArray& array) {
  HostTensor tensor(plain(array.dtype == "F32" ? DType::f32 : DType::bf16, 1, array.shape[0], array.shape[1]));
  std::ranges::copy(bytes_of(array), tensor.bytes().begin());
  return tensor;
}

float float_at(const checkpoint::StoredArray& array, std::size_t index) {
  float value = 0;
  std::memcpy(&value, array.bytes().data() + index * sizeof value, sizeof value);
  return value;
}

struct Variant {
  std::string name;
  Storage storage;
  QuantizeOptions options;
};

Variant nvfp4_variant(const std::string& name, ScaleRule rule) {
  Variant variant = {name, {.encoding = Encoding::nvfp4}, with_rule(rule)};
  variant.options.square_blocks = name.starts_with("block2d");
  variant.options.transpose = name.starts_with("transpose");
  variant.options.hadamard = name.find("rht") != std::string::npos;
  return variant;
}

class Golden : public testing::TestWithParam<int> {
 protected:
  void SetUp() override {
    MATMILL_SKIP_WITHOUT_SHARED_DATA("golden");
    if (!device().is_cpu()) MATMILL_SKIP_WITHOUT_GPU();
  }

  static Device device() { return {GetParam()}; }
  static Arrays open(const std::string& name) {
    return checkpoint::open_safetensors(shared_path("golden/" + name + ".safetensors"));
  }

  static HostTensor quantize_input(const std::string& input, const Variant& variant) {
    const HostTensor source = load_matrix(open("inputs").at(input));
    HostTensor target(describe_quantized(variant.storage, source, variant.options));
    quantize_on(device(), source, target, variant.options);
    return target;
  }

  /// Compares every part that the file has for these variants, and returns how many there were.
  static int compare(const std::string& file_name, const std::vector<Variant>& variants) {
    const Arrays file = open(file_name);
    int parts = 0;
    for (const Variant& variant : variants) {
      for (const auto& [key, array] : file) {
        const std::string input = key.substr(0, key.find('.'));
        const std::string prefix = input + "." + variant.name + (variant.name.empty() ? "" : ".");
        if (!key.starts_with(prefix)) continue;
        EXPECT_TRUE(matches(quantize_input(input, variant), key.substr(prefix.size()), array)) << key;
        ++parts;
      }
    }
    return parts;
  }

  static testing::AssertionResult matches(const HostTensor& ours, const std::string& part,
                                          const checkpoint::StoredArray& array) {
    const auto expected = bytes_of(array);
    const auto starts_with_expected = [&](const void* data) {
      return same_bytes({static_cast<const uint8_t*>(data), expected.size()}, expected);
    };
    if (part == "q") return starts_with_expected(ours->values.data);
    if (part == "amax") return starts_with_expected(ours->tensor_scale.data);
    if (part == "scale" || part == "scale_inv") return starts_with_expected(ours->scales.data);
    if (part == "values") return same_bytes(padded_codes(ours, array), expected);
    Mirrors mirrors(device());
    std::vector<uint8_t> got(part == "scales" ? swizzled_scale_bytes(ours) : expected.size(), HostTensor::kFiller);
    uint8_t* memory = mirrors.of(std::span(got));
    if (part == "scales") {
      swizzle_scales(device(), mirrors.of(ours), memory);
    } else {
      dequantize(device(), mirrors.of(ours), matrix(memory, load_matrix(array)->values.type, ours->rows, ours->cols));
    }
    mirrors.finish();
    return same_bytes(got, expected);
  }

  static std::vector<uint8_t> padded_codes(const HostTensor& ours, const checkpoint::StoredArray& like) {
    std::vector<uint8_t> padded(like.size);
    ours.for_each([&](int64_t, int64_t row, int64_t col) {
      padded[row * like.shape[1] + col / 2] |= load_code(ours, 0, row, col) << col % 2 * 4;
    });
    return padded;
  }
};

TEST_P(Golden, Fp8RowsGroupsAndBlocks) {
  std::vector<Variant> variants = {{"row", {.encoding = Encoding::fp8_row}, {}}};
  for (const auto& [name, encoding] :
       {std::pair<std::string, Encoding>{"token", Encoding::fp8_group}, {"block", Encoding::fp8_block}}) {
    variants.push_back({name, {.encoding = encoding}, {}});
    variants.push_back({name + "_ue8m0", {.encoding = encoding}, with_rule(ScaleRule::ue8m0)});
    variants.push_back({name + "_2025", {.encoding = encoding}, with_rule(ScaleRule::deepgemm_2025)});
  }
  EXPECT_EQ(compare("fp8_deepgemm", variants), 38);
}

TEST_P(Golden, Fp8CurrentScaling) {
  EXPECT_EQ(
      compare("fp8_transformer_engine", {{"e4m3", {.encoding = Encoding::fp8_tensor}, {}},
                                         {"e5m2", {.encoding = Encoding::fp8_tensor, .fp8_type = DType::e5m2}, {}}}),
      12);
}

TEST_P(Golden, Fp8DelayedScaling) {
  const Arrays file = open("fp8_transformer_engine");
  const checkpoint::StoredArray& maxima = file.at("delayed.amax");
  for (const auto& [name, length, margin] : {std::tuple<std::string, int, int>{"max_len16_margin1", 16, 1},
                                             {"max_len4_margin0", 4, 0},
                                             {"most_recent_len4_margin0", 4, 0}}) {
    float scale = 0;
    std::vector<float> history(length);
    QuantizeOptions options;
    options.delayed = {&scale, history.data(), length, margin, name.starts_with("most_recent")};
    const HostTensor source(plain(DType::f32, 1, 1, 1));
    const HostTensor target(describe_quantized({.encoding = Encoding::fp8_tensor}, source));
    int64_t held_until = 0;  // Transformer Engine keeps its scale while Inf is in the history; we leave Inf out
    for (int64_t step = 0; step < maxima.shape[0]; ++step) {
      const float before = scale;
      const float amax = float_at(maxima, step);
      source.set(0, 0, 0, -amax);
      quantize_on(device(), source, target, options);
      if (std::isinf(amax)) held_until = step + length;
      if (step >= held_until || options.delayed.most_recent) {
        ASSERT_EQ(scale, float_at(file.at("delayed." + name + ".scale"), step)) << name << ", step " << step;
      }
      const float used = step < 2 ? scale : before;  // the series starts with 0, so step 1 is the first to measure
      ASSERT_EQ(target.bytes()[0], encode_e4m3(-amax * used));
      ASSERT_TRUE(std::isinf(amax) ? std::isnan(outer_scale(target, 0, 0)) : outer_scale(target, 0, 0) == 1 / used);
    }
  }
}

TEST_P(Golden, Nvfp4Rules) {
  std::vector<Variant> variants;
  for (const ScaleRule rule :
       {ScaleRule::static_6, ScaleRule::static_4, ScaleRule::mse, ScaleRule::mae, ScaleRule::abs_max}) {
    variants.push_back(nvfp4_variant(std::string(name(rule)), rule));
  }
  EXPECT_EQ(compare("fouroversix_nvfp4", variants), std::ssize(open("fouroversix_nvfp4")));
}

TEST_P(Golden, Nvfp4Options) {
  std::vector<Variant> variants = {nvfp4_variant("block2d_static_6", ScaleRule::static_6)};
  for (const char* name : {"block2d_mse", "rht_mse", "transpose_mse", "transpose_rht_mse"}) {
    variants.push_back(nvfp4_variant(name, ScaleRule::automatic));
  }
  EXPECT_EQ(compare("fouroversix_options", variants), 15);
}

TEST_P(Golden, Nvfp4SaturatesWhereThePeerLosesTheValue) {
  const Arrays file = open("fouroversix_wrap_defect");
  const HostTensor source = load_matrix(open("inputs").at("tiny_scales"));
  const HostTensor ours = quantize_input("tiny_scales", nvfp4_variant("static_6", ScaleRule::static_6));
  EXPECT_TRUE(matches(ours, "scales", file.at("tiny_scales.static_6.scales")));
  const HostTensor theirs = load_matrix(file.at("tiny_scales.static_6.dequant"));
  int saturated = 0;
  ours.for_each([&](int64_t, int64_t row, int64_t col) {
    if (ours.at(0, row, col) == theirs.at(0, row, col)) return;
    ++saturated;
    EXPECT_EQ(theirs.at(0, row, col), 0);
    EXPECT_EQ(element_value(ours, 0, row, col), std::copysign(6.0F, source.at(0, row, col)));
  });
  EXPECT_GT(saturated, 0);
}

TEST_P(Golden, Mxfp4) {
  const Storage storage = {.encoding = Encoding::mxfp4};
  EXPECT_EQ(
      compare("fouroversix_mxfp4", {{"static_6", storage, {}}, {"static_4", storage, with_rule(ScaleRule::static_4)}}),
      std::ssize(open("fouroversix_mxfp4")));
  EXPECT_EQ(compare("mxfp4_ocp", {{"", storage, with_rule(ScaleRule::ocp_floor)}}), 2);
}

TEST_P(Golden, Fp4Products) {
  const Arrays file = open("fouroversix_options");
  for (const Variant& variant :
       {nvfp4_variant("nvfp4_mse", ScaleRule::mse), nvfp4_variant("nvfp4_static_6", ScaleRule::static_6),
        Variant{"mxfp4_static_6", {.encoding = Encoding::mxfp4}, {}}}) {
    const HostTensor x = quantized(load_matrix(file.at("matmul.a")), variant.storage, variant.options);
    const HostTensor w = quantized(load_matrix(file.at("matmul.b")), variant.storage, variant.options);
    const HostTensor expected = load_matrix(file.at("matmul." + variant.name + ".out_f32"));
    const HostTensor out(expected.description());
    Mirrors mirrors(device());
    const Problem problem = {device(), mirrors.of(x), mirrors.of(w), mirrors.of(out), {}, {}, {}};
    Workspace workspace(device());
    matmul(problem, workspace.context(workspace_bytes(problem)));
    mirrors.finish();
    out.for_each([&](int64_t, int64_t row, int64_t col) {
      double size = 0;
      for (int64_t k = 0; k < x->cols; ++k) size += std::abs(x.at(0, row, k) * w.at(0, col, k));
      EXPECT_NEAR(out.at(0, row, col), expected.at(0, row, col), size * 0x1p-19) << variant.name;
    });
  }
}

INSTANTIATE_TEST_SUITE_P(Cpu, Golden, testing::Values(Device::cpu().index));
INSTANTIATE_TEST_SUITE_P(Gpu, Golden, testing::Values(Device::cuda().index));

}  // namespace
}  // namespace matmill
