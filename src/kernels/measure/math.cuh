// The functions of <cmath> that measuring needs, under one name on the host and the device.
#pragma once

#include "kernels/portable.cuh"

#ifdef __CUDACC__
#define MATMILL_MATH(function) ::function
#else
#define MATMILL_MATH(function) __builtin_##function
#endif

namespace matmill::kernels {

MATMILL_DEVICE double absolute(double value) { return MATMILL_MATH(fabs)(value); }
MATMILL_DEVICE double exponential(double value) { return MATMILL_MATH(exp)(value); }
MATMILL_DEVICE double multiply_add(double a, double b, double c) { return MATMILL_MATH(fma)(a, b, c); }
MATMILL_DEVICE float square_root(float value) { return MATMILL_MATH(sqrtf)(value); }
MATMILL_DEVICE float logarithm(float value) { return MATMILL_MATH(logf)(value); }

MATMILL_DEVICE double double_of_bits(int64_t bits) {
#ifdef __CUDACC__
  return __longlong_as_double(bits);
#else
  return __builtin_bit_cast(double, bits);
#endif
}

/// For exponents from -1022 to 1023.
MATMILL_DEVICE double two_to(int exponent) { return double_of_bits(int64_t{exponent + 1023} << 52); }
MATMILL_DEVICE double infinity() { return double_of_bits(int64_t{0x7FF0} << 48); }
MATMILL_DEVICE double not_a_number() { return double_of_bits(int64_t{0x7FF8} << 48); }

/// cos(pi * value)
MATMILL_DEVICE float cosine_of_half_turns(float value) {
#ifdef __CUDACC__
  return cospif(value);
#else
  return __builtin_cosf(3.14159265F * value);
#endif
}

}  // namespace matmill::kernels
