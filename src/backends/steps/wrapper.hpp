// Candidates that run steps of their own around a back end's product.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "backends/candidate.hpp"
#include "core/arena.hpp"
#include "core/text.hpp"
#include "runtime/gpu.hpp"

namespace matmill {

/// Asks one back end about a product.
using OfferProduct = std::function<Offer(const Problem&)>;

inline void append(std::vector<KernelSpec>& specs, const std::vector<KernelSpec>& more) {
  specs.insert(specs.end(), more.begin(), more.end());
}

/// The memory of a call's steps: the start of its workspace or, on the CPU, which has none, an allocation.
class StepMemory {
 public:
  StepMemory(Device device, const Context& context, std::size_t bytes)
      : own_(device.is_cpu() ? Buffer(device, bytes) : Buffer()),
        arena_(device.is_cpu() ? own_.data() : context.workspace),
        stream_(context.stream) {}

  [[nodiscard]] Arena& arena() { return arena_; }

  /// For the products, once the steps have taken their share.
  [[nodiscard]] Context rest(std::size_t bytes) { return {stream_, arena_.take(bytes), bytes}; }

 private:
  Buffer own_;
  Arena arena_;
  void* stream_;
};

/// `lay_out(problem, arena)` gives the steps of one call: an object with the Problem `product`, which is what remains
/// for the back end, before(stream), after(stream) and kernels().
template <class LayOut>
class Wrapped final : public Candidate {
 public:
  Wrapped(std::shared_ptr<const Candidate> product, LayOut lay_out, std::string note, std::size_t steps_bytes,
          std::vector<KernelSpec> kernels)
      : product_(std::move(product)),
        lay_out_(std::move(lay_out)),
        note_(std::move(note)),
        steps_bytes_(steps_bytes),
        kernels_(std::move(kernels)) {
    append(kernels_, product_->kernels());
  }

  [[nodiscard]] Backend backend() const override { return product_->backend(); }
  [[nodiscard]] std::string config() const override { return text("{}; {}", product_->config(), note_); }
  [[nodiscard]] std::vector<KernelSpec> kernels() const override { return kernels_; }

  [[nodiscard]] std::size_t workspace_bytes() const override {
    return backend() == Backend::cpu ? 0 : steps_bytes_ + product_->workspace_bytes();
  }

  void launch(const Problem& problem, const Context& context) const override {
    StepMemory memory(problem.device, context, steps_bytes_);
    const auto steps = lay_out_(problem, memory.arena());
    steps.before(context.stream);
    product_->launch(steps.product, memory.rest(product_->workspace_bytes()));
    steps.after(context.stream);
  }

 private:
  std::shared_ptr<const Candidate> product_;
  LayOut lay_out_;
  std::string note_;
  std::size_t steps_bytes_;
  std::vector<KernelSpec> kernels_;
};

/// Asks the back end about the product that remains. Each of its candidates becomes one here, and `note` ends its
/// config.
template <class LayOut>
Offer wrap(const Problem& problem, const LayOut& lay_out, const std::string& note, const OfferProduct& offer_product) {
  Arena arena;
  const auto steps = lay_out(problem, arena);
  const std::vector<KernelSpec> kernels = problem.device.is_cpu() ? std::vector<KernelSpec>{} : steps.kernels();
  Offer offered = offer_product(steps.product);
  for (auto& candidate : offered.candidates) {
    candidate = std::make_shared<Wrapped<LayOut>>(candidate, lay_out, note, arena.used(), kernels);
  }
  return offered;
}

}  // namespace matmill
