#include "measure/verify/steps.hpp"

#include "measure/verify/reference.hpp"

namespace matmill::measure {
namespace {

constexpr const char* kSteps = "kernels/measure/steps.cuh";
constexpr const char* kEpilogueSteps = "kernels/measure/epilogue_steps.cuh";
constexpr const char* kLayerSteps = "kernels/measure/layer_steps.cuh";
constexpr const char* kGradientSteps = "kernels/measure/gradient_steps.cuh";

template <class... Steps>
std::vector<KernelSpec> kernels_of() {
  return {kernel_of(Steps{})...};
}

}  // namespace

KernelSpec kernel_of(const kernels::Generate&) { return {kSteps, "ForEach<Generate>"}; }
KernelSpec kernel_of(const kernels::GenerateExact&) { return {kSteps, "ForEach<GenerateExact>"}; }
KernelSpec kernel_of(const kernels::PoisonRows&) { return {kSteps, "ForEach<PoisonRows>"}; }
KernelSpec kernel_of(const kernels::Compare&) { return {kSteps, "TallyEach<Compare>"}; }
KernelSpec kernel_of(const kernels::FindStrays&) { return {kSteps, "TallyEach<FindStrays>"}; }
KernelSpec kernel_of(const kernels::CompareQuantized&) { return {kSteps, "TallyEach<CompareQuantized>"}; }
KernelSpec kernel_of(const kernels::ReferenceEpilogue&) { return {kEpilogueSteps, "ForEach<ReferenceEpilogue>"}; }
KernelSpec kernel_of(const kernels::PlaceAddend&) { return {kEpilogueSteps, "ForEach<PlaceAddend>"}; }
KernelSpec kernel_of(const kernels::CompareGroupScales&) { return {kEpilogueSteps, "TallyEach<CompareGroupScales>"}; }
KernelSpec kernel_of(const kernels::ReferenceInput&) { return {kLayerSteps, "ForEach<ReferenceInput>"}; }
KernelSpec kernel_of(const kernels::ReferenceIntermediate&) { return {kLayerSteps, "ForEach<ReferenceIntermediate>"}; }
KernelSpec kernel_of(const kernels::WidenByRounding&) { return {kLayerSteps, "ForEach<WidenByRounding>"}; }
KernelSpec kernel_of(const kernels::ReferenceCombine&) { return {kLayerSteps, "ForEach<ReferenceCombine>"}; }
KernelSpec kernel_of(const kernels::ReferenceDerivatives&) { return {kGradientSteps, "ForEach<ReferenceDerivatives>"}; }
KernelSpec kernel_of(const kernels::AddAllowance&) { return {kGradientSteps, "ForEach<AddAllowance>"}; }
KernelSpec kernel_of(const kernels::ReferenceRouterGradient&) {
  return {kGradientSteps, "ForEach<ReferenceRouterGradient>"};
}

KernelSpec idle_kernel() { return {"kernels/measure/idle.cuh", "Idle"}; }

KernelSpec read_kernel() { return {"kernels/measure/read.cuh", "ReadMemory"}; }

std::vector<KernelSpec> measuring_kernels() {
  using namespace kernels;
  std::vector<KernelSpec> specs =
      kernels_of<Generate, GenerateExact, PoisonRows, Compare, FindStrays, CompareQuantized, ReferenceEpilogue,
                 PlaceAddend, CompareGroupScales, ReferenceInput, ReferenceIntermediate, WidenByRounding,
                 ReferenceCombine, ReferenceDerivatives, AddAllowance, ReferenceRouterGradient>();
  specs.insert(specs.begin(), {reference_kernel(), read_kernel(), idle_kernel()});
  return specs;
}

}  // namespace matmill::measure
