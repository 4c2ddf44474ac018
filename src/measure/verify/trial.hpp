// What `bench` and `check` share: picking contenders, compiling them, and running one under watch.
#pragma once

#include <functional>
#include <stdexcept>
#include <string>
#include <vector>

#include "measure/verify/product_workload.hpp"
#include "measure/verify/stream.hpp"

namespace matmill::measure {

struct CandidateFilter {
  std::vector<Backend> backends;  ///< empty for all of the device's
  Breadth breadth = Breadth::default_only;
  std::string config;  ///< a substring

  [[nodiscard]] bool names(Backend backend) const;
  [[nodiscard]] bool admits(Backend backend) const { return backends.empty() || names(backend); }
  [[nodiscard]] Breadth breadth_for(const Case& spec) const {
    return spec.defaults_only ? Breadth::default_only : breadth;
  }
  /// Leaves out those whose config does not match.
  [[nodiscard]] Lineup narrow(Lineup lineup) const;
};

bool fits(const Case& spec, int weight_copies, Device device);
std::string why_too_large(const Case& spec, int weight_copies, Device device);

/// Like make_workload(), but a product takes the `kept` weights if they serve, and otherwise replaces them.
/// Throws ErrorCode::out_of_memory for a case that does not fit. Calls `while_free` before it takes new memory.
std::unique_ptr<Workload> make_workload_keeping(const Case& spec, Memory& memory, int weight_copies,
                                                std::optional<KeptWeights>& kept,
                                                const std::function<void()>& while_free = {});

/// An error that is not about the machine comes again in the case that it belongs to, and is reported there.
void deferring_errors(const std::function<void()>& work);

/// What the cases that the GPU can hold and their contenders will load, each once.
std::vector<KernelSpec> kernels_of_cases(Device device, const std::vector<Case>& cases, const CandidateFilter& filter);

/// Loads those kernels, compiling on all cores.
void precompile_cases(Device device, const std::vector<Case>& cases, const CandidateFilter& filter);

Context context_of(const Stream& stream, const Buffer& workspace);

/// Fills the workspace with `garbage`, runs the `calls` that `enqueue` puts in the stream, and judges the result.
Verdict run_and_verify(const Stream& stream, Workload& workload, const Buffer& workspace,
                       const std::function<void()>& enqueue, uint8_t garbage = kernels::kPoisonByte, int calls = 1);

/// Verifies a direct call on the first weight copy, then the very rotation over all copies that will be timed, which
/// is a graph unless `eager`. Sets `verified` to it if both are right.
Verdict verify_rotation(const Stream& stream, Workload& workload, const Buffer& workspace, const Contender& contender,
                        int weight_copies, bool eager, std::function<void()>& verified);

/// The device has faulted, and nothing more can run in this process.
class DeviceFault : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Call while handling `error`. Throws DeviceFault, naming the case and `culprit`, if the device no longer works.
void stop_if_faulted(Device device, const Case& spec, const std::string& culprit, const Error& error);

/// "hopper [its config]"
std::string title_of(const Contender& contender);

}  // namespace matmill::measure
