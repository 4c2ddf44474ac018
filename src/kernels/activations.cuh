// The activations, in float32. Every kernel applies them through an Activator. SiLU and the GELUs are x times a factor
// from 0 to 1 that is right to within 1e-6. No step may be fused with its neighbours, so every kernel gives the same
// bits; the host's may differ in the last places.
#pragma once

#include "kernels/codecs.cuh"

namespace matmill::kernels {

constexpr float kLog2E = 1.44269504F;

MATMILL_HD float quick_exp2(float value) {
#if MATMILL_ARCH
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
#else
  return __builtin_exp2f(value);
#endif
}

MATMILL_HD float quick_reciprocal(float value) {
#if MATMILL_ARCH
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
#else
  return 1.0F / value;
#endif
}

/// x / (1 + 2^exponent)
MATMILL_HD float times_logistic(float x, float exponent) {
  return exact_mul(x, quick_reciprocal(exact_add(1.0F, quick_exp2(exponent))));
}

MATMILL_HD float silu(float x) { return times_logistic(x, exact_mul(x, -kLog2E)); }

/// x times the normal distribution function, whose tail is formula 26.2.17 of Abramowitz and Stegun.
MATMILL_HD float gelu(float x) {
  constexpr float kPeak = 0.39894228F;
  const float t = quick_reciprocal(exact_fma(magnitude(x), 0.2316419F, 1.0F));
  float series = exact_fma(t, 1.330274429F * kPeak, -1.821255978F * kPeak);
  series = exact_fma(t, series, 1.781477937F * kPeak);
  series = exact_fma(t, series, -0.356563782F * kPeak);
  series = exact_fma(t, series, 0.319381530F * kPeak);
  const float tail = exact_mul(exact_mul(t, series), quick_exp2(exact_mul(exact_mul(x, x), -0.5F * kLog2E)));
  return exact_mul(x, x < 0 ? tail : exact_add(1.0F, -tail));
}

/// (1 + tanh(u)) / 2 is the logistic function of 2u.
MATMILL_HD float gelu_tanh(float x) {
  constexpr float kLinear = -2 * 0.79788456F * kLog2E;
  return times_logistic(x, exact_mul(x, exact_fma(exact_mul(x, x), 0.044715F * kLinear, kLinear)));
}

MATMILL_HD float relu2(float x) { return x < 0 ? 0.0F : exact_mul(x, x); }

enum class Curve : uint8_t { identity, silu, gelu, gelu_tanh, relu2 };

struct ActivationTraits {
  Curve curve;
  bool gated;
};

MATMILL_HD constexpr ActivationTraits traits_of(Activation activation) {
  switch (activation) {
    case Activation::none: break;
    case Activation::silu: return {Curve::silu, false};
    case Activation::gelu: return {Curve::gelu, false};
    case Activation::gelu_tanh: return {Curve::gelu_tanh, false};
    case Activation::relu2: return {Curve::relu2, false};
    case Activation::swiglu: return {Curve::silu, true};
    case Activation::geglu: return {Curve::gelu, true};
    case Activation::geglu_tanh: return {Curve::gelu_tanh, true};
    case Activation::reglu2: return {Curve::relu2, true};
  }
  return {Curve::identity, false};
}

MATMILL_HD constexpr bool is_gated(Activation activation) { return traits_of(activation).gated; }

/// The columns that an activation makes of `sums` columns.
MATMILL_HD constexpr int64_t activated_cols(Activation activation, int64_t sums) {
  return is_gated(activation) ? sums / 2 : sums;
}

MATMILL_HD constexpr bool departs_from_default(const SwigluParameters& swiglu) {
  return swiglu.slope != 1 || swiglu.limit != 0 || swiglu.up_offset != 0;
}

/// An activation among a kernel's parameters. It hands its function to a loop, so the choice is made once, outside.
class Activator {
 public:
  Activator() = default;

  MATMILL_HD Activator(Activation activation, const SwigluParameters& swiglu)
      : traits_(traits_of(activation)),
        has_parameters_(departs_from_default(swiglu)),
        exponent_slope_(exact_mul(swiglu.slope, -kLog2E)),
        limit_(swiglu.limit == 0 ? bits_float(kInfinityBits) : swiglu.limit),
        up_offset_(swiglu.up_offset) {}

  [[nodiscard]] MATMILL_HD bool gated() const { return traits_.gated; }
  [[nodiscard]] MATMILL_HD bool is_identity() const { return traits_.curve == Curve::identity; }

  /// Calls loop(function), where function(x) activates a sum; without an activation, nothing is called.
  template <class Loop>
  MATMILL_HD void with_function(Loop loop) const {
    if (traits_.curve == Curve::silu) return loop([](float x) { return silu(x); });
    if (traits_.curve == Curve::gelu) return loop([](float x) { return gelu(x); });
    if (traits_.curve == Curve::gelu_tanh) return loop([](float x) { return gelu_tanh(x); });
    if (traits_.curve == Curve::relu2) return loop([](float x) { return relu2(x); });
  }

  /// For a gated activation: calls loop(function), where function(gate, up) is the result.
  template <class Loop>
  MATMILL_HD void with_gated_function(Loop loop) const {
    if (has_parameters_) return loop([this](float gate, float up) { return general_swiglu(gate, up); });
    with_function([&](auto curve) { loop([curve](float gate, float up) { return exact_mul(curve(gate), up); }); });
  }

  /// Of a single sum. `up` counts only if the activation is gated.
  [[nodiscard]] MATMILL_HD float operator()(float sum, float up) const {
    if (gated()) {
      with_gated_function([&](auto function) { sum = function(sum, up); });
    } else {
      with_function([&](auto function) { sum = function(sum); });
    }
    return sum;
  }

 private:
  /// lesser() and greater() keep a NaN in their first argument.
  [[nodiscard]] MATMILL_HD float general_swiglu(float gate, float up) const {
    const float limited = lesser(gate, limit_);
    return exact_mul(times_logistic(limited, exact_mul(limited, exponent_slope_)),
                     exact_add(greater(lesser(up, limit_), -limit_), up_offset_));
  }

  ActivationTraits traits_ = {Curve::identity, false};
  bool has_parameters_ = false;
  float exponent_slope_ = 0;
  float limit_ = 0;
  float up_offset_ = 0;
};

}  // namespace matmill::kernels
