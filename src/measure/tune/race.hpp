// How the tuner picks among one problem's candidates, apart from the machine so that it can be tested anywhere.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "measure/timing/timer.hpp"

namespace matmill::measure {

using Runners = std::vector<std::size_t>;

/// Candidates by number, the likeliest first. Number 0 is the default.
class Track {
 public:
  Track() = default;
  Track(const Track&) = delete;
  Track& operator=(const Track&) = delete;
  virtual ~Track() = default;

  [[nodiscard]] virtual std::size_t size() const = 0;
  /// Of the budget; infinite without one.
  [[nodiscard]] virtual double seconds_left() const = 0;
  virtual void compile(const Runners& runners) = 0;
  /// Whether it runs and gives the right result. Only then may it be timed.
  virtual bool admit(std::size_t runner) = 0;
  /// The stricter test that a winner must pass.
  virtual bool confirm(std::size_t runner) = 0;
  virtual std::vector<Timing> time(const Runners& runners, const Method& method) = 0;
};

struct RaceResult {
  std::size_t winner = 0;  ///< 0 unless the default was beaten beyond the noise
  Timing before;
  Timing after;
  std::size_t tried = 0;  ///< fewer than all if the budget ran out
};

/// The least that a final with this method takes.
double final_seconds(const Method& method);

/// Brief heats, a longer round for the few fastest, and a final of fresh measurements by `method` between the best
/// of those and the default. Empty if the default is not admitted.
std::optional<RaceResult> race(Track& track, const Method& method);

}  // namespace matmill::measure
