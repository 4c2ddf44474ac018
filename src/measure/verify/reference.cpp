#include "measure/verify/reference.hpp"

#include <algorithm>
#include <array>

#include "kernels/k_range.cuh"
#include "measure/verify/operand.hpp"
#include "runtime/parallel.hpp"

namespace matmill::measure {
namespace {

using kernels::ReferenceOperands;
using kernels::ReferenceProduct;
using kernels::RowRun;

constexpr int64_t kLanes = 4;  // rows of x that share each pass over a row of w

void decode_row(const Tensor& tensor, int64_t batch, int64_t row, double* values, int64_t stride) {
  using kernels::specified::Scaling;
  kernels::specified::with_elements(tensor.values, [&](auto at) {
    Scaling scaling;
    for (int64_t col = 0; col < tensor.cols; ++col) {
      if (col % Scaling::kRunCols == 0) scaling = kernels::specified::scaling(tensor, batch, row, col);
      values[col * stride] = scaling(at(element_offset(tensor.values, batch, row, col)));
    }
  });
}

void multiply_on_cpu(const ReferenceOperands& operands, const RowRun& run) {
  const int64_t k = operands.x.cols;
  std::vector<double> x(round_up(run.rows, kLanes) * k + kLanes);  // [rows / kLanes][k][kLanes]
  std::vector<double> w(k);
  for (int64_t row = 0; row < run.rows; ++row) {
    decode_row(operands.x, run.x_batch, operands.x_row(run, row), &x[row / kLanes * kLanes * k + row % kLanes], kLanes);
  }
  for (int64_t col = 0; col < operands.w.rows; ++col) {
    decode_row(operands.w, run.w_batch, col, w.data(), 1);
    for (int64_t first = 0; first < run.rows; first += kLanes) {
      std::array<double, kLanes> sums{};
      std::array<double, kLanes> squares{};
      for (int64_t i = 0; i < k; ++i) {
#pragma GCC unroll 4
        for (int64_t lane = 0; lane < kLanes; ++lane) {
          const double term = x[first * k + i * kLanes + lane] * w[i];
          sums[lane] += term;
          squares[lane] += term * term;
        }
      }
      for (int64_t lane = 0; lane < std::min(kLanes, run.rows - first); ++lane) {
        operands.store(run, first + lane, col, sums[lane], static_cast<float>(squares[lane]));
      }
    }
  }
}

}  // namespace

kernels::Expected take_expected(Memory& memory, int64_t elements) {
  return {memory.take<double>(elements), memory.take<float>(elements)};
}

std::vector<RowRun> tiles_of(const std::vector<RowRun>& runs) {
  std::vector<RowRun> tiles;
  for (const RowRun& run : runs) {
    for (int64_t row = 0; row < run.rows; row += ReferenceProduct::kTile) {
      tiles.push_back({run.x_batch, run.w_batch, run.bias_batch, run.x_row + row, run.out_row + row,
                       std::min<int64_t>(ReferenceProduct::kTile, run.rows - row)});
    }
  }
  return tiles;
}

void reference_product(Device device, const ReferenceOperands& operands, const std::vector<RowRun>& runs) {
  const std::vector<RowRun> tiles = tiles_of(runs);
  if (device.is_cpu()) {
    run_jobs(tiles.size(), [&](std::size_t tile) { multiply_on_cpu(operands, tiles[tile]); });
    return;
  }
  const int64_t blocks = std::ssize(tiles) * ceil_div(operands.w.rows, ReferenceProduct::kTile);
  if (blocks == 0) return;
  Memory memory(device);
  const ReferenceProduct::Params params{operands, memory.upload(tiles)};
  Kernel::load(device, reference_kernel())
      .launch({{static_cast<unsigned>(blocks), 1, 1}, ReferenceProduct::kThreads}, params, nullptr);
  synchronize(device);
}

void reference_over_ranges(Device device, const Tensor& x, const Tensor& w, const std::vector<Segment>& ranges,
                           int64_t experts, bool casts, const kernels::Expected& out) {
  fill_bytes(device, out.values, 0, experts * x.rows * w.rows * sizeof(double));
  fill_bytes(device, out.radii, 0, experts * x.rows * w.rows * sizeof(float));
  for (const Segment range : ranges) {
    Memory scratch(device);
    const auto within = [&](const Tensor& operand) {
      return casts ? cast_for_training(scratch, columns_in(operand, range)) : columns_in(operand, range);
    };
    reference_product(device, {within(x), within(w), {}, nullptr, out}, {{0, 0, 0, 0, range.expert * x.rows, x.rows}});
  }
}

std::vector<KernelSpec> kernels_to_cast_ranges(const Tensor& operand, const std::vector<Segment>& ranges) {
  std::vector<KernelSpec> specs;
  for (const Segment range : ranges)
    std::ranges::move(kernels_to_cast(columns_in(operand, range)), std::back_inserter(specs));
  return specs;
}

KernelSpec reference_kernel() { return {"kernels/measure/reference.cuh", "ReferenceProduct"}; }

}  // namespace matmill::measure
