// A poisoned output between guard bands, and the verdict on what a call left in it.
#pragma once

#include <string>

#include "measure/verify/bound.hpp"
#include "measure/verify/operand.hpp"
#include "measure/verify/steps.hpp"

namespace matmill::measure {

struct Verdict {
  std::string fault;          ///< empty if the result is right
  double relative_error = 0;  ///< in the Frobenius norm
  double mean_squared_error = 0;
  double worst_share = 0;  ///< of its bound, beyond the rounding of the output, by any element
  uint64_t checksum = 0;   ///< of the result's bits

  [[nodiscard]] bool ok() const { return fault.empty(); }
};

Verdict verdict_of(const kernels::Tally& tally, const Tensor& judged);

class GuardedOutput {
 public:
  GuardedOutput(Memory& memory, const Storage& storage, Extents extents, const Layout& layout);

  [[nodiscard]] const Tensor& tensor() const { return tensor_; }

  void poison() const;

  /// Judges every element, checks that nothing else was written, and leaves all of the memory poisoned again.
  /// `rows` may be null.
  Verdict verify(const kernels::Expected& expected, const kernels::RowState* rows, const Bound& arithmetic,
                 const Bound& rounding);

 private:
  Device device_;
  Tensor tensor_;
  int64_t lead_bytes_;
  int64_t word_count_ = 0;
  uint64_t* words_ = nullptr;
  Tallier tally_;
};

}  // namespace matmill::measure
