#include "measure/tune/tuner.hpp"

#include <algorithm>

#include "core/layer_pass.hpp"
#include "measure/cases/cost.hpp"
#include "measure/verify/pass_workload.hpp"
#include "tuning/choice.hpp"

namespace matmill::measure {
namespace {

/// Passes the case's problem, without memory, to `visit`.
template <class Visit>
auto with_problem(const Case& spec, Device device, const Visit& visit) {
  Memory memory(device, Memory::Kind::pretend);
  if (spec.pass) return visit(PassWorkload(spec, memory).pass());
  if (spec.task == Task::layer) return visit(LayerWorkload(spec, memory).problem());
  return visit(ProductWorkload(spec, memory).problem());
}

bool is_same(const Contender& one, const Contender& other) {
  return one.backend == other.backend && one.config == other.config;
}

}  // namespace

tuning::Signature signature_of(const Case& spec) {
  return with_problem(spec, Device::cpu(), [](const auto& problem) {
    validate(problem);
    return tuning::signature_of(problem);
  });
}

Contender tuned_choice(const Case& spec, Device device, const tuning::Table* table) {
  return with_problem(spec, device, [&](const auto& problem) {
    const auto offer_all = [&](Backend backend) { return offer(backend, problem, Breadth::all); };
    const auto untuned = *choose(problem);
    const auto candidate =
        (table == nullptr ? untuned : tuning::consult(*table, problem, untuned, offer_all)).candidate;
    Contender contender;
    contender.backend = candidate->backend();
    contender.config = candidate->config();
    contender.kernels = candidate->kernels();
    return contender;
  });
}

void add_tuned(const Case& spec, const Workload& workload, Device device, const tuning::Table& table,
               std::vector<Contender>& contenders) {
  const auto chosen = std::ranges::find_if(contenders, &Contender::chosen);
  if (spec.task == Task::quantize || spec.task == Task::chain || chosen == contenders.end()) return;
  const Contender pick = tuned_choice(spec, device, &table);
  chosen->tuned = is_same(*chosen, pick);
  if (chosen->tuned) return;
  Lineup lineup = workload.lineup(pick.backend, Breadth::all);
  const auto found = std::ranges::find(lineup.contenders, pick.config, &Contender::config);
  if (found == lineup.contenders.end()) return;
  found->tuned = true;
  found->chosen = found->is_default = false;
  contenders.insert(chosen + 1, *found);
}

class Tuner::RealTrack final : public Track {
 public:
  RealTrack(const Tuner& tuner, const Case& spec, Workload& workload, const std::vector<Contender>& contenders,
            int weight_copies, Tuned& outcome)
      : tuner_(tuner),
        device_(tuner.stream_.device()),
        spec_(spec),
        workload_(workload),
        contenders_(contenders),
        weight_copies_(weight_copies),
        outcome_(outcome),
        workspace_(device_, std::ranges::max_element(contenders, {}, &Contender::workspace_bytes)->workspace_bytes),
        rotations_(contenders.size()) {}

  [[nodiscard]] std::size_t size() const override { return contenders_.size(); }
  [[nodiscard]] double seconds_left() const override { return tuner_.seconds_left_(); }

  void compile(const Runners& runners) override {
    std::vector<KernelSpec> specs;
    for (const std::size_t runner : runners) std::ranges::copy(contenders_[runner].kernels, std::back_inserter(specs));
    deferring_errors([&] { precompile(device_, specs); });
  }

  bool admit(std::size_t runner) override {
    return passes(runner, [&](const Contender& contender) {
      return verify_rotation(tuner_.stream_, workload_, workspace_, contender, weight_copies_, tuner_.method_.eager,
                             rotations_[runner]);
    });
  }

  bool confirm(std::size_t runner) override {
    return passes(runner,
                  [&](const Contender& contender) { return Checker(device_, {}).examine(workload_, contender); });
  }

  std::vector<Timing> time(const Runners& runners, const Method& method) override {
    const bool is_final = &method == &tuner_.method_;
    const PowerMeter* meter = is_final && tuner_.meter_ ? &*tuner_.meter_ : nullptr;
    std::vector<Timing> timings;
    // At the power limit each runs alone, since one's heat would slow the next.
    const std::size_t together = method.sustained ? 1 : runners.size();
    for (std::size_t first = 0; first < runners.size(); first += together) {
      std::vector<Rotation> rotations;
      for (std::size_t i = first; i < first + together; ++i) rotations.push_back(rotations_[runners[i]]);
      std::ranges::move(time_in_turns(tuner_.stream_, rotations, weight_copies_, method, meter),
                        std::back_inserter(timings));
    }
    workload_.verify();  // poisons the output for the next test
    return timings;
  }

