#include "backends/cublaslt/grouped.hpp"

#include <algorithm>

#include "backends/cublaslt/steps.hpp"
#include "backends/steps/step_tensor.hpp"
#include "core/problem.hpp"
#include "core/text.hpp"

namespace matmill::cublaslt {
namespace {

using kernels::GroupParts;
using kernels::GroupTable;
using kernels::SegmentTiles;
using kernels::StageBlocks;

std::uint64_t address_of(const void* pointer) { return reinterpret_cast<std::uint64_t>(pointer); }

/// The library's FP4 kernels for groups have no f16 output.
bool can_write(const Problem& problem) {
  const DType in = problem.w.values.type;
  const DType out = problem.out.values.type;
  const bool has_type = bits_of(in) == 8 || out == DType::f32 || out == (bits_of(in) == 4 ? DType::bf16 : in);
  return has_type && has_vector_rows(problem.out);
}

bool needs_finish(const Problem& problem) {
  return !can_write(problem) || has_row_scales(problem.x) || has_row_scales(problem.w) || problem.bias.data != nullptr;
}

int32_t zero_count(const Problem& problem) { return static_cast<int32_t>(std::max(problem.x.rows, problem.w.rows)); }

StageBlocks::Params staging_of(const Tensor& source, const GroupIndex& groups, Arena& arena) {
  StageBlocks::Params params = {source, SegmentTiles::of(groups, source.cols), {}, nullptr};
  if (copies_blocks(source)) {
    Tensor target = staged(nullptr, source.values.type, source.batches, source.rows, source.cols);
    target.values.data = arena.take(bytes_of(target));
    params.values = target.values;
  }
  params.scales = arena.take<uint8_t>(params.grid.tiles() * StageBlocks::tile_bytes(source));
  return params;
}

Tensor as_staged(Tensor tensor, const std::optional<StageBlocks::Params>& staging) {
  if (staging && copies_blocks(tensor)) tensor.values = staging->values;
  tensor.packed = false;
  return tensor;
}

GroupParts parts_of(const Tensor& tensor, int64_t expert_stride, int64_t row_stride) {
  const int64_t bits = bits_of(tensor.values.type);
  return {address_of(tensor.values.data), expert_stride * bits / 8, row_stride * bits / 8,
          static_cast<int32_t>(as_matrix(tensor).leading_dimension)};
}

}  // namespace

const char* grouped_refusal(const Problem& problem) {
  const Tensor& x = problem.x;
  const Tensor& w = problem.w;
  const bool has_blocks = block_scale_mode(problem) != ScaleMode::none;
  const bool is_half = w.encoding == Encoding::plain && bits_of(w.values.type) == 16;
  const auto is_scaled_late = [](const Tensor& t) { return is_fp8(t.encoding) && !has_block_scales(t.encoding); };
  if (!(is_half || has_blocks || (is_scaled_late(x) && is_scaled_late(w))) || both_e5m2(problem)) {
    return "its grouped products are in 16 bits, fp8-tensor, fp8-row, nvfp4 or mxfp8";
  }
  if (problem.epilogue.accumulate && (needs_finish(problem) || problem.out.values.type != DType::f32)) {
    return "it accumulates only into an output that it writes directly";
  }
  if (problem.groups.divides_k) {
    const auto has_vector_cols = [](const Tensor& tensor) { return has_vector_rows(transposed(tensor)); };
    const bool takes = is_half && has_vector_cols(x) && has_vector_cols(w) && !needs_finish(problem);
    return takes ? nullptr : "where groups divide k, it needs transposed 16-bit operands, and all aligned to 16 bytes";
  }
  const bool reads = has_blocks ? can_stage_blocks(problem)
                                : has_vector_rows(x) && (is_half ? has_whole_vectors(w) : has_vector_rows(w));
  return reads && w.rows % 4 == 0 ? nullptr : "its grouped products need rows of whole 16 bytes, aligned to as many";
}

GroupedSteps::GroupedSteps(const Problem& problem, Arena& arena, int64_t panel_bytes)
    : problem_(problem),
      groups_(problem.groups.divides_k ? k_ranges(problem).groups : group_index(problem)),
      experts_per_call_(groups_.experts) {
  if (block_scale_mode(problem) != ScaleMode::none) {
    const Tensor& w = problem.w;
    const int64_t bits = (copies_blocks(w) ? bits_of(w.values.type) : 0) + 1;  // a scale has under a bit for each code
    const int64_t most = std::max(panel_bytes / (w.rows * w.cols / 8 * bits), int64_t{1});
    experts_per_call_ = static_cast<int32_t>(ceil_div(w.batches, ceil_div(w.batches, most)));
    x_ = staging_of(problem.x, groups_, arena);
    w_ = staging_of(slice(w, 0, experts_per_call_, 0, w.rows),
                    {IndexKind::none, nullptr, experts_per_call_, static_cast<int32_t>(w.rows)}, arena);
  }
  if (needs_finish(problem)) {
    const Tensor& out = problem.out;
    const Tensor sums = out.values.type == DType::f32 && can_write(problem)
                            ? out
                            : arena.take(step_tensor({.type = DType::f32}, {out.batches, out.rows, out.cols}));
    finish_ = {SegmentTiles::of(groups_, out.cols), problem.x, problem.w, sums.values, problem.bias, out};
  }
  if (problem.groups.divides_k) zeros_ = arena.take<uint16_t>(zero_count(problem));
  // Any block of aligned rows may name any expert.
  table_.count = groups_.kind == IndexKind::aligned ? groups_.segments() : experts_per_call_;
  table_.address = address_of(arena.take(table_.bytes()));
}

Gemm GroupedSteps::gemm(const Tensor& x, const Tensor& w, const Tensor& out) const {
  using Addresses = GroupTable::Addresses;
  const auto matrix = [&](const Tensor& tensor, bool is_operand) {
    const bool turned = is_operand && problem_.groups.divides_k;  // even where k is 1, which makes it both
    Matrix each = as_matrix(tensor);
    each.row_major &= !turned;
    each.alignment = kRowAlignment;
    each.scale_mode = is_operand ? block_scale_mode(problem_) : ScaleMode::none;
    return each;
  };
  Gemm gemm = {1, x.rows, w.rows, x.cols, matrix(x, true), matrix(w, true), matrix(out, false), table_};
  gemm.x.data = table_[Addresses::x];
  gemm.w.data = table_[Addresses::w];
  gemm.out.data = table_[Addresses::out];
  gemm.x.scales = table_[Addresses::x_scales];
  gemm.w.scales = table_[Addresses::w_scales];
  (problem_.groups.divides_k ? gemm.k : gemm.m) = rows_per_weight(problem_);
  if (groups_.kind == IndexKind::aligned) gemm.m = kAlignedRows;
  gemm.fast_accumulation = problem_.options.fast_accumulation && !x_ && bits_of(x.values.type) == 8;
  return gemm;
}

GroupedSteps::Call GroupedSteps::call(int64_t index) const {
  const auto first = static_cast<int32_t>(index * experts_per_call_);
  const int32_t experts = std::min(experts_per_call_, groups_.experts - first);
  const Tensor x = as_staged(problem_.x, x_);
  const Tensor w = as_staged(problem_.w, w_);
  Tensor out = problem_.out;
  if (finish_) out.values = finish_->sums;

  Call call = {w_, {}, gemm(x, w, out)};
  kernels::WriteGroups::Params& table = call.table;
  table.table = table_;
  table.grid = SegmentTiles::of(groups_, x.cols);
  table.first_segment = groups_.kind == IndexKind::aligned ? 0 : first;
  table.first_expert = first;
  table.experts = experts;
  table.m = static_cast<int32_t>(x.rows);
  table.n = static_cast<int32_t>(w.rows);
  table.k = static_cast<int32_t>(x.cols);
  table.beta = problem_.epilogue.accumulate ? 1 : 0;
  if (problem_.groups.divides_k) {
    table.x = parts_of(transposed(x), 0, x.values.col_stride);
    table.w = parts_of(transposed(w), 0, w.values.col_stride);
    table.out = parts_of(out, out.values.batch_stride, 0);
    table.zeros = zeros_;
    table.zero_count = zero_count(problem_);
    return call;
  }
  const bool masked = groups_.kind == IndexKind::masked;
  table.x = parts_of(x, masked ? x.values.batch_stride : 0, x.values.row_stride);
  table.w = parts_of(w, w.values.batch_stride, 0);
  table.out = parts_of(out, masked ? out.values.batch_stride : 0, out.values.row_stride);
  if (!finish_) {
    table.x_factor = problem_.x;
    table.w_factor = problem_.w;
  }
  if (!w_) return call;

  call.w->source = slice(problem_.w, first, experts, 0, w.rows);
  call.w->grid.groups.experts = experts;
  const int64_t scale_bytes = w_->grid.first_tile(1, 0) * StageBlocks::tile_bytes(w);
  table.w_scales = {address_of(w_->scales) - first * scale_bytes, scale_bytes, 0, 0};
  if (copies_blocks(problem_.w)) table.w.address -= first * table.w.expert_bytes;
  table.x_scales = address_of(x_->scales);
  table.x_tile_bytes = StageBlocks::tile_bytes(x);
  return call;
}

std::string GroupedSteps::summary() const {
  std::string list = "groups";
  if (x_) list += text("{}+x-scales", copies_blocks(problem_.x) ? "+copy-x" : "");
  if (w_) list += text("{}+w-scales", copies_blocks(problem_.w) ? "+copy-w" : "");
  if (finish_) list += "+epilogue";
  return calls() > 1 ? text("{}+{}-calls", list, calls()) : list;
}

}  // namespace matmill::cublaslt
