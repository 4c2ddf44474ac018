// In batch_invariant mode, a row's bits depend neither on m nor on the row's place among the others.
#include <gmock/gmock.h>

#include <algorithm>
#include <array>

#include "backends/cases.hpp"
#include "core/problem.hpp"
#include "dispatch/dispatch.hpp"
#include "matmill/matmill.hpp"
#include "support/gpu.hpp"

namespace matmill {
namespace {

using measure::Case;

constexpr std::array<int64_t, 13> kHeights = {1, 3, 8, 17, 40, 64, 100, 199, 256, 257, 700, 2047, 4096};
constexpr int64_t kSampledRows = 8;

void drop_rows(Tensor& tensor, int64_t rows) {
  const auto advance = [rows](View& view) {
    view.data = static_cast<std::byte*>(view.data) + rows * view.row_stride * bits_of(view.type) / 8;
  };
  advance(tensor.values);
  if (scale_block(tensor).rows == 1) advance(tensor.scales);
  tensor.rows -= rows;
}

/// The problem of only the last `m` rows. If grouped, they are expert 1's, after a few rows of expert 0.
struct LastRows {
  int64_t m;
  Problem problem;

  LastRows(const Problem& whole, int64_t height, measure::Memory& memory) : m(height), problem(whole) {
    const auto lead = static_cast<int32_t>(is_grouped(whole) ? std::min<int64_t>(whole.x.rows - m, 5) : 0);
    drop_rows(problem.x, whole.x.rows - m - lead);
    drop_rows(problem.out, whole.x.rows - m - lead);
    const auto end = static_cast<int32_t>(lead + m);
    if (is_grouped(whole)) problem.groups.index = memory.upload(std::vector{0, lead, end, end});
  }

  [[nodiscard]] int64_t row_bytes() const { return problem.out.cols * bits_of(problem.out.values.type) / 8; }

  /// The first and the last of those rows.
  [[nodiscard]] std::vector<std::byte> sample() const {
    const int64_t count = std::min(m, kSampledRows) * row_bytes();
    const auto* end = static_cast<const std::byte*>(problem.out.values.data) + problem.out.rows * row_bytes();
    std::vector<std::byte> bits(2 * count);
    copy_and_wait(problem.device, bits.data(), end - m * row_bytes(), count);
    copy_and_wait(problem.device, bits.data() + count, end - count, count);
    return bits;
  }
};

Case invariant(Case spec) {
  spec.options.batch_invariant = true;
  spec.out_type = DType::f32;
  return spec;
}

Case grouped(Format format, int32_t rows, int64_t n, int64_t k) {
  return invariant(measure::grouped_case(format, Grouping::offsets, std::array{0, rows, 0}, n, k));
}

std::vector<LastRows> parts_of(const Problem& whole, measure::Memory& memory) {
  std::vector<LastRows> parts;
  for (const int64_t m : kHeights) {
    if (m <= whole.x.rows) parts.emplace_back(whole, m, memory);
  }
  return parts;
}

void expect_invariant(const Case& spec, Device device) {
  test::Product product(spec, device);
  Workspace workspace(device);
  const auto run = [&](const Problem& problem) { matmul(problem, workspace.context(workspace_bytes(problem))); };
  const Problem& whole = product.workload.problem();
  const std::vector<LastRows> parts = parts_of(whole, product.memory);
  run(whole);
  std::vector<std::vector<std::byte>> expected(parts.size());
  std::ranges::transform(parts, expected.begin(), &LastRows::sample);
  ASSERT_EQ(product.verify().fault, "") << summary(spec) << " by " << explain(whole).config;
  for (std::size_t i = 0; i < parts.size(); ++i) {
    const Problem& problem = parts[i].problem;
    fill_bytes(device, problem.out.values.data, 0xFF, problem.out.rows * parts[i].row_bytes());
    run(problem);
    EXPECT_TRUE(parts[i].sample() == expected[i])
        << summary(spec) << " by " << explain(whole).config << " differs at m = " << parts[i].m << " by "
        << explain(problem).config;
  }
}

TEST(BatchInvariance, HoldsOnTheCpu) {
  Case activated = invariant(measure::dense_case(Format::int4, 100, 64, 384));
  activated.epilogue.activation = Activation::gelu;
  for (const Case& spec : {activated, grouped(Format::fp8_block, 100, 64, 384)}) expect_invariant(spec, Device::cpu());
}

TEST(GpuBatchInvariance, HoldsInEveryFormatFromOneRowTo4096) {
  MATMILL_SKIP_WITHOUT_GPU();
  constexpr Device kGpu = Device::cuda();
  constexpr int32_t kRows = 4096;
  const DeviceScope scope(kGpu);
  std::vector<Case> cases;
  for (const Format format : measure::all_formats()) {
    if (format == Format::tf32) continue;
    cases.push_back(invariant(measure::dense_case(format, kRows, 256, 8192)));
    cases.push_back(invariant(measure::dense_case(format, kRows, 8192, 1024)));
    cases.push_back(grouped(format, kRows, 512, 2048));
  }
  for (const Format format : {Format::bf16, Format::fp8_block}) {
    for (Case spec : {invariant(measure::dense_case(format, kRows, 512, 4096)), grouped(format, kRows, 512, 2048)}) {
      spec.epilogue.activation = Activation::swiglu;
      spec.bias_type = DType::bf16;
      cases.push_back(spec);
    }
  }
  // A 16-bit output has kernels of its own, in which tall FP8 tiles swap their operands.
  for (const Format format : {Format::bf16, Format::fp8_row, Format::fp8_block, Format::int4}) {
    for (Case spec : {invariant(measure::dense_case(format, kRows, 8192, 1024)), grouped(format, kRows, 4096, 1024)}) {
      spec.out_type = DType::f16;
      spec.bias_type = DType::f32;
      cases.push_back(spec);
    }
  }

  std::vector<KernelSpec> specs = measure::measuring_kernels();
  for (const Case& spec : cases) {
    measure::Memory memory(kGpu, measure::Memory::Kind::pretend);
    const measure::ProductWorkload workload(spec, memory);
    EXPECT_EQ(offer(Backend::cublaslt, workload.problem(), Breadth::all).candidates.size(), 0);
    std::ranges::move(workload.kernels(), std::back_inserter(specs));
    for (const LastRows& part : parts_of(workload.problem(), memory)) {
      std::ranges::move(choose(part.problem)->candidate->kernels(), std::back_inserter(specs));
    }
  }
  precompile(kGpu, specs);
  for (const Case& spec : cases) expect_invariant(spec, kGpu);
}

}  // namespace
}  // namespace matmill
