// An epilogue that a back end cannot fuse: its product goes to a float32 workspace, and one step finishes it.
#pragma once

#include <vector>

#include "backends/steps/wrapper.hpp"
#include "kernels/finish_sums.cuh"

namespace matmill::unfused_epilogue {

class Steps {
 public:
  Steps(const Problem& problem, Arena& arena);

  void before(void* /*stream*/) const {}
  void after(void* stream) const;
  [[nodiscard]] static std::vector<KernelSpec> kernels();

  Problem product;  ///< without the epilogue

 private:
  kernels::FinishStep finish_;
};

Offer offer(const Problem& problem, const OfferProduct& offer_product);

std::vector<KernelSpec> default_kernels();

}  // namespace matmill::unfused_epilogue
