// Routing for training. The sum in a weight's gradient runs over an expert's slots, so their order must never change.
#pragma once

#include "kernels/elements.cuh"
#include "kernels/groups.cuh"
#include "kernels/moe/route.cuh"

namespace matmill::kernels {

struct SortStep {
  RouteParams route;
  View weights;
  float* weight_of_slot;

  [[nodiscard]] int64_t blocks() const { return route.choices.experts; }

  MATMILL_HD void copy_weight(uint32_t pair, int32_t slot) const {
    weight_of_slot[slot] = load_float(weights, 0, pair / route.choices.top_k, pair % route.choices.top_k);
  }
};

/// A stable sort, with a block for each expert. Each warp takes a span of the pairs twice: to count, and to place.
/// Placing leaves just the pairs in `token_of_slot`, so that no warp waits for a weight.
struct SortPairs {
  using Params = SortStep;
  static constexpr int kThreads = kWarpSize * kWarpSize;
  static constexpr int kMinBlocks = 1;

  static MATMILL_DEVICE void run(const Params& p) {
    const Choices& choices = p.route.choices;
    wait_for_previous_kernel();
    release_next_kernel();
    if (choices.ids.type == DType::i64) return choices.is_dense() ? sort<int64_t, true>(p) : sort<int64_t, false>(p);
    choices.is_dense() ? sort<int32_t, true>(p) : sort<int32_t, false>(p);
  }

 private:
  static constexpr int kWarps = kThreads / kWarpSize;
  static constexpr int kInFlight = 16;
  static constexpr uint32_t kStride = kInFlight * kWarpSize;

  /// Calls visit(pair, its expert) in step with the warp. Pairs past the end have no expert.
  template <class Id, bool kDense, class Visit>
  static MATMILL_DEVICE void for_each_pair(const Choices& choices, Visit visit) {
    const uint32_t span = round_up(ceil_div(choices.pairs, uint32_t{kWarps}), kStride);
    const uint32_t end = lesser(span * (warp_index() + 1), choices.pairs);
    for (uint32_t first = span * warp_index(); first < end; first += kStride) {
      const auto pair = [&](int i) { return first + i * kWarpSize + lane_index(); };
      uint32_t experts[kInFlight];
      // A load under a condition would wait for the one before it.
      MATMILL_UNROLL
      for (int i = 0; i < kInFlight; ++i) experts[i] = choices.global_id<Id, kDense>(lesser(pair(i), end - 1));
      if (choices.expert_map != nullptr) {
        MATMILL_UNROLL
        for (uint32_t& expert : experts) expert = choices.mapped(expert);
      }
      MATMILL_UNROLL
      for (int i = 0; i < kInFlight; ++i) visit(pair(i), pair(i) < end ? experts[i] : Choices::kNone);
    }
  }

  template <class Id, bool kDense>
  static MATMILL_DEVICE void sort(const Params& p) {
    MATMILL_SHARED uint32_t belows[kWarps];
    MATMILL_SHARED uint32_t owns[kWarps];
    const RouteParams& route = p.route;
    const auto own_expert = static_cast<uint32_t>(block_index());
    uint32_t below = 0;
    uint32_t own = 0;
    for_each_pair<Id, kDense>(route.choices, [&](uint32_t /*pair*/, uint32_t expert) {
      below += expert < own_expert ? 1 : 0;
      own += expert == own_expert ? 1 : 0;
    });
    below = warp_total(below);
    own = warp_total(own);
    const int lane = lane_index();
    if (lane == 0) belows[warp_index()] = below, owns[warp_index()] = own;
    sync_block();

    const uint32_t first = warp_total(belows[lane]);
    const uint32_t end = first + warp_total(owns[lane]);
    uint32_t next = first + warp_total(lane < warp_index() ? owns[lane] : 0);
    if (thread_index() == 0 && own_expert == 0) route.offsets[0] = 0;
    if (thread_index() == 0) route.offsets[own_expert + 1] = static_cast<int32_t>(end);
    for_each_pair<Id, kDense>(route.choices, [&](uint32_t pair, uint32_t expert) {
      const uint32_t owned = ballot(expert == own_expert);
      if (owned == 0) return;
      if (expert == own_expert)
        route.token_of_slot[next + count_bits(owned & ((1U << lane) - 1))] = static_cast<int32_t>(pair);
      next += count_bits(owned);
    });
    for (int64_t pair = block_index() * kThreads + thread_index(); pair < route.choices.pairs;
         pair += block_count() * kThreads) {
      if (route.choices.expert<Id, kDense>(static_cast<uint32_t>(pair)) >= route.choices.experts)
        route.slot_of_pair[pair] = -1;
    }
    sync_block();

    for (uint32_t slot = first + thread_index(); slot < end; slot += kThreads) {
      const auto pair = static_cast<uint32_t>(route.token_of_slot[slot]);
      route.slot_of_pair[pair] = static_cast<int32_t>(slot);
      route.token_of_slot[slot] = static_cast<int32_t>(pair / route.choices.top_k);
      p.copy_weight(pair, static_cast<int32_t>(slot));
    }
  }
};

constexpr int kSlotTile = 128;

/// Cuts each expert's rows into tiles of kSlotTile, of which only its last is short. Tiles that are left have no rows.
struct TileListStep {
  GroupIndex groups;
  Segment* tiles;
  int32_t capacity;         ///< of `tiles`; ranges that overlap could need more, and are cut short
  int32_t* padded_offsets;  ///< [experts + 1]: the offsets that the experts would have if every tile were full

  [[nodiscard]] static int64_t blocks() { return 1; }

  [[nodiscard]] MATMILL_HD int32_t tiles_of(int32_t expert) const {
    return static_cast<int32_t>(ceil_div(int64_t{groups.segment(expert).rows}, kSlotTile));
  }

  /// Gives the end of its tiles.
  [[nodiscard]] MATMILL_HD int32_t list(int32_t expert, int32_t first) const {
    const Segment rows = groups.segment(expert);
    const int32_t end = lesser(first + tiles_of(expert), capacity);
    for (int32_t tile = first; tile < end; ++tile) {
      const int32_t done = (tile - first) * kSlotTile;
      tiles[tile] = {expert, rows.first_row + done, lesser(rows.rows - done, kSlotTile)};
    }
    if (expert == 0) padded_offsets[0] = 0;
    padded_offsets[expert + 1] = end * kSlotTile;
    return end;
  }
};

struct ListTiles {
  using Params = TileListStep;
  static constexpr int kThreads = kWarpSize;
  static constexpr int kMinBlocks = 1;

  static MATMILL_DEVICE void run(const Params& p) {
    wait_for_previous_kernel();
    release_next_kernel();
    int32_t used = 0;
    for (int64_t first = 0; first < p.groups.experts; first += kWarpSize) {
      const auto expert = static_cast<int32_t>(first + lane_index());
      const bool exists = first + lane_index() < p.groups.experts;
      const int32_t count = exists ? p.tiles_of(expert) : 0;
      const int32_t start = used + static_cast<int32_t>(warp_running_total(count)) - count;
      used = static_cast<int32_t>(warp_max(exists ? p.list(expert, start) : 0));
    }
    for (int32_t tile = used + lane_index(); tile < p.capacity; tile += kWarpSize) p.tiles[tile] = {};
  }
};

}  // namespace matmill::kernels
