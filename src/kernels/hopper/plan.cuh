// Turns a group index into the grouped kernel's list of work. The host includes this too.
#pragma once

#include "kernels/groups.cuh"
#include "kernels/warp_sums.cuh"

namespace matmill::kernels {

constexpr int kMaxChunkRows = 128;
constexpr int kMaxShortRows = 64;
constexpr int kMostSlices = 64;

/// A segment is cut into as few chunks as fit a tile. They have consecutive entries, so any one locates them all.
struct alignas(16) Chunk {
  Segment segment;
  int32_t index;
};

struct alignas(16) PlanHeader {
  int32_t tall_chunks;
  int32_t short_chunks;
  int32_t items_taken[2];  ///< the grouped kernel's counter, for each of the products that may share the plan
};

/// Tall chunks (over kMaxShortRows) and short ones are listed apart, each in the order of their segments.
struct Plan {
  PlanHeader* header;
  Chunk* tall;
  Chunk* short_ones;
  int32_t* items_done;  ///< [kMostSlices]: see SlicedOrder
  /// Of a layer's first product: how many blocks have ended, then for each segment its finished tiles times their rows.
  int32_t* progress;
  int32_t tall_capacity;  ///< only segments that overlap can overflow it; those chunks are dropped
};

struct PlanGroups {
  struct Params {
    GroupIndex groups;
    Plan plan;
  };
  static constexpr int kThreads = 256;
  static constexpr int kMinBlocks = 1;

  static MATMILL_DEVICE void run(const Params& params) {
    MATMILL_SHARED Counts of_warps[kThreads / kWarpSize];
    const Plan& plan = params.plan;
    release_next_kernel();
    wait_for_previous_kernel();
    Counts listed = {};
    for (int32_t first = 0; first < params.groups.segments(); first += kThreads) {
      const int32_t i = first + thread_index();
      const Segment segment = i < params.groups.segments() ? params.groups.segment(i) : Segment{};
      const bool is_tall = segment.rows > kMaxShortRows;
      const Counts own = {is_tall ? ceil_div(segment.rows, kMaxChunkRows) : 0, !is_tall && segment.rows > 0 ? 1 : 0};
      const Counts in_warp = {static_cast<int32_t>(warp_running_total(own.tall)),
                              static_cast<int32_t>(warp_running_total(own.short_ones))};
      if (first > 0) sync_block();
      if (lane_index() == kWarpSize - 1) of_warps[warp_index()] = in_warp;
      sync_block();
      Counts end = listed + in_warp;
      for (int warp = 0; warp < kThreads / kWarpSize; ++warp) {
        if (warp < warp_index()) end = end + of_warps[warp];
        listed = listed + of_warps[warp];
      }
      if (i < params.groups.segments()) plan.progress[1 + i] = 0;
      if (own.short_ones > 0) plan.short_ones[end.short_ones - 1] = {segment, 0};
      for (int32_t chunk = 0, place = end.tall - own.tall; place < lesser(end.tall, plan.tall_capacity); ++chunk) {
        plan.tall[place++] = end.tall <= plan.tall_capacity ? Chunk{segment, chunk} : Chunk{};
      }
    }
    if (thread_index() < kMostSlices) plan.items_done[thread_index()] = 0;
    if (thread_index() == 0) plan.progress[0] = 0;
    if (thread_index() == 0) *plan.header = {lesser(listed.tall, plan.tall_capacity), listed.short_ones, {}};
  }

 private:
  /// Of chunks.
  struct Counts {
    int32_t tall;
    int32_t short_ones;

    MATMILL_DEVICE Counts operator+(Counts other) const { return {tall + other.tall, short_ones + other.short_ones}; }
  };
};

/// Some rows of one expert, times a run of tiles along n.
struct alignas(16) WorkItem {
  int32_t expert;
  int32_t first_row;
  int32_t rows;
  int32_t first_tile;
  int32_t tiles;  ///< 0: there is no more work
  int32_t tall;
  int32_t slice;
  int32_t segment_rows;
};

/// How the tiles along n of one kind of chunk are bundled into items.
struct Tiling {
  int32_t tiles;
  int32_t tiles_per_item;

  [[nodiscard]] MATMILL_HD constexpr int32_t items() const { return ceil_div(tiles, tiles_per_item); }
};

/// Numbers the items. Tall ones are bound by arithmetic and short ones by memory, so they alternate; the short ones
/// that remain make a fine-grained tail.
struct ItemOrder {
  Tiling tall;
  Tiling short_ones;

  [[nodiscard]] MATMILL_HD int32_t count(PlanHeader header) const {
    return header.tall_chunks * tall.items() + header.short_chunks * short_ones.items();
  }

  [[nodiscard]] MATMILL_HD WorkItem item(const Plan& plan, PlanHeader header, int32_t number) const {
    const int32_t tall_items = header.tall_chunks * tall.items();
    const int32_t short_items = header.short_chunks * short_ones.items();
    if (number >= tall_items + short_items) return {};
    const int32_t pairs = lesser(tall_items, short_items);
    const bool paired = number < 2 * pairs;
    const bool is_tall = paired ? number % 2 == 0 : number - pairs < tall_items;
    const int32_t place = paired ? number / 2 : number - (is_tall ? pairs : tall_items);
    const Tiling tiling = is_tall ? tall : short_ones;
    const Chunk entry = (is_tall ? plan.tall : plan.short_ones)[place / tiling.items()];

    // The chunks of a segment vary fastest, so blocks that share weights read them at the same time.
    const Segment segment = entry.segment;
    const int32_t chunks = greater(ceil_div(segment.rows, kMaxChunkRows), 1);
    const int32_t within = entry.index * tiling.items() + place % tiling.items();
    const int32_t chunk_rows = round_up(ceil_div(segment.rows, chunks), 32);
    const int32_t skipped = within % chunks * chunk_rows;
    const int32_t first_tile = within / chunks * tiling.tiles_per_item;
    return {segment.expert,
            segment.first_row + skipped,
            lesser(chunk_rows, segment.rows - skipped),
            first_tile,
            lesser(tiling.tiles_per_item, tiling.tiles - first_tile),
            is_tall,
            0,
            segment.rows};
  }
};

/// The order of a product that also makes the layer's weighted sum. All experts finish one slice of the columns before
/// the next, so that their rows are still in L2 when they are summed. Plan::items_done counts each slice's finished
/// items.
struct SlicedOrder {
  int32_t slices;
  int32_t all_tall_tiles;  ///< along n
  int32_t all_short_tiles;

  /// `order` is that of one slice. An item without rows is to be skipped, but counts as finished.
  [[nodiscard]] MATMILL_HD WorkItem item(const ItemOrder& order, const Plan& plan, PlanHeader header,
                                         int32_t number) const {
    const int32_t per_slice = order.count(header);
    if (number >= slices * per_slice) return {};
    WorkItem item = order.item(plan, header, number % per_slice);
    item.slice = number / per_slice;
    item.first_tile += item.slice * (item.tall != 0 ? order.tall : order.short_ones).tiles;
    const int32_t tiles_left = (item.tall != 0 ? all_tall_tiles : all_short_tiles) - item.first_tile;
    item.tiles = greater(lesser(item.tiles, tiles_left), 1);
    if (tiles_left <= 0) item.rows = 0;
    return item;
  }
};

}  // namespace matmill::kernels
