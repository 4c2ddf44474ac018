#include "backends/cublaslt/plan.hpp"

#include <algorithm>
#include <bit>
#include <limits>
#include <optional>
#include <utility>

#include "core/problem.hpp"
#include "core/text.hpp"

namespace matmill::cublaslt {
namespace {

using std::int64_t;

constexpr std::uint32_t kVectorBytes = 16;
constexpr std::uint32_t kMostAlignment = 256;
constexpr int64_t kPanelRows = 128;      // whole scale blocks and packed slabs
constexpr int64_t kMostBatches = 32768;  // batches go in a grid dimension that ends at 65535

enum class Arithmetic {
  native,    ///< the library takes the format
  unscaled,  ///< it multiplies FP8 codes, and row scales come afterwards
  decoded,
};

struct Route {
  Arithmetic arithmetic;
  bool repack;  ///< copy both operands, with ample padding
  bool staged_output;
  bool batched;  ///< several batches per call
};

std::uint32_t alignment_of(const View& view, int64_t batches) {
  const auto step = static_cast<std::uintptr_t>(batches > 1 ? view.batch_stride * bits_of(view.type) / 8 : 0);
  return 1U << std::countr_zero(reinterpret_cast<std::uintptr_t>(view.data) | step | kMostAlignment);
}

bool has_fp8_blocks(const Tensor& tensor) {
  return has_block_scales(tensor.encoding) && tensor.scales.type == DType::f32;
}

bool either_is(const Problem& problem, Encoding encoding) {
  return problem.x.encoding == encoding || problem.w.encoding == encoding;
}

OperandPlan plain_operand(const Tensor& tensor, bool repack) {
  const bool copy = repack || as_matrix(tensor).leading_dimension == 0;
  return {.values = copy ? Staging::copy : Staging::none, .type = tensor.values.type};
}

std::optional<Plan> plain_plan(const Problem& problem, const Route& route) {
  Plan plan;
  plan.x = plain_operand(problem.x, route.repack);
  plan.w = plain_operand(problem.w, route.repack);
  plan.k_multiple = route.repack ? 8 : 1;
  plan.tf32 = problem.options.allow_tf32 && plan.x.type == DType::f32;
  return plan;
}

OperandPlan fp8_operand(const Problem& problem, const Tensor& tensor, const Route& route, int64_t row_multiple) {
  OperandPlan operand{.type = tensor.values.type, .row_multiple = route.repack ? 16 : row_multiple};
  const bool copy = route.repack || !has_vector_rows(tensor) || tensor.rows % row_multiple != 0;
  operand.values = copy ? Staging::copy : Staging::none;
  if (route.arithmetic == Arithmetic::unscaled) {
    operand.late_scale = true;
  } else if (has_fp8_blocks(tensor)) {
    operand.scale_mode = tensor.encoding == Encoding::fp8_group ? ScaleMode::per_group : ScaleMode::per_block;
  } else {
    operand.scale_mode = either_is(problem, Encoding::fp8_row) ? ScaleMode::per_row : ScaleMode::scalar;
  }
  return operand;
}

std::optional<Plan> fp8_plan(const Problem& problem, const Route& route, int compute_capability) {
  const bool blocks = has_fp8_blocks(problem.x);
  const bool rows = either_is(problem, Encoding::fp8_row);
  const bool card_can = route.arithmetic == Arithmetic::unscaled ? rows && compute_capability >= 89
                        : blocks || rows                         ? compute_capability == 90
                                                                 : compute_capability >= 89;
  if (!card_can || both_e5m2(problem) || route.batched) return std::nullopt;
  Plan plan;
  plan.x = fp8_operand(problem, problem.x, route, blocks ? 4 : 1);
  plan.w = fp8_operand(problem, problem.w, route, 4);
  plan.k_multiple = route.repack ? 128 : 16;
  return plan;
}

/// For Blackwell's tensor cores.
std::optional<Plan> block_scaled_plan(const Problem& problem, const Route& route, int compute_capability) {
  const ScaleMode mode = block_scale_mode(problem);
  if (mode == ScaleMode::none || compute_capability < 100 || route.repack || route.batched || both_e5m2(problem) ||
      !can_stage_blocks(problem)) {
    return std::nullopt;
  }
  const auto operand = [mode](const Tensor& tensor) {
    return OperandPlan{.values = copies_blocks(tensor) ? Staging::copy : Staging::none,
                       .type = tensor.values.type,
                       .scale_mode = mode,
                       .late_scale = has_outer_scale(tensor.encoding)};
  };
  Plan plan;
  plan.x = operand(problem.x);
  plan.w = operand(problem.w);
  return plan;
}

/// A type that holds the decoded values exactly, or for weight-only formats as well as the activations' type does.
DType decoded_type(const Problem& problem) {
  const bool wide_scales = is_microscaled(problem.w.encoding);  // E8M0 reaches far past f16's range
  if (problem.x.encoding == Encoding::plain) {
    return wide_scales && problem.x.values.type == DType::f16 ? DType::f32 : problem.x.values.type;
  }
  if (has_fp8_blocks(problem.x) || is_integer(problem.w.encoding)) return DType::f32;
  return problem.out.values.type == DType::f16 && !wide_scales ? DType::f16 : DType::bf16;
}

std::optional<Plan> decoded_plan(const Problem& problem, const Route& route) {
  const DType type = decoded_type(problem);
  const bool weight_only = problem.x.encoding == Encoding::plain;
  const bool keeps_x = weight_only && problem.x.values.type == type;
  if (route.repack && !keeps_x) return std::nullopt;
  const auto decoded = [&](const Tensor& tensor) {
    const bool late = has_batch_scale(tensor.encoding) || (has_row_scales(tensor) && !weight_only);
    return OperandPlan{.values = Staging::decode, .type = type, .late_scale = late};
  };
  Plan plan;
  plan.x = keeps_x ? plain_operand(problem.x, route.repack) : decoded(problem.x);
  plan.w = decoded(problem.w);
  plan.tf32 = type == DType::f32;
  return plan;
}

std::optional<Plan> operand_plans(const Problem& problem, const Route& route, int compute_capability) {
  if (route.arithmetic == Arithmetic::decoded) {
    return problem.w.encoding == Encoding::plain ? std::nullopt : decoded_plan(problem, route);
  }
  const Format format = format_of(problem);
  if (multiplies_in_fp8(format) && !is_w4a8(format)) return fp8_plan(problem, route, compute_capability);
  if (route.arithmetic != Arithmetic::native) return std::nullopt;
  if (problem.w.encoding == Encoding::plain) return plain_plan(problem, route);
  return block_scaled_plan(problem, route, compute_capability);
}

/// Whether one alpha per call covers the operand's late scale.
bool fits_alpha(const Tensor& tensor, const OperandPlan& operand, bool batched) {
  return !operand.late_scale ||
         (has_batch_scale(tensor.encoding) && !has_row_scales(tensor) && !(batched && tensor.batches > 1));
}

/// Only combinations that NVIDIA documents: the heuristic is not known to reject all others.
bool can_write_directly(const Problem& problem, const Plan& plan, bool batched) {
  const Matrix out = as_matrix(problem.out);
  const bool narrow = bits_of(plan.w.type) <= 8;
  if (out.leading_dimension == 0 || !out.row_major) return false;
  if (narrow ? !has_vector_rows(problem.out) : out.type != plan.w.type && out.type != DType::f32) return false;
  if (problem.x.rows % plan.x.row_multiple != 0 || problem.w.rows % plan.w.row_multiple != 0) return false;
  if (!fits_alpha(problem.x, plan.x, batched) || !fits_alpha(problem.w, plan.w, batched)) return false;
  if (problem.bias.data == nullptr) return true;
  // The kernels for other operands round a 16-bit product before they add the bias.
  const auto is_read_in_vectors = [](const Tensor& tensor, const OperandPlan& operand) {
    return operand.values == Staging::none ? has_whole_vectors(tensor) : tensor.cols % 8 == 0;
  };
  if (!narrow && out.type != DType::f32 &&
      !(has_whole_vectors(problem.out) && is_read_in_vectors(problem.x, plan.x) &&
        is_read_in_vectors(problem.w, plan.w))) {
    return false;
  }
  const DType bias_type = narrow && out.type == DType::f32 ? DType::bf16 : out.type;
  return problem.bias.type == bias_type && problem.bias.col_stride == 1 &&
         alignment_of(problem.bias, problem.out.batches) >= kVectorBytes;
}

/// Even panels of whole kPanelRows that fit the budget.
int64_t panel_rows(int64_t rows, int64_t bytes_per_row, int64_t budget) {
  if (bytes_per_row == 0 || rows <= budget / bytes_per_row) return rows;
  const int64_t most = std::max(budget / bytes_per_row / kPanelRows, int64_t{1}) * kPanelRows;
  return std::min(rows, round_up(ceil_div(rows, ceil_div(rows, most)), kPanelRows));
}

Extent piece_extent(const Problem& problem, const Plan& plan, bool batched, int64_t budget) {
  const auto staged_row_bytes = [&](const OperandPlan& operand) {
    return operand.values == Staging::none ? 0 : problem.x.cols * bits_of(operand.type) / 8;
  };
  const int64_t result_bytes = plan.staged_output ? sizeof(float) : 0;
  Extent piece;
  piece.cols = panel_rows(problem.w.rows, std::max(staged_row_bytes(plan.w), kPanelRows * result_bytes), budget);
  const int64_t row_bytes = std::max(staged_row_bytes(plan.x), piece.cols * result_bytes);
  piece.rows = panel_rows(problem.x.rows, row_bytes, budget);
  if (batched && piece.rows == problem.x.rows && piece.cols == problem.w.rows) {
    const int64_t w_bytes = problem.w.batches > 1 ? piece.cols * staged_row_bytes(plan.w) : 0;
    const int64_t batch_bytes = std::max({piece.rows * row_bytes, w_bytes, int64_t{1}});
    piece.batches = std::clamp(budget / batch_bytes, int64_t{1}, std::min(problem.out.batches, kMostBatches));
  }
  return piece;
}

bool scales_fit(const Tensor& tensor, const OperandPlan& operand, int64_t piece_rows) {
  const View& scales = tensor.scales;
  if (alignment_of(scales, tensor.batches) < kVectorBytes) return false;
  const bool unpadded = tensor.rows % operand.row_multiple == 0;
  const int64_t cols = scale_cols(tensor);
  switch (operand.scale_mode) {
    case ScaleMode::scalar: return true;
    case ScaleMode::per_row:
      return unpadded && (tensor.rows == 1 || (has_row_scales(tensor) && scales.row_stride == 1));
    case ScaleMode::per_group:
      return unpadded && scales.row_stride == 1 &&
             (cols == 1 || (scales.col_stride == tensor.rows && piece_rows == tensor.rows));
    case ScaleMode::per_block:
      return cols % 4 == 0 && scales.col_stride == 1 && (scale_rows(tensor) == 1 || scales.row_stride == cols);
    case ScaleMode::none:
    case ScaleMode::nvfp4:
    case ScaleMode::mxfp8: break;
  }
  return false;
}

/// Panels start a multiple of 128 rows, and so of 16 bytes, after their tensor.
std::uint32_t piece_alignment(const Tensor& tensor, bool panels) {
  return std::min(as_matrix(tensor).alignment, panels ? kVectorBytes : kMostAlignment);
}

void complete(const Tensor& tensor, OperandPlan& operand, int64_t piece_rows) {
  operand.stage_scales = operand.scale_mode != ScaleMode::none && !scales_fit(tensor, operand, piece_rows);
  operand.alignment = piece_alignment(tensor, piece_rows < tensor.rows);
}

std::optional<Plan> make_plan(const Problem& problem, const Route& route, int compute_capability, int64_t budget) {
  std::optional<Plan> plan = operand_plans(problem, route, compute_capability);
  if (!plan || (!route.staged_output && !can_write_directly(problem, *plan, route.batched))) return std::nullopt;
  plan->staged_output = route.staged_output;
  plan->piece = piece_extent(problem, *plan, route.batched, budget);
  if (route.batched && plan->piece.batches == 1) return std::nullopt;
  complete(problem.x, plan->x, plan->piece.rows);
  complete(problem.w, plan->w, plan->piece.cols);
  const bool panels = plan->piece.rows < problem.x.rows || plan->piece.cols < problem.w.rows;
  plan->out_alignment = piece_alignment(problem.out, panels);
  return plan;
}

/// The tensor's batches as further rows, if its memory allows.
std::optional<Tensor> folded(Tensor tensor) {
  const auto fold = [&](View& view) {
    if (tensor.rows == 1) view.row_stride = view.batch_stride;
    return view.batch_stride == tensor.rows * view.row_stride;
  };
  const bool plain = tensor.encoding == Encoding::plain;
  const bool own_scales = is_fp8(tensor.encoding) && scale_block(tensor).rows == 1;
  const bool one_scale = tensor.encoding == Encoding::fp8_tensor && tensor.scales.batch_stride == 0;
  if (!(plain || one_scale || (own_scales && fold(tensor.scales))) || !fold(tensor.values)) return std::nullopt;
  if (tensor.rows * tensor.batches > std::numeric_limits<std::int32_t>::max()) return std::nullopt;
  tensor.rows *= std::exchange(tensor.batches, 1);
  return tensor;
}

void add_step(std::string& list, bool taken, const std::string& step) {
  if (taken) list += (list.empty() ? "" : "+") + step;
}

}  // namespace

Matrix as_matrix(const Tensor& tensor) {
  const View& view = tensor.values;
  Matrix matrix{.data = view.data,
                .type = view.type,
                .batch_stride = tensor.batches > 1 ? view.batch_stride : 0,
                .alignment = alignment_of(view, tensor.batches)};
  if ((view.col_stride == 1 || tensor.cols == 1) && (view.row_stride >= tensor.cols || tensor.rows == 1)) {
    matrix.leading_dimension = tensor.rows == 1 ? tensor.cols : view.row_stride;
  } else if ((view.row_stride == 1 || tensor.rows == 1) && view.col_stride >= tensor.rows) {
    matrix.row_major = false;
    matrix.leading_dimension = view.col_stride;
  }
  if (matrix.leading_dimension > std::numeric_limits<std::int32_t>::max()) matrix.leading_dimension = 0;
  return matrix;
}

bool has_whole_vectors(const Tensor& tensor) {
  const Matrix matrix = as_matrix(tensor);
  const int64_t per_vector = kVectorBytes * 8 / bits_of(matrix.type);
  return !tensor.packed && matrix.leading_dimension != 0 && matrix.alignment >= kVectorBytes &&
         matrix.leading_dimension % per_vector == 0 && (matrix.row_major ? tensor.cols : tensor.rows) % per_vector == 0;
}

bool has_vector_rows(const Tensor& tensor) { return as_matrix(tensor).row_major && has_whole_vectors(tensor); }

bool both_e5m2(const Problem& problem) {
  return problem.x.values.type == DType::e5m2 && problem.w.values.type == DType::e5m2;
}

ScaleMode block_scale_mode(const Problem& problem) {
  const Format format = format_of(problem);
  return format == Format::nvfp4 ? ScaleMode::nvfp4 : format == Format::mxfp8 ? ScaleMode::mxfp8 : ScaleMode::none;
}

bool can_stage_blocks(const Problem& problem) {
  const Tensor& w = problem.w;
  return has_vector_rows(problem.x) && (w.packed ? is_aligned(w.values.data, kVectorBytes) : has_vector_rows(w)) &&
         w.rows % 4 == 0 && w.cols % 32 == 0;
}

int64_t rows_per_weight(const Problem& problem) {
  if (problem.groups.divides_k) return ceil_div(problem.x.cols, problem.out.batches);
  return ceil_div(problem.x.rows * problem.out.batches, problem.w.batches);
}

Problem simplified(const Problem& problem) {
  Problem simple = problem;
  const bool has_bias = problem.bias.data != nullptr;
  if (problem.x.batches > 1 && problem.w.batches == 1 && (!has_bias || problem.bias.batch_stride == 0)) {
    const std::optional<Tensor> x = folded(problem.x);
    const std::optional<Tensor> out = folded(problem.out);
    if (x && out) {
      simple.x = *x;
      simple.out = *out;
    }
  }
  if (simple.out.values.col_stride != 1 && simple.out.values.row_stride == 1 && !has_bias &&
      problem.w.encoding == Encoding::plain) {
    std::swap(simple.x, simple.w);
    simple.out = transposed(simple.out);
  }
  return simple;
}

std::vector<Plan> plans(const Problem& problem, int compute_capability, int64_t panel_bytes) {
  std::vector<Plan> found;
  for (const Arithmetic arithmetic : {Arithmetic::native, Arithmetic::unscaled, Arithmetic::decoded}) {
    for (const bool repack : {false, true}) {
      for (const bool staged_output : {false, true}) {
        for (const bool batched : {true, false}) {
          const Route route{arithmetic, repack, staged_output, batched};
          if (const auto plan = make_plan(problem, route, compute_capability, panel_bytes)) found.push_back(*plan);
        }
      }
    }
  }
  return found;
}

std::string summary(const Problem& problem, const Plan& plan) {
  std::string list;
  for (const auto& [role, operand] : {std::pair{"x", plan.x}, std::pair{"w", plan.w}}) {
    add_step(list, operand.values == Staging::copy, text("copy-{}", role));
    add_step(list, operand.values == Staging::decode, text("decode-{}-{}", role, name(operand.type)));
    add_step(list, operand.stage_scales, text("{}-scales", role));
  }
  add_step(list, !plan.staged_output && (plan.x.late_scale || plan.w.late_scale), "alpha");
  add_step(list, plan.staged_output, "epilogue");
  const int64_t calls = ceil_div(problem.out.batches, plan.piece.batches) * ceil_div(problem.x.rows, plan.piece.rows) *
                        ceil_div(problem.w.rows, plan.piece.cols);
  add_step(list, calls > 1, text("{}-calls", calls));
  return list.empty() ? "direct" : list;
}

}  // namespace matmill::cublaslt
