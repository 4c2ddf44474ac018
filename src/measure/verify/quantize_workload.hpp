#pragma once

#include <span>
#include <string_view>

#include "matmill/quantize.hpp"
#include "measure/verify/workload.hpp"

namespace matmill::measure {

struct Quantizer {
  std::string_view name;
  Format format;  ///< the problem format that selects it
  Encoding encoding;
  ScaleRule rule = ScaleRule::automatic;
};

std::span<const Quantizer> quantizers();
const Quantizer& quantizer_of(const Case& spec);

/// Quantizes a normal bf16 matrix. The source takes the place of the weight, so it is what has copies.
std::unique_ptr<Workload> make_quantize_workload(const Case& spec, Memory& memory, int source_copies);

}  // namespace matmill::measure
