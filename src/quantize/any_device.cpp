#include "quantize/any_device.hpp"

#include <cxxabi.h>

#include <cstdlib>
#include <memory>
#include <set>
#include <string>
#include <typeinfo>

#include "quantize/cpu/cpu.hpp"
#include "quantize/cpu/for_each.hpp"
#include "quantize/plans.hpp"

namespace matmill::quantizing {
namespace {

/// Naming a kernel by its host type makes sure that the GPU compiles the one that the plan means.
KernelSpec spec_of(const std::type_info& kernel) {
  const std::unique_ptr<char, decltype(&std::free)> demangled(
      abi::__cxa_demangle(kernel.name(), nullptr, nullptr, nullptr), &std::free);
  if (demangled == nullptr) fail(ErrorCode::internal, "cannot name the kernel {}", kernel.name());
  std::string type = demangled.get();
  for (const std::string_view scope : {"matmill::", "kernels::"}) {
    for (auto at = type.find(scope); at != std::string::npos; at = type.find(scope)) type.erase(at, scope.size());
  }
  return {"kernels/quantize/all.cuh", type};
}

struct GpuLaunch {
  Device device;
  void* stream;

  template <class K>
  void operator()(K /*kernel*/, int64_t blocks, const typename K::Params& params) const {
    static const LazyKernel kernel(spec_of(typeid(K)));
    kernel.get(device).launch({.grid = {static_cast<unsigned>(blocks), 1, 1}, .threads = K::kThreads}, params, stream);
  }
};

struct KernelList {
  std::vector<KernelSpec> specs;

  template <class K>
  void operator()(K /*kernel*/, int64_t /*blocks*/, const typename K::Params& /*params*/) {
    specs.push_back(spec_of(typeid(K)));
  }

