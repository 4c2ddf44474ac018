// Checkpoints as other projects write them, whole and damaged.
#include "matmill/checkpoint.hpp"

#include <gmock/gmock.h>

#include <thread>

#include "checkpoint/model_files.hpp"
#include "checkpoint/safetensors.hpp"
#include "core/file.hpp"
#include "core/text.hpp"
#include "matmill/matmill.h"
#include "matmill/matmill.hpp"
#include "quantize/host_tensor.hpp"
#include "support/scratch_folder.hpp"
#include "support/shared_data.hpp"

namespace matmill::checkpoint {
namespace {

using testing::HasSubstr;

constexpr const char* kLayouts[] = {"awq_gemm",      "ct_fp8_block",  "ct_fp8_channel",         "ct_fp8_tensor",
                                    "ct_nvfp4",      "ct_w4a16",      "ct_w4a16_asym_actorder", "fp8_block",
                                    "gpt_oss_mxfp4", "gptq_v1",       "gptq_v1_asym_actorder",  "gptq_v1_zero_point_0",
                                    "gptq_v2",       "modelopt_nvfp4"};
constexpr const char* kWeight = "model.layers.0.mlp.down_proj.weight";

std::string golden(const std::string& name) { return shared_path("golden/checkpoints/" + name); }

HostTensor decoded(const Tensor& tensor, DType type) {
  HostTensor values(plain(type, tensor.batches, tensor.rows, tensor.cols));
  dequantize(Device::cpu(), tensor, values);
  return values;
}

void expect_weight(const LoadedWeight& weight, const LoadedWeight& reference) {
  ASSERT_EQ(weight.shape, reference.shape);
  const Tensor& expected = reference.tensor;
  const auto expected_at = [&](int64_t batch, int64_t row, int64_t col) {
    return load_float(expected.values, batch, row, weight.column_order.empty() ? col : weight.column_order[col]);
  };
  const HostTensor values = decoded(weight.tensor, expected.values.type);
  int64_t differences = 0;
  values.for_each([&](int64_t b, int64_t r, int64_t c) { differences += values.at(b, r, c) != expected_at(b, r, c); });
  EXPECT_EQ(differences, 0);

  const HostTensor x = normal_values(plain(expected.values.type, expected.batches, 3, expected.cols));
  const HostTensor out(plain(DType::f32, expected.batches, 3, expected.rows));
  Problem problem;
  problem.device = Device::cpu();
  problem.x = x;
  problem.w = weight.tensor;
  problem.out = out;
  matmul(problem, Workspace(problem.device).context(workspace_bytes(problem)));
  out.for_each([&](int64_t batch, int64_t m, int64_t n) {
    double sum = 0;
    double magnitudes = 0;
    for (int64_t k = 0; k < expected.cols; ++k) {
      const double term = double{x.at(batch, m, k)} * expected_at(batch, n, k);
      sum += term;
      magnitudes += std::abs(term);
    }
    EXPECT_NEAR(out.at(batch, m, n), sum, 0x1p-8 * magnitudes);  // the reference was rounded to 16 bits
  });
}

class Checkpoints : public testing::Test {
 protected:
  void SetUp() override { MATMILL_SKIP_WITHOUT_SHARED_DATA("golden/checkpoints"); }

  static std::string file_of(const std::string& layout, const std::string& name) {
    return read_whole_file(golden(layout) + "/" + name).value();
  }

  /// Edits the first match in the config, or else in the header, which must keep its length.
  void copy(const std::string& layout, const std::string& from, const std::string& to) {
    std::string config = file_of(layout, "config.json");
    std::string model = file_of(layout, "model.safetensors");
    std::string& edited = config.find(from) != std::string::npos ? config : model;
    edited.replace(edited.find(from), from.size(), to);
    write_file_atomically(folder / "config.json", config);
    write_file_atomically(folder / "model.safetensors", model);
  }

  void expect_refusal(const std::string& reason) {
    EXPECT_THAT([&] { (void)Checkpoint(folder.path()).load(kWeight); },
                testing::ThrowsMessage<Error>(HasSubstr(reason)));
  }

