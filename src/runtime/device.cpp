#include "runtime/device.hpp"

#include <array>
#include <deque>
#include <map>
#include <mutex>

#include "core/text.hpp"
#include "runtime/gpu.hpp"
#include "runtime/older_card.hpp"

namespace matmill {
namespace {

struct Gpu {
  CUdevice handle = 0;
  GpuInfo info;
  std::string objection;  ///< to MATMILL_TREAT_AS. The card still counts, so that nothing falls back on the CPU
  std::once_flag retained;
  CUcontext primary = nullptr;
};

int attribute_of(CUdevice handle, CUdevice_attribute attribute) {
  int value = 0;
  check(driver().cuDeviceGetAttribute(&value, attribute, handle), "cuDeviceGetAttribute");
  return value;
}

int memory_gbps_of(CUdevice handle) {
  const std::int64_t clock_khz = attribute_of(handle, CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE);
  const std::int64_t bytes_per_clock = attribute_of(handle, CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH) / 4;
  const auto gbps = static_cast<int>(clock_khz * bytes_per_clock / 1'000'000);
  return gbps > 0 ? gbps : kH100MemoryGbps;
}

GpuInfo query(CUdevice handle) {
  std::array<char, 256> name{};
  std::array<char, 32> bus_id{};
  std::size_t memory = 0;
  check(driver().cuDeviceGetName(name.data(), name.size(), handle), "cuDeviceGetName");
  check(driver().cuDeviceTotalMem(&memory, handle), "cuDeviceTotalMem");
  driver().cuDeviceGetPCIBusId(bus_id.data(), bus_id.size(), handle);  // a virtual GPU may have none
  return {.name = name.data(),
          .compute_capability = attribute_of(handle, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) * 10 +
                                attribute_of(handle, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
          .sm_count = attribute_of(handle, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
          .l2_bytes = attribute_of(handle, CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE),
          .memory_bytes = static_cast<std::int64_t>(memory),
          .pci_bus_id = bus_id.data(),
          .memory_gbps = memory_gbps_of(handle),
          .shared_bytes = attribute_of(handle, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)};
}

void describe(Gpu& gpu) {
  const GpuInfo own = query(gpu.handle);
  try {
    gpu.info = as_treated(own);
  } catch (const Error& error) {
    gpu.objection = error.what();
  }
}

struct Machine {
  std::deque<Gpu> gpus;
  std::string why_none;

  Machine() {
    try {
      int count = 0;
      check(driver().cuDeviceGetCount(&count), "cuDeviceGetCount");
      for (int ordinal = 0; ordinal < count; ++ordinal) {
        Gpu& gpu = gpus.emplace_back();
        check(driver().cuDeviceGet(&gpu.handle, ordinal), "cuDeviceGet");
        describe(gpu);
      }
      if (count == 0) why_none = "the NVIDIA driver sees no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES";
    } catch (const Error& error) {
      gpus.clear();
      why_none = error.what();
    }
  }
};

std::map<int, GpuInfo> absent_cards() {
  std::map<int, GpuInfo> cards;
  for (int card = kAmpere; is_absent(absent_card(card)); ++card) {
    cards[absent_card(card).index] = {"a card that is not there", card, 132, 50 << 20, std::int64_t{80} << 30, ""};
  }
  return cards;
}

Machine& machine() {
  static auto* const instance = new Machine;  // never freed: a static Buffer's destructor uses it
  return *instance;
}

Gpu& gpu_of(Device device) {
  require(!device.is_cpu(), "the device is the CPU, but this needs a GPU");
  if (gpu_count() == 0) throw Error(ErrorCode::unavailable, why_no_gpu());
  if (device.index >= gpu_count()) {
    fail(ErrorCode::unavailable, "there is no cuda:{}; this machine's last GPU is cuda:{}", device.index,
         gpu_count() - 1);
  }
  Gpu& gpu = machine().gpus[static_cast<std::size_t>(device.index)];
  require(gpu.objection.empty(), "{}", gpu.objection);
  return gpu;
}

}  // namespace

std::string dotted(int compute_capability) { return text("{}.{}", compute_capability / 10, compute_capability % 10); }

int gpu_count() { return static_cast<int>(machine().gpus.size()); }

std::string why_no_gpu() { return machine().why_none; }

const GpuInfo& gpu_info(Device device) {
  if (!is_absent(device)) return gpu_of(device).info;
  static const auto& absent = *new std::map<int, GpuInfo>(absent_cards());
  return absent.at(device.index);
}

CUdevice device_handle(Device device) { return gpu_of(device).handle; }

DeviceScope::DeviceScope(Device device) {
  if (device.is_cpu()) return;
  Gpu& gpu = gpu_of(device);
  const Driver& api = driver();
  CUcontext context = nullptr;  // asking for the device of none is an error, which compute-sanitizer would report
  const bool has_context = api.cuCtxGetCurrent(&context) == CUDA_SUCCESS && context != nullptr;
  if (CUdevice current = 0; has_context && api.cuCtxGetDevice(&current) == CUDA_SUCCESS && current == gpu.handle)
    return;
  std::call_once(gpu.retained, [&] {
    const RelaxedCapture relaxed;
    check(api.cuDevicePrimaryCtxRetain(&gpu.primary, gpu.handle), "creating a CUDA context");
  });
  check(api.cuCtxPushCurrent(gpu.primary), "cuCtxPushCurrent");
  pushed_ = true;
}

DeviceScope::~DeviceScope() {
  CUcontext popped = nullptr;
  if (pushed_) driver().cuCtxPopCurrent(&popped);
}

// Neither exchange is checked: where one fails, no capture can be under way.
RelaxedCapture::RelaxedCapture() {
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
  const bool exchanged = driver_version() != 0 && driver().cuThreadExchangeStreamCaptureMode(&mode) == CUDA_SUCCESS;
  previous_mode_ = exchanged ? mode : CU_STREAM_CAPTURE_MODE_RELAXED;
}

RelaxedCapture::~RelaxedCapture() {
  auto mode = static_cast<CUstreamCaptureMode>(previous_mode_);
  if (mode != CU_STREAM_CAPTURE_MODE_RELAXED) driver().cuThreadExchangeStreamCaptureMode(&mode);
}

}  // namespace matmill
