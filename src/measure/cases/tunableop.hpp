// The untuned and results files of PyTorch's TunableOp.
#pragma once

#include <optional>
#include <string_view>

#include "measure/cases/case.hpp"

namespace matmill::measure {

/// Empty for a blank line, a comment or a validator. Throws invalid_argument for a line that cannot be used.
std::optional<Case> tunableop_case(std::string_view line);

}  // namespace matmill::measure
