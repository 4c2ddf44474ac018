// A grouped product as calls of cuBLASLt's grouped mode. Pure functions, like the plans: no library, no GPU.
#pragma once

#include <cstddef>
#include <optional>
#include <string>

#include "backends/cublaslt/plan.hpp"
#include "core/arena.hpp"
#include "kernels/library_groups.cuh"

namespace matmill::cublaslt {

/// Hopper has the mode too, but only with one alpha for all groups, and we have kernels of our own for that card.
constexpr bool has_grouped_mode(int compute_capability) {
  return compute_capability >= 100 && compute_capability < 120;
}

/// Null if the mode takes the problem's types and layouts.
const char* grouped_refusal(const Problem& problem);

/// In the order of launching: x(), each call's w, table and gemm, then finish(). It refers to the problem.
class GroupedSteps {
 public:
  struct Call {
    std::optional<kernels::StageBlocks::Params> w;
    kernels::WriteGroups::Params table;
    Gemm gemm;  ///< alike in all calls
  };

  /// Weights that must be staged go in as many calls as keep them within `panel_bytes`, or in one for each expert.
  GroupedSteps(const Problem& problem, Arena& arena, std::int64_t panel_bytes = kPanelBytes);

  [[nodiscard]] const std::optional<kernels::StageBlocks::Params>& x() const { return x_; }
  [[nodiscard]] std::int64_t calls() const { return ceil_div(int64_t{groups_.experts}, experts_per_call_); }
  [[nodiscard]] Call call(std::int64_t index) const;
  [[nodiscard]] const std::optional<kernels::FinishGroups::Params>& finish() const { return finish_; }

  /// In the words of a plan's.
  [[nodiscard]] std::string summary() const;

 private:
  [[nodiscard]] Gemm gemm(const Tensor& x, const Tensor& w, const Tensor& out) const;

  const Problem& problem_;
  GroupIndex groups_;
  std::int32_t experts_per_call_;
  std::optional<kernels::StageBlocks::Params> x_;
  std::optional<kernels::StageBlocks::Params> w_;  ///< of the first call
  std::optional<kernels::FinishGroups::Params> finish_;
  kernels::GroupTable table_;
  std::uint16_t* zeros_ = nullptr;
};

}  // namespace matmill::cublaslt
