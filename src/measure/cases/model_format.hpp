// The format of a quantized checkpoint, from its config.
#pragma once

#include "core/json.hpp"
#include "measure/cases/model.hpp"

namespace matmill::measure {

/// Empty for a plain model, and for a method or a width that matmill lacks.
std::optional<ModelFormat> own_format(const Json& config);

}  // namespace matmill::measure
