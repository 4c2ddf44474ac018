// The driver's side of a Device.
#pragma once

#include <limits>

#include "matmill/problem.hpp"
#include "runtime/driver.hpp"
#include "runtime/gpu.hpp"

namespace matmill {

/// gpu_info() describes these on any machine: a card of an H100's size, with the features and shared memory of that
/// compute capability. That is enough to list candidates and their kernels.
constexpr Device absent_card(int compute_capability) {
  return Device::cuda(std::numeric_limits<std::int32_t>::max() - compute_capability);
}

constexpr Device kAbsentH100 = absent_card(kHopper);

constexpr bool is_absent(Device device) {
  return device.index >= absent_card(120).index && device.index <= absent_card(kAmpere).index;
}

/// Throws ErrorCode::unavailable if there is no such GPU.
CUdevice device_handle(Device device);

}  // namespace matmill
