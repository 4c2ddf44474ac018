// The steps of the float64 reference of a layer's backward pass around its products. As in layer_steps.cuh, each value
// has a spread.
#pragma once

#include "kernels/measure/layer_steps.cuh"

namespace matmill::kernels {

/// From d, the output's gradient times w_down, to the inputs of the other three products. The derivatives are
/// differences of the reference's activation, so they share no formula with the library's.
struct ReferenceDerivatives {
  /// A dense matrix of x's type.
  struct Result {
    Tensor values;
    float* spreads;
  };

  Activation activation;
  SwigluParameters swiglu;
  View kept;
  const float* weights;  ///< of each slot's output
  Expected d;            ///< becomes d times the activation, with its spread for a radius
  Bound d_bound;
  Bound flips;
  Result of_kept;
  Result weighted;

  MATMILL_DEVICE void operator()(int64_t index) const {
    constexpr double kStep = 0x1p-24;
    const int64_t cols = weighted.values.cols;
    const int64_t slot = index / cols;
    const int64_t col = index % cols;
    const bool gated = of_kept.values.cols > cols;
    const double gate = specified::element(kept, 0, slot, col);
    const double up = gated ? specified::element(kept, 0, slot, cols + col) : 0;
    const Spread sum = {d.values[index], d_bound.tolerance(d.values[index], d.radii[index])};
    const auto store_gradient = [&](int64_t at, double gate_step, double up_step) {
      const double rise =
          activated(gate + gate_step, up + up_step).value - activated(gate - gate_step, up - up_step).value;
      const double spread = ReferenceIntermediate::kFactorError * (1 + absolute(gate)) * (1 + absolute(up));
      store(of_kept, slot, at, times(sum, {rise / (2 * kStep), spread}));
    };
    store_gradient(col, kStep, 0);
    if (gated) store_gradient(cols + col, 0, kStep);
    const Spread value = activated(gate, up);
    store(weighted, slot, col, value);
    const Spread term = times(sum, value);
    d.values[index] = term.value;
    d.radii[index] = static_cast<float>(term.spread);
  }

 private:
  [[nodiscard]] MATMILL_DEVICE Spread activated(double gate, double up) const {
    double sums[] = {gate, up};
    float radii[] = {0, 0};
    return ReferenceActivation{activation, swiglu, ReferenceIntermediate::kFactorError, {sums, radii}, {}, 1}(0, 0);
  }

  MATMILL_DEVICE void store(const Result& result, int64_t slot, int64_t col, Spread unweighted) const {
    const Spread value = times(unweighted, {weights[slot], 0});
    store_float(result.values.values, 0, slot, col, static_cast<float>(value.value));
    result.spreads[slot * result.values.cols + col] =
        static_cast<float>(value.spread + flips.tolerance(value.value, 0));
  }
};

/// Makes a product's radii its whole allowance.
struct AddAllowance {
  Expected product;
  const float* inherited;  ///< optional: an operand's spreads, carried through the product
  Bound bound;

  MATMILL_DEVICE void operator()(int64_t index) const {
    const double own = bound.tolerance(product.values[index], product.radii[index]);
    product.radii[index] = static_cast<float>(own + (inherited == nullptr ? 0 : inherited[index]));
  }
};

/// For each choice, the sum of its slot's terms, and of the output's gradient times its expert's bias.
struct ReferenceRouterGradient {
  static constexpr double kSumError = 0x1p-14;  // of each term in a float32 sum

  const WeightedSlot* choices;
  const Slot* slots;
  Expected terms;  ///< [slots, cols], with spreads for radii
  int64_t cols;
  View factors;  ///< optional: a row for each token, which multiplies the terms
  Tensor of_out;
  View bias;  ///< optional
  Expected out;

  MATMILL_DEVICE void operator()(int64_t pair) const {
    const int64_t slot = choices[pair].slot;
    double sum = 0;
    double squared_spread = 0;
    const auto add = [&](Spread term, double factor) {
      const double spread = (term.spread + kSumError * absolute(term.value)) * factor;
      sum += term.value * factor;
      squared_spread += spread * spread;
    };
    for (int64_t col = 0; slot >= 0 && col < cols; ++col) {
      add({terms.values[slot * cols + col], terms.radii[slot * cols + col]},
          factors.data == nullptr ? 1 : specified::element(factors, 0, slots[slot].token, col));
    }
    for (int64_t col = 0; slot >= 0 && bias.data != nullptr && col < of_out.cols; ++col) {
      add({specified::element(bias, slots[slot].expert, 0, col), 0},
          specified::element(of_out.values, 0, slots[slot].token, col));
    }
    out.values[pair] = sum;
    out.radii[pair] = square_root(static_cast<float>(squared_spread));
  }
};

}  // namespace matmill::kernels
