// The driver's side of a Device.
#pragma once

#include <limits>

#include "matmill/problem.hpp"
#include "runtime/driver.hpp"

namespace matmill {

/// gpu_info() describes this one as an H100, on any machine. That is enough to list candidates and their kernels.
constexpr Device kAbsentH100 = Device::cuda(std::numeric_limits<std::int32_t>::max());

constexpr bool is_absent(Device device) { return device.index == kAbsentH100.index; }

/// Throws ErrorCode::unavailable if there is no such GPU.
CUdevice device_handle(Device device);

}  // namespace matmill
