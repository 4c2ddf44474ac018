// Sums over the lanes of a whole warp. The host includes this too.
#pragma once

#include "kernels/simt.cuh"

namespace matmill::kernels {

MATMILL_DEVICE uint32_t warp_total(uint32_t value) {
  MATMILL_UNROLL
  for (int mask = 1; mask < kWarpSize; mask *= 2) value += shuffle_xor_bits(value, mask);
  return value;
}

/// Over this lane and those before it.
MATMILL_DEVICE uint32_t warp_running_total(uint32_t value) {
  MATMILL_UNROLL
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const uint32_t earlier = shuffle_bits(value, greater(lane_index() - distance, 0));
    if (lane_index() >= distance) value += earlier;
  }
  return value;
}

}  // namespace matmill::kernels
