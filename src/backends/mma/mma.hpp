// Our kernels on plain loads and mma.sync, for few tokens on any card.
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

/// Pure functions of their arguments: nothing is compiled or loaded before a candidate's first launch. The kernels
/// quantize x themselves.
Offer offer(const Problem& problem, const GpuInfo& gpu, Breadth breadth);
MoeOffer offer(const MoeProblem& problem, const GpuInfo& gpu, Breadth breadth);

/// Whether the tokens are so few that these kernels are expected to be faster than any other back end's.
bool leads(const Problem& problem, const GpuInfo& gpu);
bool leads(const MoeProblem& problem, const GpuInfo& gpu);

std::vector<KernelSpec> default_kernels();

}  // namespace matmill::mma
