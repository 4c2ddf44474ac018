#include "matmill/matmill.hpp"

#include <algorithm>
#include <set>
#include <vector>

#include "core/problem.hpp"
#include "core/text.hpp"
#include "dispatch/dispatch.hpp"
#include "quantize/any_device.hpp"
#include "runtime/gpu.hpp"
#include "tuning/session.hpp"

namespace matmill {
namespace {

using tuning::Purpose;

template <class P>
std::shared_ptr<const Choice<P>> pick(const P& problem, Purpose purpose = Purpose::question) {
  return tuning::may_be_in_use.load(std::memory_order_relaxed) ? tuning::choose(problem, purpose) : choose(problem);
}

template <class P>
Explanation explain_choice(const P& problem) {
  const auto choice = pick(problem);
  return {choice->candidate->backend(), choice->candidate->config(), choice->reason};
}

void drop_token(MoeProblem& problem) { problem.out.rows = --problem.x.rows; }

void drop_token(Problem& problem) {
  if (problem.groups.divides_k) {
    problem.w.cols = --problem.x.cols;
  } else {
    problem.out.rows = --problem.x.rows;
  }
}

template <class P>
void warm_fewer_rows(P problem) {
  std::set<KernelSpec> specs;
  do {
    const std::vector<KernelSpec> kernels = pick(problem)->candidate->kernels();
    specs.insert(kernels.begin(), kernels.end());
    drop_token(problem);
  } while (token_count(problem) > 0 && !problem.device.is_cpu());
  precompile(problem.device, std::vector(specs.begin(), specs.end()));
}

}  // namespace

std::size_t workspace_bytes(const Problem& problem) { return caller_workspace_bytes(*pick(problem)->candidate); }
std::size_t workspace_bytes(const MoeProblem& problem) { return caller_workspace_bytes(*pick(problem)->candidate); }
std::size_t workspace_bytes(const MoePassProblem& problem) { return caller_workspace_bytes(*pick(problem)->candidate); }

void matmul(const Problem& problem, const Context& context) {
  run(*pick(problem, Purpose::call)->candidate, problem, context);
  const GroupIndex owners = group_index(problem);
  if (!problem.groups.zero_unowned_rows || owners.kind == IndexKind::none || is_empty(problem.out)) return;
  const DeviceScope scope(problem.device);
  quantizing::clear_unowned_rows(problem.device, problem.out, owners, context.stream);
}

void moe(const MoeProblem& problem, const Context& context) {
  run(*pick(problem, Purpose::call)->candidate, problem, context);
}

void moe_pass(const MoePassProblem& problem, const Context& context) {
  run(*pick(problem, Purpose::call)->candidate, problem, context);
}

void warm(const Problem& problem) { warm_fewer_rows(problem); }
void warm(const MoeProblem& problem) { warm_fewer_rows(problem); }
void warm(const MoePassProblem& problem) { precompile(problem.device, pick(problem)->candidate->kernels()); }

Explanation explain(const Problem& problem) { return explain_choice(problem); }
Explanation explain(const MoeProblem& problem) { return explain_choice(problem); }
Explanation explain(const MoePassProblem& problem) { return explain_choice(problem); }

struct Workspace::Blocks {
  Device device;
  std::vector<Buffer> buffers;  ///< the last is the largest
};

Workspace::Workspace(Device device) : blocks_(std::make_unique<Blocks>(Blocks{device, {}})) {}
Workspace::Workspace(Workspace&&) noexcept = default;
Workspace& Workspace::operator=(Workspace&&) noexcept = default;
Workspace::~Workspace() = default;

Context Workspace::context(std::size_t bytes, void* stream) {
  require(blocks_ != nullptr, "this Workspace was moved from; use the one that it was moved to");
  std::vector<Buffer>& buffers = blocks_->buffers;
  const std::size_t held = buffers.empty() ? 0 : buffers.back().size();
  try {
    // Doubling keeps the outgrown blocks together smaller than the last.
    if (bytes > held) buffers.emplace_back(blocks_->device, std::max(bytes, 2 * held));
  } catch (const Error& error) {
    if (error.code() != ErrorCode::out_of_memory || bytes >= 2 * held) throw;
    buffers.emplace_back(blocks_->device, bytes);
  }
  if (buffers.empty()) return {stream, nullptr, 0};
  return {stream, buffers.back().data(), buffers.back().size()};
}

}  // namespace matmill
