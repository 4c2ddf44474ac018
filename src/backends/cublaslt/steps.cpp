#include "backends/cublaslt/steps.hpp"

#include <algorithm>

#include "core/arena.hpp"

namespace matmill::cublaslt {
namespace {

using kernels::PaddedCopy;
using kernels::SegmentTiles;
using kernels::StageBlocks;

void advance_bytes(void*& pointer, int64_t bytes) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): operands are null while a plan is only looked at
  pointer = reinterpret_cast<void*>(reinterpret_cast<std::uintptr_t>(pointer) + bytes);
}

void advance(View& view, int64_t batch, int64_t row, int64_t col) {
  advance_bytes(view.data, element_offset(view, batch, row, col) * bits_of(view.type) / 8);
}

Tensor staged_values(const Tensor& operand, const OperandPlan& plan, int64_t k_multiple, void* data) {
  return staged(data, plan.type, operand.batches, round_up(operand.rows, plan.row_multiple),
                round_up(operand.cols, k_multiple));
}

/// From one batch of FP8 scales to the library's layout.
PaddedCopy scale_copy(const Tensor& operand, const OperandPlan& plan, void* target) {
  const View& scales = operand.scales;
  const int64_t cols = scale_cols(operand);
  if (plan.scale_mode == ScaleMode::scalar) return {scales, 1, 1, 1, target, 1, 1};
  if (plan.scale_mode == ScaleMode::per_block) {
    return {scales, 1, scale_rows(operand), cols, target, scale_rows(operand), round_up(cols, 4)};
  }
  const int64_t row_step = has_batch_scale(operand.encoding) ? 0 : scales.row_stride;
  const View turned = {scales.data, scales.type, 0, scales.col_stride, row_step};
  return {turned, 1, cols, operand.rows, target, cols, round_up(operand.rows, plan.row_multiple)};
}

std::size_t staged_scale_bytes(const Tensor& operand, const OperandPlan& plan) {
  if (is_swizzled(plan.scale_mode))
    return ceil_div(operand.rows, SegmentTiles::kRows) * StageBlocks::tile_bytes(operand);
  const PaddedCopy copy = scale_copy(operand, plan, nullptr);
  return static_cast<std::size_t>(copy.padded_rows * copy.padded_cols) * sizeof(float);
}

/// The operand for the kernels that apply outer scales: plain, if the scales are dealt with elsewhere.
Tensor late_scales(const Tensor& operand, const OperandPlan& plan) { return plan.late_scale ? operand : Tensor{}; }

}  // namespace

Tensor slice(Tensor tensor, int64_t batch, int64_t batches, int64_t row, int64_t rows) {
  if (tensor.batches == 1) {
    batch = 0;
    batches = 1;
  }
  if (tensor.packed) {
    advance_bytes(tensor.values.data, packed::slab_offset(tensor, batch, row, 0));
  } else {
    advance(tensor.values, batch, row, 0);
  }
  if (!tensor.packed && tensor.encoding != Encoding::plain) {
    const int64_t scale_row = block_of(row, scale_block(tensor).rows);
    advance(tensor.scales, batch, scale_row, 0);
    if (tensor.asymmetric) advance(tensor.zero_points, batch, scale_row, 0);
  }
  if (has_tensor_scale(tensor.encoding)) advance(tensor.tensor_scale, batch, has_row_scales(tensor) ? row : 0, 0);
  tensor.batches = batches;
  tensor.rows = rows;
  return tensor;
}

Tensor staged(void* data, DType type, int64_t batches, int64_t rows, int64_t cols) {
  const int64_t row_stride = round_up(cols, 128 / bits_of(type));
  Tensor tensor;
  tensor.batches = batches;
  tensor.rows = rows;
  tensor.cols = cols;
  tensor.values = {data, type, rows * row_stride, row_stride, 1};
  return tensor;
}

std::size_t bytes_of(const Tensor& dense) {
  return static_cast<std::size_t>(dense.batches * dense.values.batch_stride * bits_of(dense.values.type) / 8);
}

Pieces::Pieces(const Problem& problem, const Plan& plan, void* workspace)
    : problem_(problem),
      plan_(plan),
      counts_{ceil_div(problem.out.batches, plan.piece.batches), ceil_div(problem.out.rows, plan.piece.rows),
              ceil_div(problem.out.cols, plan.piece.cols)} {
  Arena arena(workspace);
  const auto take_regions = [&](const Tensor& tensor, const OperandPlan& operand, int64_t rows) {
    Regions regions;
    if (operand.values == Staging::none && !operand.stage_scales) return regions;
    const Tensor largest = slice(tensor, 0, plan.piece.batches, 0, rows);
    if (operand.values != Staging::none) {
      regions.values = arena.take(bytes_of(staged_values(largest, operand, plan.k_multiple, nullptr)));
    }
    if (operand.stage_scales) regions.scales = arena.take(staged_scale_bytes(largest, operand));
    return regions;
  };
  x_ = take_regions(problem.x, plan.x, plan.piece.rows);
  w_ = take_regions(problem.w, plan.w, plan.piece.cols);
  if (plan.staged_output) {
    const Tensor sums = staged(nullptr, DType::f32, plan.piece.batches, round_up(plan.piece.rows, plan.x.row_multiple),
                               round_up(plan.piece.cols, plan.w.row_multiple));
    sums_ = arena.take<float>(bytes_of(sums) / sizeof(float));
  } else if (plan.x.late_scale || plan.w.late_scale) {
    alpha_and_beta_ = arena.take<float>(2);
  }
  workspace_bytes_ = arena.used();
}

