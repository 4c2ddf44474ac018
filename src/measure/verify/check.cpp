#include "measure/verify/check.hpp"

#include <algorithm>

#include "core/text.hpp"
#include "dispatch/dispatch.hpp"
#include "measure/verify/concurrency.hpp"

namespace matmill::measure {
namespace {

constexpr uint8_t kOtherGarbage = 0x5A;

}  // namespace

Verdict Checker::examine(Workload& workload, const Contender& contender) {
  // Exactly what it asked for, so that a memory checker sees an overrun.
  if (workspace_.size() != contender.workspace_bytes) workspace_ = Buffer(stream_.device(), contender.workspace_bytes);
  const auto call = [&] { contender.call(0, context_of(stream_, workspace_)); };
  const Verdict direct = run_and_verify(stream_, workload, workspace_, call);
  if (!direct.ok()) return direct;
  const std::function<void()> replay = stream_.capture(call);
  Verdict replayed = run_and_verify(stream_, workload, workspace_, replay, kOtherGarbage);
  if (!replayed.ok()) {
    replayed.fault = "in a second run, from a graph: " + replayed.fault;
  } else if (replayed.checksum != direct.checksum) {
    replayed.fault = "two runs gave different bits";
  } else if (replays_ > 0) {
    replayed.fault = examine_replays(stream_, workload, workspace_, replay, replays_, direct.checksum).fault;
  }
  return replayed;
}

void Checker::run(const Case& spec, Workload& workload, const Contender& contender, CaseOutcome& outcome) {
  Verdict verdict;
  try {
    verdict = examine(workload, contender);
    if (verdict.ok() && spec.concurrent) verdict = examine_concurrently(spec, stream_, workload, contender);
  } catch (const Error& error) {
    stop_if_faulted(stream_.device(), spec, title_of(contender), error);
    if (error.code() == ErrorCode::unavailable || error.code() == ErrorCode::out_of_memory) throw;
    verdict.fault = error.what();
    workload.verify();  // poisons whatever it wrote
  }
  BackendTotals& totals = totals_[contender.backend];
  ++totals.runs;
  ++outcome.runs;
  if (verdict.ok()) {
    // A quantizer's bound is half a step, which some element always uses up.
    if (spec.task != Task::quantize) totals.worst_share = std::max(totals.worst_share, verdict.worst_share);
  } else {
    ++totals.failures;
    outcome.failures.push_back({title_of(contender), verdict.fault});
  }
}

CaseOutcome Checker::run(const Case& spec, const std::function<void(const std::string&)>& announce) {
  const Device device = stream_.device();
  CaseOutcome outcome;
  try {
    if (!fits(spec, 1, device)) throw Error(ErrorCode::out_of_memory, why_too_large(spec, 1, device));
    Memory memory(device);
    const std::unique_ptr<Workload> workload = make_workload(spec, memory);
    std::vector<Contender> contenders;
    for (const Backend backend : backends_for(device)) {
      if (!filter_.admits(backend)) continue;
      Lineup lineup = workload->lineup(backend, filter_.breadth_for(spec));
      totals_[backend].refusals += lineup.contenders.empty() ? 1 : 0;
      std::ranges::move(filter_.narrow(std::move(lineup)).contenders, std::back_inserter(contenders));
    }
    if (!contenders.empty()) workload->prepare();
    for (const Contender& contender : contenders) {
      if (announce) announce(title_of(contender));
      run(spec, *workload, contender, outcome);
    }
  } catch (const Error& error) {
    stop_if_faulted(device, spec, "preparing it", error);
    if (error.code() == ErrorCode::unavailable) throw;
    if (error.code() == ErrorCode::out_of_memory) {
      outcome.skipped = error.what();
    } else {
      outcome.failures.push_back({"preparing the case", error.what()});
    }
  }
  return outcome;
}

}  // namespace matmill::measure
