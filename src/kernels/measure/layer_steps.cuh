// The steps of the float64 reference of a mixture-of-experts layer around its products.
// Beside each value they carry its spread: how far a right implementation's value may lie from it.
#pragma once

#include "kernels/elements.cuh"
#include "kernels/measure/expected.cuh"
#include "kernels/measure/for_each.cuh"
#include "kernels/measure/math.cuh"
#include "kernels/measure/reference_activation.cuh"
#include "kernels/measure/specified.cuh"

namespace matmill::kernels {

/// A row of the products.
struct Slot {
  int32_t token;
  int32_t expert;
  float input_weight;
};

/// The column of a slot's input that column `col` of its expert multiplies. `order` may be null.
MATMILL_DEVICE int64_t input_column(const int32_t* order, Slot slot, int64_t col, int64_t cols) {
  return order == nullptr ? col : order[slot.expert * cols + col];
}

/// The first product's input, for a layer in which it differs between a token's experts.
struct ReferenceInput {
  View x;
  const Slot* slots;
  const int32_t* order;
  Tensor input;  ///< [slots, hidden], plain and dense

  MATMILL_DEVICE void operator()(int64_t index) const {
    const Slot slot = slots[index / input.cols];
    const float value = static_cast<float>(
        specified::element(x, 0, slot.token, input_column(order, slot, index % input.cols, input.cols)));
    store_float(input.values.data, input.values.type, index, exact_mul(value, slot.input_weight));
  }
};

/// The second product's input, before any quantizing.
struct ReferenceIntermediate {
  static constexpr double kFactorError = 0x1p-10;  // admits the hardware's approximate tanh

  ReferenceActivation activated;
  const Slot* slots;
  const int32_t* order;
  View intermediate;  ///< [slots, activated.cols], plain and dense
  float* spreads;

  MATMILL_DEVICE void operator()(int64_t index) const {
    const int64_t row = index / activated.cols;
    const auto [value, spread] =
        activated(row, input_column(order, slots[row], index % activated.cols, activated.cols));
    store_float(intermediate.data, intermediate.type, index, static_cast<float>(value));
    spreads[index] = static_cast<float>(spread);
  }
};

/// Adds the allowance for a value that rounds the other way, with the element's scale as the radius.
struct WidenByRounding {
  Tensor rounded;
  Bound flips;
  float* spreads;

  MATMILL_DEVICE void operator()(int64_t index) const {
    const Position at = position_of(index, rounded.rows, rounded.cols);
    const double scale = specified::scaling(rounded, 0, at.row, at.col).scale;
    spreads[index] += static_cast<float>(flips.tolerance(specified::element(rounded, 0, at.row, at.col), scale));
  }
};

struct WeightedSlot {
  int32_t slot;  ///< -1 for a skipped id
  float weight;
  float spread_weight;  ///< multiplies the squared spread; above weight^2 where a token picks an expert twice
};

/// The weighted sum. Its radii are the whole allowance for what went before.
struct ReferenceCombine {
  Expected down;           ///< [slots, hidden]
  const float* inherited;  ///< [slots, hidden]: the intermediate's spreads, carried through the product
  Bound down_bound;
  DType down_type;
  const WeightedSlot* choices;  ///< [tokens, top_k]
  int32_t top_k;
  int64_t hidden;
  Expected out;

  MATMILL_DEVICE void operator()(int64_t index) const {
    const int64_t token = index / hidden;
    double sum = 0;
    double squared_spread = 0;
    for (int32_t j = 0; j < top_k; ++j) {
      const WeightedSlot choice = choices[token * top_k + j];
      if (choice.slot < 0) continue;
      const int64_t at = choice.slot * hidden + (index - token * hidden);
      const double spread = inherited[at] + down_bound.tolerance(down.values[at], down.radii[at]);
      sum += double{choice.weight} * round_to(down_type, static_cast<float>(down.values[at]));
      squared_spread += choice.spread_weight * spread * spread;
    }
    out.values[index] = sum;
    out.radii[index] = square_root(static_cast<float>(squared_spread));
  }
};

}  // namespace matmill::kernels
