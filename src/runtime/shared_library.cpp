#include "runtime/shared_library.hpp"

#include <dlfcn.h>
#include <glob.h>
#include <link.h>

#include <algorithm>
#include <array>
#include <climits>
#include <cstdlib>

#include "core/file.hpp"
#include "core/text.hpp"
#include "core/text_file.hpp"
#include "runtime/driver.hpp"

namespace matmill {
namespace {

constexpr int kOpenFlags = RTLD_NOW | RTLD_LOCAL;
/// From site-packages/matmill/lib, wheels are two folders up.
constexpr int kWheelSearchDepth = 3;

std::string parent_of(const std::string& path) { return path.substr(0, path.rfind('/')); }

void add_matches(std::vector<std::string>& folders, const std::string& pattern) {
  glob_t matches = {};
  if (glob(pattern.c_str(), 0, nullptr, &matches) == 0) {
    folders.insert(folders.end(), matches.gl_pathv, matches.gl_pathv + matches.gl_pathc);
  }
  globfree(&matches);
}

std::vector<std::string> package_folders() {
  std::vector<std::string> folders = {own_folder()};
  while (folders.size() < kWheelSearchDepth) folders.push_back(parent_of(folders.back()));
  for (const char* variable : {"VIRTUAL_ENV", "CONDA_PREFIX"}) {
    const std::string prefix = environment(variable);
    if (!prefix.empty()) add_matches(folders, prefix + "/lib/python3*/site-packages");
  }
  return folders;
}

/// PyTorch loads its own copies, which then serve matmill in Python. The command must measure and compile with the
/// same ones, or its tuning entries and cached kernels would never apply there.
bool pytorch_has_cuda_12() {
  for (const std::string& packages : package_folders()) {
    const std::optional<std::string> facts = read_whole_file(packages + "/torch/version.py");
    if (!facts) continue;
    return std::ranges::any_of(lines_of(*facts), [](std::string_view line) {
      return line.starts_with("cuda") && line.find("= '12.") != std::string_view::npos;
    });
  }
  return false;
}

/// Each ends in a slash, but for the last, "", which leaves the search to the system's loader.
std::vector<std::string> search_folders(const LibrarySearch& search) {
  std::vector<std::string> folders;
  if (!search.wheel_folder.empty()) {
    for (const std::string& packages : package_folders()) {
      for (const std::string& soname : search.sonames) {
        folders.push_back(text("{}/nvidia/{}/lib/", packages, soname.ends_with(".13") ? "cu13" : search.wheel_folder));
      }
    }
    for (const std::string& toolkit : {environment("CUDA_HOME"), environment("CUDA_PATH"), environment("CONDA_PREFIX"),
                                       std::string("/usr/local/cuda")}) {
      if (!toolkit.empty()) folders.insert(folders.end(), {toolkit + "/lib64/", toolkit + "/lib/"});
    }
  }
  folders.emplace_back();
  return folders;
}

void* open_library(const LibrarySearch& search) {
  if (const std::string chosen = environment(search.variable); !chosen.empty()) {
    if (void* handle = dlopen(chosen.c_str(), kOpenFlags)) return handle;
    const std::string reason = dlerror();
    fail(ErrorCode::unavailable, "cannot load {} from {} ({}); set that to the library's file, or unset it",
         search.title, search.variable, reason);
  }
  for (const std::string& soname : search.sonames) {
    if (void* held = dlopen(soname.c_str(), kOpenFlags | RTLD_NOLOAD)) return held;
  }
  for (const std::string& folder : search_folders(search)) {
    for (const std::string& soname : search.sonames) {
      if (void* handle = dlopen((folder + soname).c_str(), kOpenFlags)) return handle;
    }
  }
  fail(ErrorCode::unavailable, "{} ({}) was not found; {}, or set {} to its path", search.title, search.sonames.front(),
       search.remedy, search.variable);
}

}  // namespace

LibrarySearch toolkit_library(const std::string& title, const std::string& stem, const char* variable,
                              const std::string& wheel) {
  const bool only_12 = driver_version() / 1000 == 12;
  std::vector<std::string> sonames = {stem + ".so.12"};
  if (!only_12) sonames.insert(pytorch_has_cuda_12() ? sonames.end() : sonames.begin(), stem + ".so.13");
  std::string wheel_folder = wheel;
  std::ranges::replace(wheel_folder, '-', '_');
  return {title, sonames, variable, wheel_folder,
          only_12 ? text("this driver needs CUDA 12's, so install the nvidia-{}-cu12 wheel or a CUDA 12 toolkit", wheel)
                  : text("install the nvidia-{} wheel or a CUDA toolkit", wheel)};
}

SharedLibrary::SharedLibrary(const LibrarySearch& search) : handle_(open_library(search)) {
  link_map* map = nullptr;
  if (dlinfo(handle_, RTLD_DI_LINKMAP, &map) == 0) path_ = map->l_name;
}

void* SharedLibrary::find(const char* symbol) const { return dlsym(handle_, symbol); }

void* SharedLibrary::find_required(const char* symbol) const {
  if (void* address = find(symbol)) return address;
  fail(ErrorCode::unavailable, "{} lacks {}; matmill needs CUDA 12 or later, so upgrade it", path_, symbol);
}

void SharedLibrary::preload_sibling(const std::string& soname) const {
  dlopen(text("{}/{}", parent_of(path_), soname).c_str(), kOpenFlags);
}

const std::string& own_folder() {
  static const std::string folder = [] {
    Dl_info info = {};
    link_map* map = nullptr;
    dladdr1(reinterpret_cast<void*>(&own_folder), &info, reinterpret_cast<void**>(&map), RTLD_DL_LINKMAP);
    const bool in_program = map == nullptr || *map->l_name == '\0';
    std::array<char, PATH_MAX> path{};
    return realpath(in_program ? "/proc/self/exe" : map->l_name, path.data()) != nullptr ? parent_of(path.data()) : "";
  }();
  return folder;
}

}  // namespace matmill
