// The layout of the compressed-tensors library: a layer's arrays, and the config that describes them all.
#pragma once

#include "checkpoint/write/model_plan.hpp"
#include "checkpoint/write/safetensors_writer.hpp"

namespace matmill::checkpoint {

/// `layer` is a weight's name without ".weight".
std::vector<PlannedArray> compressed_arrays(const std::string& layer, const StoredArray& weight,
                                            const Storage& storage);

/// Writes the arrays that compressed_arrays() gave.
void write_compressed(const std::vector<PlannedArray>& arrays, const Encoded& encoded, SafetensorsWriter& writer);

Json compressed_config(const ModelPlan& plan);

}  // namespace matmill::checkpoint
