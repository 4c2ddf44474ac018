// Races the real candidates of one case after another, and finds what a tuning file picks for a case.
#pragma once

#include <functional>

#include "measure/tune/race.hpp"
#include "measure/verify/check.hpp"
#include "measure/verify/product_workload.hpp"
#include "tuning/table.hpp"

namespace matmill::measure {

/// Of a product or a layer. Throws invalid_argument if the library would.
tuning::Signature signature_of(const Case& spec);

/// What the API would run for a product or a layer with this table, or with none. It has no call. Needs a DeviceScope.
Contender tuned_choice(const Case& spec, Device device, const tuning::Table* table);

/// Marks the chosen one of `contenders` as tuned, or adds the table's pick if that is another.
void add_tuned(const Case& spec, const Workload& workload, Device device, const tuning::Table& table,
               std::vector<Contender>& contenders);

struct Tuned {
  std::optional<tuning::Entry> entry;
  std::string skipped;  ///< why there is no entry, unless a failure says so
  std::optional<PowerSample> power;
  std::size_t tried = 0;
  std::size_t offered = 0;
  std::vector<Failure> failures;
};

/// Needs a DeviceScope.
class Tuner {
 public:
  /// `method` is the finals'. The filter narrows the challengers; the default always runs.
  Tuner(Device device, CandidateFilter filter, const Method& method, std::function<double()> seconds_left);

  /// Throws DeviceFault, and ErrorCode::unavailable.
  Tuned run(const Case& spec);

  /// The same for a workload and contenders of the caller's own, the default first.
  Tuned run(const Case& spec, Workload& workload, const std::vector<Contender>& contenders, int weight_copies);

 private:
  class RealTrack;

  [[nodiscard]] std::vector<Contender> contenders_of(const Case& spec, const Workload& workload) const;

  Stream stream_;
  CandidateFilter filter_;
  Method method_;
  std::function<double()> seconds_left_;
  std::optional<PowerMeter> meter_;
  std::optional<KeptWeights> weights_;
};

}  // namespace matmill::measure
