// The timing method: short windows with rests between them, in which contestants take turns.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "io/report.hpp"
#include "measure/power.hpp"
#include "measure/statistics.hpp"
#include "measure/stream.hpp"
#include "runtime/kernel.hpp"

namespace matmill::measure {

using io::Method;

/// Enqueues one call on each weight copy.
using Rotation = std::function<void()>;

struct Timing {
  Estimate us;  ///< per call
  std::optional<PowerSample> power;
};

KernelSpec idle_kernel();

/// `calls` is the number in each rotation. `meter` may be null.
std::vector<Timing> time_in_turns(const Stream& stream, const std::vector<Rotation>& rotations, int calls,
                                  const Method& method, const PowerMeter* meter = nullptr);

}  // namespace matmill::measure
