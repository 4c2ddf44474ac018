#include "backends/training/steps.hpp"

#include <array>

#include "backends/steps/plain_kernel.hpp"
#include "backends/steps/step_tensor.hpp"

namespace matmill::training {
namespace {

using kernels::kSlotTile;

constexpr const char* kSort = "kernels/training/sort.cuh";
constexpr const char* kSums = "kernels/training/sums.cuh";

const auto& kernel_for(const kernels::SortStep& /*step*/) {
  static const PlainKernel<kernels::SortPairs> kernel(kSort, "SortPairs");
  return kernel;
}

const auto& kernel_for(const kernels::TileListStep& /*step*/) {
  static const PlainKernel<kernels::ListTiles> kernel(kSort, "ListTiles");
  return kernel;
}

const auto& kernel_for(const kernels::RouterGradientStep& /*step*/) {
  static const PlainKernel<kernels::SumRouterGradient> kernel(kSums, "SumRouterGradient");
  return kernel;
}

// Every variant of a kernel has the same parameters and block size, so one stands for all.

const auto& kernel_for(const kernels::BiasGradientStep& step) {
  static const std::array<PlainKernel<kernels::SumBiasGradient<true>>, 2> variants = {
      {{kSums, "SumBiasGradient<false>"}, {kSums, "SumBiasGradient<true>"}}};
  return variants[step.has_vectors() ? 1 : 0];
}

template <class SlotStep>
const auto& variant_for(const SlotStep& step, std::string_view type) {
  const auto variant = [&](std::string_view rest) {
    return PlainKernel<kernels::SlotTiles<SlotStep, DType::bf16, true>>("kernels/training/slot_steps.cuh",
                                                                        text("SlotTiles<{}, DType::{}>", type, rest));
  };
  static const std::array variants = {variant("bf16, false"), variant("bf16, true"), variant("f16, false"),
                                      variant("f16, true")};
  return variants[(step.grid.type == DType::f16 ? 2 : 0) + (step.has_vectors() ? 1 : 0)];
}

const auto& kernel_for(const kernels::CopyStep& step) { return variant_for(step, "CopyStep"); }
const auto& kernel_for(const kernels::ActivateStep& step) { return variant_for(step, "ActivateStep"); }
const auto& kernel_for(const kernels::DifferentiateStep& step) { return variant_for(step, "DifferentiateStep"); }

template <class Each>
void launch_on_gpu(Device device, const Each& step, void* stream) {
  if constexpr (requires { step.grid; }) {
    kernel_for(step).launch(device, step.grid.tile_count * step.grid.across(), step, stream, stash_bytes(step));
  } else {
    kernel_for(step).launch(device, step.blocks(), step, stream);
  }
}

}  // namespace

void launch(Device device, const Step& step, void* stream) {
  if (device.is_cpu()) return run_on_cpu(step);
  std::visit([&](const auto& each) { launch_on_gpu(device, each, stream); }, step);
}

KernelSpec kernel_of(const Step& step) {
  return std::visit([](const auto& each) { return kernel_for(each).spec(); }, step);
}

std::vector<KernelSpec> default_kernels() {
  std::vector<KernelSpec> specs;
  const auto add = [&](auto... steps) { (specs.push_back(kernel_for(steps).spec()), ...); };
  add(kernels::SortStep{}, kernels::TileListStep{}, kernels::CopyStep{}, kernels::ActivateStep{},
      kernels::DifferentiateStep{}, kernels::BiasGradientStep{}, kernels::RouterGradientStep{});
  return specs;
}

Tiling::Tiling(const GroupIndex& groups, Arena& arena) : listing_{groups, nullptr, 0, nullptr} {
  const int64_t rows = groups.rows;
  listing_.capacity = static_cast<int32_t>(lesser(rows, (rows + int64_t{kSlotTile - 1} * groups.experts) / kSlotTile));
  listing_.tiles = arena.take<Segment>(listing_.capacity);
  listing_.padded_offsets = arena.take<int32_t>(groups.experts + 1);
}

kernels::SlotGrid Tiling::grid(int64_t cols, DType type) const {
  return {listing_.tiles, listing_.capacity, cols, type};
}

Tensor Tiling::take_columns(Arena& arena, int64_t cols) const {
  Tensor tensor = step_tensor({.encoding = Encoding::fp8_group}, {1, cols, int64_t{listing_.capacity} * kSlotTile});
  // A tile's scales lie together, both for the step that writes them and for the product's step along k.
  tensor.scales.row_stride = 1;
  tensor.scales.col_stride = round_up(cols, kRowAlignment / 4);
  return arena.take(tensor);
}

Groups Tiling::padded_groups() const {
  return {.grouping = Grouping::offsets, .index = listing_.padded_offsets, .divides_k = true};
}

}  // namespace matmill::training
