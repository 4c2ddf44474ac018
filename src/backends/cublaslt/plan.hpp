// The ways to bring a problem into a form that cuBLASLt takes. Pure functions: no library, no GPU.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "backends/cublaslt/gemm.hpp"
#include "matmill/problem.hpp"

namespace matmill::cublaslt {

enum class Staging {
  none,
  copy,    ///< to rows that are contiguous, aligned and padded with zeros
  decode,  ///< to plain values
};

struct OperandPlan {
  Staging values = Staging::none;
  DType type = DType::f32;  ///< as cuBLASLt sees it
  std::int64_t row_multiple = 1;
  ScaleMode scale_mode = ScaleMode::none;
  bool stage_scales = false;
  bool late_scale = false;      ///< its tensor or row scales multiply the float32 sums
  std::uint32_t alignment = 0;  ///< of unstaged values, in every piece
};

struct Extent {
  std::int64_t batches = 1;
  std::int64_t rows = 0;  ///< of x
  std::int64_t cols = 0;  ///< rows of w

  friend bool operator==(const Extent&, const Extent&) = default;
};

struct Plan {
  OperandPlan x;
  OperandPlan w;
  std::int64_t k_multiple = 1;
  bool staged_output = false;  ///< a float32 result, which a kernel then scales, biases and rounds
  std::uint32_t out_alignment = 0;
  bool tf32 = false;
  std::int32_t sm_target = 0;
  Extent piece;  ///< of the output, per call of the library; the last pieces may be smaller
};

/// The most that a staged x, w or result takes, unless 128 rows alone need more.
constexpr std::int64_t kPanelBytes = std::int64_t{128} << 20;

/// An equal problem that is more likely to run directly: batches that share a weight become rows, and a column-major
/// output becomes the row-major one of the transposed product. Plans are made for and run on this form.
Problem simplified(const Problem& problem);

/// Every plan that the card might run, the most direct first. `problem` is dense, with k > 0 and some output.
std::vector<Plan> plans(const Problem& problem, int compute_capability, std::int64_t panel_bytes = kPanelBytes);

/// "direct", or what is done around the library.
std::string summary(const Problem& problem, const Plan& plan);

/// The library's description of a strided matrix. Its leading dimension is 0 if there is none.
Matrix as_matrix(const Tensor& tensor);

/// Whether the lines along its contiguous axis are whole 16 bytes, and aligned to as many.
bool has_whole_vectors(const Tensor& tensor);
/// What FP8 and FP4 products ask of every matrix: those lines are its rows.
bool has_vector_rows(const Tensor& tensor);
/// The library has no such product.
bool both_e5m2(const Problem& problem);

/// On Blackwell; none for a format that it does not scale by blocks.
ScaleMode block_scale_mode(const Problem& problem);
/// Whether kernels::StageBlocks can read both operands.
bool can_stage_blocks(const Problem& problem);
/// Whether it copies such an operand's codes too: to unpack them, or to give them the signs of E4M3 scales.
inline bool copies_blocks(const Tensor& tensor) { return tensor.packed || tensor.scales.type == DType::e4m3; }

/// The mean number of tokens that meet one weight, or that are summed for its gradient.
std::int64_t rows_per_weight(const Problem& problem);

}  // namespace matmill::cublaslt
