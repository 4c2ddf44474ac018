// Quantizing a product's input into the workspace.
#pragma once

#include <vector>

#include "core/arena.hpp"
#include "kernels/groups.cuh"
#include "runtime/kernel.hpp"

namespace matmill {

/// Of block scales, as a back end reads them without a copy.
enum class ScaleOrder { row_major, column_major };

class QuantizeStep {
 public:
  /// With the encoding that `source` has already, there is nothing to do. With `owners`, only their rows enter an amax.
  QuantizeStep(Device device, const Tensor& source, const InputQuantization& how, Arena& arena,
               ScaleOrder order = ScaleOrder::row_major, const GroupIndex& owners = {});

  /// For a step to fp8-row on a GPU. Where it can, it then writes the codes in the order in which Hopper's kernels
  /// multiply them by 4-bit weights, and marks its result `packed`.
  void interleave();

  /// What the product multiplies.
  [[nodiscard]] Tensor result() const;

  void launch(void* stream) const;
  [[nodiscard]] std::vector<KernelSpec> kernels() const;

 private:
  [[nodiscard]] bool has_work() const { return source_.encoding != target_.encoding; }

  Device device_;
  InputQuantization how_;
  GroupIndex owners_;
  Tensor source_;
  Tensor target_;
  void* scratch_ = nullptr;
  std::size_t scratch_bytes_ = 0;
};

}  // namespace matmill
