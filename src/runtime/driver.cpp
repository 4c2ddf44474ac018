#include "runtime/driver.hpp"

#include <string>

#include "core/text.hpp"
#include "runtime/shared_library.hpp"

namespace matmill {
namespace {

constexpr int kOldestVersion = 12000;

std::string explain_result(const Driver& api, CUresult result) {
  const char* name = nullptr;
  const char* description = nullptr;
  api.cuGetErrorName(result, &name);
  api.cuGetErrorString(result, &description);
  if (name == nullptr || description == nullptr) return text("CUDA error {}", static_cast<int>(result));
  return text("{} ({})", description, name);
}

/// The way out of a failure that is the machine's and not matmill's; null for any other.
const char* remedy_for(CUresult result) {
  switch (static_cast<int>(result)) {
    case CUDA_ERROR_NOT_INITIALIZED: return "a process that was forked after CUDA started cannot use it; spawn it";
    case CUDA_ERROR_DEVICE_UNAVAILABLE: return "see in nvidia-smi whether another process has the card to itself";
    case CUDA_ERROR_INVALID_IMAGE:
    case CUDA_ERROR_NO_BINARY_FOR_GPU:
    case CUDA_ERROR_UNSUPPORTED_PTX_VERSION:
    case CUDA_ERROR_CALL_REQUIRES_NEWER_DRIVER:
      return "the driver may be older than NVRTC; upgrade it, or set MATMILL_NVRTC to an older one";
    case CUDA_ERROR_DEVICE_NOT_LICENSED:
    case CUDA_ERROR_ECC_UNCORRECTABLE:
    case CUDA_ERROR_NVLINK_UNCORRECTABLE:
    case CUDA_ERROR_SYSTEM_NOT_READY:
    case CUDA_ERROR_SYSTEM_DRIVER_MISMATCH:
    case CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE: return "check the card and its driver with nvidia-smi";
    case CUDA_ERROR_MPS_CONNECTION_FAILED:
    case CUDA_ERROR_MPS_RPC_FAILURE:
    case CUDA_ERROR_MPS_SERVER_NOT_READY:
    case CUDA_ERROR_MPS_MAX_CLIENTS_REACHED:
    case CUDA_ERROR_MPS_MAX_CONNECTIONS_REACHED: return "check the MPS server";
    default: return nullptr;
  }
}

Driver load_driver() {
  const SharedLibrary library({.title = "the NVIDIA driver",
                               .sonames = {"libcuda.so.1"},
                               .variable = "MATMILL_CUDA_DRIVER",
                               .wheel_folder = "",
                               .remedy = "install it"});
  Driver api;
  int version = 0;  // the one call that needs no cuInit; it fails in a toolkit's stub, and cuInit then says so
  library.bind(api.cuDriverGetVersion, "cuDriverGetVersion");
  if (api.cuDriverGetVersion(&version) == CUDA_SUCCESS && version < kOldestVersion) {
    fail(ErrorCode::unavailable, "the NVIDIA driver is for CUDA {}.{}, but matmill needs 12 or later; upgrade it",
         version / 1000, version % 1000 / 10);
  }
#define MATMILL_QUOTE(symbol) #symbol
#define MATMILL_BIND(function) library.bind(api.function, MATMILL_QUOTE(function));
  MATMILL_DRIVER_FUNCTIONS(MATMILL_BIND)
#undef MATMILL_BIND
#undef MATMILL_QUOTE
  // The second version came with CUDA 12.8 and has the same signature.
  const char* newer = "cuEventElapsedTime_v2";
  library.bind(api.cuEventElapsedTime, library.find(newer) != nullptr ? newer : "cuEventElapsedTime");

  if (const CUresult result = api.cuInit(0); result != CUDA_SUCCESS) {
    fail(ErrorCode::unavailable, "the NVIDIA driver did not start: {}; check nvidia-smi and CUDA_VISIBLE_DEVICES",
         explain_result(api, result));
  }
  return api;
}

struct LoadAttempt {
  Driver api;
  std::string failure;
};

const LoadAttempt& attempt() {
  static const auto* const outcome = []() -> LoadAttempt* {  // never freed: other objects' destructors use it
    try {
      return new LoadAttempt{load_driver(), ""};
    } catch (const Error& error) {
      return new LoadAttempt{{}, error.what()};
    }
  }();
  return *outcome;
}

}  // namespace

const Driver& driver() {
  const LoadAttempt& outcome = attempt();
  if (!outcome.failure.empty()) throw Error(ErrorCode::unavailable, outcome.failure);
  return outcome.api;
}

int driver_version() {
  int version = 0;
  if (attempt().failure.empty()) attempt().api.cuDriverGetVersion(&version);
  return version;
}

void fail_driver_call(CUresult result, std::string_view what) {
  const std::string failure = text("{} failed: {}", what, explain_result(driver(), result));
  if (result == CUDA_ERROR_OUT_OF_MEMORY) fail(ErrorCode::out_of_memory, "{}; free some of the GPU's memory", failure);
  if (const char* remedy = remedy_for(result)) fail(ErrorCode::unavailable, "{}; {}", failure, remedy);
  throw Error(ErrorCode::internal, failure);
}

}  // namespace matmill
