// Compiling, caching and launching device code.
//
// A kernel is a struct in namespace matmill::kernels with
//   struct or alias Params;                       plain data, passed by value as a __grid_constant__
//   static constexpr int kThreads, kMinBlocks;    its launch bounds
//   static MATMILL_DEVICE void run(const Params&);
// Launches overlap the previous kernel's tail, so run() must call wait_for_previous_kernel() (kernels/simt.cuh) in
// every thread before it touches global memory, and no block may end without some thread having called it.
#pragma once

#include <array>
#include <atomic>
#include <compare>
#include <cstddef>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "matmill/problem.hpp"

namespace matmill {

struct KernelSpec {
  std::string header;  ///< as included, e.g. "kernels/quantize_fp8.cuh"
  std::string type;    ///< e.g. "QuantizeFp8<DType::bf16>"

  friend auto operator<=>(const KernelSpec&, const KernelSpec&) = default;
};

struct LaunchShape {
  std::array<unsigned, 3> grid = {1, 1, 1};
  unsigned threads = 0;
  unsigned shared_bytes = 0;  ///< dynamic; the kernel's limit is raised on loading
  unsigned cluster = 1;       ///< blocks along x
  bool overlaps = true;       ///< with the previous kernel's tail, on cards that can
};

/// A cheap handle to a loaded kernel, valid for the life of the process.
class Kernel {
 public:
  Kernel() = default;

  /// Takes the kernel from memory, else from disk, else compiles it. Thread-safe, and legal during graph capture.
  static Kernel load(Device device, const KernelSpec& spec);

  /// Of a thread.
  [[nodiscard]] int registers() const;

  /// Needs a DeviceScope. An empty grid does nothing.
  template <class Params>
  void launch(const LaunchShape& shape, const Params& params, void* stream) const {
    launch_with(shape, &params, stream);
  }

 private:
  friend class LazyKernel;
  struct Loaded;

  explicit Kernel(const Loaded* loaded) : loaded_(loaded) {}
  void launch_with(const LaunchShape& shape, const void* params, void* stream) const;

  const Loaded* loaded_ = nullptr;
};

/// A kernel that is loaded on its first use on each device. Thread-safe, and lock-free from then on.
class LazyKernel {
 public:
  explicit LazyKernel(KernelSpec spec) : spec_(std::move(spec)) {}
  LazyKernel(const LazyKernel& other) : spec_(other.spec_) {}
  LazyKernel& operator=(const LazyKernel&) = delete;

  [[nodiscard]] const KernelSpec& spec() const { return spec_; }
  [[nodiscard]] Kernel get(Device device) const;

 private:
  KernelSpec spec_;
  mutable std::array<std::atomic<const Kernel::Loaded*>, 16> loaded_ = {};  ///< further devices use Kernel::load
};

/// Loads `specs`, compiling on all cores.
void precompile(Device device, std::span<const KernelSpec> specs);

struct CompiledKernel {
  std::vector<char> cubin;
  std::string log;  ///< with ptxas's resource report
};

/// Runs NVRTC, bypassing every cache; needs no GPU. Compute capability 90 targets sm_90a.
CompiledKernel compile_kernel(const KernelSpec& spec, int compute_capability);

/// The translation unit that compile_kernel() builds.
std::string kernel_source(const KernelSpec& spec);

}  // namespace matmill
