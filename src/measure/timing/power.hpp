// The card's power draw and clock, from NVML.
#pragma once

#include <optional>
#include <string>

#include "matmill/problem.hpp"

namespace matmill::measure {

struct PowerSample {
  double watts = 0;  ///< recent cards average this over a second
  double clock_mhz = 0;
};

class PowerMeter {
 public:
  /// Throws ErrorCode::unavailable without NVML.
  explicit PowerMeter(Device device);

  /// Empty if the card does not report it.
  [[nodiscard]] std::optional<PowerSample> sample() const;

 private:
  void* handle_ = nullptr;
};

/// Throws ErrorCode::unavailable without NVML.
std::string nvml_path();

}  // namespace matmill::measure
