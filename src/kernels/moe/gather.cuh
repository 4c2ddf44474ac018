// A layer's step before a product that cannot gather. run_slot() is shared between `workers` threads on a GPU, and has
// one on the CPU.
#pragma once

#include "kernels/elements.cuh"
#include "kernels/simt.cuh"

namespace matmill::kernels {

/// Copies each used slot's token, with its scales.
struct GatherTokens {
  Tensor tokens;
  Tensor slots;  ///< with contiguous rows and scales; an fp8-tensor scale is not copied
  const int32_t* token_of_slot;
  const int32_t* used_slots;

  MATMILL_HD void run_slot(int64_t slot, int worker, int workers) const {
    if (slot >= *used_slots) return;
    const int64_t token = token_of_slot[slot];
    const int bytes = bits_of(tokens.values.type) / 8;
    const auto* source = static_cast<const uint8_t*>(tokens.values.data) + token * tokens.values.row_stride * bytes;
    auto* target = static_cast<uint8_t*>(slots.values.data) + slot * slots.values.row_stride * bytes;
    const int64_t row_bytes = tokens.cols * bytes;
    const uint64_t bits = reinterpret_cast<uint64_t>(source) | reinterpret_cast<uint64_t>(target) | row_bytes;
    if (tokens.values.col_stride == 1 && bits % sizeof(Vector) == 0) {
      copy<Vector>(source, 1, target, row_bytes / static_cast<int64_t>(sizeof(Vector)), worker, workers);
    } else if (bytes == 2) {
      copy<uint16_t>(source, tokens.values.col_stride, target, tokens.cols, worker, workers);
    } else {
      copy<uint8_t>(source, tokens.values.col_stride, target, tokens.cols, worker, workers);
    }
    if (scale_block(tokens).rows != 1) return;
    if (tokens.scales.type == DType::f32) return copy_scales<float>(token, slot, worker, workers);
    copy_scales<uint8_t>(token, slot, worker, workers);
  }

 private:
  using Vector = Words<4>;

  template <class T>
  static MATMILL_HD void copy(const void* source, int64_t stride, void* target, int64_t count, int worker,
                              int workers) {
    for (int64_t i = worker; i < count; i += workers) {
      static_cast<T*>(target)[i] = static_cast<const T*>(source)[i * stride];
    }
  }

  template <class T>
  MATMILL_HD void copy_scales(int64_t token, int64_t slot, int worker, int workers) const {
    copy<T>(static_cast<const T*>(tokens.scales.data) + token * tokens.scales.row_stride, tokens.scales.col_stride,
            static_cast<T*>(slots.scales.data) + slot * slots.scales.row_stride, scale_cols(tokens), worker, workers);
  }
};

/// A block for each slot.
struct GatherSlots {
  using Params = GatherTokens;
  static constexpr int kThreads = 128;
  static constexpr int kMinBlocks = 4;

  static MATMILL_DEVICE void run(const Params& step) {
    wait_for_previous_kernel();
    step.run_slot(block_index(), thread_index(), kThreads);
  }
};

}  // namespace matmill::kernels
