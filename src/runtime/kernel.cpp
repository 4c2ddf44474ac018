#include "runtime/kernel.hpp"

#include <map>
#include <mutex>
#include <set>
#include <shared_mutex>

#include "core/file.hpp"
#include "core/text.hpp"
#include "runtime/device.hpp"
#include "runtime/gpu.hpp"
#include "runtime/kernel_cache.hpp"
#include "runtime/parallel.hpp"

namespace matmill {

struct Kernel::Loaded {
  std::mutex loading;
  std::atomic<bool> ready = false;
  std::string title;
  CUkernel handle = nullptr;
  int registers = 0;
  bool has_clusters = false;
  bool dependent_launch = false;
};

namespace {

/// The first driver whose graphs can hold a programmatic dependency.
constexpr int kDependentLaunchVersion = 12030;

/// Entries are never removed, so references to them stay valid.
template <class Entry>
Entry& entry_for(Device device, const KernelSpec& spec) {
  using Table = std::map<KernelSpec, Entry>;
  static auto& tables = *new std::vector<Table>(static_cast<std::size_t>(gpu_count()));
  static std::shared_mutex mutex;
  Table& table = tables[static_cast<std::size_t>(device.index)];
  {
    const std::shared_lock reading(mutex);
    if (const auto found = table.find(spec); found != table.end()) return found->second;
  }
  const std::lock_guard writing(mutex);
  return table[spec];
}

/// Also loads the code into the current context, which the driver would otherwise put off until the first launch.
CUresult load_cubin(const Cubin& cubin, const std::string& entry, CUkernel& kernel) {
  CUlibrary library = nullptr;
  CUfunction function = nullptr;
  CUresult result = driver().cuLibraryLoadData(&library, cubin.data(), nullptr, nullptr, 0, nullptr, nullptr, 0);
  if (result != CUDA_SUCCESS) return result;
  result = driver().cuLibraryGetKernel(&kernel, library, entry.c_str());
  if (result == CUDA_SUCCESS) result = driver().cuKernelGetFunction(&function, kernel);
  if (result != CUDA_SUCCESS) driver().cuLibraryUnload(library);
  return result;
}

std::optional<Cubin> shipped_cubin(const KernelSpec& spec, const GpuInfo& gpu) {
  const int card = gpu.stands_in ? gpu.compute_capability : shipped_capability(gpu.compute_capability);
  return KernelStore(shipped_kernel_folder()).read(content_key(compiler_input(spec, card, code_for(gpu))));
}

CUkernel load_code(const KernelSpec& spec, const GpuInfo& gpu) {
  CUkernel kernel = nullptr;
  // A driver older than the package's compiler refuses its kernels, and the machine's own NVRTC takes over.
  const auto shipped = shipped_cubin(spec, gpu);
  CUresult result = shipped ? load_cubin(*shipped, entry_name(spec), kernel) : CUDA_ERROR_NOT_FOUND;
  if (result != CUDA_SUCCESS && result != CUDA_ERROR_OUT_OF_MEMORY) {
    const CompilerInput input = compiler_input(spec, gpu.compute_capability, code_for(gpu));
    result = load_cubin(cached_cubin(input, kernel_cache_folder()), entry_name(spec), kernel);
  }
  check(result, "loading " + spec.type);
  return kernel;
}

void raise_limits(CUkernel kernel, Device device) {
  const CUdevice handle = device_handle(device);
  const auto set = [&](CUfunction_attribute attribute, int value) {
    check(driver().cuKernelSetAttribute(attribute, value, kernel, handle),
          text("setting kernel attribute {} to {}", static_cast<int>(attribute), value));
  };
  int static_bytes = 0;
  check(driver().cuKernelGetAttribute(&static_bytes, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, kernel, handle),
        "cuKernelGetAttribute");
  set(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, gpu_info(device).shared_bytes - static_bytes);
  // Kernels that split L1 and shared memory alike can follow each other on an SM without draining it.
  if (static_bytes == 0) set(CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, CU_SHAREDMEM_CARVEOUT_MAX_SHARED);
  if (gpu_info(device).compute_capability >= kHopper) set(CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1);
}

}  // namespace

Kernel Kernel::load(Device device, const KernelSpec& spec) {
  device_handle(device);  // throws for a card that is only described
  const int compute_capability = gpu_info(device).compute_capability;
  if (compute_capability < kAmpere) {
    fail(ErrorCode::unavailable, "cuda:{} has compute capability {}, but matmill needs 8.0 (Ampere) or later",
         device.index, dotted(compute_capability));
  }
  auto& entry = entry_for<Loaded>(device, spec);
  if (entry.ready) return Kernel(&entry);
  const std::lock_guard lock(entry.loading);  // holds up only those who want this very kernel
  if (!entry.ready) {
    const DeviceScope scope(device);
    const RelaxedCapture relaxed;
    entry.handle = load_code(spec, gpu_info(device));
    raise_limits(entry.handle, device);
    check(driver().cuKernelGetAttribute(&entry.registers, CU_FUNC_ATTRIBUTE_NUM_REGS, entry.handle,
                                        device_handle(device)),
          "cuKernelGetAttribute");
    entry.title = spec.type;
    entry.has_clusters = compute_capability >= kHopper;
    entry.dependent_launch = compute_capability >= kHopper && driver_version() >= kDependentLaunchVersion &&
                             !environment_flag("MATMILL_NO_PDL");
    entry.ready = true;
  }
  return Kernel(&entry);
}

int Kernel::registers() const { return loaded_->registers; }

void Kernel::launch_with(const LaunchShape& shape, const void* params, void* stream) const {
  if (shape.grid[0] == 0 || shape.grid[1] == 0 || shape.grid[2] == 0) return;
  if (shape.cluster > 1 && !loaded_->has_clusters) {  // a card that stands in for an older one would not object
    fail(ErrorCode::internal, "{} asks for clusters, which need compute capability 9.0", loaded_->title);
  }
  std::array<CUlaunchAttribute, 2> attributes = {};
  CUlaunchConfig config = {shape.grid[0],
                           shape.grid[1],
                           shape.grid[2],
                           shape.threads,
                           1,
                           1,
                           shape.shared_bytes,
                           static_cast<CUstream>(stream),
                           attributes.data(),
                           0};
  const auto add = [&](CUlaunchAttributeID id) -> CUlaunchAttributeValue& {
    attributes.at(config.numAttrs).id = id;
    return attributes.at(config.numAttrs++).value;
  };
  if (shape.cluster > 1) add(CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION).clusterDim = {shape.cluster, 1, 1};
  if (shape.overlaps && loaded_->dependent_launch)
    add(CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION).programmaticStreamSerializationAllowed = 1;
  void* argument = const_cast<void*>(params);
  const CUresult result =
      driver().cuLaunchKernelEx(&config, reinterpret_cast<CUfunction>(loaded_->handle), &argument, nullptr);
  if (result == CUDA_SUCCESS) return;
  fail_driver_call(result,
                   text("launching {} (grid {}x{}x{}, {} threads, {} shared bytes, clusters of {})", loaded_->title,
                        shape.grid[0], shape.grid[1], shape.grid[2], shape.threads, shape.shared_bytes, shape.cluster));
}

Kernel LazyKernel::get(Device device) const {
  const auto slot = static_cast<std::size_t>(device.index);
  if (slot >= loaded_.size()) return Kernel::load(device, spec_);
  if (const auto* loaded = loaded_[slot].load(std::memory_order_acquire)) return Kernel(loaded);
  const Kernel kernel = Kernel::load(device, spec_);
  loaded_[slot].store(kernel.loaded_, std::memory_order_release);
  return kernel;
}

void precompile(Device device, std::span<const KernelSpec> specs) {
  if (device.is_cpu()) return;
  const std::set<KernelSpec> distinct(specs.begin(), specs.end());
  const std::vector<KernelSpec> jobs(distinct.begin(), distinct.end());
  run_jobs(jobs.size(), [&](std::size_t index) { Kernel::load(device, jobs[index]); });
}

}  // namespace matmill
