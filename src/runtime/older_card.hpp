// MATMILL_TREAT_AS, with which one card tests the code and the choices of older ones.
#pragma once

#include "runtime/gpu.hpp"

namespace matmill {

/// `gpu` with the features and the shared memory of the compute capability that the variable names, such as "8.0".
/// No setting, or the card's own, changes nothing. Throws invalid_argument if the card cannot stand in for it.
GpuInfo as_treated(GpuInfo gpu);

}  // namespace matmill
