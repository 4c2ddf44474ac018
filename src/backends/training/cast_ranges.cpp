#include "backends/training/cast_ranges.hpp"

#include "backends/training/steps.hpp"
#include "core/problem.hpp"

namespace matmill::training {
namespace {

struct Steps {
  Problem product;
  std::vector<Step> casts;

  Steps(const Problem& problem, Arena& arena) : product(problem) {
    const Tiling tiling(k_ranges(problem).groups, arena);
    casts.emplace_back(tiling.listing());
    for (Tensor* operand : {&product.x, &product.w}) {
      const Tensor source = transposed(*operand);
      *operand = tiling.take_columns(arena, source.cols);
      casts.emplace_back(kernels::CopyStep{{source.values, nullptr, nullptr},
                                           tiling.grid(source.cols, source.values.type),
                                           {{{}, {}, {operand->values, operand->scales}}}});
    }
    product.groups = tiling.padded_groups();
    product.quantize_x = {};
    product.options.constant_weights = false;
  }

  void before(void* stream) const {
    for (const Step& step : casts) launch(product.device, step, stream);
  }

  void after(void* /*stream*/) const {}

  [[nodiscard]] std::vector<KernelSpec> kernels() const {
    std::vector<KernelSpec> specs;
    for (const Step& step : casts) specs.push_back(kernel_of(step));
    return specs;
  }
};

}  // namespace

Offer offer_cast_ranges(const Problem& problem, const OfferProduct& offer_product) {
  const auto lay_out = [](const Problem& call, Arena& arena) { return Steps(call, arena); };
  return wrap(problem, lay_out, "x and w cast first", offer_product);
}

}  // namespace matmill::training
