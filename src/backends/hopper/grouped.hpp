// Launching the grouped kernel, for grouped problems and for the products of a layer.
#pragma once

#include <string>
#include <vector>

#include "backends/hopper/product.hpp"
#include "kernels/hopper/grouped_params.cuh"
#include "runtime/gpu.hpp"

namespace matmill::hopper {

struct GroupedConfig {
  kernels::GroupedShape shape;
  int short_tiles_per_item = 1;
  int prefetch_stages = 0;
  bool evict_first = false;
  bool pairs_stages = false;
  int slice_tiles = 0;  ///< if it sums: the wide tiles along n that all experts finish together

  [[nodiscard]] std::string name() const;
};

KernelSpec grouped_kernel(const kernels::GroupedShape& shape);
KernelSpec plan_kernel();

/// The rule of the grouped kernel that `problem` breaks, or an empty string.
std::string grouped_refusal(const Problem& problem);

kernels::Plan take_plan(const Problem& problem, Arena& arena);

GroupedConfig default_grouped_config(const Problem& problem, const GpuInfo& gpu, bool gathers = false);

/// Of a product without narrow tiles.
std::int32_t tiles_along_n(const Problem& problem, const GroupedConfig& config);

/// `config` for a layer's second product that makes the weighted sum too.
GroupedConfig with_sum(GroupedConfig config, const Problem& problem, const GpuInfo& gpu);

/// `best` and, for Breadth::all, the configs that depart from it in one setting.
std::vector<GroupedConfig> grouped_variations(const GroupedConfig& best, Breadth breadth);

/// What a launch needs as one of a layer's two products, which share a plan.
struct LayerRole {
  int counter = 0;                       ///< 1 for the second
  const std::int32_t* gather = nullptr;  ///< row r of the output comes from row gather[r] of x
  std::int32_t awaited_tiles = 0;        ///< see GroupedParams
  kernels::CombineParams sum{};          ///< for a kernel that sums
};

class GroupedProduct final : public Product {
 public:
  GroupedProduct(const Problem& problem, const GpuInfo& gpu, const GroupedConfig& config);

  void launch(const Problem& problem, const Context& context) const override;

  /// Lists the work of `problem`, or of any product with the same groups, in a plan from take_plan().
  void write_plan(const Problem& problem, const kernels::Plan& plan, void* stream) const;

  /// `x` is the problem's, with no 4-bit codes.
  void launch(const Problem& problem, const Tensor& x, const kernels::Plan& plan, const LayerRole& role,
              void* stream) const;

 private:
  GroupedConfig grouped_;
  int sm_count_;
  LazyKernel plan_;
};

Offer offer_grouped(const Problem& problem, const GpuInfo& gpu, Breadth breadth);

}  // namespace matmill::hopper
