// The activations in float64, from their definitions. Nothing here is shared with kernels/activations.cuh.
#pragma once

#include "kernels/measure/expected.cuh"
#include "kernels/measure/math.cuh"

namespace matmill::kernels {

/// A reference value, and how far a right implementation's may lie from it.
struct Spread {
  double value;
  double spread;
};

MATMILL_DEVICE Spread times(Spread a, Spread b) {
  return {a.value * b.value, a.spread * (absolute(b.value) + b.spread) + absolute(a.value) * b.spread};
}

struct ReferenceActivation {
  Activation activation;
  SwigluParameters swiglu;
  double factor_error;  ///< of the factor, from 0 to 1, by which SiLU and the GELUs multiply
  Expected sums;        ///< dense; a gated activation's rows have the gate's columns and then up's
  Bound sum_bound;
  int64_t cols;  ///< of the result

  [[nodiscard]] MATMILL_DEVICE Spread operator()(int64_t row, int64_t col) const {
    const Spread alone = sum(row * cols + col);
    const auto gate = [&] { return sum(2 * row * cols + col); };
    const auto up = [&] { return sum((2 * row + 1) * cols + col); };
    switch (activation) {
      case Activation::none: break;
      case Activation::silu: return silu(alone);
      case Activation::gelu: return gelu(alone);
      case Activation::gelu_tanh: return gelu_tanh(alone);
      case Activation::relu2: return relu2(alone);
      case Activation::swiglu: return times(silu(at_most_limit(gate())), shifted(up()));
      case Activation::geglu: return times(gelu(gate()), up());
      case Activation::geglu_tanh: return times(gelu_tanh(gate()), up());
      case Activation::reglu2: return times(relu2(gate()), up());
    }
    return alone;
  }

 private:
  static constexpr double kSteepestSilu = 1.1;  // whatever its slope parameter
  static constexpr double kSteepestGelu = 1.13;
  static constexpr double kRounding = 0x1p-23;

  [[nodiscard]] MATMILL_DEVICE Spread sum(int64_t at) const {
    return {sums.values[at], sum_bound.tolerance(sums.values[at], sums.radii[at])};
  }

  [[nodiscard]] MATMILL_DEVICE Spread scaled(Spread x, double factor, double steepest) const {
    return {x.value * factor, steepest * x.spread + factor_error * absolute(x.value)};
  }

  [[nodiscard]] MATMILL_DEVICE Spread silu(Spread x) const {
    return scaled(x, 1 / (1 + exponential(-swiglu.slope * x.value)), kSteepestSilu);
  }

  [[nodiscard]] MATMILL_DEVICE Spread gelu(Spread x) const {
    return scaled(x, MATMILL_MATH(erfc)(-x.value * 0.7071067811865476) / 2, kSteepestGelu);
  }

  [[nodiscard]] MATMILL_DEVICE Spread gelu_tanh(Spread x) const {
    const double inner = 0.7978845608028654 * (x.value + 0.044715 * x.value * x.value * x.value);
    return scaled(x, (1 + MATMILL_MATH(tanh)(inner)) / 2, kSteepestGelu);
  }

  static MATMILL_DEVICE Spread relu2(Spread x) {
    const Spread positive = {x.value < 0 ? 0 : x.value, x.value + x.spread < 0 ? 0 : x.spread};
    const Spread square = times(positive, positive);
    return {square.value, square.spread + 2 * kRounding * square.value};
  }

  [[nodiscard]] MATMILL_DEVICE Spread at_most_limit(Spread x) const {
    return {swiglu.limit != 0 && x.value > swiglu.limit ? swiglu.limit : x.value, x.spread};
  }

  [[nodiscard]] MATMILL_DEVICE Spread shifted(Spread up) const {
    const double clamped = -at_most_limit({-at_most_limit(up).value, 0}).value;
    return {clamped + swiglu.up_offset, up.spread + kRounding * absolute(swiglu.up_offset)};
  }
};

}  // namespace matmill::kernels
