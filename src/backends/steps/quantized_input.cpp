#include "backends/steps/quantized_input.hpp"

#include "core/problem.hpp"

namespace matmill::quantized_input {
namespace {

struct Steps {
  QuantizeStep quantize;
  Problem product;

  /// Batches that share a weight can be multiplied as further rows only if their scales are row-major.
  Steps(const Problem& problem, Arena& arena, ScaleOrder order, bool interleaves = false)
      : quantize(problem.device, problem.x, problem.quantize_x, arena,
                 problem.x.batches > problem.w.batches ? ScaleOrder::row_major : order, group_index(problem)),
        product(problem) {
    if (interleaves && is_w4a8(format_of(problem))) quantize.interleave();
    product.x = quantize.result();
    product.quantize_x = {};
  }

  void before(void* stream) const { quantize.launch(stream); }
  void after(void* /*stream*/) const {}
  [[nodiscard]] std::vector<KernelSpec> kernels() const { return quantize.kernels(); }
};

}  // namespace

Offer offer(const Problem& problem, ScaleOrder order, bool interleaves, const OfferProduct& offer_product) {
  const auto lay_out = [=](const Problem& call, Arena& arena) { return Steps(call, arena, order, interleaves); };
  return wrap(problem, lay_out, "x quantized first", offer_product);
}

Problem product_of(const Problem& problem) {
  Arena arena;
  if (!quantizes_x(problem) || problem.groups.divides_k) return problem;
  return Steps(problem, arena, ScaleOrder::row_major).product;
}

}  // namespace matmill::quantized_input
