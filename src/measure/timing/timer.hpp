// The timing method: short windows with rests between them, in which contestants take turns.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "measure/timing/power.hpp"
#include "measure/timing/statistics.hpp"
#include "measure/verify/stream.hpp"
#include "report/report.hpp"

namespace matmill::measure {

using report::Method;

/// Enqueues one call on each weight copy.
using Rotation = std::function<void()>;

struct Timing {
  Estimate us;  ///< per call
  std::optional<PowerSample> power;
};

/// `calls` is the number in each rotation. `meter` may be null.
std::vector<Timing> time_in_turns(const Stream& stream, const std::vector<Rotation>& rotations, int calls,
                                  const Method& method, const PowerMeter* meter = nullptr);

}  // namespace matmill::measure
