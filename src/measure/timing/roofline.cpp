#include "measure/timing/roofline.hpp"

#include <algorithm>

#include "core/text.hpp"
#include "kernels/measure/read.cuh"
#include "measure/cases/cost.hpp"
#include "measure/timing/timer.hpp"
#include "measure/verify/steps.hpp"
#include "measure/verify/trial.hpp"

namespace matmill::measure {
namespace {

using kernels::ReadMemory;

constexpr int64_t kMostReadBytes = int64_t{4} << 30;

Method brief_method(double rest_ms) {
  Method method;
  method.windows = 3;
  method.window_ms = 1;
  method.rest_ms = rest_ms;
  return method;
}

/// The slope between a long read and a short one, which leaves out the fixed cost of a launch.
double measure_bytes_per_us(const Stream& stream) {
  const Device device = stream.device();
  const int64_t blocks = std::min(kMostReadBytes, free_memory(device) / 2) / ReadMemory::kBlockBytes;
  const Buffer buffer(device, blocks * ReadMemory::kBlockBytes);
  fill_bytes(device, buffer.data(), 0, buffer.size(), stream.handle());
  const ReadMemory::Params params{static_cast<const uint8_t*>(buffer.data()), static_cast<uint32_t*>(buffer.data())};
  const Kernel kernel = Kernel::load(device, read_kernel());
  const auto read = [&](int64_t count) {
    return [&, count] {
      kernel.launch({{static_cast<unsigned>(count), 1, 1}, ReadMemory::kThreads}, params, stream.handle());
    };
  };
  const int64_t fewer = blocks / 4;
  const std::vector<Timing> timings = time_in_turns(stream, {read(blocks), read(fewer)}, 1, brief_method(0));
  const auto bytes = [](int64_t count) { return static_cast<double>(count * ReadMemory::kBlockBytes); };
  const double more_us = timings[0].us.median - timings[1].us.median;
  return std::max(more_us > 0 ? bytes(blocks - fewer) / more_us : 0, bytes(blocks) / timings[0].us.median);
}

/// 0 if cuBLASLt gives no right result; the run's own rows then set the peak.
double measure_flops_per_us(const Stream& stream, Format format) {
  const bool is_slow = format == Format::fp32 || format == Format::tf32;
  const Case spec = is_slow ? dense_case(format, 4096, 4096, 4096) : dense_case(format, 4096, 8192, 8192);
  if (!fits(spec, 1, stream.device())) return 0;
  Memory memory(stream.device());
  const std::unique_ptr<Workload> workload = make_workload(spec, memory);
  const Lineup lineup = workload->lineup(Backend::cublaslt, Breadth::default_only);
  if (lineup.contenders.empty()) return 0;
  workload->prepare();
  const Contender& contender = lineup.contenders.front();
  const Buffer workspace(stream.device(), contender.workspace_bytes);
  const Rotation call = [&] { contender.call(0, context_of(stream, workspace)); };
  if (!run_and_verify(stream, *workload, workspace, call).ok()) return 0;
  return flops(spec) / time_in_turns(stream, {call}, 1, brief_method(Method{}.rest_ms)).front().us.median;
}

}  // namespace

Format arithmetic_of(Format format, int compute_capability) {
  if (format == Format::fp32 || format == Format::tf32) return format;
  if (multiplies_in_fp8(format) && compute_capability >= 89) return Format::fp8_tensor;
  return (format == Format::nvfp4 || format == Format::mxfp8) && compute_capability >= 100 ? format : Format::bf16;
}

double& Roofline::flops_per_us(const Case& spec) {
  const Format format = arithmetic_of(spec.format, gpu_info(stream_.device()).compute_capability);
  if (!flops_per_us_.contains(format)) flops_per_us_[format] = measure_flops_per_us(stream_, format);
  return flops_per_us_[format];
}

double Roofline::floor_us(const Case& spec) {
  if (spec.task == Task::chain) {
    double sum = 0;
    for (const Case& link : links_of(spec)) sum += floor_us(link);
    return sum;
  }
  if (bytes_per_us_ == 0) bytes_per_us_ = measure_bytes_per_us(stream_);
  const double peak = spec.task == Task::quantize ? 0 : flops_per_us(spec);
  return std::max(traffic_bytes(spec) / bytes_per_us_, peak == 0 ? 0 : flops(spec) / peak);
}

void Roofline::observe(const Case& spec, double us) {
  if (spec.task == Task::quantize) return;
  double& peak = flops_per_us(spec);
  peak = std::max(peak, flops(spec) / us);
}

std::map<std::string, double> Roofline::rates() const {
  std::map<std::string, double> rates;
  if (bytes_per_us_ > 0) rates["read_gbps"] = bytes_per_us_ / 1e3;
  for (const auto& [format, peak] : flops_per_us_) {
    rates[text("{}_tflops", format == Format::fp8_tensor ? "fp8" : name(format))] = peak / 1e6;
  }
  return rates;
}

}  // namespace matmill::measure
