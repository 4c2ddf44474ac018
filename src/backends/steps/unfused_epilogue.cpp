#include "backends/steps/unfused_epilogue.hpp"

#include <memory>
#include <utility>

#include "backends/steps/plain_kernel.hpp"
#include "core/arena.hpp"
#include "core/problem.hpp"
#include "kernels/finish_sums.cuh"
#include "quantize/cpu/for_each.hpp"
#include "runtime/gpu.hpp"

namespace matmill::unfused_epilogue {
namespace {

using kernels::FinishStep;
using kernels::FinishSums;

const PlainKernel<FinishSums>& kernel() {
  static const PlainKernel<FinishSums> instance("kernels/finish_sums.cuh", "FinishSums");
  return instance;
}

/// The sums have rows of whole 16-byte vectors, which every back end writes best.
Problem bare_product(Problem problem, void* sums) {
  problem.out = describe({.type = DType::f32}, problem.out.batches, problem.out.rows, round_up(problem.w.rows, 4));
  problem.out.cols = problem.w.rows;
  problem.out.values.data = sums;
  problem.epilogue = {};
  return problem;
}

void finish_on_cpu(const FinishStep& step) {
  quantizing::cpu::for_each_row({step.out.batches, step.out.rows, step.out.cols}, [&](int64_t batch, int64_t row) {
    if (!step.has_row(batch, row, 0, 1)) return;
    for (int64_t col = 0; col < step.out.cols; col += kFp8GroupCols) {
      step.finish_group<1>(batch, row, col, 0, std::identity{});
    }
  });
}

class UnfusedEpilogue final : public Candidate {
 public:
  UnfusedEpilogue(std::shared_ptr<const Candidate> product, std::size_t sums_bytes)
      : product_(std::move(product)), sums_bytes_(sums_bytes) {}

  [[nodiscard]] Backend backend() const override { return product_->backend(); }
  [[nodiscard]] std::string config() const override { return text("{}; unfused epilogue", product_->config()); }

  [[nodiscard]] std::size_t workspace_bytes() const override {
    return backend() == Backend::cpu ? 0 : sums_bytes_ + product_->workspace_bytes();
  }

  [[nodiscard]] std::vector<KernelSpec> kernels() const override {
    std::vector<KernelSpec> specs = product_->kernels();
    if (backend() != Backend::cpu) specs.push_back(kernel().spec());
    return specs;
  }

  void launch(const Problem& problem, const Context& context) const override {
    const bool on_cpu = problem.device.is_cpu();
    const Buffer own_memory = on_cpu ? Buffer(problem.device, sums_bytes_) : Buffer();
    auto* const memory = static_cast<std::byte*>(on_cpu ? own_memory.data() : context.workspace);
    const Problem bare = bare_product(problem, memory);
    product_->launch(bare, {context.stream, memory + sums_bytes_, product_->workspace_bytes()});
    const FinishStep step = {bare.out.values,
                             problem.out,
                             {problem.epilogue.activation, problem.epilogue.swiglu},
                             problem.epilogue.accumulate,
                             group_index(problem)};
    if (on_cpu) return finish_on_cpu(step);
    kernel().launch(problem.device, FinishSums::blocks(step), step, context.stream);
  }

 private:
  std::shared_ptr<const Candidate> product_;
  std::size_t sums_bytes_;
};

}  // namespace

Offer offer(const Problem& problem, const std::function<Offer(const Problem&)>& offer_product) {
  const Problem bare = bare_product(problem, nullptr);
  const std::size_t sums_bytes = storage_bytes(bare.out);
  Offer offered = offer_product(bare);
  for (auto& candidate : offered.candidates) candidate = std::make_shared<UnfusedEpilogue>(candidate, sums_bytes);
  return offered;
}

std::vector<KernelSpec> default_kernels() { return {kernel().spec()}; }

}  // namespace matmill::unfused_epilogue
