#include "dispatch/registry.hpp"

#include <algorithm>
#include <array>

#include "backends/cpu/cpu.hpp"
#include "backends/cublaslt/cublaslt.hpp"
#include "backends/generic/generic.hpp"
#include "backends/hopper/hopper.hpp"
#include "backends/hopper/ranged.hpp"
#include "backends/mma/mma.hpp"
#include "backends/operands.hpp"
#include "backends/steps/layer_plan.hpp"
#include "backends/steps/quantized_input.hpp"
#include "backends/steps/staged_operands.hpp"
#include "backends/steps/unfused_epilogue.hpp"
#include "backends/training/steps.hpp"
#include "core/parse.hpp"
#include "core/problem.hpp"
#include "dispatch/dispatch.hpp"
#include "quantize/any_device.hpp"

namespace matmill {
namespace {

bool holds_for_a_product(bool (*holds)(const Problem&, const GpuInfo&), const MoeProblem& layer, const GpuInfo& gpu) {
  Arena arena;
  const LayerPlan plan(layer, arena, Gatherer::step);
  return holds(plan.gate_up(), gpu) || holds(plan.down(), gpu);
}

bool cublaslt_emulates(const Problem& problem) {
  const Format format = format_of(problem);
  const bool in_fp8 = format == Format::fp8_tensor || format == Format::fp8_row || format == Format::fp8_block;
  return in_fp8 && !cublaslt::has_fp8_arithmetic(problem);
}

bool hopper_loses(const Problem& problem, const GpuInfo& gpu) {
  if (problem.options.batch_invariant || is_grouped(problem)) return false;
  const Problem product = quantized_input::product_of(problem);
  // cuBLASLt's kernels for matrices that are not aligned are several times slower than its others.
  return !staged_operands::has_awkward_matrix(product) && !hopper::beats_cublaslt(product, gpu) &&
         !cublaslt_emulates(product);
}

bool mma_loses(const Problem& problem, const GpuInfo& gpu) {
  const Problem product = quantized_input::product_of(problem);
  return !mma::beats_cublaslt(product, gpu) || cublaslt::leads_on_blackwell(product, gpu);
}

bool mma_loses(const MoeProblem& layer, const GpuInfo& gpu) {
  return holds_for_a_product(cublaslt::leads_on_blackwell, layer, gpu);
}

constexpr std::array kRegistry = {
    Registration{.backend = Backend::hopper,
                 .only_compute_capability = kHopper,
                 .products = {hopper::offer, hopper_loses},
                 .offer_quantizing = hopper::offer_quantizing,
                 .interleaves_x = true,
                 .layers = {hopper::offer, mma::leads},
                 .offer_gathering = hopper::offer_gathering,
                 .default_kernels = [](int) { return hopper::default_kernels(); }},
    Registration{.backend = Backend::mma,
                 .products = {mma::offer, mma_loses},
                 .offer_quantizing = mma::offer,
                 .layers = {mma::offer, mma_loses},
                 .default_kernels = mma::default_kernels},
    Registration{.backend = Backend::cublaslt,
                 .products = {cublaslt::offer},
                 .x_scales = ScaleOrder::column_major,
                 .default_kernels = cublaslt::default_kernels},
    Registration{.backend = Backend::generic,
                 .is_last_resort = true,
                 .products = {[](const Problem& p, const GpuInfo&, Breadth) { return generic::offer(p); }},
                 .default_kernels = [](int) { return generic::default_kernels(); }},
    Registration{
        .backend = Backend::cpu,
        .runs_on_cpu = true,
        .products = {[](const Problem& p, const GpuInfo&, Breadth breadth) { return cpu::offer(p, breadth); }}},
};

std::vector<Backend> list_backends(bool cpu) {
  std::vector<Backend> backends;
  for (const Registration& entry : kRegistry) {
    if (entry.runs_on_cpu == cpu) backends.push_back(entry.backend);
  }
  return backends;
}

}  // namespace

std::span<const Registration> registry() { return kRegistry; }

const Registration& registration_of(Backend backend) {
  const auto entry = std::ranges::find(kRegistry, backend, &Registration::backend);
  if (entry != kRegistry.end()) return *entry;
  fail(ErrorCode::invalid_argument, "back end {} does not exist; name one of {}", static_cast<int>(backend),
       join(names_of(Backend::hopper)));
}

std::span<const Backend> backends_for(Device device) {
  static const std::vector<Backend> on_cpu = list_backends(true);
  static const std::vector<Backend> on_gpu = list_backends(false);
  return device.is_cpu() ? on_cpu : on_gpu;
}

std::vector<KernelSpec> default_kernels(int compute_capability) {
  std::vector<KernelSpec> specs;
  for (const Registration& entry : kRegistry) {
    if (entry.runs_on(compute_capability)) append(specs, entry.default_kernels(compute_capability));
  }
  for (const auto& steps : {unfused_epilogue::default_kernels(), staged_operands::default_kernels(),
                            LayerPlan::default_kernels(), quantizing::default_kernels()}) {
    append(specs, steps);
  }
  if (compute_capability == kHopper) append(specs, training::default_kernels());  // other cards compile them once
  std::ranges::sort(specs);
  specs.erase(std::unique(specs.begin(), specs.end()), specs.end());
  return specs;
}

}  // namespace matmill
