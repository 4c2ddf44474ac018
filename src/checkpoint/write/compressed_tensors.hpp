// Quantizing weights into the layout of the compressed-tensors library.
#pragma once

#include "checkpoint/safetensors.hpp"
#include "checkpoint/write/safetensors_writer.hpp"
#include "core/json.hpp"
#include "matmill/quantize.hpp"

namespace matmill::checkpoint {

/// Weights are plain matrices, and `layer` is a weight's name without ".weight".
struct CompressedScheme {
  Storage storage;
  ScaleRule rule = ScaleRule::automatic;

  /// A weight's columns must be a multiple of this.
  [[nodiscard]] std::int64_t column_multiple() const;
  [[nodiscard]] std::vector<PlannedArray> arrays(const std::string& layer, const checkpoint::StoredArray& weight) const;
  /// Writes all of arrays(), and returns their relative Frobenius error. `amax` sets NVFP4's global scale.
  double write(const std::string& layer, const checkpoint::StoredArray& weight, float amax,
               SafetensorsWriter& writer) const;
  [[nodiscard]] Json quantization_config(const std::vector<std::string>& ignored_layers) const;
};

/// Throws invalid_argument if a value is not finite.
float finite_amax(const std::string& layer, const checkpoint::StoredArray& weight);

}  // namespace matmill::checkpoint
