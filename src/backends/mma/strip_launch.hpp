// From a product to one launch of the strip kernel.
#pragma once

#include <string>

#include "backends/mma/strip_config.hpp"
#include "runtime/gpu.hpp"

namespace matmill::mma {

/// The rule of the kernel that a product's operands or epilogue break, or an empty string.
std::string strip_refusal(const Problem& problem);

/// Of a dense product.
StripSizes sizes_of(const Problem& problem, const GpuInfo& gpu);

class StripLaunch {
 public:
  StripLaunch(const StripSizes& sizes, const StripConfig& config);

  [[nodiscard]] const StripConfig& config() const { return config_; }
  [[nodiscard]] const KernelSpec& kernel() const { return kernel_.spec(); }
  [[nodiscard]] const LaunchShape& shape() const { return shape_; }

  /// All but the routing. Rows of x and of the output may be pairs.
  [[nodiscard]] kernels::StripParams params(const Problem& problem) const;

  void launch(Device device, const kernels::StripParams& params, void* stream) const {
    kernel_.get(device).launch(shape_, params, stream);
  }

 private:
  StripSizes sizes_;
  StripConfig config_;
  LazyKernel kernel_;
  LaunchShape shape_;
};

}  // namespace matmill::mma