  ScratchFolder folder;
};

TEST_F(Checkpoints, EveryLayoutDecodesExactlyAndMultiplies) {
  for (const std::string layout : kLayouts) {
    SCOPED_TRACE(layout);
    const Checkpoint checkpoint(golden(layout));
    const Checkpoint expected(golden(layout + ".expected.safetensors"));
    if (layout != "gpt_oss_mxfp4") {
      expect_weight(checkpoint.load(kWeight), expected.load("dequant"));
      for (const std::string& name : checkpoint.names())
        EXPECT_TRUE(name == kWeight || name.find("input") != name.npos);
      continue;
    }
    // The rows of gate_up_proj change places, which the Python tests follow.
    expect_weight(checkpoint.load("model.layers.0.mlp.experts.down_proj"), expected.load("down_proj.dequant"));
  }
}

TEST_F(Checkpoints, ALayerMaySpanShards) {
  std::string map;
  for (const auto& [name, array] : open_safetensors(golden("gptq_v2/model.safetensors"))) {
    const std::string shape = array.shape.size() == 1 ? "256" : text("{},{}", array.shape[0], array.shape[1]);
    const std::string header =
        text(R"({{"{}":{{"dtype":"{}","shape":[{}],"data_offsets":[0,{}]}}}})", name, array.dtype, shape, array.size);
    const uint64_t size = header.size();
    write_file_atomically(folder / name, text("{}{}{}", std::string_view(reinterpret_cast<const char*>(&size), 8),
                                              header, array.bytes()));
    map += text(R"({}"{}":"{}")", map.empty() ? "" : ",", name, name);
  }
  const auto write_index = [&](const std::string& more) {
    write_file_atomically(folder / kIndexName, text(R"({{"weight_map":{{{}{}}}}})", map, more));
  };
  write_index("");
  expect_refusal("may be GPTQ or AWQ");
  write_file_atomically(folder / "quantize_config.json", R"({"bits": 4, "checkpoint_format": "GPTQ_V2"})");
  expect_weight(Checkpoint(folder.path()).load(kWeight),
                Checkpoint(golden("gptq_v2.expected.safetensors")).load("dequant"));
  write_index(R"(,"x":"../x")");
  expect_refusal("beside its index");
  write_index(R"(,"x":"absent")");
  expect_refusal("cannot read");
}

TEST_F(Checkpoints, WhatWouldDecodeWronglyIsRefused) {
  const std::array<const char*, 4> edits[] = {
      {"gptq_v1", R"("bits": 4)", R"("bits": 8)", "8 bits"},
      {"gptq_v1", "layers", R"(\u0000)", "no key may hold a NUL"},
      {"gptq_v2", "gptq_v2", "marlin", "marlin"},
      {"gptq_v1", R"("gptq")", R"("hqq")", "hqq"},
      {"gptq_v1_asym_actorder", "g_idx", "other", "g_idx is missing"},
      {"awq_gemm", "gemm", "GEMV", "gemv"},
      {"awq_gemm", "128", "64", "fits no group_size"},
      {"fp8_block", "128", "96", "blocks of [96, 128]"},
      {"ct_w4a16_asym_actorder", "zero_point", "zero_other", "zero_point is missing"},
      {"ct_nvfp4", "[32,16]", "[16,32]", "F8_E4M3 scales [16, 32]"}};
  for (const auto& [layout, from, to, reason] : edits) {
    copy(layout, from, to);
    expect_refusal(reason);
  }
}

TEST_F(Checkpoints, ThreadsShareOne) {
  const Checkpoint checkpoint(golden("gptq_v1_asym_actorder"));
  const LoadedWeight expected = Checkpoint(golden("gptq_v1_asym_actorder.expected.safetensors")).load("dequant");
  std::array<std::jthread, 4> threads;
  for (std::jthread& thread : threads)
    thread = std::jthread([&] { expect_weight(checkpoint.load(kWeight), expected); });
}

TEST_F(Checkpoints, ThroughTheCAbi) {
  matmill_checkpoint* checkpoint = nullptr;
  EXPECT_EQ(matmill_checkpoint_open(nullptr, &checkpoint), MATMILL_INVALID_ARGUMENT);
  ASSERT_EQ(matmill_checkpoint_open(golden("gptq_v1_asym_actorder").c_str(), &checkpoint), MATMILL_OK);
  const char* const* names = nullptr;
  size_t count = 0;
  ASSERT_EQ(matmill_checkpoint_names(checkpoint, &names, &count), MATMILL_OK);
  ASSERT_EQ(count, 1);
  matmill_loaded_weight weight{};
  EXPECT_EQ(matmill_checkpoint_load(checkpoint, "other", &weight), MATMILL_INVALID_ARGUMENT);
  ASSERT_EQ(matmill_checkpoint_load(checkpoint, names[0], &weight), MATMILL_OK);
  matmill_checkpoint_close(checkpoint);
  const LoadedWeight twin = Checkpoint(golden("gptq_v1_asym_actorder")).load(kWeight);
  EXPECT_EQ(weight.tensor.group_size, 64);
  EXPECT_EQ(std::vector(weight.column_order, weight.column_order + weight.shape[1]), twin.column_order);
  EXPECT_EQ(std::memcmp(weight.storage, twin.storage.get(), storage_bytes(twin.tensor)), 0);
  matmill_loaded_weight_free(&weight);
}

TEST(CheckpointInMemory, AnEnginesArraysBecomeAWeight) {
  const std::vector<uint32_t> codes(4 * 8, 0x9A9A9A9AU);
  const std::vector<uint16_t> scales(8, 0x4000);  // 2
  const uint32_t zeros = 0x77777777U;
  matmill_named_array arrays[] = {{"qweight", "I32", 2, {4, 8}, codes.data(), {}},
                                  {"scales", "F16", 2, {1, 8}, scales.data(), {}},
                                  {"qzeros", "I32", 2, {1, 1}, &zeros, {}}};
  const char* config = R"({"quant_method": "gptq", "bits": 4, "group_size": 32})";
  matmill_checkpoint* checkpoint = nullptr;
  ASSERT_EQ(matmill_checkpoint_open_arrays(arrays, 3, config, &checkpoint), MATMILL_OK);
  matmill_loaded_weight weight{};
  ASSERT_EQ(matmill_checkpoint_load(checkpoint, "weight", &weight), MATMILL_OK);
  matmill_checkpoint_close(checkpoint);
  EXPECT_THAT(std::vector(weight.shape, weight.shape + weight.dimensions), testing::ElementsAre(8, 32));
  EXPECT_EQ(*static_cast<const uint8_t*>(weight.tensor.values.data), 0x9A);
  EXPECT_FALSE(weight.tensor.asymmetric);
  matmill_loaded_weight_free(&weight);

  arrays[2].data = nullptr;
  EXPECT_EQ(matmill_checkpoint_open_arrays(arrays, 3, config, &checkpoint), MATMILL_INVALID_ARGUMENT);
  arrays[2].dimensions = 9;
  EXPECT_EQ(matmill_checkpoint_open_arrays(arrays, 3, config, &checkpoint), MATMILL_INVALID_ARGUMENT);
}

}  // namespace
}  // namespace matmill::checkpoint
