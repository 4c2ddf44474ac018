// The weighted sum of each token's expert outputs.
#pragma once

#include "kernels/elements.cuh"
#include "kernels/moe/last_use.cuh"

namespace matmill::kernels {

struct CombineParams {
  static constexpr int kThreads = 128;
  static constexpr int kVector = 8;

  const int32_t* slot_of_pair;
  View weights;  ///< null for 1
  int32_t top_k;
  void* expert_out;  ///< holds anything afterwards
  Tensor out;

  /// Whether every row of both matrices is whole 16-byte vectors.
  [[nodiscard]] bool has_vector_rows() const {
    const auto addresses = reinterpret_cast<uint64_t>(expert_out) | reinterpret_cast<uint64_t>(out.values.data);
    return addresses % 16 == 0 && out.cols % kVector == 0 && out.values.col_stride == 1 &&
           out.values.row_stride % kVector == 0;
  }

  [[nodiscard]] MATMILL_HD int64_t blocks_per_token(bool vectors) const {
    return ceil_div(out.cols, vectors ? kThreads * kVector : kThreads);
  }
};

/// kType is that of the expert outputs. A thread sums one vector, or else one element, of one token.
template <DType kType, bool kVectors>
struct Combine {
  using Params = CombineParams;
  static constexpr int kThreads = Params::kThreads;
  static constexpr int kMinBlocks = 6;

  static MATMILL_DEVICE void run(const Params& p) {
    const auto block = static_cast<uint32_t>(block_index());
    const auto per_token = static_cast<uint32_t>(p.blocks_per_token(kVectors));
    const int64_t token = block / per_token;
    const int64_t col = (int64_t{block % per_token} * kThreads + thread_index()) * kWidth;
    const bool inside = col < p.out.cols;
    release_next_kernel();
    wait_for_previous_kernel();

    float sums[kWidth] = {};
    for (int first = 0; first < p.top_k; first += kInFlight) {
      // Lane j fetches choice j, so a warp waits for memory twice in all: here, and for the rows.
      const int choice = first + lane_index();
      const bool fetches = lane_index() < kInFlight && choice < p.top_k;
      const int32_t lane_slot = fetches ? p.slot_of_pair[token * p.top_k + choice] : -1;
      const float given = fetches && p.weights.data != nullptr ? load_float(p.weights, 0, token, choice) : 1.0F;
      const float lane_weight = lane_slot < 0 ? 0.0F : given;
      Words<4> rows[kInFlight] = {};
      MATMILL_UNROLL
      for (int j = 0; j < kInFlight; ++j) {
        const auto slot = static_cast<int32_t>(shuffle_bits(static_cast<uint32_t>(lane_slot), j));
        if (inside && slot >= 0) rows[j] = load(static_cast<const uint16_t*>(p.expert_out) + slot * p.out.cols + col);
      }
      MATMILL_UNROLL
      for (int j = 0; j < kInFlight; ++j) {
        const float weight = shuffle(lane_weight, j);
        MATMILL_UNROLL
        for (int i = 0; i < kWidth; ++i) {
          sums[i] = exact_fma(weight, decode_half<kType>(rows[j].word[i / 2], i % 2), sums[i]);
        }
      }
    }
    if (inside) store(p.out.values, element_offset(p.out.values, 0, token, col), sums);
    if constexpr (kVectors) discard_rows(p, token, col);
  }

 private:
  static constexpr int kWidth = kVectors ? Params::kVector : 1;
  static constexpr int kInFlight = 8;

  /// No other token reads these rows. The eight lanes that have read a line share out its choices.
  static MATMILL_DEVICE void discard_rows(const Params& p, int64_t token, int64_t col) {
    constexpr int kLineColumns = kLineBytes / sizeof(uint16_t);
    constexpr int kLineLanes = kLineColumns / kWidth;
    sync_warp();
    if (col >= p.out.cols || p.out.cols % kLineColumns != 0 ||
        reinterpret_cast<uint64_t>(p.expert_out) % kLineBytes != 0)
      return;
    for (int choice = lane_index() % kLineLanes; choice < p.top_k; choice += kLineLanes) {
      const int32_t slot = p.slot_of_pair[token * p.top_k + choice];
      if (slot >= 0) discard_line(static_cast<uint16_t*>(p.expert_out) + slot * p.out.cols + col - col % kLineColumns);
    }
  }

  static MATMILL_DEVICE Words<4> load(const uint16_t* address) {
    if constexpr (kVectors) {
      return load_last_time(address);
    } else {
      return {{*address}};
    }
  }

  template <DType kOut>
  static MATMILL_DEVICE void store_halves(uint16_t* address, const float* sums) {
    store_words<4>(address, {{encode_pair<kOut>(sums[0], sums[1]), encode_pair<kOut>(sums[2], sums[3]),
                              encode_pair<kOut>(sums[4], sums[5]), encode_pair<kOut>(sums[6], sums[7])}});
  }

  static MATMILL_DEVICE void store_floats(float* address, const float* sums) {
    store_words<4>(address, {{float_bits(sums[0]), float_bits(sums[1]), float_bits(sums[2]), float_bits(sums[3])}});
  }

  static MATMILL_DEVICE void store(const View& out, int64_t offset, const float (&sums)[kWidth]) {
    if constexpr (!kVectors) {
      store_float(out.data, out.type, offset, sums[0]);
    } else if (out.type == DType::bf16) {
      store_halves<DType::bf16>(static_cast<uint16_t*>(out.data) + offset, sums);
    } else if (out.type == DType::f16) {
      store_halves<DType::f16>(static_cast<uint16_t*>(out.data) + offset, sums);
    } else {
      store_floats(static_cast<float*>(out.data) + offset, sums);
      store_floats(static_cast<float*>(out.data) + offset + 4, sums + 4);
    }
  }
};

}  // namespace matmill::kernels
