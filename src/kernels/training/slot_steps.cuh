// What the steps of kernels/training/slot_tiles.cuh compute. The CPU runs the same functions.
#pragma once

#include "kernels/training/slopes.cuh"
#include "kernels/training/slot_tiles.cuh"

namespace matmill::kernels {

/// A matrix as slots see it.
struct SlotSource {
  View values;
  const int32_t* token_of_slot;  ///< null if its rows are slots
  const float* weight_of_slot;   ///< null for 1

  struct Loaded {
    Halves halves;
    float weight;
  };

  template <bool kVectors>
  [[nodiscard]] MATMILL_DEVICE Loaded load(SlotSpot at) const {
    const bool exists = at.count > 0;
    const int32_t row = exists && token_of_slot != nullptr ? token_of_slot[at.slot] : at.slot;
    return {load_halves<kVectors>(values, row, at), exists && weight_of_slot != nullptr ? weight_of_slot[at.slot] : 1};
  }
};

struct CopyStep : SlotSource {
  static constexpr int kOutputs = 1;
  static constexpr int kInFlight = 8;

  SlotGrid grid;
  SlotTarget targets[kOutputs];

  [[nodiscard]] bool has_vectors() const { return has_whole_halves(grid.cols, values, targets[0].plain); }

  template <DType kType>
  MATMILL_DEVICE float compute(const Loaded& loaded, Halves (&outputs)[kOutputs]) const {
    outputs[0] = loaded.halves;
    if (weight_of_slot == nullptr) return 0;
    float weighted[kChunk];
    MATMILL_UNROLL
    for (int i = 0; i < kChunk; ++i) weighted[i] = exact_mul(DenseChunk<kType>{loaded.halves}[i], loaded.weight);
    outputs[0] = rounded<kType>(weighted);
    return 0;
  }
};

/// The first product's result, and its activation.
struct Preactivations {
  View gate;
  View up;  ///< null without a gate
  Differentiator differentiator;

  struct Loaded {
    Halves gate;
    Halves up;
  };

  template <bool kVectors>
  [[nodiscard]] MATMILL_DEVICE Loaded load(SlotSpot at) const {
    return {load_halves<kVectors>(gate, at.slot, at), load_halves<kVectors>(up, at.slot, at)};
  }

  /// Calls visit(i, the Slopes of value i).
  template <DType kType, class Visit>
  MATMILL_DEVICE void for_each(const Loaded& loaded, Visit visit) const {
    differentiator.with_function([&](auto function) {
      MATMILL_UNROLL
      for (int i = 0; i < kChunk; ++i) {
        visit(i, function(DenseChunk<kType>{loaded.gate}[i], DenseChunk<kType>{loaded.up}[i]));
      }
    });
  }
};

struct ActivateStep : Preactivations {
  static constexpr int kOutputs = 1;
  static constexpr int kInFlight = 4;

  SlotGrid grid;
  SlotTarget targets[kOutputs];

  [[nodiscard]] bool has_vectors() const { return has_whole_halves(grid.cols, gate, up, targets[0].plain); }

  template <DType kType>
  MATMILL_DEVICE float compute(const Loaded& loaded, Halves (&outputs)[kOutputs]) const {
    float values[kChunk];
    for_each<kType>(loaded, [&](int i, Slopes slopes) { values[i] = slopes.value; });
    outputs[0] = rounded<kType>(values);
    return 0;
  }
};

/// With d, the output's gradient times w_down, the activation a and the slot's weight s, this writes the gradients of
/// gate and up, s * d * a', and the second product's weighted input, s * a. The sums of d * a are the gradient of s, so
/// that product's result need not be kept.
struct DifferentiateStep {
  static constexpr int kOutputs = 3;
  static constexpr int kInFlight = 2;

  Preactivations kept;
  SlotSource d;  ///< with s; it may lie where s * a goes
  float* dots;
  SlotGrid grid;
  SlotTarget targets[kOutputs];

  struct Loaded {
    Preactivations::Loaded kept;
    SlotSource::Loaded d;
  };

  [[nodiscard]] bool has_vectors() const {
    return has_whole_halves(grid.cols, kept.gate, kept.up, d.values, targets[0].plain, targets[1].plain,
                            targets[2].plain);
  }

  template <bool kVectors>
  [[nodiscard]] MATMILL_DEVICE Loaded load(SlotSpot at) const {
    return {kept.load<kVectors>(at), d.load<kVectors>(at)};
  }

  template <DType kType>
  MATMILL_DEVICE float compute(const Loaded& loaded, Halves (&outputs)[kOutputs]) const {
    float values[kOutputs][kChunk];
    float dot = 0;
    kept.for_each<kType>(loaded.kept, [&](int i, Slopes slopes) {
      const float unweighted = DenseChunk<kType>{loaded.d.halves}[i];
      values[0][i] = loaded.d.weight * unweighted * slopes.by_gate;
      values[1][i] = loaded.d.weight * unweighted * slopes.by_up;
      values[2][i] = loaded.d.weight * slopes.value;
      dot = exact_fma(unweighted, slopes.value, dot);
    });
    MATMILL_UNROLL
    for (int output = 0; output < kOutputs; ++output) outputs[output] = rounded<kType>(values[output]);
    return dot;
  }
};

}  // namespace matmill::kernels
