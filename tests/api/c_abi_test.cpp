#include <gmock/gmock.h>

#include <array>
#include <thread>

#include "matmill/matmill.h"
#include "runtime/gpu.hpp"

namespace {

using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;

#define ASSERT_OK(call) ASSERT_EQ(call, MATMILL_OK) << matmill_last_error()

matmill_tensor matrix_of(float* data, int64_t rows, int64_t cols) {
  matmill_tensor tensor = {};
  EXPECT_EQ(matmill_matrix(data, MATMILL_F32, rows, cols, &tensor), MATMILL_OK);
  return tensor;
}

matmill::Buffer give_memory(matmill_tensor& tensor) {
  size_t bytes = 0;
  EXPECT_EQ(matmill_storage_bytes(&tensor, &bytes), MATMILL_OK);
  matmill::Buffer buffer(matmill::Device::cpu(), bytes);
  EXPECT_EQ(matmill_place(&tensor, buffer.data()), MATMILL_OK);
  return buffer;
}

class CAbi : public testing::Test {
 protected:
  void SetUp() override {
    problem.device = MATMILL_CPU;
    problem.x = matrix_of(x.data(), 2, 2);
    problem.w = matrix_of(w.data(), 2, 2);
    problem.out = matrix_of(out.data(), 2, 2);
  }

