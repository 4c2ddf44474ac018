// Reading safetensors files.
#pragma once

#include "checkpoint/stored_array.hpp"

namespace matmill::checkpoint {

/// Throws invalid_argument unless the arrays have the sizes that their shapes imply, and fill the file exactly.
/// They keep the file open, and reading one throws if the file has been written to since.
Arrays open_safetensors(const std::string& path);

}  // namespace matmill::checkpoint
