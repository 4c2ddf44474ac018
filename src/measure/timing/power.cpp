#include "measure/timing/power.hpp"

#include "core/text.hpp"
#include "runtime/gpu.hpp"
#include "runtime/shared_library.hpp"

namespace matmill::measure {
namespace {

constexpr int kSuccess = 0;
constexpr int kSmClock = 1;

/// The few functions used, declared here so that building needs no nvml.h.
struct Nvml {
  SharedLibrary library{{"NVML", {"libnvidia-ml.so.1"}, "MATMILL_NVML", "", "install NVIDIA's driver"}};
  int (*init)() = nullptr;
  int (*handle_by_bus_id)(const char*, void**) = nullptr;
  int (*milliwatts)(void*, unsigned*) = nullptr;
  int (*clock_mhz)(void*, int, unsigned*) = nullptr;

  Nvml() {
    library.bind(init, "nvmlInit_v2");
    library.bind(handle_by_bus_id, "nvmlDeviceGetHandleByPciBusId_v2");
    library.bind(milliwatts, "nvmlDeviceGetPowerUsage");
    library.bind(clock_mhz, "nvmlDeviceGetClockInfo");
    if (const int status = init(); status != kSuccess) {
      fail(ErrorCode::unavailable, "NVML failed to start with status {}; see whether nvidia-smi works", status);
    }
  }
};

const Nvml& nvml() {
  static const Nvml loaded;
  return loaded;
}

}  // namespace

PowerMeter::PowerMeter(Device device) {
  const std::string& bus_id = gpu_info(device).pci_bus_id;
  if (const int status = nvml().handle_by_bus_id(bus_id.c_str(), &handle_); status != kSuccess) {
    fail(ErrorCode::unavailable, "NVML does not find the card at {} (status {}); see whether nvidia-smi lists it",
         bus_id, status);
  }
}

std::optional<PowerSample> PowerMeter::sample() const {
  unsigned milliwatts = 0;
  unsigned megahertz = 0;
  if (nvml().milliwatts(handle_, &milliwatts) != kSuccess) return {};
  if (nvml().clock_mhz(handle_, kSmClock, &megahertz) != kSuccess) return {};
  return PowerSample{milliwatts / 1e3, static_cast<double>(megahertz)};
}

std::string nvml_path() { return nvml().library.path(); }

}  // namespace matmill::measure
