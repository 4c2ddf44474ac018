// The list of back ends, and all that the dispatcher knows of each.
#pragma once

#include <span>
#include <vector>

#include "backends/candidate.hpp"
#include "backends/steps/quantize_step.hpp"
#include "backends/training/composed_pass.hpp"
#include "runtime/gpu.hpp"

namespace matmill {

/// What a back end does for one kind of problem. Any member may be null.
template <class P>
struct Service {
  BasicOffer<P> (*offer)(const P&, const GpuInfo&, Breadth) = nullptr;
  /// To a back end later in the list, should one serve the problem. The output is not empty.
  bool (*expects_to_lose)(const P&, const GpuInfo&) = nullptr;
};

struct Registration {
  Backend backend;
  bool runs_on_cpu = false;
  int only_compute_capability = 0;  ///< 0 for every card
  /// So slow that it takes nothing from a back end that expects to lose.
  bool is_last_resort = false;
  /// offer() never sees quantize_x. After a refusal it is asked again with the operands copied, then without the
  /// epilogue.
  Service<Problem> products;
  /// Kernels that quantize x themselves. Every back end also serves quantize_x as a step of its own.
  Offer (*offer_quantizing)(const Problem&, const GpuInfo&, Breadth) = nullptr;
  ScaleOrder x_scales = ScaleOrder::row_major;
  bool interleaves_x = false;  ///< see QuantizeStep::interleave()
  /// offer() gives fused layers. Every back end with grouped products also serves the layer unfused.
  Service<MoeProblem> layers = {};
  /// Products of a training pass that gather their tokens.
  training::GatheringOffer (*offer_gathering)(const training::SlotProduct&, const GpuInfo&) = nullptr;
  std::vector<KernelSpec> (*default_kernels)(int compute_capability) = nullptr;

  [[nodiscard]] bool runs_on(int compute_capability) const {
    return !runs_on_cpu && (only_compute_capability == 0 || only_compute_capability == compute_capability);
  }
  [[nodiscard]] const Service<Problem>& service(const Problem& /*problem*/) const { return products; }
  [[nodiscard]] const Service<MoeProblem>& service(const MoeProblem& /*problem*/) const { return layers; }
};

/// In order of preference.
std::span<const Registration> registry();

const Registration& registration_of(Backend backend);

/// Like offer(), for a registration that need not be in the list.
template <class P>
BasicOffer<P> default_offer(const Registration& entry, const P& problem);

/// The passes in which `entry` runs the products that gather their tokens, and `others` gives the rest; perhaps none.
BasicOffer<MoePassProblem> gathering_offer(const Registration& entry, const MoePassProblem& problem,
                                           const OfferProduct& others);

}  // namespace matmill
