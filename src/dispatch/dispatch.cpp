#include "dispatch/dispatch.hpp"

#include <cstdint>

#include "backends/cublaslt/cublaslt.hpp"
#include "backends/hopper/hopper.hpp"
#include "backends/mma/mma.hpp"
#include "backends/steps/quantized_input.hpp"
#include "backends/steps/staged_operands.hpp"
#include "core/problem.hpp"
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

bool cublaslt_emulates(const Problem& problem) {
  const Format format = format_of(problem);
  const bool in_fp8 = format == Format::fp8_tensor || format == Format::fp8_row || format == Format::fp8_block;
  return in_fp8 && !cublaslt::has_fp8_arithmetic(problem);
}

bool expects_to_lose(Backend backend, const Problem& problem) {
  if (backend != Backend::hopper || problem.options.batch_invariant || is_empty(problem.out) || is_grouped(problem)) {
    return false;
  }
  const Problem product = quantized_input::product_of(problem);
  // cuBLASLt's kernels for matrices that are not aligned are several times slower than its others.
  return !staged_operands::has_awkward_matrix(product) &&
         !hopper::beats_cublaslt(product, usable_gpu(problem.device, problem.options)) && !cublaslt_emulates(product);
}

bool expects_to_lose(Backend /*backend*/, const MoeProblem& /*problem*/) { return false; }

template <class P>
std::vector<Backend> contenders(const P& problem) {
  std::vector<Backend> backends;
  for (const Backend backend : backends_for(problem.device)) {
    if (backend != Backend::mma || mma::leads(problem, gpu_info(problem.device))) backends.push_back(backend);
  }
  return backends;
}

template <class P>
Choice<P> decide(const P& problem) {
  validate(problem);
  if (!problem.device.is_cpu()) gpu_info(problem.device);  // a missing device is not a refusal
  const auto ask = [&](Backend backend) { return offer(backend, problem, Breadth::default_only); };
  const Backend requested = problem.options.backend;
  if (requested == Backend::automatic) {
    return prefer<P>(contenders(problem), ask, [&](Backend backend) { return expects_to_lose(backend, problem); });
  }
  const BasicOffer<P> offered = ask(requested);
  if (offered.candidates.empty()) {
    fail(ErrorCode::unsupported, "the {} back end cannot run this problem: {}; leave the choice of back end automatic",
         name(requested), offered.refusal);
  }
  return {offered.candidates.front(), text("{} was requested", name(requested))};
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

template <class P>
std::size_t caller_workspace_bytes(const BasicCandidate<P>& candidate) {
  return with_room_to_align(candidate.workspace_bytes());
}

template <class P>
void run(const BasicCandidate<P>& candidate, const P& problem, const Context& context) {
  if (is_empty(problem.out)) return;
  require_data(problem);
  const Context aligned = with_aligned_workspace(context, candidate.workspace_bytes(), "workspace_bytes()");
  const DeviceScope scope(problem.device);
  candidate.launch(problem, aligned);
}

template std::size_t caller_workspace_bytes(const Candidate&);
template std::size_t caller_workspace_bytes(const MoeCandidate&);
template void run(const Candidate&, const Problem&, const Context&);
template void run(const MoeCandidate&, const MoeProblem&, const Context&);

}  // namespace matmill
