// From the dispatcher's candidates to a workload's contenders.
#pragma once

#include <functional>
#include <utility>

#include "core/layer_pass.hpp"
#include "dispatch/dispatch.hpp"
#include "matmill/matmill.hpp"
#include "measure/verify/workload.hpp"

namespace matmill::measure {

inline void call_api(const Problem& problem, const Context& context) { matmul(problem, context); }
inline void call_api(const MoeProblem& problem, const Context& context) { moe(problem, context); }
inline void call_api(const MoePassProblem& problem, const Context& context) { moe_pass(problem, context); }

/// `problems` has one entry per weight copy, and outlives the result. None of the contenders is chosen.
template <class P>
Lineup lineup_of(const BasicOffer<P>& offered, const std::vector<P>& problems) {
  Lineup lineup{{}, offered.refusal};
  for (const auto& candidate : offered.candidates) {
    lineup.contenders.push_back(
        {candidate->backend(), candidate->config(), lineup.contenders.empty(), false,
         caller_workspace_bytes(*candidate), candidate->kernels(),
         [candidate, &problems](int copy, const Context& context) { run(*candidate, problems[copy], context); }});
  }
  return lineup;
}

/// The chosen contender goes through the public API, so that what is measured is what users run.
template <class P>
Lineup lineup_of(Backend backend, Breadth breadth, const std::vector<P>& problems) {
  validate(problems.front());
  Lineup lineup = lineup_of(offer(backend, problems.front(), breadth), problems);
  if (lineup.contenders.empty()) return lineup;
  const auto choice = choose(problems.front());
  if (choice->candidate->backend() != backend) return lineup;
  Contender& first = lineup.contenders.front();
  first.chosen = true;
  first.workspace_bytes = caller_workspace_bytes(*choice->candidate);
  first.call = [&problems](int copy, const Context& context) { call_api(problems[copy], context); };
  return lineup;
}

}  // namespace matmill::measure
