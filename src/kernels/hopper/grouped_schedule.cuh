// The grouped kernel's scheduler: one warp, which claims the block's items and queues them for the other roles.
#pragma once

#include "kernels/hopper/grouped_tile.cuh"

namespace matmill::kernels {

template <GroupedShape kShape>
class GroupedSchedule {
  using Tile = GroupedTile<kShape>;

 public:
  MATMILL_DEVICE explicit GroupedSchedule(const GroupedParams& params) : p_(params), header_(*params.plan.header) {}

  MATMILL_DEVICE void run() {
    if constexpr (kShape.sums) {
      run_with_sums();
    } else {
      run_products();
    }
    // Whatever follows takes this kernel's end for the end of all before it.
    if (kShape.may_await_progress() && p_.awaited_tiles > 0) wait_for_previous_kernel();
  }

 private:
  const GroupedParams& p_;
  PlanHeader header_;
  Ring items_ = Tile::item_ring();
  uint32_t wanted_parity_ = 0;
  Ring unreported_ = Tile::item_ring();  ///< the oldest queued item that no counter has heard of
  int unreported_count_ = 0;
  bool has_all_tokens_ = p_.awaited_tiles == 0;

  /// A block's first item is its own number; the rest come from a counter, as late as still keeps the ring full.
  MATMILL_DEVICE void run_products() {
    for (int number = blockIdx.x;; number = static_cast<int>(gridDim.x) + uniform(claim())) {
      const WorkItem item = p_.order.item(p_.plan, header_, number);
      if (item.tiles > 0 && item.rows <= 0) continue;
      queue(item);
      if constexpr (kShape.reports_progress()) report_all_but(item.tiles > 0 ? 1 : 0);
      if (item.tiles == 0) break;
      wait_until_wanted();
    }
    if (kShape.reports_progress() && lane_index() == 0) atomic_add(p_.plan.progress, 1);
  }

  /// Polling would take issue slots from warps that decode, and a first product's tiles are long.
  MATMILL_DEVICE void report_all_but(int latest) {
    while (unreported_count_ > latest) {
      unreported_.wait_until_released();
      report_finished();
    }
  }

  /// This kernel starts only once every block of the first product has, so none of those waits for its SM.
  MATMILL_DEVICE void await_tokens(const WorkItem& item) {
    if (has_all_tokens_ || item.tiles == 0 || item.expert == WorkItem::kSum) return;
    for (;; doze()) {
      const int32_t count = read_published(p_.plan.progress + (lane_index() == 0 ? 0 : 1 + item.expert));
      has_all_tokens_ = uniform(count) == static_cast<int>(gridDim.x);
      if (has_all_tokens_ || ballot(lane_index() > 0 && count == item.awaited * p_.awaited_tiles) != 0) break;
    }
    sync_warp();
    fence_for_async_fetches();
  }

  /// Only in lane 0.
  [[nodiscard]] MATMILL_DEVICE int claim() const {
    return lane_index() == 0 ? atomic_add(&p_.plan.header->items_taken[p_.counter], 1) : 0;
  }

  MATMILL_DEVICE void queue(const WorkItem& item) {
    int32_t x_rows[kMaxChunkRows / kWarpSize];
    MATMILL_UNROLL
    for (int i = 0; i < kMaxChunkRows / kWarpSize; ++i) {
      x_rows[i] = item.first_row + lesser(i * kWarpSize + lane_index(), item.rows - 1);
      if (kShape.gathers && item.tiles > 0) x_rows[i] = p_.token_rows.gather[x_rows[i]];
    }
    if constexpr (kShape.may_await_progress()) await_tokens(item);
    if constexpr (kShape.sums) report_until([this] { return unreported_count_ < kQueueSlots; });
    const Barrier full = items_.acquire();
    QueuedItem& entry = Tile::queued(items_.slot());
    if (lane_index() == 0) entry.item = item;
    MATMILL_UNROLL
    for (int i = 0; i < kMaxChunkRows / kWarpSize; ++i) entry.x_rows[i * kWarpSize + lane_index()] = x_rows[i];
    full.arrive();
    items_.advance();
    if (item.tiles > 0) ++unreported_count_;
  }

  MATMILL_DEVICE void wait_until_wanted() {
    if constexpr (kShape.sums) {
      report_until([this] { return uniform(Tile::item_wanted().has_passed(wanted_parity_)) != 0; });
    } else {
      Tile::item_wanted().wait(wanted_parity_);
    }
    wanted_parity_ ^= 1;
  }

  /// Counts the products that the consumers have finished, which publishes their rows. The fence takes a microsecond,
  /// so it is this warp's and not theirs.
  MATMILL_DEVICE bool report_finished() {
    int count = 0;
    int own_counter = 0;  // lane i takes the i'th
    int own_amount = 0;
    for (; count < unreported_count_ && uniform(unreported_.is_released()) != 0; ++count, unreported_.advance()) {
      sync_warp();
      const WorkItem& item = Tile::queued(unreported_.slot()).item;
      if (lane_index() != count || item.expert == WorkItem::kSum) continue;
      own_counter = kShape.sums ? item.slice : 1 + item.expert;
      own_amount = kShape.sums ? 1 : item.rows * item.tiles;
    }
    if (count == 0) return false;
    unreported_count_ -= count;
    sync_warp();
    publish_writes();
    if (own_amount > 0) atomic_add((kShape.sums ? p_.plan.items_done : p_.plan.progress) + own_counter, own_amount);
    sync_warp();
    return true;
  }

  template <class Done>
  MATMILL_DEVICE void report_until(Done done) {
    while (!done()) {
      if (!report_finished()) doze();
    }
  }

  /// A sum waits for products with lower numbers. Every item comes from the counter, so those belong to blocks that
  /// are running, and take their items in order. So none waits for ever, however few blocks the card holds at once.
  MATMILL_DEVICE void run_with_sums() {
    const SlicedOrder::Pattern pattern = p_.sliced.pattern(p_.order, header_);
    for (int next = claim();;) {
      const WorkItem item = p_.sliced.item(p_.order, pattern, p_.plan, header_, uniform(next));
      if (item.tiles == 0) break;
      // A tile with a short k takes less time than claiming one. At the end, blocks should not hoard items.
      const bool is_sum = item.expert == WorkItem::kSum;
      const bool is_late = item.slice + (is_sum ? pattern.early_slices : 1) >= p_.sliced.slices;
      const bool claims_ahead = p_.weights.blocks <= 4 && !is_late;
      if (claims_ahead) next = claim();
      if (item.rows > 0) {
        queue(item);
        report_finished();
        wait_until_wanted();
        if (is_sum && is_late) report_until([this] { return unreported_count_ == 0; });
      } else if (lane_index() == 0) {
        atomic_add(p_.plan.items_done + item.slice, 1);
      }
      if (!claims_ahead) next = claim();
    }
    report_until([this] { return unreported_count_ == 0; });
    queue({});
  }
};

}  // namespace matmill::kernels
