// A layer's weighted sum as work items of its second product, which read the experts' rows while L2 still has them.
// The arithmetic is that of moe/combine.cuh.
#pragma once

#include "kernels/hopper/epilogue.cuh"
#include "kernels/hopper/grouped_params.cuh"
#include "kernels/moe/last_use.cuh"

namespace matmill::kernels {

/// A warp takes four tokens by one tile of columns at a time, and has eight rows of each in flight.
class WeightedSum {
 public:
  MATMILL_DEVICE WeightedSum(const GroupedParams& params, const WorkItem& item)
      : p_(params.sum), rows_(params.epilogue.out), item_(item), done_(params.plan.items_done + item.slice) {}

  /// For the eight consuming warps.
  MATMILL_DEVICE void run() const { rows_.type == DType::bf16 ? run<DType::bf16>() : run<DType::f16>(); }

 private:
  static constexpr int kTokens = kSumTokens / 8;
  static constexpr int kChoices = kWarpSize / kTokens;
  static constexpr int kTileColumns = 4 * kSlabRows;

  struct Choice {
    int32_t slot;
    float weight;
  };

  const CombineParams& p_;
  const View& rows_;
  const WorkItem& item_;
  const int32_t* done_;

  [[nodiscard]] MATMILL_DEVICE Choice choice_of_lane(int first_token, int first_choice) const {
    const int token = first_token + lane_index() / kChoices;
    const int choice = first_choice + lane_index() % kChoices;
    if (token >= item_.first_row + item_.rows || choice >= p_.top_k) return {-1, 0};
    return {p_.slot_of_pair[int64_t{token} * p_.top_k + choice],
            p_.weights.data != nullptr ? load_float(p_.weights, 0, token, choice) : 1};
  }

  template <DType kType>
  MATMILL_DEVICE void add(float (&sums)[kTokens][8], Choice own, int first_column) const {
    const auto row_bytes = static_cast<uint32_t>(2 * rows_.row_stride);
    const uint16_t* const tile = static_cast<const uint16_t*>(rows_.data) + first_column;
    const uint32_t chosen = ballot(own.slot >= 0);
    const uint32_t wanted = first_column + lane_index() * 8 < p_.out.cols ? chosen : 0;
    Words<4> rows[kWarpSize];
    MATMILL_UNROLL
    for (int i = 0; i < kWarpSize; ++i)
      rows[i] = load_last_time_if((wanted >> i & 1) != 0,
                                  stepped(tile + lane_index() * 8, shuffle_bits(own.slot, i), row_bytes));
    sync_warp();  // keeps all those loads in flight together
    MATMILL_UNROLL
    for (int i = 0; i < kWarpSize; ++i) {
      const float weight = shuffle(own.slot < 0 ? 0.0F : own.weight, i);
      MATMILL_UNROLL
      for (int j = 0; j < 8; ++j)
        sums[i / kChoices][j] =
            exact_fma(weight, decode_half<kType>(rows[i].word[j / 2], j % 2), sums[i / kChoices][j]);
    }
    MATMILL_UNROLL
    for (float(&token)[8] : sums) pin(token);
    sync_warp();
    MATMILL_UNROLL
    for (int line = 0; line < kTileColumns; line += kLineBytes / 2) {
      if (own.slot >= 0 && first_column + line < p_.out.cols)
        discard_line(const_cast<void*>(stepped(tile + line, own.slot, row_bytes)));
    }
  }

  template <DType kType>
  MATMILL_DEVICE void run() const {
    const int first_token = item_.first_row + warp_index() * kTokens;
    const Choice first_choices = choice_of_lane(first_token, 0);
    while (read_published(done_) < item_.awaited) doze();
    sync_warp();
    MATMILL_ROLLED
    for (int tile = item_.first_tile; tile < item_.first_tile + item_.tiles; ++tile) {
      float sums[kTokens][8] = {};
      MATMILL_ROLLED
      for (int first = 0; first < p_.top_k; first += kChoices)
        add<kType>(sums, first == 0 ? first_choices : choice_of_lane(first_token, first), tile * kTileColumns);
      const int column = tile * kTileColumns + lane_index() * 8;
      MATMILL_UNROLL
      for (int i = 0; i < kTokens; ++i) {
        if (first_token + i >= item_.first_row + item_.rows || column >= p_.out.cols) break;
        store_words(
            static_cast<uint16_t*>(p_.out.values.data) + element_offset(p_.out.values, 0, first_token + i, 0) + column,
            round_two_fragments(kType, sums[i]));
      }
    }
  }
};

}  // namespace matmill::kernels
