// The gradients that are plain sums: of the biases, and of the router's weights. Each adds in a fixed order.
#pragma once

#include "kernels/training/slot_steps.cuh"

namespace matmill::kernels {

/// out[e, c] = the sum over expert e's slots of weight * source[slot, c].
struct BiasGradientStep {
  static constexpr int kCols = 64;

  SlotSource source;
  const int32_t* offsets;
  Tensor out;

  [[nodiscard]] MATMILL_HD int64_t across() const { return ceil_div(out.cols, kCols); }
  [[nodiscard]] int64_t blocks() const { return out.batches * across(); }
  [[nodiscard]] bool has_vectors() const { return has_whole_halves(out.cols, source.values); }

  /// One worker's share of the eight columns from `col`.
  template <bool kVectors>
  MATMILL_DEVICE void add(int64_t expert, int64_t col, int worker, int workers, float (&sums)[kChunk]) const {
    constexpr int kInFlight = 4;
    const Segment slots = {0, offsets[expert], offsets[expert + 1] - offsets[expert]};
    for (int first = worker; first < slots.rows; first += kInFlight * workers) {
      SlotSource::Loaded loaded[kInFlight];
      MATMILL_UNROLL
      for (int j = 0; j < kInFlight; ++j) {
        loaded[j] = source.load<kVectors>(SlotSpot::in(slots, first + j * workers, col, out.cols));
      }
      MATMILL_UNROLL
      for (const auto& [halves, weight] : loaded) {
        MATMILL_UNROLL
        for (int i = 0; i < kChunk; ++i) {
          const bool is_bf16 = source.values.type == DType::bf16;
          const float value = is_bf16 ? DenseChunk<DType::bf16>{halves}[i] : DenseChunk<DType::f16>{halves}[i];
          sums[i] = exact_fma(weight, value, sums[i]);
        }
      }
    }
  }
};

template <bool kVectors>
struct SumBiasGradient {
  using Params = BiasGradientStep;
  static constexpr int kThreads = 256;
  static constexpr int kMinBlocks = 3;

  static MATMILL_DEVICE void run(const Params& p) {
    constexpr int kRowLanes = Params::kCols / kChunk;
    constexpr int kWorkers = kThreads / kRowLanes;
    MATMILL_SHARED float shares[kWorkers][Params::kCols];
    const int64_t expert = block_index() / p.across();
    const int64_t first_col = block_index() % p.across() * Params::kCols;
    const int worker = thread_index() / kRowLanes;
    const int own_col = thread_index() % kRowLanes * kChunk;
    wait_for_previous_kernel();
    float sums[kChunk] = {};
    p.add<kVectors>(expert, first_col + own_col, worker, kWorkers, sums);
    MATMILL_UNROLL
    for (int i = 0; i < kChunk; ++i) shares[worker][own_col + i] = sums[i];
    sync_block();
    if (thread_index() >= Params::kCols || first_col + thread_index() >= p.out.cols) return;
    float sum = 0;
    for (const auto& share : shares) sum += share[thread_index()];
    store_float(p.out.values, expert, 0, first_col + thread_index(), sum);
  }
};

/// A choice's weight gets the sum of its slot's dots, plus the product of two rows: its token's, and either its slot's
/// or, as with a bias, its expert's.
struct RouterGradientStep {
  static constexpr int kPairsPerBlock = 4;

  Choices choices;
  const int32_t* slot_of_pair;
  const float* dots;
  int64_t dot_count;  ///< of each slot
  View by_token;
  View other;
  bool other_has_slots;
  int64_t cols;  ///< 0 for no product
  View out;

  [[nodiscard]] int64_t blocks() const { return ceil_div(int64_t{choices.pairs}, kPairsPerBlock); }

  [[nodiscard]] MATMILL_HD float share(uint32_t pair, int worker, int workers) const {
    const int64_t slot = slot_of_pair[pair];
    if (slot < 0) return 0;
    float sum = 0;
    for (int64_t i = worker; i < dot_count; i += workers) sum += dots[slot * dot_count + i];
    const int64_t expert = choices.any_expert(pair);
    const int64_t start = other_has_slots ? slot * other.row_stride : expert * other.batch_stride;
    for (int64_t col = worker; col < cols; col += workers) {
      sum = exact_fma(load_float(by_token, 0, pair / choices.top_k, col),
                      load_float(other.data, other.type, start + col * other.col_stride), sum);
    }
    return sum;
  }

  MATMILL_HD void store(uint32_t pair, float sum) const {
    store_float(out, 0, pair / choices.top_k, pair % choices.top_k, sum);
  }
};

/// A warp for each pair.
struct SumRouterGradient {
  using Params = RouterGradientStep;
  static constexpr int kThreads = Params::kPairsPerBlock * kWarpSize;
  static constexpr int kMinBlocks = 8;

  static MATMILL_DEVICE void run(const Params& p) {
    const auto pair = static_cast<uint32_t>(block_index() * Params::kPairsPerBlock + warp_index());
    wait_for_previous_kernel();
    if (pair >= p.choices.pairs) return;
    float sum = p.share(pair, lane_index(), kWarpSize);
    MATMILL_UNROLL
    for (int mask = 1; mask < kWarpSize; mask *= 2) sum += shuffle_xor(sum, mask);
    if (lane_index() == 0) p.store(pair, sum);
  }
};

}  // namespace matmill::kernels
