// Which problems `tune` takes, in which order, and on which rank.
#pragma once

#include <vector>

#include "measure/cases/case.hpp"
#include "tuning/signature.hpp"

namespace matmill::measure {

struct Job {
  Case spec;
  tuning::Signature signature;
  double worth = 0;  ///< roughly the microseconds that its bucket's calls take in all
};

/// One job for each bucket, at the m that takes the most time; the worthiest first. The same on every rank.
std::vector<Job> plan_jobs(const std::vector<Case>& problems);

struct Rank {
  int index = 0;
  int count = 1;
  int local = 0;  ///< on its node

  /// From torchrun's variables, or else srun's. Throws invalid_argument if they make no sense.
  static Rank from_environment();

  [[nodiscard]] std::vector<Job> share_of(const std::vector<Job>& jobs) const;
};

}  // namespace matmill::measure
