// Runs the element-wise steps of kernels/measure on either kind of device, in its default stream.
#pragma once

#include <algorithm>
#include <vector>

#include "kernels/measure/epilogue_steps.cuh"
#include "kernels/measure/gradient_steps.cuh"
#include "kernels/measure/steps.cuh"
#include "runtime/gpu.hpp"
#include "runtime/kernel.hpp"

namespace matmill::measure {

KernelSpec kernel_of(const kernels::Generate&);
KernelSpec kernel_of(const kernels::GenerateExact&);
KernelSpec kernel_of(const kernels::PoisonRows&);
KernelSpec kernel_of(const kernels::Compare&);
KernelSpec kernel_of(const kernels::FindStrays&);
KernelSpec kernel_of(const kernels::CompareQuantized&);
KernelSpec kernel_of(const kernels::ReferenceEpilogue&);
KernelSpec kernel_of(const kernels::PlaceAddend&);
KernelSpec kernel_of(const kernels::CompareGroupScales&);
KernelSpec kernel_of(const kernels::ReferenceInput&);
KernelSpec kernel_of(const kernels::ReferenceIntermediate&);
KernelSpec kernel_of(const kernels::WidenByRounding&);
KernelSpec kernel_of(const kernels::ReferenceCombine&);
KernelSpec kernel_of(const kernels::ReferenceDerivatives&);
KernelSpec kernel_of(const kernels::AddAllowance&);
KernelSpec kernel_of(const kernels::ReferenceRouterGradient&);

/// Every kernel that measuring loads, apart from the library's own.
std::vector<KernelSpec> measuring_kernels();

constexpr int64_t kMostStepBlocks = 1024;

inline LaunchShape step_shape(int64_t count) {
  const int64_t blocks = std::min(ceil_div(count, kernels::kStepThreads), kMostStepBlocks);
  return {{static_cast<unsigned>(blocks), 1, 1}, kernels::kStepThreads};
}

template <class Step>
void for_each(Device device, int64_t count, const Step& step) {
  if (device.is_cpu()) {
    for (int64_t i = 0; i < count; ++i) step(i);
  } else if (count > 0) {
    const typename kernels::ForEach<Step>::Params params{step, count};
    Kernel::load(device, kernel_of(step)).launch(step_shape(count), params, nullptr);
  }
}

/// Runs steps that judge elements, and waits for what they found.
class Tallier {
 public:
  explicit Tallier(Device device) : device_(device) {}

  template <class Step>
  kernels::Tally operator()(int64_t count, const Step& step) {
    kernels::Tally total{};
    if (device_.is_cpu()) {
      for (int64_t i = 0; i < count; ++i) step(i, total);
    } else if (count > 0) {
      if (tallies_.size() == 0) tallies_ = Buffer(device_, kMostStepBlocks * sizeof(kernels::Tally));
      const LaunchShape shape = step_shape(count);
      const typename kernels::TallyEach<Step>::Params params{step, count,
                                                             static_cast<kernels::Tally*>(tallies_.data())};
      Kernel::load(device_, kernel_of(step)).launch(shape, params, nullptr);
      std::vector<kernels::Tally> tallies(shape.grid[0]);
      copy_and_wait(device_, tallies.data(), tallies_.data(), tallies.size() * sizeof(kernels::Tally));
      for (const kernels::Tally& tally : tallies) total.merge(tally);
    }
    return total;
  }

 private:
  Device device_;
  Buffer tallies_;
};

inline int64_t element_count(const Tensor& tensor) { return tensor.batches * tensor.rows * tensor.cols; }

/// Those that timing and the roofline launch.
KernelSpec idle_kernel();
KernelSpec read_kernel();

}  // namespace matmill::measure
