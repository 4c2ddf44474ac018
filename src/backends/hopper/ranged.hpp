// Launching the ranged kernel, for experts with many tokens and for groups that divide k.
#pragma once

#include <string>
#include <vector>

#include "backends/hopper/product.hpp"
#include "kernels/hopper/ranged_params.cuh"
#include "runtime/gpu.hpp"

namespace matmill::hopper {

struct RangedConfig {
  kernels::RangedShape shape;
  int cluster = 2;
  int band = 16;

  [[nodiscard]] std::string name() const;
};

std::vector<KernelSpec> default_ranged_kernels();

/// The rule of the ranged kernel that `problem` breaks, or an empty string. A `gathered` operand has a row in memory
/// for each token, where the others have a slot.
std::string ranged_refusal(const Problem& problem, kernels::Gathered gathered = kernels::Gathered::neither);

/// Whether the experts have the rows to fill its tiles. Otherwise the grouped kernel's shorter ones waste less.
bool fills_ranged_tiles(const Problem& problem);

/// The default first.
std::vector<RangedConfig> ranged_configs(const Problem& problem, const GpuInfo& gpu, Breadth breadth,
                                         kernels::Gathered gathered = kernels::Gathered::neither);

class RangedProduct final : public Product {
 public:
  RangedProduct(const Problem& problem, const GpuInfo& gpu, const RangedConfig& config);

  void launch(const Problem& problem, const Context& context) const override;
  void launch(const Problem& problem, const std::int32_t* token_of_slot, void* stream) const;

 private:
  RangedConfig ranged_;
  LaunchShape launch_;
};

Offer offer_ranged(const Problem& problem, const GpuInfo& gpu, Breadth breadth);

}  // namespace matmill::hopper
