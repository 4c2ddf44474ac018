// The quantizers that the `quantize` suite times.
#pragma once

#include <span>
#include <string_view>

#include "matmill/quantize.hpp"
#include "measure/cases/case.hpp"

namespace matmill::measure {

struct Quantizer {
  std::string_view name;
  Format format;  ///< the problem format that selects it
  Encoding encoding;
  ScaleRule rule = ScaleRule::automatic;
  bool weighted = false;  ///< the columns differ in importance
};

std::span<const Quantizer> quantizers();
const Quantizer& quantizer_of(const Case& spec);

}  // namespace matmill::measure
