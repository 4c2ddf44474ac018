#include "measure/verify/trial.hpp"

#include <algorithm>
#include <set>

#include "core/text.hpp"
#include "dispatch/dispatch.hpp"
#include "measure/cases/cost.hpp"

namespace matmill::measure {
namespace {

void insert_all(const std::vector<KernelSpec>& more, std::set<KernelSpec>& specs) {
  specs.insert(more.begin(), more.end());
}

void add_kernels(Device device, const Case& spec, const CandidateFilter& filter, std::set<KernelSpec>& specs) {
  Memory memory(device, Memory::Kind::pretend);
  const std::unique_ptr<Workload> workload = make_workload(spec, memory);
  insert_all(workload->kernels(), specs);
  for (const Backend backend : backends_for(device)) {
    if (!filter.admits(backend)) continue;
    const Lineup lineup = filter.narrow(workload->lineup(backend, filter.breadth_for(spec)));
    for (const Contender& contender : lineup.contenders) insert_all(contender.kernels, specs);
  }
}

}  // namespace

void deferring_errors(const std::function<void()>& work) {
  try {
    work();
  } catch (const Error& error) {
    if (error.code() == ErrorCode::unavailable) throw;
  }
}

bool CandidateFilter::names(Backend backend) const { return std::ranges::count(backends, backend) > 0; }

Lineup CandidateFilter::narrow(Lineup lineup) const {
  std::erase_if(lineup.contenders,
                [&](const Contender& contender) { return contender.config.find(config) == std::string::npos; });
  return lineup;
}

bool fits(const Case& spec, int weight_copies, Device device) {
  constexpr double kNegligibleBytes = 16e6;  // asking the driver takes longer than such a case does
  const double bytes = memory_bytes(spec, weight_copies);
  return bytes < kNegligibleBytes || bytes <= static_cast<double>(free_memory(device));
}

std::string why_too_large(const Case& spec, int weight_copies, Device device) {
  constexpr double kGiB = 1 << 30;
  return text("needs about {:.3g} GiB with its float64 reference, but {:.3g} GiB is free; use a smaller shape",
              memory_bytes(spec, weight_copies) / kGiB, static_cast<double>(free_memory(device)) / kGiB);
}

std::unique_ptr<Workload> make_workload_keeping(const Case& spec, Memory& memory, int weight_copies,
                                                std::optional<KeptWeights>& kept,
                                                const std::function<void()>& while_free) {
  const Device device = memory.device();
  if (kept && !(kept->serve(spec, weight_copies) && fits(spec, weight_copies, device))) kept.reset();
  if (!kept && !fits(spec, weight_copies, device))
    throw Error(ErrorCode::out_of_memory, why_too_large(spec, weight_copies, device));
  if (while_free) while_free();
  if (spec.task != Task::product) return make_workload(spec, memory, weight_copies);
  if (!kept) kept.emplace(device, spec, weight_copies);
  return std::make_unique<ProductWorkload>(spec, memory, weight_copies, &kept->weights());
}

std::vector<KernelSpec> kernels_of_cases(Device device, const std::vector<Case>& cases, const CandidateFilter& filter) {
  std::set<KernelSpec> specs;
  insert_all(measuring_kernels(), specs);
  for (const Case& spec : cases) {
    if (memory_bytes(spec, 1) > static_cast<double>(gpu_info(device).memory_bytes)) continue;
    deferring_errors([&] { add_kernels(device, spec, filter, specs); });
  }
  return {specs.begin(), specs.end()};
}

void precompile_cases(Device device, const std::vector<Case>& cases, const CandidateFilter& filter) {
  if (device.is_cpu()) return;
  const std::vector<KernelSpec> specs = kernels_of_cases(device, cases, filter);
  deferring_errors([&] { precompile(device, specs); });
}

Context context_of(const Stream& stream, const Buffer& workspace) {
  return {stream.handle(), workspace.data(), workspace.size()};
}

Verdict run_and_verify(const Stream& stream, Workload& workload, const Buffer& workspace,
                       const std::function<void()>& enqueue, uint8_t garbage, int calls) {
  fill_bytes(stream.device(), workspace.data(), garbage, workspace.size());
  synchronize(stream.device());
  enqueue();
  synchronize(stream.device());
  return workload.verify_after(calls);
}

Verdict verify_rotation(const Stream& stream, Workload& workload, const Buffer& workspace, const Contender& contender,
                        int weight_copies, bool eager, std::function<void()>& verified) {
  const Context context = context_of(stream, workspace);
  Verdict verdict = run_and_verify(stream, workload, workspace, [&] { contender.call(0, context); });
  if (!verdict.ok()) return verdict;
  std::function<void()> rotation = [&contender, context, weight_copies] {
    for (int copy = 0; copy < weight_copies; ++copy) contender.call(copy, context);
  };
  if (!eager) rotation = stream.capture(rotation);
  verdict = run_and_verify(stream, workload, workspace, rotation, kernels::kPoisonByte, weight_copies);
  if (verdict.ok()) {
    verified = std::move(rotation);
  } else {
    verdict.fault = "in calls back to back: " + verdict.fault;
  }
  return verdict;
}

void stop_if_faulted(Device device, const Case& spec, const std::string& culprit, const Error& error) {
  try {
    synchronize(device);
  } catch (const Error&) {
    throw DeviceFault(text("the GPU faulted in {} {}, {}: {}", spec.suite, summary(spec), culprit, error.what()));
  }
}

std::string title_of(const Contender& contender) { return text("{} [{}]", name(contender.backend), contender.config); }

}  // namespace matmill::measure
