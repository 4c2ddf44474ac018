// The fake NVRTC, whose machine code is its target and the source text, and the fake driver's kernels, launches and
// tensor maps. Launch bounds, registers and static shared memory are therefore unknown, and not checked.
#include <nvrtc.h>

#include <cstring>
#include <deque>
#include <span>
#include <utility>

#include "driver/fake/rules.hpp"

struct _nvrtcProgram {
  std::string source;
  std::string target = {};  ///< such as sm_90a or compute_80

  [[nodiscard]] std::string code(bool as_ptx) const {
    matmill::fake::demand(as_ptx || target.starts_with("sm_"), "a virtual architecture gives no machine code");
    return (as_ptx ? "compute" + target.substr(target.find('_')) : target) + "\n" + source;
  }
};

struct CUlib_st {
  std::string code;
};

struct CUkern_st {
  std::string name;
  int device;
  unsigned most_dynamic_bytes = 48 << 10;
  bool large_clusters = false;
};

namespace matmill::fake {
namespace {

struct Loaded {
  std::vector<std::string> sources;
  std::deque<CUlib_st> libraries;
  std::deque<CUkern_st> kernels;
};

Loaded& loaded() {
  static auto* const instance = new Loaded;
  return *instance;
}

nvrtcResult serve_nvrtc(const char* function, const std::function<void()>& body) {
  return static_cast<nvrtcResult>(serve(function, NVRTC_ERROR_INVALID_INPUT, body));
}

constexpr std::string_view kLog = "the fake's log\nand its second line";
/// A package's kernels are real ones.
constexpr std::string_view kElfMagic = "\177ELF";

void demand_hopper() { demand(machine().compute_capability >= 90, "the card has compute capability 9.0"); }

/// `code` starts with its target.
bool runs_here(const std::string& code) {
  std::size_t digits = 0;
  const std::string version = code.substr(code.find('_') + 1, 4);
  const int target = std::stoi(version, &digits);
  const int card = machine().compute_capability;
  if (version[digits] == 'a') return target == card;
  return target <= card && (code.starts_with("compute_") || target / 10 == card / 10);
}

void check_cluster(const CUlaunchConfig& config, const CUkern_st& kernel, const CUlaunchAttributeValue& value) {
  const auto [x, y, z] = value.clusterDim;
  demand_hopper();
  demand(x * y * z > 0 && x * y * z <= (kernel.large_clusters ? 16 : 8),
         "a cluster has 1 to 8 blocks, or 16 on request");
  demand(config.gridDimX % x == 0 && config.gridDimY % y == 0 && config.gridDimZ % z == 0, "clusters divide the grid");
}

}  // namespace

std::vector<std::string> take_compiled_sources() { return std::exchange(loaded().sources, {}); }

extern "C" {

nvrtcResult nvrtcVersion(int* major, int* minor) {
  return serve_nvrtc(__func__, [&] { *major = 13, *minor = 0; });
}

const char* nvrtcGetErrorString(nvrtcResult /*result*/) { return "FAKE_ERROR"; }

nvrtcResult nvrtcCreateProgram(nvrtcProgram* program, const char* source, const char* /*name*/, int /*headers*/,
                               const char* const* /*texts*/, const char* const* /*names*/) {
  return serve_nvrtc(__func__, [&] { *program = new _nvrtcProgram{source}; });
}

nvrtcResult nvrtcDestroyProgram(nvrtcProgram* program) {
  return serve_nvrtc(__func__, [&] { delete std::exchange(*program, nullptr); });
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int count, const char* const* options) {
  return serve_nvrtc(__func__, [&] {
    for (const std::string_view option : std::span(options, count)) {
      if (option.starts_with("--gpu-architecture=")) program->target = option.substr(option.find('=') + 1);
    }
    loaded().sources.push_back(program->code(program->target.starts_with("compute_")));
  });
}

nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram /*program*/, std::size_t* size) {
  return serve_nvrtc(__func__, [&] { *size = kLog.size() + 1; });
}

nvrtcResult nvrtcGetProgramLog(nvrtcProgram /*program*/, char* log) {
  return serve_nvrtc(__func__, [&] { std::memcpy(log, kLog.data(), kLog.size() + 1); });
}

nvrtcResult nvrtcGetCUBINSize(nvrtcProgram program, std::size_t* size) {
  return serve_nvrtc(__func__, [&] { *size = program->code(/*as_ptx=*/false).size() + 1; });
}

nvrtcResult nvrtcGetCUBIN(nvrtcProgram program, char* cubin) {
  return serve_nvrtc(__func__, [&] { std::strcpy(cubin, program->code(/*as_ptx=*/false).c_str()); });
}

nvrtcResult nvrtcGetPTXSize(nvrtcProgram program, std::size_t* size) {
  return serve_nvrtc(__func__, [&] { *size = program->code(/*as_ptx=*/true).size() + 1; });
}

nvrtcResult nvrtcGetPTX(nvrtcProgram program, char* ptx) {
  return serve_nvrtc(__func__, [&] { std::strcpy(ptx, program->code(/*as_ptx=*/true).c_str()); });
}

CUresult cuLibraryLoadData(CUlibrary* library, const void* code, CUjit_option* /*jit_options*/, void** /*jit_values*/,
                           unsigned /*jit_count*/, CUlibraryOption* /*options*/, void** /*values*/,
                           unsigned /*count*/) {
  return serve_driver(__func__, [&] {
    demand_safety_from_capture();
    const std::string text = static_cast<const char*>(code);
    demand(text.starts_with(kElfMagic) || runs_here(text), "the code is for this card");
    *library = &loaded().libraries.emplace_back(CUlib_st{text});
  });
}

CUresult cuLibraryUnload(CUlibrary library) {
  return serve_driver(__func__, [&] { library->code.clear(); });
}

CUresult cuLibraryGetKernel(CUkernel* kernel, CUlibrary library, const char* name) {
  return serve_driver(__func__, [&] {
    demand(library->code.starts_with(kElfMagic) || library->code.find(name + std::string("(")) != std::string::npos,
           "the library has the kernel");
    *kernel = &loaded().kernels.emplace_back(CUkern_st{name, current_device()});
  });
}

CUresult cuKernelGetFunction(CUfunction* function, CUkernel kernel) {
  return serve_driver(__func__, [&] {
    demand_safety_from_capture();
    *function = reinterpret_cast<CUfunction>(kernel);
  });
}

CUresult cuKernelGetAttribute(int* value, CUfunction_attribute attribute, CUkernel /*kernel*/, CUdevice /*device*/) {
  return serve_driver(__func__, [&] {
    demand(attribute == CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES || attribute == CU_FUNC_ATTRIBUTE_NUM_REGS,
           "the fake knows the attribute");
    *value = attribute == CU_FUNC_ATTRIBUTE_NUM_REGS ? 64 : 0;
  });
}

CUresult cuKernelSetAttribute(CUfunction_attribute attribute, int value, CUkernel kernel, CUdevice device) {
  return serve_driver(__func__, [&] {
    demand(device == kernel->device, "the fake keeps a kernel's attributes for the card that loaded it");
    if (attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) {
      demand(value >= 0 && value <= most_shared_bytes(), "shared memory is within the card's limit");
      kernel->most_dynamic_bytes = value;
    } else if (attribute == CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED) {
      demand_hopper();
      kernel->large_clusters = value != 0;
    } else {
      demand(attribute == CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, "the fake knows the attribute");
      demand(value >= -1 && value <= 100, "a carve-out is a percentage");
    }
  });
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** arguments, void** extra) {
  return serve_driver(__func__, [&] {
    const CUkern_st& kernel = *reinterpret_cast<CUkernel>(function);
    const unsigned threads = config->blockDimX * config->blockDimY * config->blockDimZ;
    demand(kernel.device == current_device(), "the fake keeps a kernel's attributes for the card that loaded it");
    demand(arguments != nullptr && *arguments != nullptr && extra == nullptr, "the parameters are given once");
    demand(config->gridDimX > 0 && config->gridDimY > 0 && config->gridDimZ > 0, "the grid is not empty");
    demand(config->gridDimX < 1U << 31 && config->gridDimY < 65536 && config->gridDimZ < 65536,
           "the grid is below 2^31 by 65536 by 65536");
    demand(threads > 0 && threads <= 1024 && config->blockDimZ <= 64, "a block has 1 to 1024 threads");
    demand(config->sharedMemBytes <= kernel.most_dynamic_bytes, "shared memory is within the kernel's limit");
    bool overlaps = false;
    for (const CUlaunchAttribute& attribute : std::span(config->attrs, config->numAttrs)) {
      if (attribute.id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) {
        check_cluster(*config, kernel, attribute.value);
      } else {
        demand(attribute.id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, "the fake knows the attribute");
        demand_hopper();
        overlaps = attribute.value.programmaticStreamSerializationAllowed != 0;
      }
    }
    enqueue(config->hStream, kernel.name, overlaps);
  });
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* address,
                                const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                                const cuuint32_t* steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion /*promotion*/, CUtensorMapFloatOOBfill fill) {
  return serve_driver(__func__, [&] {
    demand_hopper();
    const std::uint64_t bytes = type == CU_TENSOR_MAP_DATA_TYPE_FLOAT32 ? 4 : 1;
    demand((type == CU_TENSOR_MAP_DATA_TYPE_UINT8 || bytes == 4) && interleave == CU_TENSOR_MAP_INTERLEAVE_NONE &&
               swizzle == CU_TENSOR_MAP_SWIZZLE_128B,
           "the fake knows only bytes and floats in the 128-byte swizzle");
    demand(is_multiple(map, 64), "the map is aligned to 64 bytes");
    demand(rank >= 1 && rank <= 5, "the rank is 1 to 5");
    demand(is_multiple(address, 16), "the tensor is aligned to 16 bytes");
    demand(box[0] * bytes % 16 == 0 && box[0] * bytes <= 128, "a box's rows are whole 16 bytes within the swizzle");
    demand(fill == CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE, "only floats are filled with NaN");
    std::uint64_t span = sizes[0] * bytes;
    // Of windows that each start a row after the one before, a kernel asks only for rows at which some window starts.
    const bool has_windows = rank == 3 && strides[0] == strides[1] && sizes[2] > 1;
    for (cuuint32_t axis = 0; axis < rank; ++axis) {
      demand(sizes[axis] >= 1 && sizes[axis] <= std::uint64_t{1} << 32, "a size is 1 to 2^32");
      demand(box[axis] >= 1 && box[axis] <= 256, "a box's side is 1 to 256");
      demand(steps[axis] >= 1 && steps[axis] <= 8, "an element stride is 1 to 8");
      if (axis == 0) continue;
      const cuuint64_t stride = strides[axis - 1];
      demand(stride % 16 == 0 && stride < std::uint64_t{1} << 40, "a stride is a multiple of 16 below 2^40");
      demand(axis > 1 || stride >= sizes[0] * bytes, "rows do not overlap");
      if (axis > 1 || !has_windows) span += (sizes[axis] - 1) * stride;
    }
    demand_memory(address, span, "the tensor lies within one allocation");
    *map = {};
  });
}

}  // extern "C"

}  // namespace matmill::fake
