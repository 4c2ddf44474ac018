// Runs the cuBLASLt back end's plans without a GPU: our kernels in the emulator, and in the library's place a model
// that reads memory as NVIDIA documents it and insists on the documented restrictions.
#include <gtest/gtest.h>

#include "backends/cases.hpp"
#include "backends/cublaslt/cublaslt.hpp"
#include "backends/cublaslt/grouped.hpp"
#include "backends/cublaslt/steps.hpp"
#include "core/problem.hpp"
#include "support/simt_emulator.hpp"

namespace matmill::cublaslt {
namespace {

using measure::Case;
using test::with;

int64_t offset_of(const Matrix& matrix, int64_t batch, int64_t row, int64_t col) {
  return batch * matrix.batch_stride +
         (matrix.row_major ? row * matrix.leading_dimension + col : col * matrix.leading_dimension + row);
}

float scale_of(const Matrix& matrix, int64_t rows, int64_t k, int64_t row, int64_t col) {
  const auto* scales = static_cast<const float*>(matrix.scales);
  switch (matrix.scale_mode) {
    case ScaleMode::scalar: return scales[0];
    case ScaleMode::per_row: return scales[row];
    case ScaleMode::per_group: return scales[col / 128 * rows + row];
    case ScaleMode::per_block: return scales[row / 128 * round_up(ceil_div(k, 128), 4) + col / 128];
    case ScaleMode::nvfp4:
    case ScaleMode::mxfp8: {
      const auto [width, type] =
          matrix.scale_mode == ScaleMode::nvfp4 ? std::pair{16, DType::e4m3} : std::pair{32, DType::e8m0};
      const int64_t tile = row / 128 * ceil_div(k, 4 * width) + col / (4 * width);
      return std::abs(load_float(scales, type, tile * 512 + row % 32 * 16 + row % 128 / 32 * 4 + col / width % 4));
    }
    case ScaleMode::none: break;
  }
  return 1;
}

std::vector<double> decoded(const Matrix& matrix, int64_t batch, int64_t rows, int64_t k) {
  std::vector<double> values(rows * k);
  for (int64_t i = 0; i < rows * k; ++i) {
    values[i] = double{load_float(matrix.data, matrix.type, offset_of(matrix, batch, i / k, i % k))} *
                scale_of(matrix, rows, k, i / k, i % k);
  }
  return values;
}

void expect_documented(const Gemm& gemm) {
  const bool narrow = bits_of(gemm.w.type) <= 8;
  for (const auto& [matrix, cols] : {std::pair{gemm.x, gemm.k}, {gemm.w, gemm.k}, {gemm.out, gemm.n}}) {
    EXPECT_TRUE(is_aligned(matrix.data, matrix.alignment));
    EXPECT_TRUE(matrix.scale_mode == ScaleMode::none || is_aligned(matrix.scales, 16));
    const int64_t per_vector = 128 / bits_of(matrix.type);
    EXPECT_TRUE(!narrow || (matrix.row_major && matrix.alignment >= 16 && cols % per_vector == 0 &&
                            matrix.leading_dimension % per_vector == 0 && gemm.batches == 1));
  }
  EXPECT_TRUE(narrow || (gemm.x.type == gemm.w.type && (gemm.out.type == gemm.w.type || gemm.out.type == DType::f32)));
  EXPECT_TRUE(gemm.x.scale_mode != ScaleMode::per_group || gemm.m % 4 == 0);
  EXPECT_TRUE(gemm.out.row_major);
}

void model_library(const Gemm& gemm) {
  expect_documented(gemm);
  const double alpha = gemm.has_device_alpha ? gemm.alpha_and_beta[0] : 1;
  const double beta = gemm.has_device_alpha ? gemm.alpha_and_beta[1] : 0;
  for (int64_t batch = 0; batch < gemm.batches; ++batch) {
    const std::vector<double> x = decoded(gemm.x, batch, gemm.m, gemm.k);
    const std::vector<double> w = decoded(gemm.w, batch, gemm.n, gemm.k);
    for (int64_t row = 0; row < gemm.m; ++row) {
      for (int64_t col = 0; col < gemm.n; ++col) {
        double sum = 0;
        for (int64_t i = 0; i < gemm.k; ++i) sum += x[row * gemm.k + i] * w[col * gemm.k + i];
        const float bias =
            gemm.has_bias ? load_float(gemm.bias.data, gemm.bias.type, batch * gemm.bias.batch_stride + col) : 0;
        const int64_t place = offset_of(gemm.out, batch, row, col);
        const double old = beta == 0 ? 0 : beta * load_float(gemm.out.data, gemm.out.type, place);
        store_float(gemm.out.data, gemm.out.type, place, static_cast<float>(alpha * sum + old + bias));
      }
    }
  }
}

/// Each group is a product by itself, whose matrices must be aligned vectors whatever their type.
void model_grouped_library(const Gemm& all) {
  using Addresses = kernels::GroupTable::Addresses;
  using Sizes = kernels::GroupTable::Sizes;
  const kernels::GroupTable& table = all.groups;
  for (int32_t group = 0; group < table.count; ++group) {
    const auto entry = [&](const void* array) { return static_cast<void* const*>(array)[group]; };
    Gemm gemm = all;
    gemm.m = table[Sizes::m][group];
    gemm.n = table[Sizes::n][group];
    gemm.k = table[Sizes::k][group];
    EXPECT_TRUE(gemm.m >= 0 && gemm.n > 0 && gemm.k > 0);
    for (const auto& [matrix, leading] :
         {std::pair{&gemm.x, Sizes::x_leading}, {&gemm.w, Sizes::w_leading}, {&gemm.out, Sizes::out_leading}}) {
      matrix->data = entry(matrix->data);
      if (matrix->scale_mode != ScaleMode::none) matrix->scales = entry(matrix->scales);
      matrix->leading_dimension = table[leading][group];
      EXPECT_TRUE(is_aligned(matrix->data, 16) && matrix->leading_dimension * bits_of(matrix->type) % 128 == 0);
    }
    const std::array factors = {*static_cast<float*>(entry(table[Addresses::alpha])),
                                *static_cast<float*>(entry(table[Addresses::beta]))};
    gemm.has_device_alpha = true;
    gemm.alpha_and_beta = factors.data();
    if (gemm.m > 0) model_library(gemm);
  }
}

/// Poisoned, and followed by bytes that must stay so.
class GuardedWorkspace {
 public:
  explicit GuardedWorkspace(std::size_t bytes) : buffer_(Device::cpu(), bytes + kGuard) {
    fill_bytes(Device::cpu(), data(), 0xFF, buffer_.size());
  }
  ~GuardedWorkspace() {
    EXPECT_EQ(std::string_view(static_cast<const char*>(data()) + buffer_.size() - kGuard, kGuard),
              std::string(kGuard, '\xFF'));
  }
  [[nodiscard]] void* data() const { return buffer_.data(); }

