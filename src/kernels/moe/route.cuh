// Sorts a layer's (token, choice) pairs by expert, in one launch and without any zeroed memory.
//
// Each block owns a range of experts and reads every id. Ids below its range only add to a count in a register, which
// gives its first slot, so blocks never talk to each other and only a block's own pairs cost atomics and stores.
#pragma once

#include "kernels/warp_sums.cuh"

namespace matmill::kernels {

/// The ids of a layer. Pair t * top_k + j is choice j of token t.
struct Choices {
  View ids;
  uint32_t top_k;
  uint32_t pairs;
  const int32_t* expert_map;
  uint32_t global_experts;
  uint32_t experts;

  static constexpr uint32_t kNone = ~0U;

  [[nodiscard]] MATMILL_HD bool is_dense() const {
    return (ids.col_stride == 1 || top_k == 1) && (ids.row_stride == top_k || pairs == top_k);
  }

  /// Of pair `start + step`; dense ids take a constant step as a mere address offset.
  /// Negative ids, and those past 32 bits, come out above every expert.
  template <class Id, bool kDense>
  [[nodiscard]] MATMILL_HD uint32_t global_id(uint32_t start, uint32_t step = 0) const {
    const Id* data = static_cast<const Id*>(ids.data);
    const uint32_t pair = start + step;
    const Id id = kDense ? (data + start)[step] : data[element_offset(ids, 0, pair / top_k, pair % top_k)];
    return sizeof(Id) == 8 && static_cast<uint64_t>(id) >> 32 != 0 ? kNone : static_cast<uint32_t>(id);
  }

  [[nodiscard]] MATMILL_HD uint32_t mapped(uint32_t id) const {
    return id < global_experts ? static_cast<uint32_t>(expert_map[id]) : kNone;
  }

  /// At least `experts` for a pair that is skipped.
  template <class Id, bool kDense>
  [[nodiscard]] MATMILL_HD uint32_t expert(uint32_t pair) const {
    const uint32_t id = global_id<Id, kDense>(pair);
    return expert_map != nullptr ? mapped(id) : id;
  }

  /// For ids of either type, with any strides.
  [[nodiscard]] MATMILL_HD uint32_t any_expert(uint32_t pair) const {
    return ids.type == DType::i64 ? expert<int64_t, false>(pair) : expert<int32_t, false>(pair);
  }
};

struct RouteParams {
  static constexpr int kThreads = 1024;

  Choices choices;
  int32_t* offsets;
  int32_t* token_of_slot;
  int32_t* slot_of_pair;

  /// Every block reads all ids from the L2, so beyond 64 more blocks cost more than they save.
  [[nodiscard]] MATMILL_HD uint32_t blocks() const {
    const uint32_t wanted = lesser(lesser(choices.pairs / 256, 64U), choices.experts);
    return greater(greater(wanted, ceil_div(choices.experts, uint32_t{kThreads})), 1U);
  }
};

template <class Id, bool kDense>
struct Route {
  using Params = RouteParams;
  static constexpr int kThreads = Params::kThreads;
  static constexpr int kMinBlocks = 1;

