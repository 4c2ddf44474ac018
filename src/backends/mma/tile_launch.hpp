// From a product to a launch of the tile kernel, and of the one that adds its splits.
#pragma once

#include <optional>
#include <string>

#include "backends/mma/tile_config.hpp"
#include "core/arena.hpp"
#include "kernels/mma/add_splits.cuh"

namespace matmill::mma {

/// The rule of the kernel that a product breaks, or an empty string.
std::string tile_refusal(const Problem& problem);

/// Whether the kernel can fetch any rows of this x into one tile.
bool can_gather(const Tensor& x);

/// `share` is the part of the output's rows that is expected to have an expert.
TileSizes tile_sizes_of(const Problem& problem, double share = 1);

class TileProduct final : public Candidate {
 public:
  TileProduct(const Problem& problem, const GpuInfo& gpu, const TileConfig& config);

  [[nodiscard]] Backend backend() const override { return Backend::mma; }
  [[nodiscard]] std::string config() const override { return config_.name(); }
  [[nodiscard]] std::size_t workspace_bytes() const override { return workspace_bytes_; }
  [[nodiscard]] std::vector<KernelSpec> kernels() const override { return kernels_; }
  void launch(const Problem& problem, const Context& context) const override { launch(problem, context, nullptr); }

  /// Row r of the output comes from row gather[r] of x.
  void launch(const Problem& problem, const Context& context, const int32_t* gather) const;

  struct Params {
    kernels::TileParams tiles;
    std::optional<kernels::AddSplits::Params> ending;
  };

  /// `x` has the values as the kernel reads them.
  [[nodiscard]] Params params(const Problem& problem, const Tensor& x, Arena& arena, const int32_t* gather) const;
  [[nodiscard]] const LaunchShape& shape() const { return shape_; }

 private:
  TileConfig config_;
  bool ends_apart_;
  uint32_t band_;
  LazyKernel kernel_;
  LaunchShape shape_;
  std::size_t workspace_bytes_ = 0;
  std::vector<KernelSpec> kernels_;
};

KernelSpec add_splits_kernel();

}  // namespace matmill::mma
