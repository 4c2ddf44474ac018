// The grouped kernel's scheduler: one warp, which claims the block's items and queues them for the other roles.
#pragma once

#include "kernels/hopper/grouped_tile.cuh"

namespace matmill::kernels {

template <GroupedShape kShape>
class GroupedSchedule {
  using Tile = GroupedTile<kShape>;

 public:
  MATMILL_DEVICE explicit GroupedSchedule(const GroupedParams& params) : p_(params), header_(*params.plan.header) {}

  /// Items come from a counter, as late as still keeps the ring full. A block's first is its own number, unless other
  /// blocks may wait for it.
  MATMILL_DEVICE void run() {
    const int unclaimed = kShape.sums ? 0 : static_cast<int>(gridDim.x);
    uint32_t wanted_parity = 0;
    for (int number = kShape.sums ? claim() : blockIdx.x;; number = unclaimed + claim()) {
      const WorkItem item =
          kShape.sums ? p_.sliced.item(p_.order, p_.plan, header_, number) : p_.order.item(p_.plan, header_, number);
      if (kShape.sums && item.tiles > 0 && lane_index() == 0) ++Tile::sum_notes().items[item.slice];
      if (item.tiles > 0 && item.rows <= 0) continue;
      queue(item);
      if constexpr (kShape.reports_progress()) report_all_but(item.tiles > 0 ? 1 : 0);
      if (item.tiles == 0) break;
      Tile::item_wanted().wait(wanted_parity);
      wanted_parity ^= 1;
    }
    if (kShape.reports_progress() && lane_index() == 0) atomic_add(p_.plan.progress, 1);
    // Whatever follows takes this kernel's end for the end of all before it.
    if (kShape.may_await_progress() && p_.awaited_tiles > 0) wait_for_previous_kernel();
  }

 private:
  const GroupedParams& p_;
  PlanHeader header_;
  Ring items_ = Tile::item_ring();
  Ring unreported_ = Tile::item_ring();  ///< the oldest queued item that no counter has heard of
  int unreported_count_ = 0;
  bool has_all_tokens_ = p_.awaited_tiles == 0;

  /// Counts the items that the consumers have finished, which publishes their rows. The fence takes a microsecond, so
  /// it is this warp's and not theirs. Polling would take issue slots from warps that decode.
  MATMILL_DEVICE void report_all_but(int latest) {
    for (; unreported_count_ > latest; --unreported_count_, unreported_.advance()) {
      unreported_.wait_until_released();
      const WorkItem& item = Tile::queued(unreported_.slot()).item;
      sync_warp();
      publish_writes();
      if (lane_index() == 0) atomic_add(p_.plan.progress + 1 + item.expert, item.rows * item.tiles);
      sync_warp();
    }
  }

  /// This kernel starts only once every block of the first product has, so none of those waits for its SM.
  MATMILL_DEVICE void await_tokens(const WorkItem& item) {
    if (has_all_tokens_ || item.tiles == 0) return;
    for (;; doze()) {
      const int32_t count = read_published(p_.plan.progress + (lane_index() == 0 ? 0 : 1 + item.expert));
      has_all_tokens_ = uniform(count) == static_cast<int>(gridDim.x);
      if (has_all_tokens_ || ballot(lane_index() > 0 && count == item.segment_rows * p_.awaited_tiles) != 0) break;
    }
    sync_warp();
    fence_for_async_fetches();
  }

  [[nodiscard]] MATMILL_DEVICE int claim() const {
    return uniform(lane_index() == 0 ? atomic_add(&p_.plan.header->items_taken[p_.counter], 1) : 0);
  }

  MATMILL_DEVICE void queue(const WorkItem& item) {
    int32_t x_rows[kMaxChunkRows / kWarpSize];
    MATMILL_UNROLL
    for (int i = 0; i < kMaxChunkRows / kWarpSize; ++i) {
      x_rows[i] = item.first_row + lesser(i * kWarpSize + lane_index(), item.rows - 1);
      if (kShape.gathers && item.tiles > 0) x_rows[i] = p_.token_rows.gather[x_rows[i]];
    }
    if constexpr (kShape.may_await_progress()) await_tokens(item);
    const Barrier full = items_.acquire();
    QueuedItem& entry = Tile::queued(items_.slot());
    if (lane_index() == 0) entry.item = item;
    MATMILL_UNROLL
    for (int i = 0; i < kMaxChunkRows / kWarpSize; ++i) entry.x_rows[i * kWarpSize + lane_index()] = x_rows[i];
    full.arrive();
    items_.advance();
    if (item.tiles > 0) ++unreported_count_;
  }
};

}  // namespace matmill::kernels
