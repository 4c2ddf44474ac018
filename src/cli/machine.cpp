#include "cli/machine.hpp"

#include "backends/cublaslt/cublaslt.hpp"
#include "core/text.hpp"
#include "measure/timing/power.hpp"
#include "runtime/compiler.hpp"
#include "runtime/driver.hpp"
#include "runtime/gpu.hpp"

namespace matmill::cli {
namespace {

std::string or_why_not(std::string (*describe)()) {
  try {
    return describe();
  } catch (const Error& error) {
    return text("missing: {}", error.what());
  }
}

}  // namespace

std::map<std::string, std::string> device_facts(Device device) {
  if (device.is_cpu()) return {{"name", "CPU"}};
  const GpuInfo& gpu = gpu_info(device);
  return {{"name", gpu.name},
          {"compute_capability", dotted(gpu.compute_capability)},
          {"sms", std::to_string(gpu.sm_count)},
          {"memory_gbps", std::to_string(gpu.memory_gbps)},
          {"driver", driver_fact()},
          {"cublaslt", cublaslt_fact()}};
}

std::string driver_fact() {
  const int version = driver_version();
  return version == 0 ? text("missing: {}", why_no_gpu()) : text("CUDA {}.{}", version / 1000, version % 1000 / 10);
}

std::string nvrtc_fact() {
  return or_why_not([] { return text("{}.{} ({})", nvrtc_info().major, nvrtc_info().minor, nvrtc_info().path); });
}

std::string cublaslt_fact() { return or_why_not(cublaslt::version); }

std::string nvml_fact() { return or_why_not(measure::nvml_path); }

}  // namespace matmill::cli
