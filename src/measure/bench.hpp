// Verifies and times the contenders of one case after another.
#pragma once

#include <functional>
#include <optional>

#include "measure/timing/roofline.hpp"
#include "measure/timing/timer.hpp"
#include "measure/verify/product_workload.hpp"
#include "measure/verify/trial.hpp"
#include "report/report.hpp"
#include "tuning/table.hpp"

namespace matmill::measure {

/// Needs a DeviceScope.
class Bench {
 public:
  using RowSink = std::function<void(const report::ResultRow&)>;

  /// Throws ErrorCode::unavailable if a sustained method cannot read the card's power. With `tuning`, each case
  /// also runs what that table picks.
  Bench(Device device, CandidateFilter filter, const Method& method, const tuning::Table* tuning = nullptr);

  /// Passes on each row as it is finished. A case that cannot run is a row too. Throws DeviceFault.
  void run(const Case& spec, const RowSink& emit);

  /// The same for a workload and contenders of the caller's own. `weight_copies` is the workload's.
  void run(const Case& spec, Workload& workload, std::vector<Contender> contenders, int weight_copies,
           const RowSink& emit);

  [[nodiscard]] std::map<std::string, double> roofline_rates() const { return roofline_.rates(); }
  /// The first case that did not fit in memory, and why; empty if all did.
  [[nodiscard]] const std::string& shortage() const { return shortage_; }

 private:
  struct Entry;

  [[nodiscard]] report::ResultRow row_for(const Case& spec) const;
  std::vector<Contender> select(const Case& spec, const Workload& workload, const RowSink& emit) const;
  /// cuBLASLt on the same shapes, timed at most once in a run. It has no time if that failed.
  report::ResultRow row_in_16_bits(const Case& spec);
  void note_shortage(const Case& spec, const Error& error);
  void admit(const Case& spec, Workload& workload, const Buffer& workspace, int weight_copies, Entry& entry);
  void time(const Case& spec, std::vector<Entry>& heat, int weight_copies);

  Stream stream_;
  CandidateFilter filter_;
  Method method_;
  const tuning::Table* tuning_;
  Roofline roofline_;
  std::optional<PowerMeter> meter_;
  std::optional<KeptWeights> weights_;  ///< the last product's
  std::optional<KeptWeights> baseline_weights_;
  std::map<std::string, report::ResultRow> baselines_;  ///< by their cases' summaries
  std::string shortage_;
};

}  // namespace matmill::measure