Extent Pieces::corner(int64_t piece) const {
  return {piece / counts_.rows / counts_.cols * plan_.piece.batches, piece % counts_.rows * plan_.piece.rows,
          piece / counts_.rows % counts_.cols * plan_.piece.cols};
}

Extent Pieces::extent(int64_t piece) const {
  const Extent start = corner(piece);
  return {std::min(plan_.piece.batches, problem_.out.batches - start.batches),
          std::min(plan_.piece.rows, problem_.out.rows - start.rows),
          std::min(plan_.piece.cols, problem_.out.cols - start.cols)};
}

Matrix Pieces::stage(const Tensor& operand, const OperandPlan& plan, const Regions& regions, std::size_t side,
                     bool fresh, Steps& steps) const {
  const auto add_copy = [&](const PaddedCopy& copy) { steps.copies.copies[steps.copies.count++] = copy; };
  Matrix matrix = as_matrix(operand);
  const Tensor target =
      plan.values == Staging::none ? Tensor{} : staged_values(operand, plan, plan_.k_multiple, regions.values);
  if (plan.values != Staging::none) matrix = as_matrix(target);
  if (fresh && is_swizzled(plan.scale_mode)) {
    const GroupIndex whole = {IndexKind::none, nullptr, 1, static_cast<int32_t>(operand.rows)};
    steps.blocks[side] = {operand, SegmentTiles::of(whole, operand.cols), target.values,
                          static_cast<uint8_t*>(regions.scales)};
  } else if (fresh) {
    if (plan.values == Staging::copy) {
      add_copy({operand.values, operand.batches, operand.rows, operand.cols, regions.values, target.rows,
                target.values.row_stride});
    } else if (plan.values == Staging::decode) {
      steps.decodes[side] = {operand, target,
                             plan.late_scale ? quantizing::Scales::blocks_only : quantizing::Scales::all};
    }
    if (plan.stage_scales) add_copy(scale_copy(operand, plan, regions.scales));
  }
  if (plan.values == Staging::none) matrix.alignment = plan.alignment;  // a staged copy's follows from its batch stride
  matrix.scale_mode = plan.scale_mode;
  matrix.scales = plan.stage_scales ? regions.scales : operand.scales.data;
  return matrix;
}

Steps Pieces::steps(int64_t piece) const {
  const Extent start = corner(piece);
  const Extent before = corner(std::max(piece - 1, int64_t{0}));
  const Extent size = extent(piece);
  const Tensor x = slice(problem_.x, start.batches, size.batches, start.rows, size.rows);
  const Tensor w = slice(problem_.w, start.batches, size.batches, start.cols, size.cols);
  Tensor out = slice(problem_.out, start.batches, size.batches, start.rows, size.rows);
  advance(out.values, 0, 0, start.cols);
  out.cols = size.cols;
  View bias = problem_.bias;
  if (bias.data != nullptr) advance(bias, start.batches, 0, start.cols);

  const bool new_batch = start.batches != before.batches;
  const bool fresh_x = piece == 0 || start.rows != before.rows || (new_batch && problem_.x.batches > 1);
  const bool fresh_w = piece == 0 || start.cols != before.cols || (new_batch && problem_.w.batches > 1);
  Steps steps;
  steps.extent = size;
  Gemm& gemm = steps.gemm;
  gemm.batches = size.batches;
  gemm.m = round_up(size.rows, plan_.x.row_multiple);
  gemm.n = round_up(size.cols, plan_.w.row_multiple);
  gemm.k = round_up(x.cols, plan_.k_multiple);
  gemm.x = stage(x, plan_.x, x_, 0, fresh_x, steps);
  gemm.w = stage(w, plan_.w, w_, 1, fresh_w, steps);
  gemm.tf32 = plan_.tf32;
  gemm.sm_target = plan_.sm_target;
  gemm.fast_accumulation =
      problem_.options.fast_accumulation && bits_of(plan_.x.type) == 8 && !has_block_scales(problem_.x.encoding);
  if (plan_.staged_output) {
    const Tensor sums = staged(sums_, DType::f32, gemm.batches, gemm.m, gemm.n);
    gemm.out = as_matrix(sums);
    steps.finish = {late_scales(x, plan_.x), late_scales(w, plan_.w), sums.values, bias, out};
  } else {
    gemm.out = as_matrix(out);
    gemm.out.alignment = plan_.out_alignment;
    gemm.has_bias = bias.data != nullptr;
    gemm.bias = bias;
    gemm.accumulate = problem_.epilogue.accumulate;
    gemm.has_device_alpha = plan_.x.late_scale || plan_.w.late_scale;
    gemm.alpha_and_beta = alpha_and_beta_;
    if (gemm.has_device_alpha && (piece == 0 || new_batch)) {
      steps.alpha = {late_scales(x, plan_.x), late_scales(w, plan_.w), alpha_and_beta_};
    }
  }
  return steps;
}

}  // namespace matmill::cublaslt
