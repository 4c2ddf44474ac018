// Gives each slot an input that depends on its expert or its weight. run_pair() is shared between `workers` threads on
// a GPU, and has one on the CPU.
#pragma once

#include "kernels/elements.cuh"
#include "kernels/simt.cuh"

namespace matmill::kernels {

/// slots[slot, c] = weight * source[row, order[expert, c]]. Unused slots get zeros, so that they raise no amax.
struct ArrangeStep {
  View source;
  bool source_has_slots;  ///< or else tokens
  Tensor slots;           ///< plain
  View weights;           ///< [tokens, top_k]; null for 1
  const int32_t* order;   ///< [experts, columns]; null for the same columns
  const int32_t* offsets;
  const int32_t* slot_of_pair;
  int32_t experts;
  int32_t top_k;

  MATMILL_HD void run_pair(int32_t pair, int worker, int workers) const {
    if (pair >= offsets[experts]) {
      for (int64_t col = worker; col < slots.cols; col += workers) store_float(slots.values, 0, pair, col, 0);
    }
    const int32_t slot = slot_of_pair[pair];
    if (slot < 0) return;
    const int32_t token = pair / top_k;
    const float weight = weights.data == nullptr ? 1.0F : load_float(weights, 0, token, pair % top_k);
    const int32_t* columns = order == nullptr ? nullptr : order + expert_of(slot) * slots.cols;
    for (int64_t first = worker; first < slots.cols; first += int64_t{kInFlight} * workers) {
      float values[kInFlight];
      MATMILL_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const int64_t col = clamped(first + int64_t{i} * workers);
        values[i] = load_float(source, 0, source_has_slots ? slot : token, columns ? clamped(columns[col]) : col);
      }
      MATMILL_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const int64_t col = first + int64_t{i} * workers;
        if (col < slots.cols) store_float(slots.values, 0, slot, col, exact_mul(weight, values[i]));
      }
    }
  }

 private:
  static constexpr int kInFlight = 4;

  [[nodiscard]] MATMILL_HD int64_t clamped(int64_t col) const {
    return lesser(greater<int64_t>(col, 0), slots.cols - 1);
  }

  /// The last expert that starts at or before the slot.
  [[nodiscard]] MATMILL_HD int32_t expert_of(int32_t slot) const {
    int32_t first = 0;
    for (int32_t end = experts; end - first > 1;) {
      const int32_t middle = first + (end - first) / 2;
      (offsets[middle] <= slot ? first : end) = middle;
    }
    return first;
  }
};

/// A block for each (token, choice) pair.
struct ArrangeSlots {
  using Params = ArrangeStep;
  static constexpr int kThreads = 256;
  static constexpr int kMinBlocks = 4;

  static MATMILL_DEVICE void run(const Params& step) {
    wait_for_previous_kernel();
    release_next_kernel();
    step.run_pair(static_cast<int32_t>(block_index()), thread_index(), kThreads);
  }
};

}  // namespace matmill::kernels
