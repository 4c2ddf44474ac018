// What a plan does for each piece of the output, and where in the workspace. Pure functions, like the plans.
#pragma once

#include <array>
#include <cstddef>
#include <optional>

#include "backends/cublaslt/plan.hpp"
#include "kernels/stage_blocks.cuh"
#include "kernels/staging.cuh"
#include "quantize/any_device.hpp"

namespace matmill::cublaslt {

struct Decode {
  Tensor source;
  Tensor target;
  quantizing::Scales scales;
};

/// `row` is a multiple of 128, and several batches come only with all their rows. One batch stands for any.
Tensor slice(Tensor tensor, std::int64_t batch, std::int64_t batches, std::int64_t row, std::int64_t rows);

/// Dense rows of whole 16-byte vectors.
Tensor staged(void* data, DType type, std::int64_t batches, std::int64_t rows, std::int64_t cols);
std::size_t bytes_of(const Tensor& dense);

/// In the order of launching. An operand that the piece before has left in the workspace has no steps.
struct Steps {
  std::optional<kernels::WriteAlpha::Params> alpha;
  std::array<std::optional<Decode>, 2> decodes;
  std::array<std::optional<kernels::StageBlocks::Params>, 2> blocks;
  kernels::StageOperands::Params copies{};
  Extent extent;
  Gemm gemm;
  std::optional<kernels::FinishOutput::Params> finish;
};

/// A plan applied to one call's pointers. It refers to its arguments.
class Pieces {
 public:
  /// `workspace` may be null for a look at sizes and layouts.
  Pieces(const Problem& problem, const Plan& plan, void* workspace);

  [[nodiscard]] std::size_t workspace_bytes() const { return workspace_bytes_; }
  [[nodiscard]] std::int64_t count() const { return counts_.batches * counts_.rows * counts_.cols; }
  [[nodiscard]] Extent extent(std::int64_t piece) const;
  [[nodiscard]] Steps steps(std::int64_t piece) const;

 private:
  struct Regions {
    void* values = nullptr;
    void* scales = nullptr;
  };

  [[nodiscard]] Extent corner(std::int64_t piece) const;
  Matrix stage(const Tensor& operand, const OperandPlan& plan, const Regions& regions, std::size_t side, bool fresh,
               Steps& steps) const;

  const Problem& problem_;
  const Plan& plan_;
  Extent counts_;
  Regions x_;
  Regions w_;
  float* alpha_and_beta_ = nullptr;
  float* sums_ = nullptr;
  std::size_t workspace_bytes_ = 0;
};

}  // namespace matmill::cublaslt
