// Runs the cuBLASLt back end's plans without a GPU: our kernels in the emulator, and in the library's place a model
// that reads memory as NVIDIA documents it and insists on the documented restrictions.
#include <gtest/gtest.h>

#include "backends/cases.hpp"
#include "backends/cublaslt/cublaslt.hpp"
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
      return load_float(scales, type, tile * 512 + row % 32 * 16 + row % 128 / 32 * 4 + col / width % 4);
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
  EXPECT_TRUE(!gemm.has_device_alpha || gemm.alpha_and_beta[1] == 0);
  for (int64_t batch = 0; batch < gemm.batches; ++batch) {
    const std::vector<double> x = decoded(gemm.x, batch, gemm.m, gemm.k);
    const std::vector<double> w = decoded(gemm.w, batch, gemm.n, gemm.k);
    for (int64_t row = 0; row < gemm.m; ++row) {
      for (int64_t col = 0; col < gemm.n; ++col) {
        double sum = 0;
        for (int64_t i = 0; i < gemm.k; ++i) sum += x[row * gemm.k + i] * w[col * gemm.k + i];
        const float bias =
            gemm.has_bias ? load_float(gemm.bias.data, gemm.bias.type, batch * gemm.bias.batch_stride + col) : 0;
        store_float(gemm.out.data, gemm.out.type, offset_of(gemm.out, batch, row, col),
                    static_cast<float>(alpha * sum + bias));
      }
    }
  }
}

void run_on_cpu(const Problem& problem, const Plan& plan) {
  constexpr std::size_t kGuard = 256;
  const std::size_t bytes = Pieces(problem, plan, nullptr).workspace_bytes();
  const Buffer workspace(Device::cpu(), bytes + kGuard);
  fill_bytes(Device::cpu(), workspace.data(), 0xFF, workspace.size());
  const Pieces pieces(problem, plan, workspace.data());
  for (int64_t piece = 0; piece < pieces.count(); ++piece) {
    const Steps steps = pieces.steps(piece);
    if (steps.alpha) emulate<kernels::WriteAlpha>(1, *steps.alpha);
    for (const auto& decode : steps.decodes) {
      if (decode) quantizing::dequantize(Device::cpu(), decode->source, decode->target, decode->scales, nullptr);
    }
    for (const auto& swizzle : steps.swizzles) {
      if (swizzle) quantizing::swizzle_scales(Device::cpu(), swizzle->source, swizzle->target, nullptr);
    }
    emulate<kernels::StageOperands>(kernels::StageOperands::blocks(steps.copies), steps.copies);
    model_library(steps.gemm);
    if (steps.finish) emulate<kernels::FinishOutput>(kernels::FinishOutput::blocks(*steps.finish), *steps.finish);
  }
  EXPECT_EQ(std::string_view(static_cast<const char*>(workspace.data()) + bytes, kGuard), std::string(kGuard, '\xFF'));
}

void expect_every_plan_right(const Case& spec, int64_t panel_bytes) {
  test::Product product(spec, Device::cpu());
  const Problem problem = simplified(product.workload.problem());
  // A card's plans include those of older ones, and only NVFP4 has more on Blackwell than on Hopper.
  const std::vector<Plan> found = plans(problem, spec.format == Format::nvfp4 ? 100 : 90, panel_bytes);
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
  EXPECT_EQ(preferred(with(square(Format::nvfp4), [](Case& c) { c.packed = false; }), 100).summary,
            "x-scales+w-scales+alpha");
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
