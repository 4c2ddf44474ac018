// The list of back ends, and what each offers.
#include <algorithm>
#include <array>

#include "backends/cpu/cpu.hpp"
#include "backends/cublaslt/cublaslt.hpp"
#include "backends/generic/generic.hpp"
#include "backends/hopper/hopper.hpp"
#include "backends/mma/mma.hpp"
#include "backends/steps/chunked_layer.hpp"
#include "backends/steps/layer_plan.hpp"
#include "backends/steps/quantized_input.hpp"
#include "backends/steps/staged_operands.hpp"
#include "backends/steps/unfused_epilogue.hpp"
#include "backends/steps/unfused_moe.hpp"
#include "core/problem.hpp"
#include "core/text.hpp"
#include "dispatch/dispatch.hpp"
#include "quantize/any_device.hpp"
#include "runtime/gpu.hpp"

namespace matmill {
namespace {

struct Registration {
  Backend backend;
  bool runs_on_cpu;
  /// Never sees quantize_x. If it refuses, it is asked again with its operands copied, then without the epilogue.
  Offer (*offer_product)(const Problem&, Breadth);
  /// Optional. Every back end with grouped products also serves the layer unfused.
  MoeOffer (*offer_fused_layer)(const MoeProblem&, Breadth) = nullptr;
  /// Optional: kernels that quantize x themselves. Every back end also serves quantize_x as a step of its own.
  Offer (*offer_quantizing_product)(const Problem&, Breadth) = nullptr;
  ScaleOrder x_scales = ScaleOrder::row_major;
};

template <class P>
BasicOffer<P> offer_mma(const P& problem, Breadth breadth) {
  return mma::offer(problem, gpu_info(problem.device), breadth);
}

/// In order of preference.
constexpr std::array kRegistry = {
    Registration{Backend::mma, false, offer_mma<Problem>, offer_mma<MoeProblem>, offer_mma<Problem>},
    Registration{
        Backend::hopper, false,
        [](const Problem& p, Breadth breadth) { return hopper::offer(p, usable_gpu(p.device, p.options), breadth); },
        [](const MoeProblem& p, Breadth breadth) { return hopper::offer(p, usable_gpu(p.device, p.options), breadth); },
        [](const Problem& p, Breadth breadth) {
          return hopper::offer_quantizing(p, usable_gpu(p.device, p.options), breadth);
        }},
    Registration{
        .backend = Backend::cublaslt,
        .runs_on_cpu = false,
        .offer_product = [](const Problem& p,
                            Breadth breadth) { return cublaslt::offer(p, usable_gpu(p.device, p.options), breadth); },
        .x_scales = ScaleOrder::column_major},
    Registration{Backend::generic, false, [](const Problem& p, Breadth) { return generic::offer(p); }},
    Registration{Backend::cpu, true, [](const Problem& p, Breadth breadth) { return cpu::offer(p, breadth); }},
};

std::vector<Backend> list_backends(bool cpu) {
  std::vector<Backend> backends;
  for (const Registration& entry : kRegistry) {
    if (entry.runs_on_cpu == cpu) backends.push_back(entry.backend);
  }
  return backends;
}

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

/// The `fused` candidates and, if there are none or all are wanted, those of `in_steps()`.
template <class P, class InSteps>
BasicOffer<P> fused_first(BasicOffer<P> fused, Breadth breadth, const InSteps& in_steps) {
  if (fused.candidates.empty()) return in_steps();
  if (breadth == Breadth::all) std::ranges::copy(in_steps().candidates, std::back_inserter(fused.candidates));
  return fused;
}

Offer ask_in_any_layout(const Registration& entry, const Problem& problem, Breadth breadth) {
  const auto offer_product = [&](const Problem& product) { return entry.offer_product(product, breadth); };
  Offer offered = offer_product(problem);
  if (!offered.candidates.empty() || entry.runs_on_cpu) return offered;
  Offer staged = staged_operands::offer(problem, offer_product);
  return staged.candidates.empty() ? offered : staged;
}

Offer ask_with_any_epilogue(const Registration& entry, const Problem& problem, Breadth breadth) {
  const auto offer_product = [&](const Problem& product) { return ask_in_any_layout(entry, product, breadth); };
  Offer offered = offer_product(problem);
  return offered.candidates.empty() && has_epilogue(problem) ? unfused_epilogue::offer(problem, offer_product)
                                                             : offered;
}

Offer ask(const Registration& entry, const Problem& problem, Breadth breadth) {
  const auto offer_product = [&](const Problem& product) { return ask_with_any_epilogue(entry, product, breadth); };
  if (!quantizes_x(problem)) return offer_product(problem);
  return fused_first(entry.offer_quantizing_product ? entry.offer_quantizing_product(problem, breadth) : Offer{},
                     breadth, [&] { return quantized_input::offer(problem, entry.x_scales, offer_product); });
}

MoeOffer ask(const Registration& entry, const MoeProblem& problem, Breadth breadth) {
  return chunked_layer::offer(problem, [&](const MoeProblem& chunk) {
    const MoeOffer fused = entry.offer_fused_layer ? entry.offer_fused_layer(chunk, breadth) : MoeOffer{};
    // Beside fused layers, the unfused one is only a baseline.
    const Breadth of_products = fused.candidates.empty() ? breadth : Breadth::default_only;
    const auto offer_product = [&](const Problem& product) { return ask(entry, product, of_products); };
    return fused_first(fused, breadth, [&] { return unfused_moe::offer(entry.backend, chunk, offer_product); });
  });
}

template <class P>
BasicOffer<P> offer_of(Backend backend, const P& problem, Breadth breadth) {
  const auto entry = std::ranges::find(kRegistry, backend, &Registration::backend);
  require(entry != kRegistry.end(), "back end {} does not exist; name hopper, mma, cublaslt, generic or cpu",
          static_cast<int>(backend));
  if (entry->runs_on_cpu != problem.device.is_cpu()) {
    return {{}, entry->runs_on_cpu ? "the tensors are on a GPU" : "the tensors are on the CPU"};
  }
  if (is_empty(problem.out)) return {{std::make_shared<NoWork<P>>(backend)}, {}};
  try {
    return ask(*entry, problem, breadth);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::unavailable) throw;
    return {{}, error.what()};
  }
}

}  // namespace

