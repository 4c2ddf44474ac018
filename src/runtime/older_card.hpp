// MATMILL_TREAT_AS, with which one card tests the code and the choices of older ones.
#pragma once

#include <string_view>

#include "runtime/gpu.hpp"

namespace matmill {

/// `gpu` with the features and the shared memory of the compute capability that `setting` names, such as "8.0".
/// An empty setting, or the card's own, changes nothing. Throws invalid_argument if the card cannot stand in for it.
GpuInfo treated_as(GpuInfo gpu, std::string_view setting);

}  // namespace matmill
