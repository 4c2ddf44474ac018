// Running the steps around training's products, on the CPU or any GPU.
#pragma once

#include <variant>
#include <vector>

#include "core/arena.hpp"
#include "kernels/training/sums.cuh"
#include "runtime/kernel.hpp"

namespace matmill::training {

using Step = std::variant<kernels::SortStep, kernels::TileListStep, kernels::CopyStep, kernels::ActivateStep,
                          kernels::DifferentiateStep, kernels::BiasGradientStep, kernels::RouterGradientStep>;

void launch(Device device, const Step& step, void* stream);
void run_on_cpu(const Step& step);
KernelSpec kernel_of(const Step& step);

/// For bf16 in aligned rows.
std::vector<KernelSpec> default_kernels();

/// The tiles of some experts' rows, and the tensors that steps write by them.
class Tiling {
 public:
  Tiling(const GroupIndex& groups, Arena& arena);

  /// It must run first.
  [[nodiscard]] const kernels::TileListStep& listing() const { return listing_; }
  [[nodiscard]] kernels::SlotGrid grid(std::int64_t cols, DType type) const;

  /// For the transposed cast of a matrix with `cols` columns, and the groups that divide its k.
  [[nodiscard]] Tensor take_columns(Arena& arena, std::int64_t cols) const;
  [[nodiscard]] Groups padded_groups() const;

 private:
  kernels::TileListStep listing_;
};

}  // namespace matmill::training
