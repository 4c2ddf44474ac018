// The activations with their derivatives, in float32.
#pragma once

#include "kernels/activations.cuh"

namespace matmill::kernels {

struct Slopes {
  float value;
  float by_gate;  ///< or by the only sum, if there is no gate
  float by_up;
};

class Differentiator {
 public:
  Differentiator() = default;

  MATMILL_HD Differentiator(Activation activation, const SwigluParameters& swiglu)
      : curve_(traits_of(activation).curve),
        slope_(swiglu.slope),
        limit_(swiglu.limit == 0 ? bits_float(kInfinityBits) : swiglu.limit),
        up_offset_(is_gated(activation) ? swiglu.up_offset : 1) {}

  /// Calls loop(function), where function(gate, up) gives the Slopes. Without a gate, `up` must be 0.
  template <class Loop>
  MATMILL_HD void with_function(Loop loop) const {
    const auto gated = [&](auto curve) { loop([&](float gate, float up) { return apply(curve, gate, up); }); };
    if (curve_ == Curve::silu) return gated([&](float x) { return times_logistic_of(x, slope_ * x, slope_); });
    if (curve_ == Curve::gelu) return gated([](float x) { return gelu_point(x); });
    if (curve_ == Curve::gelu_tanh) return gated([](float x) { return gelu_tanh_point(x); });
    gated([](float x) { return Point{relu2(x), x < 0 ? 0.0F : 2 * x}; });
  }

 private:
  struct Point {
    float value;
    float slope;
  };

  /// x times the logistic function of `inner`, which is a function of x.
  static MATMILL_HD Point times_logistic_of(float x, float inner, float inner_slope) {
    const float factor = times_logistic(1.0F, inner * -kLog2E);
    return {x * factor, factor + x * factor * (1 - factor) * inner_slope};
  }

  static MATMILL_HD Point gelu_point(float x) {
    constexpr float kPeak = 0.39894228F;  // of the normal density
    const float value = gelu(x);
    const float factor = magnitude(x) < 0x1p-24F ? 0.5F : value * quick_reciprocal(x);
    return {value, factor + x * kPeak * quick_exp2(x * x * (-0.5F * kLog2E))};
  }

  static MATMILL_HD Point gelu_tanh_point(float x) {
    constexpr float kLinear = 2 * 0.79788456F;
    constexpr float kCubic = 0.044715F * kLinear;
    return times_logistic_of(x, x * (kLinear + kCubic * x * x), kLinear + 3 * kCubic * x * x);
  }

  /// A value on its limit still has a slope, as in PyTorch.
  template <class Function>
  [[nodiscard]] MATMILL_HD Slopes apply(Function curve, float gate, float up) const {
    const Point point = curve(lesser(gate, limit_));
    const float factor = greater(lesser(up, limit_), -limit_) + up_offset_;
    return {point.value * factor, gate > limit_ ? 0.0F : point.slope * factor,
            magnitude(up) > limit_ ? 0.0F : point.value};
  }

  Curve curve_ = Curve::silu;
  float slope_ = 1;
  float limit_ = 0;
  float up_offset_ = 0;
};

}  // namespace matmill::kernels
