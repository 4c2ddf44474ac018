#pragma once

#include <string>
#include <vector>

#include "backends/candidate.hpp"
#include "backends/hopper/operands.hpp"

namespace matmill::hopper {

/// What the candidates of the streaming, tiled and grouped kernels do alike: preparing the activations, and listing
/// what that needs.
class Product : public Candidate {
 public:
  [[nodiscard]] Backend backend() const final { return Backend::hopper; }
  [[nodiscard]] std::string config() const final { return config_; }
  [[nodiscard]] std::size_t workspace_bytes() const final { return arena_.used(); }
  [[nodiscard]] std::vector<KernelSpec> kernels() const final { return kernels_; }

 protected:
  Product(const Problem& problem, std::string config, const KernelSpec& kernel)
      : config_(std::move(config)),
        kernels_(Activations(problem, arena_, W4a8Tokens::interleaved).kernels()),
        kernel_(kernel) {
    kernels_.push_back(kernel);
  }

  /// Returns the values of x as the kernel reads them.
  static Tensor prepare_x(const Problem& problem, Arena& arena, void* stream) {
    const Activations x(problem, arena, W4a8Tokens::interleaved);
    x.prepare(stream);
    return x.tensor();
  }

  Arena arena_;  ///< measures the workspace
  std::string config_;
  std::vector<KernelSpec> kernels_;
  LazyKernel kernel_;
};

}  // namespace matmill::hopper
