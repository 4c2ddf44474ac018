// Our kernels on mma.sync, for any card from Ampere on: strips for few tokens, and tiles for the rest.
#pragma once

#include <vector>

#include "backends/candidate.hpp"
#include "backends/mma/strip_launch.hpp"

namespace matmill::mma {

class StripProduct final : public Candidate {
 public:
  StripProduct(const StripSizes& sizes, const StripConfig& config) : launch_(sizes, config) {}

  [[nodiscard]] Backend backend() const override { return Backend::mma; }
  [[nodiscard]] std::string config() const override { return launch_.config().name(); }
  [[nodiscard]] std::vector<KernelSpec> kernels() const override { return {launch_.kernel()}; }

  void launch(const Problem& problem, const Context& context) const override {
    launch_.launch(problem.device, launch_.params(problem), context.stream);
  }

 private:
  StripLaunch launch_;
};

/// Pure functions of their arguments: nothing is compiled or loaded before a candidate's first launch. Strips
/// quantize x themselves.
Offer offer(const Problem& problem, const GpuInfo& gpu, Breadth breadth);
MoeOffer offer(const MoeProblem& problem, const GpuInfo& gpu, Breadth breadth);

/// For a product whose x is already as it is multiplied.
bool beats_cublaslt(const Problem& product, const GpuInfo& gpu);

/// Whether the layer is this back end's. On Hopper it is only with so few tokens that strips are expected to be faster.
bool leads(const MoeProblem& layer, const GpuInfo& gpu);

std::vector<KernelSpec> default_kernels(int compute_capability);

}  // namespace matmill::mma
