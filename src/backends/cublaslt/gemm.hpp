// One call of cublasLtMatmul, as plain data in our own terms: out[b, m, n] = x[b, m, k] * w[b, n, k]^T.
#pragma once

#include <cstdint>

#include "kernels/library_groups.cuh"
#include "matmill/tensor.hpp"

namespace matmill::cublaslt {

/// cuBLASLt's scale layouts. All need 16-byte alignment.
enum class ScaleMode {
  none,
  scalar,
  per_row,
  per_group,  ///< the scale of row r and columns 128c.. lies at c * rows + r
  per_block,  ///< row-major, with rows padded to a multiple of 4 scales
  nvfp4,      ///< in swizzled 128x4 tiles
  mxfp8,      ///< likewise
};

constexpr bool is_swizzled(ScaleMode mode) { return mode == ScaleMode::nvfp4 || mode == ScaleMode::mxfp8; }

struct Matrix {
  void* data = nullptr;
  DType type = DType::f32;
  bool row_major = true;
  std::int64_t leading_dimension = 0;
  std::int64_t batch_stride = 0;
  std::uint32_t alignment = 0;  ///< bytes, of `data` in every call that shares the algorithm
  ScaleMode scale_mode = ScaleMode::none;
  const void* scales = nullptr;
};

struct Gemm {
  std::int64_t batches = 1;
  std::int64_t m = 0;
  std::int64_t n = 0;
  std::int64_t k = 0;
  Matrix x;
  Matrix w;
  Matrix out;  ///< row-major
  /// If it has any, the sizes above are means, and each pointer is to one of its arrays. It has alpha and beta too.
  kernels::GroupTable groups = {};
  bool has_bias = false;
  View bias = {};  ///< contiguous and 16-byte aligned
  bool has_device_alpha = false;
  const float* alpha_and_beta = nullptr;
  bool accumulate = false;  ///< beta is 1; never with a device alpha
  bool tf32 = false;
  bool fast_accumulation = false;
  std::int32_t sm_target = 0;  ///< 0 for the whole card
};

/// Whether a split-K algorithm may lose the end of k. Some in cuBLASLt 12.8 and 13.1 sum only k - k % block values
/// for a few k that neither their block nor the split divides. We distrust every such split, taking blocks to be
/// multiples of 64. Where 64 divides k, a tail can remain only if a split's rounded-down share is whole blocks.
constexpr bool may_drop_tail(std::int64_t k, std::int64_t splits) {
  return splits > 1 && k % splits != 0 && (k % 64 != 0 || k / splits % 64 == 0);
}

/// Whether an algorithm rounds the product to the output's type, and only then adds the bias. These are the ones that
/// cuBLASLt 13.1 has for operands that are not aligned to 16 bytes.
constexpr bool rounds_before_bias(std::int32_t algorithm_id) { return algorithm_id == 23 || algorithm_id == 24; }

/// Whether an algorithm fails once an operand spans 2^31 elements. cuBLASLt 13.6.0 proposes one that does. Without it,
/// a later route copies the operand in panels.
constexpr bool fails_at_span(std::int32_t algorithm_id, const Gemm& gemm) {
  const auto is_wide = [&](const Matrix& matrix, std::int64_t rows) {
    return matrix.leading_dimension * (matrix.row_major ? rows : gemm.k) > INT32_MAX;
  };
  return algorithm_id == 68 && (is_wide(gemm.w, gemm.n) || is_wide(gemm.x, gemm.m));
}

/// Whether an algorithm may corrupt a grouped NVFP4 product, as those whose stages are 768 deep do on some cards from
/// cuBLASLt 13.7 on.
constexpr bool corrupts_groups(std::uint32_t stages_id, const Gemm& gemm) {
  return stages_id == 38 && gemm.groups.count > 0 && gemm.w.scale_mode == ScaleMode::nvfp4;
}

}  // namespace matmill::cublaslt
