// With few tokens no kernel sorts the pairs: each block reads the ids, and finds its own.
#pragma once

#include "kernels/mma/instructions.cuh"
#include "kernels/mma/strip_params.cuh"

namespace matmill::kernels {

constexpr uint32_t kNoId = ~0U;

/// An id as it is read. Until value() is called, nothing waits for it.
struct PairId {
  uint32_t low = kNoId;
  uint32_t high = 0;

  PairId() = default;

  MATMILL_DEVICE PairId(const StripRouting& routing, int pair) {
    const uint32_t* const id = routing.ids + pair * routing.id_words;
    low = load_here(id);
    if (routing.id_words > 1) high = load_here(id + 1);
  }

  /// Negative ids, and those past 32 bits, come out above every expert.
  [[nodiscard]] MATMILL_DEVICE uint32_t value() const { return high == 0 ? low : kNoId; }
};

/// Negative for an id that is skipped.
MATMILL_DEVICE int local_expert(const StripRouting& routing, uint32_t id) {
  if (routing.expert_map != nullptr) id = id < routing.global_experts ? load_here(routing.expert_map + id) : kNoId;
  return id < routing.experts ? static_cast<int>(id) : -1;
}

/// The pairs that one block multiplies together.
struct Company {
  int expert;  ///< negative if the block's pair is skipped
  int size;    ///< 0 if an earlier pair's block serves it
};

/// For whole warps, of which the first lists the pairs in `members`. `capacity` is a power of two.
MATMILL_DEVICE Company find_company(const StripRouting& routing, int pair, int capacity, int32_t* members) {
  constexpr int kInFlight = 4;
  const int lane = lane_index();
  const PairId own(routing, pair);
  int earlier = 0;
  int size = 0;
  MATMILL_ROLLED
  for (int first = 0; first < routing.pairs; first += kInFlight * kWarpSize) {
    PairId ids[kInFlight];
    MATMILL_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      if (i > 0 && routing.pairs <= kWarpSize) break;
      ids[i] = PairId(routing, lesser(first + i * kWarpSize + lane, routing.pairs - 1));
    }
    MATMILL_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      if (i > 0 && routing.pairs <= kWarpSize) break;
      const int other = first + i * kWarpSize + lane;
      const bool matches = ids[i].value() == own.value() && other < routing.pairs;
      const uint32_t joiners = ballot(matches && other >= pair);
      const int place = size + count_bits(joiners & ((1U << lane) - 1));
      if (matches && other >= pair && place < capacity && warp_index() == 0) members[place] = other;
      size += count_bits(joiners);
      earlier += count_bits(ballot(matches && other < pair));
    }
  }
  return {local_expert(routing, own.value()), (earlier & (capacity - 1)) == 0 ? lesser(size, capacity) : 0};
}

}  // namespace matmill::kernels
