// From a problem to the candidate that runs it. The API, `bench` and `check` all come through here.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "backends/candidate.hpp"
#include "matmill/training.hpp"
#include "runtime/gpu.hpp"

namespace matmill {

/// The back ends that exist for this kind of device.
std::span<const Backend> backends_for(Device device);

/// The card as back ends see it: with no more SMs than the options allow. Empty for the CPU.
GpuInfo usable_gpu(Device device, const Options& options);

/// A back end's candidates for a valid problem. A missing library is a refusal, not an exception.
Offer offer(Backend backend, const Problem& problem, Breadth breadth);
MoeOffer offer(Backend backend, const MoeProblem& problem, Breadth breadth);

using PassOffer = BasicOffer<MoePassProblem>;
/// The automatic choice may mix back ends. It comes first in the offer of the one that runs its first product.
PassOffer offer(Backend backend, const MoePassProblem& problem, Breadth breadth);

template <class P>
struct Choice {
  std::shared_ptr<const BasicCandidate<P>> candidate;
  std::string reason;
};

/// Validates, and returns what the API runs: some back end's default, among its kernels that a card has run.
/// Throws ErrorCode::unsupported if nothing can. Choices are remembered, so a repeated call formats no text and asks no
/// back end.
std::shared_ptr<const Choice<Problem>> choose(const Problem& problem);
std::shared_ptr<const Choice<MoeProblem>> choose(const MoeProblem& problem);
std::shared_ptr<const Choice<MoePassProblem>> choose(const MoePassProblem& problem);

/// The workspace to ask of a caller, with room to align it.
template <class P>
std::size_t caller_workspace_bytes(const BasicCandidate<P>& candidate);

/// Checks pointers and workspace, enters the device, and launches unless the output is empty.
template <class P>
void run(const BasicCandidate<P>& candidate, const P& problem, const Context& context);

/// Every kernel that a default choice can load on such a card, for the common types.
std::vector<KernelSpec> default_kernels(int compute_capability);

}  // namespace matmill
