#pragma once

#include "kernels/hopper/ptx.cuh"

namespace matmill::kernels {

/// One thread's place in a ring of slots that producers fill and consumers read. Each slot has two barriers:
/// "full", on which producers arrive, and "empty", on which each consuming warp arrives once.
class Ring {
 public:
  static constexpr int kBytesPerSlot = 2 * Barrier::kBytes;

  MATMILL_DEVICE Ring(SharedAddress barriers, int slots, int first_slot = 0)
      : barriers_(barriers), slots_(slots), slot_(first_slot) {}

  /// For one thread, before publish_barriers() and sync_block(). A warp can only set up one barrier at a time anyway.
  MATMILL_DEVICE void init(int producer_arrivals, int consumer_warps) const {
    MATMILL_ROLLED
    for (int slot = 0; slot < slots_; ++slot) {
      full(slot).init(producer_arrivals);
      empty(slot).init(consumer_warps);
    }
  }

  [[nodiscard]] MATMILL_DEVICE int slot() const { return slot_; }

  [[nodiscard]] MATMILL_DEVICE Barrier full(int slot) const { return {barriers_ + slot * kBytesPerSlot}; }

  /// Waits until the slot may be overwritten, and returns the barrier that hands it to the consumers.
  [[nodiscard]] MATMILL_DEVICE Barrier acquire() const {
    empty(slot_).wait(phase_ ^ 1);
    return full(slot_);
  }

  MATMILL_DEVICE void wait_until_full() const { full(slot_).wait(phase_); }

  /// For a producer that follows its own slots: whether the consumers are done with this one.
  [[nodiscard]] MATMILL_DEVICE bool is_released() const { return empty(slot_).has_passed(phase_); }
  MATMILL_DEVICE void wait_until_released() const { empty(slot_).wait(phase_); }

  /// For a whole warp that has finished reading the slot. No fence orders its ordinary reads before the copy engine's
  /// next write, so all that it read of such a copy must have gone into a wgmma that it has committed, or into its
  /// sums.
  MATMILL_DEVICE void release() const {
    sync_warp();
    if (lane_index() == 0) empty(slot_).arrive();
  }

  /// release(), for a slot that all blocks of a cluster fill.
  MATMILL_DEVICE void release_to_cluster(int blocks) const {
    sync_warp();
    if (lane_index() < blocks) arrive_in_block(lane_index(), empty(slot_));
  }

  /// `step` must divide the number of slots, or a waiter could mistake a slot's previous phase for its own.
  MATMILL_DEVICE void advance(int step = 1) {
    slot_ += step;
    if (slot_ >= slots_) {
      slot_ -= slots_;
      phase_ ^= 1;
    }
  }

 private:
  [[nodiscard]] MATMILL_DEVICE Barrier empty(int slot) const { return {full(slot).address + Barrier::kBytes}; }

  SharedAddress barriers_;
  int slots_;
  int slot_;
  uint32_t phase_ = 0;
};

}  // namespace matmill::kernels
