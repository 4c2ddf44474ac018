// The geometry that the grouped kernel's roles agree on.
#pragma once

#include "kernels/hopper/decoders.cuh"
#include "kernels/hopper/grouped_params.cuh"
#include "kernels/hopper/ring.cuh"
#include "kernels/hopper/weights.cuh"

namespace matmill::kernels {

MATMILL_DEVICE int tile_kind(const WorkItem& item) {
  const int rows = item.tall ? greater(item.rows, kMaxShortRows + 1) : item.rows;
  return rows <= 16 ? 0 : ceil_div(rows, 32);
}

MATMILL_DEVICE int tile_height(const WorkItem& item) { return height_of_kind(tile_kind(item)); }

/// A stage's slabs are numbered by warpgroup and `half`, the first or second slab of that warpgroup.
template <GroupedShape kShape>
struct GroupedTile {
  static constexpr GroupedLayout kLayout = grouped_layout(kShape);
  static constexpr int kPanels = kShape.operands.panels();

  const GroupedParams& params;
  int expert;
  int height;
  bool narrow;

  MATMILL_DEVICE GroupedTile(const GroupedParams& params, int expert, int height)
      : params(params), expert(expert), height(height), narrow(kShape.narrow_short_tiles && height <= kMaxShortRows) {}

  [[nodiscard]] MATMILL_DEVICE int stages() const {
    return narrow ? ceil_div(params.weights.blocks, 2) : params.weights.blocks;
  }

  [[nodiscard]] MATMILL_DEVICE int block(int stage, int half) const { return narrow ? 2 * stage + half : stage; }

  [[nodiscard]] MATMILL_DEVICE int row_block(int tile, int warpgroup, int half) const {
    if constexpr (kShape.finish == Finish::gated)
      return 2 * tile + warpgroup + half * (params.epilogue.out_columns / kSlabRows);
    return 2 * (narrow ? tile : 2 * tile + half) + warpgroup;
  }

  /// How many rows into that slab its rows start. Up's follow the gate's, which may end within one.
  [[nodiscard]] MATMILL_DEVICE int row_shift(int half) const {
    constexpr bool kMayShift = kShape.finish == Finish::gated && !kShape.operands.scales_slabs();
    return kMayShift && half == 1 ? params.epilogue.out_columns % kSlabRows : 0;
  }

  [[nodiscard]] MATMILL_DEVICE Slab slab(int slot, int warpgroup, int half) const {
    constexpr int kSlabBytes = kShape.operands.slab_bytes();
    constexpr int kTokenBytes = kShape.token_bytes();
    constexpr int kScaleBytes = kShape.scale_bytes();
    const int earlier_tokens = narrow ? half * height : 0;
    const int index = 2 * half + warpgroup;
    const SharedAddress scales = at(kLayout.scales + slot * kScaleBytes);
    return {at(kLayout.weights + (4 * slot + index) * kSlabBytes),
            at(slot * kTokenBytes + earlier_tokens * kPanels * kPanelBytes), scales + 4 * (kMaxChunkRows + index),
            scales + 4 * earlier_tokens, height * kPanelBytes};
  }

  static MATMILL_DEVICE SharedAddress at(int offset) { return shared_address(shared_memory()) + offset; }
  static MATMILL_DEVICE Ring stage_ring() { return {at(kLayout.barriers), kLayout.stages}; }
  static MATMILL_DEVICE Ring item_ring() {
    return {at(kLayout.barriers + kLayout.stages * Ring::kBytesPerSlot), kQueueSlots};
  }
  /// One arrival asks the scheduler for one more item.
  static MATMILL_DEVICE Barrier item_wanted() {
    return {at(kLayout.barriers + (kLayout.stages + kQueueSlots) * Ring::kBytesPerSlot)};
  }
  static MATMILL_DEVICE SumNotes& sum_notes() { return shared_at<SumNotes>(at(kLayout.sum_notes)); }
  static MATMILL_DEVICE QueuedItem& queued(int slot) {
    return shared_at<QueuedItem>(at(kLayout.queue + slot * sizeof(QueuedItem)));
  }

  /// Calls `work(item, x_rows)` in a whole warp for each item that the scheduler queues. Both stay in shared memory,
  /// so a role that is short of registers can take the item by reference.
  template <class Work>
  static MATMILL_DEVICE void for_each_item(Work work) {
    for (Ring items = item_ring();; items.advance()) {
      items.wait_until_full();
      const QueuedItem& entry = queued(items.slot());
      if (uniform(entry.item.tiles) == 0) return;
      work(entry.item, entry.x_rows);
      items.release();
    }
  }
};

}  // namespace matmill::kernels