  static MATMILL_DEVICE void run(const Params& p) {
    MATMILL_SHARED int32_t cursors[kThreads];  // of each own expert: its count, then its next slot
    const Choices& choices = p.choices;
    const auto block = static_cast<uint32_t>(block_index());
    const auto blocks = static_cast<uint32_t>(block_count());
    const auto thread = static_cast<uint32_t>(thread_index());
    const uint32_t width = ceil_div(choices.experts, blocks);
    const uint32_t first = lesser(block * width, choices.experts);
    const Range range = {first, lesser(width, choices.experts - first)};
    cursors[thread] = 0;
    release_next_kernel();
    sync_block();
    wait_for_previous_kernel();

    uint32_t below = 0;
    uint32_t own = 0;
    uint32_t chunk = 0;
    for (;; chunk += kChunk) {
      own = classify(choices, chunk, range, below);
      for_each_pair(own, chunk, [&](uint32_t pair) { atomic_add(&cursors[expert(choices, pair) - first], 1); });
      if (choices.pairs - chunk <= kChunk) break;
    }
    for (uint32_t pair = block * kThreads + thread; pair < choices.pairs; pair += blocks * kThreads) {
      if (expert(choices, pair) >= choices.experts) p.slot_of_pair[pair] = -1;
    }
    sync_block();

    const int32_t count = cursors[thread];
    const auto end = static_cast<int32_t>(running_total(static_cast<uint32_t>(count), below));
    cursors[thread] = end - count;
    if (thread < range.size) p.offsets[first + thread + 1] = end;
    if (block == 0 && thread == 0) p.offsets[0] = 0;
    sync_block();

    // Backwards, because the last chunk's verdicts are still at hand; most layers have no other chunk.
    for (;; chunk -= kChunk, own = classify(choices, chunk, range, below)) {
      for_each_pair(own, chunk, [&](uint32_t pair) {
        const int32_t slot = atomic_add(&cursors[expert(choices, pair) - first], 1);
        p.slot_of_pair[pair] = slot;
        p.token_of_slot[slot] = static_cast<int32_t>(pair / choices.top_k);
      });
      if (chunk == 0) break;
    }
  }

 private:
  static constexpr int kPerThread = 32;
  static constexpr int kGroup = 8;  ///< ids per thread that are skipped together when a chunk is short
  static constexpr uint32_t kChunk = kPerThread * kThreads;

  struct Range {
    uint32_t first;
    uint32_t size;
  };

  static MATMILL_DEVICE uint32_t expert(const Choices& choices, uint32_t pair) {
    return choices.expert<Id, kDense>(pair);
  }

  template <class Visit>
  static MATMILL_DEVICE void for_each_held(uint32_t left, const Visit& visit) {
    MATMILL_UNROLL
    for (int group = 0; group < kPerThread; group += kGroup) {
      if (static_cast<uint32_t>(group) * kThreads >= left) continue;
      MATMILL_UNROLL
      for (int i = group; i < group + kGroup; ++i) visit(i);
    }
  }

  /// Returns bit i for each pair chunk + i * kThreads + thread in the range, and counts those below it.
  static MATMILL_DEVICE uint32_t classify(const Choices& choices, uint32_t chunk, Range range, uint32_t& below) {
    const uint32_t start = chunk + static_cast<uint32_t>(thread_index());
    const uint32_t left = choices.pairs - lesser(start, choices.pairs);
    uint32_t ids[kPerThread] = {};
    for_each_held(left, [&](int i) {
      const uint32_t step = static_cast<uint32_t>(i) * kThreads;
      ids[i] = step < left ? choices.global_id<Id, kDense>(start, step) : Choices::kNone;
    });
    if (choices.expert_map != nullptr) for_each_held(left, [&](int i) { ids[i] = choices.mapped(ids[i]); });
    uint32_t own = 0;
    for_each_held(left, [&](int i) {
      if (ids[i] < range.first) ++below;
      if (ids[i] - range.first < range.size) own |= 1U << i;
    });
    return own;
  }

  template <class Visit>
  static MATMILL_DEVICE void for_each_pair(uint32_t bits, uint32_t chunk, const Visit& visit) {
    for (; bits != 0; bits &= bits - 1) {
      visit(chunk + static_cast<uint32_t>(count_bits(~bits & (bits - 1)) * kThreads + thread_index()));
    }
  }

  /// The sum of `count` over this thread and those before it, plus the sum of `base` over all.
  static MATMILL_DEVICE uint32_t running_total(uint32_t count, uint32_t base) {
    static_assert(kThreads == kWarpSize * kWarpSize);
    MATMILL_SHARED uint32_t counts[kWarpSize];
    MATMILL_SHARED uint32_t bases[kWarpSize];
    const int lane = lane_index();
    count = warp_running_total(count);
    base = warp_total(base);
    if (lane == kWarpSize - 1) {
      counts[warp_index()] = count;
      bases[warp_index()] = base;
    }
    sync_block();
    return count + warp_total(bases[lane] + (lane < warp_index() ? counts[lane] : 0));
  }
};

}  // namespace matmill::kernels