 private:
  bool passes(std::size_t runner, const std::function<Verdict(const Contender&)>& test) {
    const Contender& contender = contenders_[runner];
    std::string fault;
    try {
      fault = test(contender).fault;
    } catch (const Error& error) {
      stop_if_faulted(device_, spec_, title_of(contender), error);
      // A candidate that found no memory has not lost, so the problem must get no entry.
      if (error.code() == ErrorCode::unavailable || error.code() == ErrorCode::out_of_memory) throw;
      workload_.verify();  // poisons whatever it wrote
      fault = error.what();
      if (error.code() == ErrorCode::unsupported) {
        if (runner == 0) outcome_.skipped = fault;
        return false;
      }
    }
    if (!fault.empty()) outcome_.failures.push_back({title_of(contender), fault});
    return fault.empty();
  }

  const Tuner& tuner_;
  Device device_;
  const Case& spec_;
  Workload& workload_;
  const std::vector<Contender>& contenders_;
  int weight_copies_;
  Tuned& outcome_;
  Buffer workspace_;
  std::vector<Rotation> rotations_;
};

Tuner::Tuner(Device device, CandidateFilter filter, const Method& method, std::function<double()> seconds_left)
    : stream_(device), filter_(std::move(filter)), method_(method), seconds_left_(std::move(seconds_left)) {
  try {
    if (!device.is_cpu()) meter_.emplace(device);
  } catch (const Error&) {
    if (method.sustained) throw;  // otherwise only the watts are missing
  }
}

/// The default, then each back end's own default, then the others. The slow generic kernel runs only if it is named.
std::vector<Contender> Tuner::contenders_of(const Case& spec, const Workload& workload) const {
  std::vector<Contender> contenders;
  for (const Backend backend : backends_for(stream_.device())) {
    if (spec.options.backend != Backend::automatic && spec.options.backend != backend) continue;
    if (backend == Backend::generic && !filter_.names(backend)) continue;
    for (Contender& contender : workload.lineup(backend, Breadth::all).contenders) {
      const bool wanted = filter_.admits(backend) && contender.config.find(filter_.config) != std::string::npos;
      // A file names a candidate by its config, and the library takes the first that has it.
      const bool repeats = std::ranges::any_of(contenders, [&](const Contender& c) { return is_same(c, contender); });
      if (contender.chosen || (wanted && !repeats)) contenders.push_back(std::move(contender));
    }
  }
  std::ranges::stable_sort(contenders, {}, [](const Contender& c) { return c.chosen ? 0 : c.is_default ? 1 : 2; });
  return contenders;
}

Tuned Tuner::run(const Case& spec, Workload& workload, const std::vector<Contender>& contenders, int weight_copies) {
  Tuned outcome;
  outcome.offered = contenders.size();
  workload.prepare();
  RealTrack track(*this, spec, workload, contenders, weight_copies, outcome);
  const std::optional<RaceResult> result = race(track, method_);
  if (!result) return outcome;
  const Contender& winner = contenders[result->winner];
  outcome.entry = {.problem = signature_of(spec),
                   .origin = tuning::origin_of(stream_.device(), winner.backend),
                   .backend = winner.backend,
                   .config = winner.config,
                   .beats_default = result->winner != 0,
                   .default_us = result->before.us.median,
                   .tuned_us = result->after.us.median,
                   .partial = result->tried < contenders.size()};
  outcome.power = result->after.power;
  outcome.tried = result->tried;
  return outcome;
}

Tuned Tuner::run(const Case& spec) {
  const Device device = stream_.device();
  const int copies = device.is_cpu() ? 1 : weight_copies(spec);
  Tuned outcome;
  try {
    Memory memory(device);
    const std::unique_ptr<Workload> workload = make_workload_keeping(spec, memory, copies, weights_);
    const std::vector<Contender> contenders = contenders_of(spec, *workload);
    if (!contenders.empty() && contenders.front().chosen) return run(spec, *workload, contenders, copies);
    outcome.skipped = "no back end but the slow generic one takes it";
  } catch (const Error& error) {
    stop_if_faulted(device, spec, "tuning it", error);
    if (error.code() == ErrorCode::unavailable) throw;
    if (error.code() == ErrorCode::internal) {
      outcome.failures.push_back({"preparing or timing it", error.what()});
    } else {
      outcome.skipped = error.what();
    }
  }
  return outcome;
}

}  // namespace matmill::measure
