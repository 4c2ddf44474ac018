// Threads, barriers and shuffles for plain kernels. On the host they are only declared: the tests define them with
// fibers (tests/support/simt_emulator.hpp), which runs these kernels without a GPU.
#pragma once

#include "kernels/codecs.cuh"

#ifdef __CUDACC__
#define MATMILL_SHARED __shared__
#else
#define MATMILL_SHARED static thread_local
#endif

namespace matmill::kernels {

constexpr int kWarpSize = 32;

/// What one instruction loads or stores: 1, 2 or 4 words, aligned to their size.
template <int kCount>
struct alignas(4 * kCount) Words {
  uint32_t word[kCount];
};

#ifdef __CUDACC__

MATMILL_DEVICE int thread_index() {
  const auto index = static_cast<int>(threadIdx.x);
  __builtin_assume(index >= 0);  // turns divisions by powers of two into shifts
  return index;
}
MATMILL_DEVICE int64_t block_index() { return blockIdx.x; }
MATMILL_DEVICE int block_row() { return static_cast<int>(blockIdx.y); }
MATMILL_DEVICE int64_t block_count() { return gridDim.x; }
/// The start of the block's dynamic shared memory, aligned for Hopper's 128-byte swizzle.
MATMILL_DEVICE uint8_t* shared_memory() {
  extern __shared__ __align__(1024) uint8_t dynamic_shared[];
  return dynamic_shared;
}
MATMILL_DEVICE void sync_block() { __syncthreads(); }
MATMILL_DEVICE void sync_warp() { __syncwarp(); }
MATMILL_DEVICE uint32_t shuffle_bits(uint32_t value, int lane) { return __shfl_sync(~0U, value, lane); }
MATMILL_DEVICE uint32_t shuffle_xor_bits(uint32_t value, int mask) { return __shfl_xor_sync(~0U, value, mask); }
/// Bit i is lane i's vote.
MATMILL_DEVICE uint32_t ballot(bool vote) { return __ballot_sync(~0U, vote); }
MATMILL_DEVICE uint32_t warp_max(uint32_t value) { return __reduce_max_sync(~0U, value); }
MATMILL_DEVICE int count_bits(uint32_t value) { return __popc(value); }
MATMILL_DEVICE int32_t atomic_add(int32_t* target, int32_t value) { return atomicAdd(target, value); }
MATMILL_DEVICE uint32_t atomic_max(uint32_t* target, uint32_t value) { return atomicMax(target, value); }

template <int kCount>
MATMILL_DEVICE Words<kCount> load_words(const void* address) {
  return *static_cast<const Words<kCount>*>(address);
}

/// To global memory. The compiler tends to split an assignment of several words into single ones.
template <int kCount>
MATMILL_DEVICE void store_words(void* address, Words<kCount> words) {
  const uint32_t* word = words.word;
  if constexpr (kCount == 4) {
    asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(word[0]), "r"(word[1]), "r"(word[2]),
                 "r"(word[3])
                 : "memory");
  } else if constexpr (kCount == 2) {
    asm volatile("st.global.v2.b32 [%0], {%1, %2};" ::"l"(address), "r"(word[0]), "r"(word[1]) : "memory");
  } else {
    *static_cast<uint32_t*>(address) = word[0];
  }
}

/// Returns once the previous kernel in the stream has ended and its writes are visible.
MATMILL_DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// Lets the next kernel in the stream start its set-up; its own wait still covers all of this kernel.
MATMILL_DEVICE void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

#else

int thread_index();
int64_t block_index();
int block_row();
int64_t block_count();
uint8_t* shared_memory();
/// What each lane brought, until the warp meets again.
const Words<8>* words_of_warp(const Words<8>& words);
void sync_block();
void sync_warp();
uint32_t shuffle_bits(uint32_t value, int lane);
uint32_t shuffle_xor_bits(uint32_t value, int mask);
uint32_t ballot(bool vote);
uint32_t warp_max(uint32_t value);
inline int count_bits(uint32_t value) { return __builtin_popcount(value); }
int32_t atomic_add(int32_t* target, int32_t value);
uint32_t atomic_max(uint32_t* target, uint32_t value);
void wait_for_previous_kernel();
inline void release_next_kernel() {}
void expect_aligned(const void* address, int bytes);

template <int kCount>
Words<kCount> load_words(const void* address) {
  expect_aligned(address, 4 * kCount);
  Words<kCount> words;
  __builtin_memcpy(&words, address, sizeof(words));
  return words;
}

template <int kCount>
void store_words(void* address, Words<kCount> words) {
  expect_aligned(address, 4 * kCount);
  __builtin_memcpy(address, &words, sizeof(words));
}

#endif

/// Up to 16 bytes, and then zeros.
MATMILL_DEVICE Words<4> load_ragged_end(const uint8_t* bytes, int64_t count) {
  Words<4> vector = {};
  MATMILL_UNROLL
  for (int i = 0; i < 16; ++i) vector.word[i / 4] |= uint32_t{i < count ? bytes[i] : uint8_t{0}} << i % 4 * 8;
  return vector;
}

MATMILL_DEVICE int lane_index() { return thread_index() % kWarpSize; }
MATMILL_DEVICE int warp_index() { return thread_index() / kWarpSize; }
MATMILL_DEVICE float shuffle(float value, int lane) { return bits_float(shuffle_bits(float_bits(value), lane)); }
MATMILL_DEVICE float shuffle_xor(float value, int mask) {
  return bits_float(shuffle_xor_bits(float_bits(value), mask));
}

}  // namespace matmill::kernels
