// A back end's candidates for a problem: its own, and those that steps around its products add.
#include <algorithm>

#include "backends/steps/chunked_layer.hpp"
#include "backends/steps/quantized_input.hpp"
#include "backends/steps/staged_operands.hpp"
#include "backends/steps/unfused_epilogue.hpp"
#include "backends/steps/unfused_moe.hpp"
#include "backends/training/cast_ranges.hpp"
#include "backends/training/composed_pass.hpp"
#include "core/problem.hpp"
#include "core/text.hpp"
#include "dispatch/dispatch.hpp"
#include "dispatch/registry.hpp"

namespace matmill {
namespace {

/// Every back end serves an empty output, so none has to know about them.
template <class P>
class NoWork final : public BasicCandidate<P> {
 public:
  explicit NoWork(Backend backend) : backend_(backend) {}
  [[nodiscard]] Backend backend() const override { return backend_; }
  [[nodiscard]] std::string config() const override { return "empty output"; }
  void launch(const P& /*problem*/, const Context& /*context*/) const override {}

 private:
  Backend backend_;
};

/// One back end, asked about one problem and those that it comes down to.
struct Inquiry {
  const Registration& entry;
  const GpuInfo& gpu;
  Breadth breadth;

  /// The `fused` candidates and, if there are none or all are wanted, those of `in_steps()`.
  template <class P, class InSteps>
  [[nodiscard]] BasicOffer<P> fused_first(BasicOffer<P> fused, const InSteps& in_steps) const {
    if (fused.candidates.empty()) return in_steps();
    if (breadth == Breadth::all) std::ranges::copy(in_steps().candidates, std::back_inserter(fused.candidates));
    return fused;
  }

  [[nodiscard]] Offer in_any_layout(const Problem& problem) const {
    const auto offer_product = [&](const Problem& product) { return entry.products.offer(product, gpu, breadth); };
    Offer offered = offer_product(problem);
    if (!offered.candidates.empty() || entry.runs_on_cpu) return offered;
    Offer staged = staged_operands::offer(problem, offer_product);
    return staged.candidates.empty() ? offered : staged;
  }

  [[nodiscard]] Offer with_any_epilogue(const Problem& problem) const {
    const auto offer_product = [&](const Problem& product) { return in_any_layout(product); };
    Offer offered = offer_product(problem);
    return offered.candidates.empty() && has_epilogue(problem) ? unfused_epilogue::offer(problem, offer_product)
                                                               : offered;
  }

  [[nodiscard]] Offer ask(const Problem& problem) const {
    const auto offer_product = [&](const Problem& product) { return with_any_epilogue(product); };
    if (!quantizes_x(problem)) return offer_product(problem);
    if (problem.groups.divides_k) return training::offer_cast_ranges(problem, offer_product);
    const Offer fused = entry.offer_quantizing ? entry.offer_quantizing(problem, gpu, breadth) : Offer{};
    return fused_first(
        fused, [&] { return quantized_input::offer(problem, entry.x_scales, entry.interleaves_x, offer_product); });
  }

  [[nodiscard]] MoeOffer ask(const MoeProblem& problem) const {
    return chunked_layer::offer(problem, [&](const MoeProblem& chunk) {
      const MoeOffer fused = entry.layers.offer ? entry.layers.offer(chunk, gpu, breadth) : MoeOffer{};
      Inquiry of_products = *this;
      // Beside fused layers, the unfused one is only a baseline.
      if (!fused.candidates.empty()) of_products.breadth = Breadth::default_only;
      const auto offer_product = [&](const Problem& product) { return of_products.ask(product); };
      return fused_first(fused, [&] { return unfused_moe::offer(entry.backend, chunk, offer_product); });
    });
  }
};

template <class P>
BasicOffer<P> offer_of(const Registration& entry, const P& problem, Breadth breadth) {
  if (entry.runs_on_cpu != problem.device.is_cpu()) {
    return {{}, entry.runs_on_cpu ? "the tensors are on a GPU" : "the tensors are on the CPU"};
  }
  if (is_empty(problem.out)) return {{std::make_shared<NoWork<P>>(entry.backend)}, {}};
  try {
    const GpuInfo gpu = usable_gpu(problem.device, problem.options);
    if (!entry.runs_on_cpu && !entry.runs_on(gpu.compute_capability)) {
      return {{},
              text("the kernels need compute capability {}, and this card has {}",
                   dotted(entry.only_compute_capability), dotted(gpu.compute_capability))};
    }
    return Inquiry{entry, gpu, breadth}.ask(problem);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::unavailable) throw;
    return {{}, error.what()};
  }
}

}  // namespace

GpuInfo usable_gpu(Device device, const Options& options) {
  if (device.is_cpu()) return {};
  GpuInfo gpu = gpu_info(device);
  if (options.max_sms > 0) gpu.sm_count = std::min(gpu.sm_count, options.max_sms);
  return gpu;
}

Offer offer(Backend backend, const Problem& problem, Breadth breadth) {
  return offer_of(registration_of(backend), problem, breadth);
}

MoeOffer offer(Backend backend, const MoeProblem& problem, Breadth breadth) {
  return offer_of(registration_of(backend), problem, breadth);
}

PassOffer gathering_offer(const Registration& entry, const MoePassProblem& problem, const OfferProduct& others) {
  const GpuInfo gpu = usable_gpu(problem.device, problem.options);
  if (entry.offer_gathering == nullptr || problem.device.is_cpu() || !entry.runs_on(gpu.compute_capability)) return {};
  return training::offer_gathering_pass(
      problem, others, [&](const training::SlotProduct& product) { return entry.offer_gathering(product, gpu); });
}

PassOffer offer(Backend backend, const MoePassProblem& problem, Breadth breadth) {
  const auto offer_product = [&](const Problem& product) { return offer(backend, product, breadth); };
  PassOffer own = training::offer_pass(problem, backend, offer_product);
  if (breadth == Breadth::all && !own.candidates.empty()) {
    std::ranges::copy(gathering_offer(registration_of(backend), problem, offer_product).candidates,
                      std::back_inserter(own.candidates));
  }
  if (problem.options.backend != Backend::automatic) return own;
  const auto chosen = choose(problem)->candidate;
  if (chosen->backend() != backend) return own;
  std::erase_if(own.candidates, [&](const auto& candidate) { return candidate->config() == chosen->config(); });
  own.candidates.insert(own.candidates.begin(), chosen);
  return own;
}

template <class P>
BasicOffer<P> default_offer(const Registration& entry, const P& problem) {
  return offer_of(entry, problem, Breadth::default_only);
}

template Offer default_offer(const Registration&, const Problem&);
template MoeOffer default_offer(const Registration&, const MoeProblem&);

}  // namespace matmill
