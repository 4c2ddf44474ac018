#include "dispatch/dispatch.hpp"

#include "backends/training/composed_pass.hpp"
#include "core/layer_pass.hpp"
#include "core/text.hpp"
#include "core/workspace.hpp"
#include "dispatch/bounded_cache.hpp"
#include "dispatch/preference.hpp"
#include "dispatch/problem_key.hpp"
#include "runtime/gpu.hpp"

namespace matmill {
namespace {

/// A server meets a few shapes at each of some thousand token counts; an entry takes about 2 kB.
constexpr std::size_t kChoicesPerGeneration = 8192;

template <class P>
Choice<P> decide(const P& problem) {
  validate(problem);
  const GpuInfo gpu = usable_gpu(problem.device, problem.options);  // a missing device is not a refusal
  const Backend requested = problem.options.backend;
  if (requested == Backend::automatic) return prefer(registry(), problem, gpu);
  const BasicOffer<P> offered = offer(requested, problem, Breadth::default_only);
  if (offered.candidates.empty()) {
    fail(ErrorCode::unsupported, "the {} back end cannot run this problem: {}; leave the choice of back end automatic",
         name(requested), offered.refusal);
  }
  return {offered.candidates.front(), text("{} was requested", name(requested))};
}

/// Products that gather are as fast as a copy and a product once their tiles are full, and need no room for the copy.
bool gains_by_gathering(const MoePassProblem& problem) {
  constexpr int64_t kLeastRowsPerExpert = 256;
  return problem.options.backend == Backend::automatic && !problem.options.batch_invariant &&
         problem.x.rows * problem.top_k >= kLeastRowsPerExpert * problem.w_down.batches;
}

Choice<MoePassProblem> decide(const MoePassProblem& problem) {
  validate(problem);
  const auto chosen = [](const Problem& product) { return Offer{{choose(product)->candidate}, {}}; };
  for (const Registration& entry : registry()) {
    const PassOffer gathering = gains_by_gathering(problem) ? gathering_offer(entry, problem, chosen) : PassOffer{};
    if (!gathering.candidates.empty())
      return {gathering.candidates.front(), "its experts have many rows, so its products gather their tokens"};
  }
  return {training::offer_pass(problem, backends_for(problem.device).back(), chosen).candidates.front(),
          "each of its products runs as it would alone"};
}

template <class P>
std::shared_ptr<const Choice<P>> remembered_choice(const P& problem) {
  // Never destroyed: candidates hold objects of libraries that may be gone by then.
  static auto& cache = *new BoundedCache<Choice<P>>(kChoicesPerGeneration);
  return cache.get(ProblemKey(problem).bytes(), [&] { return std::make_shared<const Choice<P>>(decide(problem)); });
}

}  // namespace

std::shared_ptr<const Choice<Problem>> choose(const Problem& problem) { return remembered_choice(problem); }
std::shared_ptr<const Choice<MoeProblem>> choose(const MoeProblem& problem) { return remembered_choice(problem); }
std::shared_ptr<const Choice<MoePassProblem>> choose(const MoePassProblem& problem) {
  return remembered_choice(problem);
}

template <class P>
std::size_t caller_workspace_bytes(const BasicCandidate<P>& candidate) {
  return with_room_to_align(candidate.workspace_bytes());
}

template <class P>
void run(const BasicCandidate<P>& candidate, const P& problem, const Context& context) {
  if (has_no_work(problem)) return;
  require_data(problem);
  const Context aligned = with_aligned_workspace(context, candidate.workspace_bytes(), "workspace_bytes()");
  const DeviceScope scope(problem.device);
  candidate.launch(problem, aligned);
}

template std::size_t caller_workspace_bytes(const Candidate&);
template std::size_t caller_workspace_bytes(const MoeCandidate&);
template std::size_t caller_workspace_bytes(const BasicCandidate<MoePassProblem>&);
template void run(const Candidate&, const Problem&, const Context&);
template void run(const MoeCandidate&, const MoeProblem&, const Context&);
template void run(const BasicCandidate<MoePassProblem>&, const MoePassProblem&, const Context&);

}  // namespace matmill
