#include <nvrtc.h>

#include <memory>

#include "core/text.hpp"
#include "runtime/compiler.hpp"
#include "runtime/shared_library.hpp"

namespace matmill {
namespace {

ErrorCode code_of(nvrtcResult result) {
  return result == NVRTC_ERROR_OUT_OF_MEMORY ? ErrorCode::out_of_memory : ErrorCode::internal;
}

struct Nvrtc {
  SharedLibrary library{toolkit_library("NVRTC", "libnvrtc", "MATMILL_NVRTC", "cuda-nvrtc")};
  NvrtcInfo info;

// NOLINTNEXTLINE(bugprone-macro-parentheses): a declarator
#define MATMILL_NVRTC_FUNCTION(member, symbol) decltype(&(symbol)) member = bound<decltype(symbol)>(#symbol)
  MATMILL_NVRTC_FUNCTION(version, nvrtcVersion);
  MATMILL_NVRTC_FUNCTION(error_string, nvrtcGetErrorString);
  MATMILL_NVRTC_FUNCTION(create, nvrtcCreateProgram);
  MATMILL_NVRTC_FUNCTION(destroy, nvrtcDestroyProgram);
  MATMILL_NVRTC_FUNCTION(compile, nvrtcCompileProgram);
  MATMILL_NVRTC_FUNCTION(log_size, nvrtcGetProgramLogSize);
  MATMILL_NVRTC_FUNCTION(log, nvrtcGetProgramLog);
  MATMILL_NVRTC_FUNCTION(cubin_size, nvrtcGetCUBINSize);
  MATMILL_NVRTC_FUNCTION(cubin, nvrtcGetCUBIN);
  MATMILL_NVRTC_FUNCTION(ptx_size, nvrtcGetPTXSize);
  MATMILL_NVRTC_FUNCTION(ptx, nvrtcGetPTX);
#undef MATMILL_NVRTC_FUNCTION

  Nvrtc() {
    check(version(&info.major, &info.minor));
    info.path = library.path();
    // NVRTC opens this by name, and neither wheels nor toolkits need be on the loader's path.
    library.preload_sibling(text("libnvrtc-builtins.so.{}.{}", info.major, info.minor));
  }

  template <class Function>
  Function* bound(const char* symbol) const {
    Function* function = nullptr;
    library.bind(function, symbol);
    return function;
  }

  void check(nvrtcResult result) const {
    if (result != NVRTC_SUCCESS) fail(code_of(result), "NVRTC failed: {}", error_string(result));
  }

  /// Since 12.9 NVRTC has a cache of its own, which drops ptxas's report.
  [[nodiscard]] bool has_own_cache() const { return info.major * 100 + info.minor >= 1209; }
};

const Nvrtc& nvrtc() {
  static const Nvrtc api;
  return api;
}

std::string log_of(nvrtcProgram program) {
  std::size_t size = 0;
  nvrtc().check(nvrtc().log_size(program, &size));
  std::string log(size, '\0');
  nvrtc().check(nvrtc().log(program, log.data()));
  log.erase(log.find_last_not_of('\0') + 1);
  return log;
}

}  // namespace

const NvrtcInfo& nvrtc_info() { return nvrtc().info; }

CompiledKernel compile(const CompilerInput& input) {
  const Nvrtc& api = nvrtc();
  std::vector<const char*> names;
  std::vector<const char*> texts;
  for (const EmbeddedHeader& header : input.headers) {
    names.push_back(header.name);
    texts.push_back(header.text);
  }
  std::vector<const char*> options;
  if (api.has_own_cache()) options.push_back("--no-cache");
  for (const std::string& option : input.options) options.push_back(option.c_str());

  nvrtcProgram program = nullptr;
  api.check(api.create(&program, input.source.c_str(), "matmill.cu", static_cast<int>(names.size()), texts.data(),
                       names.data()));
  const std::unique_ptr<nvrtcProgram, decltype(api.destroy)> owner(&program, api.destroy);
  const nvrtcResult result = api.compile(program, static_cast<int>(options.size()), options.data());

  CompiledKernel kernel;
  kernel.log = log_of(program);
  // The card is newer than this NVRTC, or its libnvrtc-builtins is missing.
  if (result == NVRTC_ERROR_INVALID_OPTION || result == NVRTC_ERROR_BUILTIN_OPERATION_FAILURE) {
    fail(ErrorCode::unavailable, "NVRTC {}.{} cannot compile for this card ({}); replace {}, or set MATMILL_NVRTC",
         api.info.major, api.info.minor, kernel.log.substr(0, kernel.log.find('\n')), api.info.path);
  }
  if (result != NVRTC_SUCCESS) {
    fail(code_of(result), "NVRTC {}.{} could not compile {} ({}): {}", api.info.major, api.info.minor, input.title,
         api.error_string(result), kernel.log);
  }
  std::size_t size = 0;
  api.check((input.stops_at_ptx ? api.ptx_size : api.cubin_size)(program, &size));
  kernel.cubin.resize(size);
  api.check((input.stops_at_ptx ? api.ptx : api.cubin)(program, kernel.cubin.data()));
  return kernel;
}

CompiledKernel compile_kernel(const KernelSpec& spec, int compute_capability) {
  return compile(compiler_input(spec, compute_capability));
}

}  // namespace matmill
