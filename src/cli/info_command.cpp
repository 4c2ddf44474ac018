#include <filesystem>

#include "cli/command.hpp"
#include "cli/machine.hpp"
#include "cli/parse.hpp"
#include "core/text.hpp"
#include "core/version.hpp"
#include "dispatch/registry.hpp"
#include "runtime/driver.hpp"
#include "runtime/gpu.hpp"
#include "runtime/kernel_cache.hpp"

namespace matmill::cli {
namespace {

std::string gpu_fact(Device device) {
  const GpuInfo& gpu = gpu_info(device);
  return text("{}, compute capability {}, {} SMs, {} KiB of shared memory, {} MiB of L2, {} GiB", gpu.name,
              dotted(gpu.compute_capability), gpu.sm_count, gpu.shared_bytes >> 10, gpu.l2_bytes >> 20,
              gpu.memory_bytes >> 30);
}

std::string backends_fact() {
  std::vector<std::string_view> names;
  for (const Registration& entry : registry()) {
    const bool has_card = gpu_count() > 0 && entry.runs_on(gpu_info(Device::cuda()).compute_capability);
    if (has_card || entry.runs_on_cpu) names.push_back(name(entry.backend));
  }
  return join(names);
}

std::string shipped_objection() {
  if (driver_version() == 0 || driver_version() / 1000 >= CUDA_VERSION / 1000) return {};
  return text("built for CUDA {}, which this driver is too old to load; NVRTC {} must compile each on its first use",
              CUDA_VERSION / 1000, driver_version() / 1000);
}

std::string folder_fact(const std::string& folder, const std::string& objection) {
  if (folder.empty()) return "none; set MATMILL_CACHE_DIR";
  std::uintmax_t entries = 0;
  std::uintmax_t bytes = 0;
  std::error_code error;
  for (const auto& entry : std::filesystem::directory_iterator(folder, error)) {
    const std::uintmax_t size = entry.file_size(error);
    if (error) continue;
    ++entries;
    bytes += size;
  }
  return text("{} ({} kernels, {:.1f} MB){}{}", folder, entries, static_cast<double>(bytes) / 1e6,
              objection.empty() ? "" : ": ", objection);
}

}  // namespace

Exit run_info(Console& console) {
  const auto show = [&](const std::string& title, const std::string& fact) {
    console.line(text("{:<16} {}", title, fact));
  };
  show("matmill", kVersion);
  for (int ordinal = 0; ordinal < gpu_count(); ++ordinal)
    show(text("cuda:{}", ordinal), gpu_fact(Device::cuda(ordinal)));
  if (gpu_count() == 0) show("GPU", text("none: {}", why_no_gpu()));
  show("driver", driver_fact());
  show("NVRTC", nvrtc_fact());
  show("cuBLASLt", cublaslt_fact());
  show("NVML", nvml_fact());
  show("back ends", backends_fact());
  show("formats", join(names_of<Format>()));
  const std::string cache = kernel_cache_folder();
  show("kernel cache", folder_fact(cache, cache_objection(cache)));
  show("shipped kernels", folder_fact(shipped_kernel_folder(), shipped_objection()));
  return Exit::fine;
}

}  // namespace matmill::cli