 private:
  static constexpr std::size_t kGuard = 256;
  Buffer buffer_;
};

void stage_blocks(const std::optional<kernels::StageBlocks::Params>& params) {
  if (params) emulate<kernels::StageBlocks>(params->grid.blocks(), *params);
}

void run_on_cpu(const Problem& problem, const Plan& plan) {
  const GuardedWorkspace workspace(Pieces(problem, plan, nullptr).workspace_bytes());
  const Pieces pieces(problem, plan, workspace.data());
  for (int64_t piece = 0; piece < pieces.count(); ++piece) {
    const Steps steps = pieces.steps(piece);
    if (steps.alpha) emulate<kernels::WriteAlpha>(1, *steps.alpha);
    for (const auto& decode : steps.decodes) {
      if (decode) quantizing::dequantize(Device::cpu(), decode->source, decode->target, decode->scales, nullptr);
    }
    for (const auto& blocks : steps.blocks) stage_blocks(blocks);
    emulate<kernels::StageOperands>(kernels::StageOperands::blocks(steps.copies), steps.copies);
    model_library(steps.gemm);
    if (steps.finish) emulate<kernels::FinishOutput>(kernels::FinishOutput::blocks(*steps.finish), *steps.finish);
  }
}

void expect_every_plan_right(const Case& spec, int64_t panel_bytes) {
  test::Product product(spec, Device::cpu());
  const Problem problem = simplified(product.workload.problem());
  // A card's plans include those of older ones, and only block-scaled formats have more on Blackwell than on Hopper.
  const std::vector<Plan> found = plans(problem, block_scale_mode(problem) != ScaleMode::none ? 100 : 90, panel_bytes);
  EXPECT_FALSE(plans(problem, 80, panel_bytes).empty()) << summary(spec);
  for (const Plan& plan : found) {
    SCOPED_TRACE(summary(spec) + " by " + summary(problem, plan));
    run_on_cpu(problem, plan);
    ASSERT_EQ(product.verify().fault, "");
  }
}

class CublasLtPlans : public testing::TestWithParam<Format> {};

TEST_P(CublasLtPlans, AllGiveTheProduct) {
  for (const auto [m, n, k] : {std::array{8, 16, 512}, {1, 13, 150}}) {
    for (const Case& spec : test::variants(GetParam(), m, n, k)) expect_every_plan_right(spec, kPanelBytes);
  }
}

TEST_P(CublasLtPlans, AllGiveTheProductInPanels) {
  Case spec = test::variants(GetParam(), 132, 136, 160).front();
  spec.bias_type = measure::out_type(spec);
  expect_every_plan_right(spec, 1);
  spec = with(test::variants(GetParam(), 129, 129, 32).front(), [](Case& c) { c.batches = 2, c.packed = false; });
  expect_every_plan_right(spec, 1);
}

INSTANTIATE_TEST_SUITE_P(Formats, CublasLtPlans,
                         testing::ValuesIn(measure::all_formats().begin(), measure::all_formats().end()));

/// Changes no value: every other block's sign moves from its codes to its scale.
void negate_scales(const Tensor& tensor) {
  for (int64_t row = 0; row < tensor.rows; ++row) {
    for (int64_t col = row % 2 * 16; col < tensor.cols; col += 32) {
      const Place scale = scale_place(tensor, 0, row, col);
      static_cast<uint8_t*>(scale.data)[scale.offset] ^= 0x80U;
      uint8_t* codes = static_cast<uint8_t*>(tensor.values.data) + element_offset(tensor.values, 0, row, col) / 2;
      for (int i = 0; i < 8; ++i) codes[i] ^= 0x88U;
    }
  }
}

TEST(CublasLtOnBlackwell, NegativeScalesKeepTheirSign) {
  test::Product product(with(test::variants(Format::nvfp4, 20, 24, 96).front(), [](Case& c) { c.packed = false; }),
                        Device::cpu());
  const Problem& problem = product.workload.problem();
  negate_scales(problem.x);
  negate_scales(problem.w);
  const Plan plan = plans(problem, 100).at(0);
  ASSERT_EQ(plan.w.scale_mode, ScaleMode::nvfp4);
  run_on_cpu(problem, plan);
  EXPECT_EQ(product.verify().fault, "");
}

/// Returns the summary.
std::string expect_groups_right(const Case& spec, int64_t panel_bytes = kPanelBytes) {
  SCOPED_TRACE(summary(spec));
  test::Product product(with(spec, [](Case& c) { c.data = measure::Data::varied; }), Device::cpu());
  const Problem& problem = product.workload.problem();
  if (const char* refusal = grouped_refusal(problem)) {
    ADD_FAILURE() << refusal;
    return {};
  }
  Arena measured;
  const std::string words = GroupedSteps(problem, measured, panel_bytes).summary();
  const GuardedWorkspace workspace(measured.used());
  Arena arena(workspace.data());
  const GroupedSteps steps(problem, arena, panel_bytes);
  stage_blocks(steps.x());
  for (int64_t index = 0; index < steps.calls(); ++index) {
    const GroupedSteps::Call call = steps.call(index);
    stage_blocks(call.w);
    emulate<kernels::WriteGroups>(kernels::WriteGroups::blocks(call.table), call.table);
    model_grouped_library(call.gemm);
  }
  if (steps.finish()) emulate<kernels::FinishGroups>(steps.finish()->grid.blocks(), *steps.finish());
  EXPECT_EQ(product.verify().fault, "");
  return words;
}

constexpr std::array<int32_t, 5> kGroupRows = {3, 0, 131, 1, 9};

TEST(CublasLtOnBlackwell, EveryGroupingGivesTheProduct) {
  for (const Grouping grouping :
       {Grouping::offsets, Grouping::starts, Grouping::ends, Grouping::aligned, Grouping::masked}) {
    const auto of = [&](Format format) {
      return measure::grouped_case(format, grouping, kGroupRows, 24, 96, grouping == Grouping::starts ? 0 : 5);
    };
    EXPECT_EQ(expect_groups_right(of(Format::bf16)), "groups");
    EXPECT_EQ(expect_groups_right(of(Format::fp8_tensor)), "groups");
    EXPECT_EQ(expect_groups_right(of(Format::fp8_row)), "groups+epilogue");
    EXPECT_EQ(expect_groups_right(of(Format::nvfp4), 3000), "groups+copy-x+x-scales+copy-w+w-scales+3-calls");
    EXPECT_EQ(expect_groups_right(with(of(Format::mxfp8), [](Case& c) { c.packed = false; }), 600),
              "groups+x-scales+w-scales+3-calls");
  }
}

TEST(CublasLtOnBlackwell, GroupsTakeOtherOutputsAndLayouts) {
  const auto of = [](Format format) {
    return measure::grouped_case(format, Grouping::offsets, kGroupRows, 136, 288, 5);
  };
  expect_groups_right(with(of(Format::fp16), [](Case& c) { c.w.transposed = true, c.bias_type = DType::f32; }));
  expect_groups_right(with(of(Format::fp8_row), [](Case& c) { c.out_type = DType::f32; }));
  expect_groups_right(with(of(Format::mxfp8), [](Case& c) { c.out.transposed = true; }));
  expect_groups_right(with(of(Format::nvfp4), [](Case& c) { c.w.tensor_scale_per_row = true, c.packed = false; }));
  expect_groups_right(with(of(Format::nvfp4), [](Case& c) { c.out_type = DType::f32, c.epilogue.accumulate = true; }));
}

TEST(CublasLtOnBlackwell, GroupsThatDivideKGiveZerosWhereTheyAreEmpty) {
  const Case spec = measure::weight_gradient_case(Format::bf16, Grouping::offsets, kGroupRows, 24, 40, 5);
  expect_groups_right(spec);
  expect_groups_right(with(spec, [](Case& c) { c.out_type = DType::f32, c.epilogue.accumulate = true; }));
}

struct Preferred {
  std::string summary;
  std::size_t workspace_bytes;
};

Preferred preferred(const Case& spec, int compute_capability = 90) {
  measure::Memory memory(Device::cpu(), measure::Memory::Kind::pretend);
  const Problem problem = simplified(measure::ProductWorkload(spec, memory).problem());
  const Plan plan = plans(problem, compute_capability).at(0);
  return {summary(problem, plan), Pieces(problem, plan, nullptr).workspace_bytes()};
}

Case square(Format format, int64_t size = 4096) { return measure::dense_case(format, size, size, size); }

TEST(CublasLtRoutes, WhatTheLibraryTakesGoesStraightThrough) {
  for (const Case& spec : {
           square(Format::fp32),
           square(Format::fp8_tensor),
           with(square(Format::fp8_row), [](Case& c) { c.m = 1, c.bias_type = DType::bf16; }),
           with(square(Format::fp8_row), [](Case& c) { c.batches = 4, c.broadcast_w = true; }),
           with(square(Format::fp8_block), [](Case& c) { c.x.column_major_scales = true; }),
           with(square(Format::bf16), [](Case& c) { c.x.transposed = c.w.transposed = c.out.transposed = true; }),
           with(square(Format::fp16, 333), [](Case& c) { c.batches = 5, c.out_type = DType::f32; }),
       }) {
    EXPECT_EQ(preferred(spec).summary, "direct") << summary(spec);
    EXPECT_EQ(preferred(spec).workspace_bytes, 0U) << summary(spec);
  }
}

TEST(CublasLtRoutes, OnlyWhatIsNeededIsStaged) {
  EXPECT_EQ(preferred(square(Format::fp8_block)).summary, "x-scales");
  EXPECT_EQ(preferred(measure::dense_case(Format::fp8_block, 1, 4096, 384)).summary,
            "copy-x+x-scales+w-scales+epilogue");
  EXPECT_EQ(preferred(with(square(Format::fp8_tensor), [](Case& c) { c.w.transposed = true; })).summary, "copy-w");
  EXPECT_EQ(preferred(with(square(Format::bf16), [](Case& c) { c.out_type = DType::f16; })).summary, "epilogue");
  EXPECT_EQ(preferred(square(Format::int4)).summary, "decode-w-bf16");
}

TEST(CublasLtRoutes, ABiasIsAddedInFloat32WhereRowsAreNotWholeVectors) {
  const Case biased = with(square(Format::bf16, 256), [](Case& c) { c.bias_type = DType::bf16; });
  EXPECT_EQ(preferred(biased).summary, "direct");
  EXPECT_EQ(preferred(with(biased, [](Case& c) { c.x.offset = 2; })).summary, "epilogue");
  EXPECT_EQ(preferred(with(biased, [](Case& c) { c.out.padding = 2; })).summary, "epilogue");
  EXPECT_EQ(preferred(with(biased, [](Case& c) { c.n = 314; })).summary, "epilogue");
}

TEST(CublasLtRoutes, FollowTheCard) {
  EXPECT_EQ(preferred(square(Format::nvfp4)).summary, "decode-x-bf16+decode-w-bf16+alpha");
  EXPECT_EQ(preferred(square(Format::nvfp4), 100).summary, "copy-x+x-scales+copy-w+w-scales+alpha");
  EXPECT_EQ(preferred(square(Format::mxfp8), 120).summary, "x-scales+copy-w+w-scales");
  EXPECT_EQ(preferred(square(Format::fp8_row), 100).summary, "epilogue");
  EXPECT_EQ(preferred(square(Format::fp8_row), 89).summary, "epilogue");
  EXPECT_EQ(preferred(square(Format::fp8_row), 80).summary, "decode-x-bf16+decode-w-bf16+epilogue");
  EXPECT_EQ(preferred(square(Format::fp8_block), 80).summary, "decode-x-f32+decode-w-f32+epilogue");
}

TEST(CublasLtRoutes, TheWorkspaceIsBounded) {
  for (const Format format : measure::all_formats()) {
    const Case spec = with(square(format, 65536), [](Case& c) { c.batches = 3, c.bias_type = DType::f16; });
    EXPECT_LE(preferred(spec, 80).workspace_bytes, 3 * kPanelBytes) << name(format);
  }
}

TEST(CublasLt, SplitsThatCouldLoseATailAreRecognised) {
  for (const int64_t block : {64, 128}) {
    for (int64_t k = 1; k < 20000; ++k) {
      for (int64_t splits = 2; splits <= 132; ++splits) {
        const bool loses_tail = k >= splits && round_up(k / splits, block) * splits < k;
        if (loses_tail && !may_drop_tail(k, splits)) FAIL() << "k " << k << " in " << splits << " splits";
      }
    }
  }
  EXPECT_FALSE(may_drop_tail(8193, 1));
  EXPECT_FALSE(may_drop_tail(8192, 3));
}

TEST(CublasLt, TheAlgorithmThatFailsOnWideOperandsIsLeftOutOnlyThere) {
  Gemm gemm;
  gemm.m = 1;
  gemm.n = (1 << 27) - 1;
  gemm.k = gemm.x.leading_dimension = 2;
  gemm.w.leading_dimension = 16;
  EXPECT_FALSE(fails_at_span(68, gemm));
  ++gemm.n;
  EXPECT_TRUE(fails_at_span(68, gemm));
  EXPECT_FALSE(fails_at_span(13, gemm));
}

TEST(CublasLt, LoadsWithoutAGpu) {
  try {
    EXPECT_GE(std::stoi(version()), 12);
  } catch (const Error& error) {
    ASSERT_EQ(error.code(), ErrorCode::unavailable);
    GTEST_SKIP() << error.what();
  }
}

}  // namespace
}  // namespace matmill::cublaslt
