#include "backends/generic/generic.hpp"

#include <algorithm>

#include "backends/steps/plain_kernel.hpp"
#include "core/problem.hpp"
#include "kernels/generic_matmul.cuh"

namespace matmill::generic {
namespace {

using kernels::GenericMatmul;

/// Several waves on any card. Each block of a grouped problem walks the whole index, so more would only repeat that.
constexpr int64_t kMostBlocks = 2048;

const PlainKernel<GenericMatmul>& kernel() {
  static const PlainKernel<GenericMatmul> instance("kernels/generic_matmul.cuh", "GenericMatmul");
  return instance;
}

class GenericCandidate final : public Candidate {
 public:
  [[nodiscard]] Backend backend() const override { return Backend::generic; }

  [[nodiscard]] std::string config() const override {
    return text("fma {}x{}", GenericMatmul::kTileRows, GenericMatmul::kTileCols);
  }

  [[nodiscard]] std::vector<KernelSpec> kernels() const override { return default_kernels(); }

  void launch(const Problem& problem, const Context& context) const override {
    const GenericMatmul::Params params = {problem.x, problem.w, problem.out, problem.bias, group_index(problem)};
    kernel().launch(problem.device, std::min(GenericMatmul::most_tiles(params), kMostBlocks), params, context.stream);
  }
};

}  // namespace

Offer offer(const Problem& problem) {
  if (has_epilogue(problem)) return {{}, "it fuses no epilogue"};
  return {{std::make_shared<GenericCandidate>()}, {}};
}

std::vector<KernelSpec> default_kernels() { return {kernel().spec()}; }

}  // namespace matmill::generic
