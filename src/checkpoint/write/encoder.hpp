// Quantizing one matrix, so that every reader of the file decodes the same bits.
#pragma once

#include "matmill/checkpoint.hpp"
#include "matmill/quantize.hpp"

namespace matmill::checkpoint {

struct Recipe {
  Storage storage;
  ScaleRule rule = ScaleRule::automatic;
  bool unit_global_scale = false;  ///< nvfp4, for a reader that drops the global scale

  /// "fp8-row", "int4 (groups of 64)". Recipes of one name have the same settings in a config.
  [[nodiscard]] std::string name() const;
  /// A weight's columns must be a multiple of this.
  [[nodiscard]] std::int64_t column_multiple() const;
  /// Throws invalid_argument if the quantizer has no such group or rule.
  void validate() const;
};

struct Encoded {
  LoadedWeight weight;
  float global_scale = 1;  ///< nvfp4: the divisor that stands for the weight's tensor scale
  double error = 0;        ///< relative, in the Frobenius norm
};

/// `source` is a plain matrix in host memory, dense for a GPU, and `amax` sets the scale of a whole tensor. The bits
/// are the same on every device; the CPU stands in for a GPU that lacks the memory.
Encoded encode(Device device, const Recipe& recipe, const Tensor& source, float amax);

/// NaN or infinity if the matrix holds one.
float amax_of(const Tensor& source);

}  // namespace matmill::checkpoint
