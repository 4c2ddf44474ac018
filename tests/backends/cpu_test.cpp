#include "backends/cpu/cpu.hpp"

#include <functional>

#include "core/problem.hpp"
#include "quantize/host_tensor.hpp"

namespace matmill {
namespace {

Problem problem_of(const Tensor& x, const Tensor& w, const Tensor& out) {
  return {Device::cpu(), x, w, out, {}, {}, {}};
}

void run(const Problem& problem) {
  validate(problem);
  cpu::offer(problem, Breadth::default_only).candidates.at(0)->launch(problem, {});
}

/// expert_of(batch, row) is the batch of w and of the bias, or -1 for a row that must stay as it was.
void expect_product(const Problem& problem, const HostTensor& out,
                    const std::function<int64_t(int64_t, int64_t)>& expert_of) {
  const float untouched = out.at(0, 0, 0);
  run(problem);
  int wrong = 0;
  out.for_each([&](int64_t batch, int64_t row, int64_t col) {
    const int64_t expert = expert_of(batch, row);
    double sum = expert < 0 ? untouched : problem.bias.data != nullptr ? load_float(problem.bias, expert, 0, col) : 0;
    double size = std::abs(sum);
    for (int64_t k = 0; k < problem.x.cols && expert >= 0; ++k) {
      const double term = decode_element<double>(problem.x, batch % problem.x.batches, row, k) *
                          decode_element<double>(problem.w, expert % problem.w.batches, col, k);
      sum += term;
      size += std::abs(term);
    }
    wrong += std::abs(out.at(batch, row, col) - sum) <= size * 0x1p-20 ? 0 : 1;
  });
  EXPECT_EQ(wrong, 0) << describe_for_failure(problem.x) << " times " << describe_for_failure(problem.w);
}

void expect_dense_product(const Tensor& x, const Tensor& w, const View& bias = {}) {
  const HostTensor out(column_major(plain(DType::f32, std::max(x.batches, w.batches), x.rows, w.rows)));
  Problem problem = problem_of(x, w, out);
  problem.bias = bias;
  expect_product(problem, out, [](int64_t batch, int64_t) { return batch; });
}

TEST(CpuBackend, MultipliesPlainTensorsWithAnyStridesBatchesAndBias) {
  const HostTensor bias = normal_values(plain(DType::f16, 2, 1, 197));
  for (const DType type : {DType::f32, DType::f16, DType::bf16}) {
    expect_dense_product(normal_values(column_major(plain(type, 2, 3, 131))),
                         normal_values(plain(type, 1, 197, 131), 2), bias->values);
  }
  expect_dense_product(normal_values(plain(DType::f32, 1, 261, 9)),
                       normal_values(column_major(plain(DType::f32, 2, 197, 9))));
  expect_dense_product(plain(DType::bf16, 2, 3, 0), plain(DType::bf16, 2, 197, 0), bias->values);
}

TEST(CpuBackend, MultipliesEveryQuantizedFormat) {
  const HostTensor x = normal_values(plain(DType::bf16, 2, 3, 171));
  for (Storage storage : quantized_storages()) {
    if (storage.encoding == Encoding::fp8_group || storage.fp8_type == DType::e5m2) continue;
    storage.type = DType::bf16;
    const HostTensor w = quantized(normal_values(plain(DType::bf16, 2, 131, 171), 2), storage);
    expect_dense_product(x, packed_copy(w));
    if (storage.encoding == Encoding::fp8_block) storage.encoding = Encoding::fp8_group;
    expect_dense_product(x, w);
    if (storage.encoding != Encoding::int4) expect_dense_product(quantized(x, storage), w);
  }
}

TEST(CpuBackend, FollowsEveryGrouping) {
  constexpr int kRows = 140;
  const HostTensor w = normal_values(plain(DType::bf16, 3, 5, 20), 2);
  const HostTensor bias = normal_values(plain(DType::f32, 3, 1, 5), 3);
  const auto check = [&](Grouping grouping, std::vector<int32_t> index, auto expert_of) {
    const int batches = grouping == Grouping::masked ? 3 : 1;
    const HostTensor x = normal_values(plain(DType::bf16, batches, kRows, 20));
    const HostTensor out(plain(DType::f32, batches, kRows, 5));
    Problem problem = problem_of(x, w, out);
    problem.bias = bias->values;
    problem.groups = {grouping, index.data()};
    expect_product(problem, out, expert_of);
  };
  check(Grouping::offsets, {2, 9, 9, 30}, [](int64_t, int64_t row) {
    return row < 2 || row >= 30 ? -1 : row < 9 ? 0 : 2;
  });
  check(Grouping::offsets, {-4, 9, 5, 999}, [](int64_t, int64_t row) { return row < 5 ? 0 : 2; });
  check(Grouping::starts, {0, 0, 7}, [](int64_t, int64_t row) { return row < 7 ? 1 : 2; });
  check(Grouping::ends, {3, 8, 8}, [](int64_t, int64_t row) { return row < 3 ? 0 : row < 8 ? 1 : -1; });
  check(Grouping::masked, {4, 0, 999},
        [](int64_t batch, int64_t row) { return batch == 2 || (batch == 0 && row < 4) ? batch : -1; });
  std::vector<int32_t> ids(kRows, -1);
  std::fill_n(ids.begin(), 6, 2);
  std::fill_n(ids.begin() + 128, 11, 0);
  check(Grouping::aligned, ids, [&](int64_t, int64_t row) { return ids[row]; });
}

TEST(CpuBackend, GivesARowTheSameBitsWhateverTheOtherRowsAre) {
  const HostTensor x = normal_values(plain(DType::f32, 1, 300, 700));
  const HostTensor w = normal_values(plain(DType::f32, 1, 250, 700), 2);
  x.set(0, 40, 5, std::nanf(""));
  const HostTensor whole(plain(DType::f32, 1, 300, 250));
  run(problem_of(x, w, whole));
  for (const int rows : {1, 2, 7, 13, 64, 259}) {
    const int first = 41;
    const HostTensor part(plain(DType::f32, 1, rows, 250));
    run(problem_of(matrix(static_cast<float*>(x->values.data) + first * x->cols, DType::f32, rows, 700), w, part));
    part.for_each(
        [&](int64_t, int64_t row, int64_t col) { ASSERT_EQ(part.at(0, row, col), whole.at(0, first + row, col)); });
  }
}

TEST(CpuBackend, AppliesTensorScalesBeforeRounding) {
  const HostTensor ones(plain(DType::f32, 1, 1, 256));
  ones.for_each([&](int64_t, int64_t, int64_t col) { ones.set(0, 0, col, 1); });
  const HostTensor operand = quantized(ones, {.encoding = Encoding::nvfp4});
  const HostTensor out(plain(DType::f16, 1, 1, 1));
  run(problem_of(operand, operand, out));
  EXPECT_EQ(out.at(0, 0, 0), 256);
}

}  // namespace
}  // namespace matmill