  std::array<float, 4> x = {1, 2, 3, 4};
  std::array<float, 4> w = {1, 10, 100, 1000};
  std::array<float, 4> out = {};
  matmill_problem problem = {};
};

TEST_F(CAbi, MultipliesAndExplains) {
  matmill_workspace* workspace = nullptr;
  matmill_context context = {};
  size_t bytes = 0;
  ASSERT_OK(matmill_transposed(&problem.w, &problem.w));
  ASSERT_OK(matmill_workspace_bytes(&problem, &bytes));
  ASSERT_OK(matmill_workspace_create(MATMILL_CPU, &workspace));
  ASSERT_OK(matmill_workspace_context(workspace, bytes + 1, nullptr, &context));
  EXPECT_GT(context.workspace_bytes, bytes);
  ASSERT_OK(matmill_matmul(&problem, &context));
  matmill_workspace_destroy(workspace);
  EXPECT_THAT(out, ElementsAre(201, 2010, 403, 4030));

  matmill_explanation explanation = {};
  problem.options.allow_tf32 = 1;
  ASSERT_OK(matmill_explain(&problem, &explanation));
  EXPECT_EQ(explanation.backend, MATMILL_BACKEND_CPU);
  EXPECT_STREQ(explanation.backend_name, "cpu");
  EXPECT_STREQ(explanation.format, "tf32");
}

TEST_F(CAbi, TakesAnEpilogueAndALimitOnSms) {
  out = {1, 2, 3, 4};
  problem.accumulate = 1;
  ASSERT_OK(matmill_matmul(&problem, nullptr));
  EXPECT_THAT(out, ElementsAre(22, 2102, 46, 4304));

  const matmill_storage fp8 = {MATMILL_ENCODING_FP8_GROUP, MATMILL_F32, MATMILL_E4M3, 0, 0, {}};
  std::array<uint8_t, 2> codes = {};
  std::array<float, 2> scales = {};
  matmill_call call = {};
  call.x.values = x.data();
  call.w.values = w.data();
  call.out = codes.data();
  call.out_scales = scales.data();
  problem.accumulate = 0;
  problem.activation = MATMILL_ACTIVATION_SWIGLU;
  ASSERT_OK(matmill_describe(&fp8, 1, 2, 1, &problem.out));
  ASSERT_OK(matmill_matmul_at(&problem, &call));
  EXPECT_THAT(codes, Each(0x7E));
  EXPECT_THAT(scales, ElementsAre(21.0F * 2100 / 448, 43.0F * 4300 / 448));

  problem.options.max_sms = -2;
  EXPECT_EQ(matmill_matmul_at(&problem, &call), MATMILL_INVALID_ARGUMENT);
  EXPECT_THAT(matmill_last_error(), HasSubstr("max_sms is -2"));
}

TEST_F(CAbi, ACallReplacesEveryPointer) {
  std::array<float, 2> elsewhere = {};
  std::array<float, 2> bias = {0.5F, 0.25F};
  const std::array<int32_t, 2> ends = {1, 2};
  problem.w.batches = problem.w.values.batch_stride = 2;
  problem.w.rows = problem.out.cols = problem.out.values.row_stride = problem.bias.batch_stride = 1;
  problem.grouping = MATMILL_GROUPING_ENDS;
  matmill_call call = {};
  call.x.values = w.data();
  call.w.values = x.data();
  call.out = elsewhere.data();
  call.bias = bias.data();
  call.group_index = ends.data();
  ASSERT_OK(matmill_matmul_at(&problem, &call));
  EXPECT_THAT(elsewhere, ElementsAre(21.5F, 4300.25F));
  EXPECT_THAT(out, Each(0));
}

TEST_F(CAbi, ACallOverItsInputIsRefusedEvenAfterOneThatWasNot) {
  matmill_call call = {};
  call.x.values = x.data();
  call.w.values = w.data();
  call.out = out.data();
  ASSERT_OK(matmill_matmul_at(&problem, &call));
  call.x.values = out.data();
  EXPECT_EQ(matmill_matmul_at(&problem, &call), MATMILL_INVALID_ARGUMENT);
  EXPECT_THAT(matmill_last_error(), HasSubstr("overlap the values of x"));
  EXPECT_THAT(out, ElementsAre(21, 2100, 43, 4300));
}

TEST_F(CAbi, ALayersCallReplacesEveryPointer) {
  std::array<uint16_t, 2> token = {0x3C00, 0x4000};  // 1 and 2 in f16
  std::array<uint16_t, 4> identity = {0x3C00, 0, 0, 0x3C00};
  std::array<float, 4> biases = {1, 3, 100, 200};
  std::array<int32_t, 2> swapped = {1, 0};
  std::array<int32_t, 2> kept = {0, 1};
  int32_t id = 1;
  float weight = 0.5F;
  matmill_moe_problem layer = {};
  layer.device = MATMILL_CPU;
  layer.top_k = 1;
  ASSERT_OK(matmill_matrix(nullptr, MATMILL_F16, 1, 2, &layer.x));
  ASSERT_OK(matmill_matrix(nullptr, MATMILL_F16, 2, 2, &layer.w_gate_up));
  layer.w_down = layer.w_gate_up;
  layer.out = matrix_of(nullptr, 1, 2);
  layer.topk_ids.type = MATMILL_I32;
  layer.global_experts = 2;
  layer.activation = MATMILL_ACTIVATION_RELU2;
  layer.gate_up_bias.col_stride = layer.down_bias.col_stride = 1;
  matmill_moe_call call = {};
  call.w_gate_up.values = call.w_down.values = identity.data();
  call.x = token.data();
  call.out = out.data();
  call.topk_ids = &id;
  call.topk_weights = &weight;
  call.expert_map = call.gate_up_order = swapped.data();
  call.down_order = kept.data();
  call.gate_up_bias = &biases[0];
  call.down_bias = &biases[2];
  ASSERT_OK(matmill_moe_at(&layer, &call));
  EXPECT_THAT(out, ElementsAre(0.5 * (3 * 3 + 100), 0.5 * (4 * 4 + 200), 0, 0));
}

TEST_F(CAbi, FailuresAreStatusesWithAMessageForEachThread) {
  EXPECT_EQ(matmill_matmul(nullptr, nullptr), MATMILL_INVALID_ARGUMENT);
  EXPECT_EQ(matmill_workspace_bytes(&problem, nullptr), MATMILL_INVALID_ARGUMENT);
  std::jthread([&] {
    EXPECT_STREQ(matmill_last_error(), "");
    problem.device = 1000;
    EXPECT_EQ(matmill_matmul(&problem, nullptr), MATMILL_UNAVAILABLE);
  }).join();
  EXPECT_THAT(matmill_last_error(), HasSubstr("`bytes` is null"));

  problem.w.reserved[11] = 1;
  EXPECT_EQ(matmill_matmul(&problem, nullptr), MATMILL_UNSUPPORTED);
  EXPECT_THAT(matmill_last_error(), HasSubstr("matmill_tensor has a reserved field set"));
}

TEST_F(CAbi, AWeightSurvivesQuantizingPackingAndSwizzling) {
  w = {6, -3, 1.5F, 0.5F};
  matmill_storage storage = {};
  storage.encoding = MATMILL_ENCODING_MXFP4;
  matmill_tensor quantized = {};
  matmill_tensor packed = {};
  matmill_tensor restored = {};
  ASSERT_OK(matmill_describe_quantized(&storage, &problem.w, nullptr, &quantized));
  ASSERT_OK(matmill_describe_packed(&quantized, &packed));
  ASSERT_OK(matmill_describe_unpacked(&packed, &restored));
  const std::array memory = {give_memory(quantized), give_memory(packed), give_memory(restored)};
  ASSERT_OK(matmill_quantize(MATMILL_CPU, &problem.w, &quantized, nullptr, nullptr));
  ASSERT_OK(matmill_pack(MATMILL_CPU, &quantized, &packed, nullptr));
  ASSERT_OK(matmill_unpack(MATMILL_CPU, &packed, &restored, nullptr));

  size_t bytes = 0;
  ASSERT_OK(matmill_swizzled_scale_bytes(&restored, &bytes));
  std::vector<uint8_t> swizzled(bytes);
  ASSERT_OK(matmill_swizzle_scales(MATMILL_CPU, &restored, swizzled.data(), nullptr));
  *static_cast<uint8_t*>(restored.scales.data) = 0;
  ASSERT_OK(matmill_unswizzle_scales(MATMILL_CPU, swizzled.data(), &restored, nullptr));
  ASSERT_OK(matmill_dequantize(MATMILL_CPU, &restored, &problem.out, nullptr));
  EXPECT_EQ(out, w);
}

TEST_F(CAbi, DelayedScalingUpdatesItsState) {
  const matmill_storage storage = {MATMILL_ENCODING_FP8_TENSOR, MATMILL_F32, MATMILL_E4M3, 0, 0, {}};
  matmill_tensor quantized = {};
  ASSERT_OK(matmill_describe(&storage, 1, 2, 2, &quantized));
  const matmill::Buffer memory = give_memory(quantized);
  float scale = 0;
  std::array<float, 2> history = {};
  matmill_quantize_options options = {};
  options.delayed = {&scale, history.data(), 2, 1, 0, {}};
  ASSERT_OK(matmill_quantize(MATMILL_CPU, &problem.x, &quantized, &options, nullptr));
  EXPECT_THAT(history, ElementsAre(4, 0));
  EXPECT_EQ(scale, 448 / 4 / 2);
}

TEST_F(CAbi, ALayerRunsAndKeepsItsActivationsOnRequest) {
  std::array<uint16_t, 1> token = {0x4000};           // bf16 2
  std::array<uint8_t, 3> codes = {0x58, 0x38, 0x38};  // e4m3 16, 1, 1
  std::array<int32_t, 1> ids = {0};
  float one = 1;
  const matmill_storage fp8 = {MATMILL_ENCODING_FP8_TENSOR, MATMILL_F32, MATMILL_E4M3, 0, 0, {}};
  matmill_moe_problem layer = {};
  layer.device = MATMILL_CPU;
  layer.top_k = 1;
  ASSERT_OK(matmill_matrix(token.data(), MATMILL_BF16, 1, 1, &layer.x));
  ASSERT_OK(matmill_describe(&fp8, 1, 2, 1, &layer.w_gate_up));
  ASSERT_OK(matmill_describe(&fp8, 1, 1, 1, &layer.w_down));
  layer.w_gate_up.values.data = codes.data();
  layer.w_down.values.data = &codes[2];
  layer.w_gate_up.scales.data = layer.w_down.scales.data = layer.topk_weights.data = &one;
  layer.topk_ids = {ids.data(), MATMILL_I32, 0, 0, 1, 1};
  layer.out = matrix_of(out.data(), 1, 1);

  matmill_explanation explanation = {};
  ASSERT_OK(matmill_moe_explain(&layer, &explanation));
  EXPECT_STREQ(explanation.format, "fp8-tensor");
  layer.weight_only = 1;
  ASSERT_OK(matmill_moe_explain(&layer, &explanation));
  EXPECT_STREQ(explanation.format, "fp8-a16");
  ASSERT_OK(matmill_moe(&layer, nullptr));
  EXPECT_EQ(out[0], 64);  // silu(32) * 2
}

}  // namespace