  template <class... Jobs>
  void add_jobs() {
    (specs.push_back(spec_of(typeid(kernels::JobKernel<Jobs>))), ...);
  }
};

template <class Job>
void run_job(Device device, const Job& job, void* stream) {
  if (device.is_cpu()) return quantizing::cpu::for_each(job);
  GpuLaunch launch = {device, stream};
  launch_job(launch, job);
}

constexpr int kSide = 128;  ///< of a tensor that stands for all in a list of kernels

void add_default_kernels(KernelList& list, const Storage& storage) {
  Tensor quantized = describe(storage, 1, kSide, kSide);
  const Tensor dense = describe({}, 1, kSide, kSide);
  for (const Tensor& plain : {dense, transposed(dense)}) {
    for (const ScaleRule rule : {ScaleRule::automatic, ScaleRule::static_6}) {
      QuantizeOptions options;
      options.scale_rule = rule;
      QuantizePlan(list, plain, quantized, options, nullptr).run();
    }
    plan_dequantize(list, quantized, plain, true);
  }
  quantized.packed = traits(storage.encoding).packs;
  plan_dequantize(list, quantized, dense, true);
}

}  // namespace

float divisor_for(const QuantizeOptions& options) {
  return nvfp4_divisor(cpu::rule_for(Encoding::nvfp4, options.scale_rule),
                       options.rounding == Rounding::stochastic_unbiased);
}

Tensor describe_target(const Storage& storage, Extents extents, const QuantizeOptions& options) {
  Tensor target = describe(storage, extents.batches, extents.rows, extents.cols);
  if (has_tensor_scale(target.encoding)) target.tensor_divisor = divisor_for(options);
  return target;
}

std::size_t quantize_workspace_bytes(Device device, const Tensor& target, const QuantizeOptions& options) {
  if (device.is_cpu() || is_empty(target) || !has_batch_scale(target.encoding) || options.amax != nullptr) {
    return 0;
  }
  return static_cast<std::size_t>(target.batches * amax_parts(target)) * sizeof(float);
}

void quantize(Device device, const Tensor& source, const Tensor& target, const QuantizeOptions& options,
              const Context& context, const GroupIndex& owners) {
  if (device.is_cpu()) return quantizing::cpu::quantize(source, target, options, owners);
  GpuLaunch launch = {device, context.stream};
  QuantizePlan(launch, source, target, options, context.workspace, owners).run();
}

void quantize_both_ways(Device device, const Tensor& source, const Tensor& target, const Tensor& transposed_target,
                        const QuantizeOptions& options, const Context& context) {
  if (device.is_cpu()) return quantizing::cpu::quantize_both_ways(source, target, transposed_target, options);
  GpuLaunch launch = {device, context.stream};
  QuantizePlan(launch, source, target, options, context.workspace).run_both_ways(transposed_target);
}

bool can_interleave(const Tensor& source) {
  return is_half(source.values.type) && source.cols % kRun == 0 && has_dense_rows(source.values, source, kChunk / 2);
}

void interleave(Device device, const Tensor& source, const View& target, void* stream) {
  GpuLaunch launch = {device, stream};
  launch_job(launch, kernels::InterleaveRuns{source, target});
}

void clear_unowned_rows(Device device, const Tensor& out, const GroupIndex& owners, void* stream) {
  GpuLaunch launch = {device, stream};
  if (!device.is_cpu()) return plan_clear_unowned_rows(launch, out, owners);
  quantizing::cpu::for_each_row({out.batches, out.rows, out.cols}, [&](int64_t batch, int64_t row) {
    if (!owners.has_row(batch, row)) kernels::UnownedRows{out, owners}.clear(batch, row, 0, 0, 1);
  });
}

void dequantize(Device device, const Tensor& source, const Tensor& target, Scales scales, void* stream) {
  if (device.is_cpu()) return quantizing::cpu::dequantize(source, target, scales == Scales::all);
  GpuLaunch launch = {device, stream};
  plan_dequantize(launch, source, target, scales == Scales::all);
}

void relayout(Device device, const Tensor& source, const Tensor& target, void* stream) {
  plan_relayout([&](const auto& job) { run_job(device, job, stream); }, source, target);
}

void clear(Device device, const View& view, int64_t batches, int64_t rows, void* stream) {
  run_job(device, kernels::ClearView{view, {batches, rows, 1}}, stream);
}

std::size_t swizzled_scale_bytes(const Tensor& tensor) {
  return static_cast<std::size_t>(kernels::Swizzle{tensor, nullptr, true}.size().items());
}

void swizzle_scales(Device device, const Tensor& source, void* swizzled, void* stream) {
  run_job(device, kernels::Swizzle{source, static_cast<uint8_t*>(swizzled), true}, stream);
}

void unswizzle_scales(Device device, const void* swizzled, const Tensor& target, void* stream) {
  run_job(device, kernels::Swizzle{target, static_cast<uint8_t*>(const_cast<void*>(swizzled)), false}, stream);
}

std::vector<KernelSpec> quantize_kernels(const Tensor& source, const Tensor& target, const QuantizeOptions& options,
                                         const GroupIndex& owners) {
  KernelList list;
  if (!is_empty(target)) QuantizePlan(list, source, target, options, nullptr, owners).run();
  return list.specs;
}

std::vector<KernelSpec> dequantize_kernels(const Tensor& source, const Tensor& target, Scales scales) {
  KernelList list;
  if (!is_empty(target)) plan_dequantize(list, source, target, scales == Scales::all);
  return list.specs;
}

std::vector<KernelSpec> interleave_kernels() { return {spec_of(typeid(kernels::JobKernel<kernels::InterleaveRuns>))}; }

std::vector<KernelSpec> pack_kernels() {
  KernelList list;
  list.add_jobs<kernels::Pack, kernels::MoveFp8, kernels::CopyView>();
  return list.specs;
}

std::vector<KernelSpec> default_kernels() {
  KernelList list;
  for (const Encoding encoding : kEncodings) {
    if (encoding != Encoding::plain) add_default_kernels(list, {.encoding = encoding});
  }
  for (const Encoding encoding : {Encoding::fp8_tensor, Encoding::fp8_group, Encoding::fp8_block}) {
    const Tensor target = describe({.encoding = encoding}, 1, kSide, kSide);
    QuantizePlan(list, describe({}, 1, kSide, kSide), target, {}, nullptr).run_both_ways(target);
  }
  list(kernels::MeasureOwnedAmax<DenseChunk<DType::bf16>>{}, 1, {});
  list(kernels::ClearUnownedRows{}, 1, {});
  list(kernels::UpdateDelayedScale{}, 1, {});
  list.add_jobs<kernels::CopyView, kernels::ClearView, kernels::Pack, kernels::Unpack, kernels::MoveFp8,
                kernels::Swizzle>();
  const std::set<KernelSpec> distinct(list.specs.begin(), list.specs.end());
  return {distinct.begin(), distinct.end()};
}

}  // namespace matmill::quantizing
