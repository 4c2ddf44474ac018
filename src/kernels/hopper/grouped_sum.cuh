// A layer's weighted sum within its second product, which reads the experts' rows while L2 still has them.
// The arithmetic is that of moe/combine.cuh.
#pragma once

#include "kernels/hopper/epilogue.cuh"
#include "kernels/hopper/grouped_tile.cuh"
#include "kernels/moe/last_use.cuh"

namespace matmill::kernels {

/// How the blocks learn from each other which slices are complete. A fence takes longer than a tile with a short k, so
/// that has a warp to itself.
template <GroupedShape kShape>
class SliceProgress {
 public:
  /// Before the block's first barrier.
  static MATMILL_DEVICE void clear() {
    if (thread_index() < kMostSlices) notes().items[thread_index()] = 0;
    if (thread_index() < 8) notes().reached[thread_index()] = 0;
    if (thread_index() == 0) notes().complete_slices = 0;
  }

  /// For a consuming warp, between items.
  static MATMILL_DEVICE void reach(int slice) {
    sync_warp();
    int32_t& reached = notes().reached[warp_index()];
    if (lane_index() == 0 && slice != reached) tell_block(reached, slice);
  }

  static MATMILL_DEVICE int complete_slices() {
    const int count = uniform(read_from_block(notes().complete_slices));
    sync_warp();
    return count;
  }

  /// Counts the block's items of each slice that its consumers have left, and tells them what all blocks have counted.
  static MATMILL_DEVICE void follow(const GroupedParams& p) {
    const int per_slice = p.order.count(*p.plan.header);
    if (!elect_one()) return;
    for (int reported = 0, complete = 0; complete < p.sliced.slices;) {
      int reached = p.sliced.slices;
      MATMILL_UNROLL
      for (const int32_t& of_warp : notes().reached) reached = lesser(reached, read_from_block(of_warp));
      if (reported < reached) {
        publish_writes();
        for (; reported < reached; ++reported) atomic_add(p.plan.items_done + reported, notes().items[reported]);
      } else if (complete < reported && read_published(p.plan.items_done + complete) == per_slice) {
        tell_block(notes().complete_slices, ++complete);
      } else {
        doze();
      }
    }
  }

 private:
  static MATMILL_DEVICE SumNotes& notes() { return GroupedTile<kShape>::sum_notes(); }
};

/// A consuming warp's share, which is the same tokens in every slice. It takes four by one tile of columns at a time,
/// and has eight rows of each in flight.
template <GroupedShape kShape>
class WeightedSum {
 public:
  MATMILL_DEVICE explicit WeightedSum(const GroupedParams& params)
      : params_(params), p_(params.sum), rows_(params.epilogue.out) {
    if constexpr (kShape.sums) notes().first_choices[thread_index()] = choice_of_lane(own_token(), 0);
  }

  /// Before an item of `next_slice`: sums the slices that are complete.
  MATMILL_DEVICE void catch_up(int next_slice) {
    SliceProgress<kShape>::reach(next_slice);
    MATMILL_ROLLED
    for (; slice_ < SliceProgress<kShape>::complete_slices(); ++slice_)
      rows_.type == DType::bf16 ? sum_slice<DType::bf16>() : sum_slice<DType::f16>();
  }

  /// Nothing waits before this, and all items come from the counter. So those that it waits for belong to running
  /// blocks, however few of them the card holds at once.
  MATMILL_DEVICE void finish() {
    MATMILL_ROLLED
    for (; slice_ < params_.sliced.slices; doze()) catch_up(params_.sliced.slices);
  }

 private:
  using Choice = SumNotes::Choice;
  static constexpr int kWarps = 8;
  static constexpr int kTokens = 4;
  static constexpr int kChoices = kWarpSize / kTokens;
  static constexpr int kTileColumns = 4 * kSlabRows;

  const GroupedParams& params_;
  const CombineParams& p_;
  const View& rows_;
  int slice_ = 0;

  static MATMILL_DEVICE SumNotes& notes() { return GroupedTile<kShape>::sum_notes(); }
  static MATMILL_DEVICE int own_token() { return (static_cast<int>(blockIdx.x) * kWarps + warp_index()) * kTokens; }

  [[nodiscard]] MATMILL_DEVICE Choice choice_of_lane(int first_token, int first_choice) const {
    const int token = first_token + lane_index() / kChoices;
    const int choice = first_choice + lane_index() % kChoices;
    if (token >= p_.out.rows || choice >= p_.top_k) return {-1, 0};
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
  MATMILL_DEVICE void sum_tile(int first_token, int tile) const {
    float sums[kTokens][8] = {};
    MATMILL_ROLLED
    for (int first = 0; first < p_.top_k; first += kChoices) {
      const bool is_noted = first == 0 && first_token == own_token();
      add<kType>(sums, is_noted ? notes().first_choices[thread_index()] : choice_of_lane(first_token, first),
                 tile * kTileColumns);
    }
    const int column = tile * kTileColumns + lane_index() * 8;
    MATMILL_UNROLL
    for (int i = 0; i < kTokens; ++i) {
      if (first_token + i >= p_.out.rows || column >= p_.out.cols) break;
      store_words(
          static_cast<uint16_t*>(p_.out.values.data) + element_offset(p_.out.values, 0, first_token + i, 0) + column,
          round_two_fragments(kType, sums[i]));
    }
  }

  template <DType kType>
  MATMILL_DEVICE void sum_slice() const {
    const int tiles = params_.order.tall.tiles;
    const int end = lesser((slice_ + 1) * tiles, params_.sliced.all_tall_tiles);
    MATMILL_ROLLED
    for (int token = uniform(own_token()); token < p_.out.rows;
         token += static_cast<int>(gridDim.x) * kWarps * kTokens) {
      MATMILL_ROLLED
      for (int tile = slice_ * tiles; tile < end; ++tile) sum_tile<kType>(token, tile);
    }
  }
};

}  // namespace matmill::kernels
