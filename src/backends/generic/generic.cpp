#include "backends/generic/generic.hpp"

#include <algorithm>

#include "backends/steps/plain_kernel.hpp"
#include "core/problem.hpp"
#include "kernels/generic_matmul.cuh"

namespace matmill::generic {
namespace {

using kernels::GenericMatmul;
using kernels::GenericOverRanges;

/// Several waves on any card. Each block of a grouped problem walks the whole index, so more would only repeat that.
constexpr int64_t kMostBlocks = 2048;

const PlainKernel<GenericMatmul>& kernel() {
  static const PlainKernel<GenericMatmul> instance("kernels/generic_matmul.cuh", "GenericMatmul");
  return instance;
}

const PlainKernel<GenericOverRanges>& ranges_kernel() {
  static const PlainKernel<GenericOverRanges> instance("kernels/generic_matmul.cuh", "GenericOverRanges");
  return instance;
}

class GenericCandidate final : public Candidate {
 public:
  explicit GenericCandidate(bool divides_k) : divides_k_(divides_k) {}

  [[nodiscard]] Backend backend() const override { return Backend::generic; }

  [[nodiscard]] std::string config() const override {
    return text("fma {}x{}", GenericMatmul::kTileRows, GenericMatmul::kTileCols);
  }

  [[nodiscard]] std::vector<KernelSpec> kernels() const override {
    return {divides_k_ ? ranges_kernel().spec() : kernel().spec()};
  }

  void launch(const Problem& problem, const Context& context) const override {
    const GenericMatmul::Params params = {problem.x, problem.w, problem.out, problem.bias, group_index(problem)};
    const int64_t blocks = std::min(GenericMatmul::most_tiles(params), kMostBlocks);
    if (divides_k_) return ranges_kernel().launch(problem.device, blocks, {params, k_ranges(problem)}, context.stream);
    kernel().launch(problem.device, blocks, params, context.stream);
  }

 private:
  bool divides_k_;
};

}  // namespace

Offer offer(const Problem& problem) {
  if (has_epilogue(problem)) return {{}, "it fuses no epilogue"};
  return {{std::make_shared<GenericCandidate>(problem.groups.divides_k)}, {}};
}

std::vector<KernelSpec> default_kernels() { return {kernel().spec(), ranges_kernel().spec()}; }

}  // namespace matmill::generic
