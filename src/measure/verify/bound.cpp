#include "measure/verify/bound.hpp"

#include "measure/cases/case.hpp"

namespace matmill::measure {

Bound sum_bound(Format format, int64_t k, DType activation_type, bool fast_accumulation) {
  const auto depth = static_cast<double>(k);
  double both = (32 + depth / 4) * 0x1p-23;
  if (multiplies_in_fp8(format)) both += 0x1p-8 + (fast_accumulation ? depth * 0x1p-18 : 0);
  Bound bound{.relative = both, .radial = both};
  if (format == Format::tf32) bound = bound + Bound{.relative = 0x1p-9, .radial = 0x1p-7};
  if (format == Format::int4 || format == Format::fp8_a16) bound.radial += 8 * rounding_bound(activation_type).relative;
  return bound;
}

Bound rounding_bound(DType type) {
  if (type == DType::e4m3) return {.relative = 0x1p-4, .radial = 0x1p-10};
  if (type == DType::bf16) return {.relative = 0x1p-8, .absolute = 0x1p-133};
  if (type == DType::f16) return {.relative = 0x1p-11, .absolute = 0x1p-24};
  return {.relative = 0x1p-24, .absolute = 0x1p-149};
}

Bound flip_bound(DType type) {
  if (type == DType::e4m3) return {.relative = 2 * 0x1p-3, .radial = 2 * 0x1p-9};
  const Bound rounding = rounding_bound(type);
  return {.relative = 4 * rounding.relative, .absolute = 2 * rounding.absolute};
}

}  // namespace matmill::measure