GpuInfo usable_gpu(Device device, const Options& options) {
  GpuInfo gpu = gpu_info(device);
  if (options.max_sms > 0) gpu.sm_count = std::min(gpu.sm_count, options.max_sms);
  return gpu;
}

std::span<const Backend> backends_for(Device device) {
  static const std::vector<Backend> on_cpu = list_backends(true);
  static const std::vector<Backend> on_gpu = list_backends(false);
  return device.is_cpu() ? on_cpu : on_gpu;
}

Offer offer(Backend backend, const Problem& problem, Breadth breadth) { return offer_of(backend, problem, breadth); }

MoeOffer offer(Backend backend, const MoeProblem& problem, Breadth breadth) {
  return offer_of(backend, problem, breadth);
}

std::vector<KernelSpec> default_kernels(int compute_capability) {
  std::vector<KernelSpec> specs = compute_capability == 90 ? hopper::default_kernels() : std::vector<KernelSpec>{};
  for (const auto& more : {mma::default_kernels(), cublaslt::default_kernels(), generic::default_kernels(),
                           unfused_epilogue::default_kernels(), staged_operands::default_kernels(),
                           LayerPlan::default_kernels(), quantizing::default_kernels()}) {
    specs.insert(specs.end(), more.begin(), more.end());
  }
  std::ranges::sort(specs);
  specs.erase(std::unique(specs.begin(), specs.end()), specs.end());
  return specs;
}

}  // namespace matmill
