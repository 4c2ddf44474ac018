// A mixture-of-experts layer with few tokens, as two launches of the strip kernel. Nothing sorts, plans or quantizes
// apart from them.
#pragma once

#include <array>

#include "backends/candidate.hpp"
#include "backends/mma/strip_launch.hpp"

namespace matmill::mma {

struct LayerConfig {
  StripConfig gate_up;
  StripConfig
      down;  ///< by_expert reads an expert once for all its tokens, but leaves the weighted sum to a third launch
};

class StripLayer final : public MoeCandidate {
 public:
  StripLayer(const MoeProblem& layer, const GpuInfo& gpu, const LayerConfig& config);

  [[nodiscard]] Backend backend() const override { return Backend::mma; }
  [[nodiscard]] std::string config() const override;
  [[nodiscard]] std::size_t workspace_bytes() const override { return workspace_bytes_; }
  [[nodiscard]] std::vector<KernelSpec> kernels() const override { return kernels_; }
  void launch(const MoeProblem& layer, const Context& context) const override;

  [[nodiscard]] const std::array<StripLaunch, 2>& launches() const { return launches_; }
  [[nodiscard]] std::array<kernels::StripParams, 2> params(const MoeProblem& layer, void* workspace) const;

 private:
  LayerConfig config_;
  std::array<StripLaunch, 2> launches_;
  std::size_t workspace_bytes_ = 0;
  std::vector<KernelSpec> kernels_;
};

StripSizes gate_up_sizes(const MoeProblem& layer, const GpuInfo& gpu);
StripSizes down_sizes(const MoeProblem& layer, const GpuInfo& gpu, kernels::StripRole role);

MoeOffer offer_strip_layer(const MoeProblem& layer, const GpuInfo& gpu, Breadth breadth);

}  // namespace matmill::mma
