// The least time that the card in hand could take, from rates measured on it.
#pragma once

#include <map>
#include <string>

#include "measure/cases/case.hpp"
#include "measure/verify/stream.hpp"

namespace matmill::measure {

/// Measures each rate when it is first needed. Needs a GPU.
class Roofline {
 public:
  explicit Roofline(const Stream& stream) : stream_(stream) {}

  /// The longer of the times for the case's bytes and for its arithmetic.
  double floor_us(const Case& spec);

  /// A verified product that beats the peak so far becomes the peak.
  void observe(const Case& spec, double us);

  /// "read_gbps", and "bf16_tflops" and the like.
  [[nodiscard]] std::map<std::string, double> rates() const;

 private:
  double& flops_per_us(const Case& spec);

  const Stream& stream_;
  double bytes_per_us_ = 0;
  std::map<Format, double> flops_per_us_;
};

/// The format whose instructions a card uses for `format`'s products.
Format arithmetic_of(Format format, int compute_capability);

}  // namespace matmill::measure
