// Finds and loads NVIDIA's libraries at run time, so that the same binary starts on a machine without them.
#pragma once

#include <string>
#include <vector>

namespace matmill {

struct LibrarySearch {
  std::string title;                 ///< "cuBLASLt"
  std::vector<std::string> sonames;  ///< best first
  const char* variable = "";         ///< an environment variable that may hold the file's path
  std::string wheel_folder;          ///< under nvidia/ in CUDA 12's wheels, e.g. "cublas"; "" for a driver library
  std::string remedy;                ///< "install the nvidia-cublas wheel or a CUDA toolkit"
};

/// For "NVRTC", "libnvrtc" and NVIDIA's wheel "cuda-nvrtc", in the versions that the installed driver can serve.
LibrarySearch toolkit_library(const std::string& title, const std::string& stem, const char* variable,
                              const std::string& wheel);

/// A library that stays loaded for the life of the process.
class SharedLibrary {
 public:
  /// Takes the variable's copy, else one that the process holds, else one from NVIDIA's wheels, a toolkit or the
  /// system. Throws ErrorCode::unavailable.
  explicit SharedLibrary(const LibrarySearch& search);

  [[nodiscard]] const std::string& path() const { return path_; }

  /// Null if the library lacks the symbol.
  [[nodiscard]] void* find(const char* symbol) const;

  /// Throws ErrorCode::unavailable if the library lacks the symbol.
  template <class Function>
  void bind(Function*& function, const char* symbol) const {
    function = reinterpret_cast<Function*>(find_required(symbol));
  }

  /// Loads a library from the same folder, if it is there, so that this one finds it by name.
  void preload_sibling(const std::string& soname) const;

 private:
  [[nodiscard]] void* find_required(const char* symbol) const;

  void* handle_;
  std::string path_;
};

/// The folder of the shared library or program that holds this code.
const std::string& own_folder();

}  // namespace matmill
