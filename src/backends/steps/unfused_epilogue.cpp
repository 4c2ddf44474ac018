#include "backends/steps/unfused_epilogue.hpp"

#include "backends/steps/plain_kernel.hpp"
#include "backends/steps/step_tensor.hpp"
#include "core/problem.hpp"
#include "quantize/cpu/for_each.hpp"

namespace matmill::unfused_epilogue {
namespace {

using kernels::FinishStep;
using kernels::FinishSums;

const PlainKernel<FinishSums>& kernel() {
  static const PlainKernel<FinishSums> instance("kernels/finish_sums.cuh", "FinishSums");
  return instance;
}

Problem bare_product(Problem problem, Arena& arena) {
  problem.out = arena.take(step_tensor({.type = DType::f32}, {problem.out.batches, problem.out.rows, problem.w.rows}));
  problem.epilogue = {};
  return problem;
}

void finish_on_cpu(const FinishStep& step) {
  quantizing::cpu::for_each_row({step.out.batches, step.out.rows, step.out.cols}, [&](int64_t batch, int64_t row) {
    if (!step.groups.has_row(batch, row, 0, 1)) return;
    for (int64_t col = 0; col < step.out.cols; col += kFp8GroupCols) {
      step.finish_group<1>(batch, row, col, 0, std::identity{});
    }
  });
}

}  // namespace

Steps::Steps(const Problem& problem, Arena& arena)
    : product(bare_product(problem, arena)),
      finish_{product.out.values,
              problem.out,
              {problem.epilogue.activation, problem.epilogue.swiglu},
              problem.epilogue.accumulate,
              group_index(problem)} {
  finish_.groups.rows = static_cast<int32_t>(problem.out.rows);  // a layer's product may gather them from x
}

void Steps::after(void* stream) const {
  if (product.device.is_cpu()) return finish_on_cpu(finish_);
  kernel().launch(product.device, FinishSums::blocks(finish_), finish_, stream);
}

std::vector<KernelSpec> Steps::kernels() { return {kernel().spec()}; }

Offer offer(const Problem& problem, const OfferProduct& offer_product) {
  const auto lay_out = [](const Problem& call, Arena& arena) { return Steps(call, arena); };
  return wrap(problem, lay_out, "unfused epilogue", offer_product);
}

std::vector<KernelSpec> default_kernels() { return Steps::kernels(); }

}  // namespace matmill::unfused_epilogue
