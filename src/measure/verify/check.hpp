// Correctness only: runs every contender of a case twice and judges both results.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "measure/verify/trial.hpp"

namespace matmill::measure {

struct Failure {
  std::string contender;
  std::string fault;
};

struct BackendTotals {
  int64_t runs = 0;
  int64_t failures = 0;
  int64_t refusals = 0;    ///< cases for which it had no candidate
  double worst_share = 0;  ///< of the bound, by any right element of a product or a layer
};

struct CaseOutcome {
  int64_t runs = 0;
  std::vector<Failure> failures;
  std::string skipped;  ///< why the case did not run
};

/// Needs a DeviceScope.
class Checker {
 public:
  /// Each graph is replayed `replays` times more, beside a busy second stream.
  Checker(Device device, CandidateFilter filter, int replays = 0)
      : stream_(device), filter_(std::move(filter)), replays_(replays) {}

  /// Throws DeviceFault. `announce` is given each contender's title before it runs.
  CaseOutcome run(const Case& spec, const std::function<void(const std::string&)>& announce = {});

  /// One direct call and one replayed from a graph, with different garbage in the workspace. Both must be right and
  /// have the same bits. `workload` is prepared.
  Verdict examine(Workload& workload, const Contender& contender);

  [[nodiscard]] const std::map<Backend, BackendTotals>& totals() const { return totals_; }

 private:
  void run(const Case& spec, Workload& workload, const Contender& contender, CaseOutcome& outcome);

  Stream stream_;
  CandidateFilter filter_;
  int replays_;
  Buffer workspace_;
  std::map<Backend, BackendTotals> totals_;
};

}  // namespace matmill::measure
