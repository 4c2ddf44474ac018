// A case with its memory: the inputs, the reference, and the calls that can compute it.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "backends/candidate.hpp"
#include "measure/cases/case.hpp"
#include "measure/verify/memory.hpp"
#include "measure/verify/output.hpp"

namespace matmill::measure {

/// A candidate bound to a workload, which it must not outlive.
struct Contender {
  Backend backend = Backend::automatic;
  std::string config;
  bool is_default = false;  ///< of its back end
  bool chosen = false;      ///< what the API runs
  std::size_t workspace_bytes = 0;
  std::vector<KernelSpec> kernels;
  std::function<void(int weight_copy, const Context&)> call;
  bool tuned = false;  ///< what the API runs with the tuning file
};

struct Lineup {
  std::vector<Contender> contenders;
  std::string refusal;  ///< why there are none
};

class Workload {
 public:
  Workload() = default;
  Workload(const Workload&) = delete;
  Workload& operator=(const Workload&) = delete;
  virtual ~Workload() = default;

  [[nodiscard]] virtual Lineup lineup(Backend backend, Breadth breadth) const = 0;
  /// What prepare() loads of the library's.
  [[nodiscard]] virtual std::vector<KernelSpec> kernels() const = 0;

  /// Fills the inputs, computes the reference and poisons the output. Needs real memory and a DeviceScope.
  virtual void prepare() = 0;
  /// Judges what the last call left, once it has ended, and poisons the output again.
  virtual Verdict verify() = 0;
  /// The same after several calls, which matters if they accumulate.
  virtual Verdict verify_after(int /*calls*/) { return verify(); }
};

/// Takes its operands from `memory` but does not fill them. Both arguments must outlive the result.
std::unique_ptr<Workload> make_workload(const Case& spec, Memory& memory, int weight_copies = 1);

}  // namespace matmill::measure
