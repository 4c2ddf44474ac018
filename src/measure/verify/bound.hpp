// How far a right result may lie from the float64 reference. docs/verification.md gives the reasons.
// Nothing here depends on the back end.
#pragma once

#include "kernels/measure/expected.cuh"
#include "matmill/problem.hpp"

namespace matmill::measure {

using kernels::Bound;

/// For a float32 sum of `k` terms, before it is rounded to the output's type.
Bound sum_bound(Format format, int64_t k, DType activation_type, bool fast_accumulation);

/// For rounding to f32, f16, bf16 or e4m3, for which the radius is the element's scale.
Bound rounding_bound(DType type);

/// For two nearly equal values that are each rounded to `type`: twice the step between its codes. For an FP8 type
/// the radius is the element's scale.
Bound flip_bound(DType type);

constexpr Bound operator+(const Bound& a, const Bound& b) {
  return {a.relative + b.relative, a.radial + b.radial, a.absolute + b.absolute};
}

}  // namespace matmill::measure
