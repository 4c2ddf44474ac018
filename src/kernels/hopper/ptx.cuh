// Hopper's instructions, each wrapped once. Shared memory is addressed by 32-bit offsets.
#pragma once

#include "kernels/hopper/params.cuh"
#include "kernels/simt.cuh"

/// For a lambda that holds main loops. The compiler would leave a long one a call, across which wgmma stalls.
#define MATMILL_INLINED __attribute__((always_inline))

namespace matmill::kernels {

using SharedAddress = uint32_t;

MATMILL_DEVICE SharedAddress shared_address(const void* pointer) {
  return static_cast<SharedAddress>(__cvta_generic_to_shared(pointer));
}

template <class T>
MATMILL_DEVICE T& shared_at(SharedAddress address) {
  return *static_cast<T*>(__cvta_shared_to_generic(address));
}

/// Tells the compiler that all lanes hold this value, so that wgmma may follow a branch on it.
MATMILL_DEVICE int uniform(int value) { return static_cast<int>(shuffle_bits(value, 0)); }

/// True in one lane of a converged warp.
MATMILL_DEVICE bool elect_one() {
  uint32_t elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p;}" : "=r"(elected));
  return elected != 0;
}

/// A barrier among `threads` threads; id 0 belongs to sync_block().
MATMILL_DEVICE void sync_threads(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

/// For a block's only two multiplying warpgroups, which start equally many products: the second starts each once the
/// first has. Started together, they would also end together, and both leave the tensor cores idle.
template <bool kWanted = true>
class Stagger {
 public:
  template <class Start>
  MATMILL_DEVICE void operator()(Start start) const {
    if (kWanted && is_second_) {
      sync_threads(kStarted, kThreads);
      arrive(kNoticed);
    }
    start();
    if (kWanted && !is_second_) {
      arrive(kStarted);
      sync_threads(kNoticed, kThreads);
    }
  }

 private:
  // All that wait at one barrier must do so in the same instruction, so meeting takes two.
  static constexpr int kStarted = 8;
  static constexpr int kNoticed = 9;
  static constexpr int kThreads = 8 * kWarpSize;

  bool is_second_ = kWanted && uniform(warp_index()) >= 4;

  static MATMILL_DEVICE void arrive(int id) { asm volatile("bar.arrive %0, %1;" ::"r"(id), "n"(kThreads) : "memory"); }
};

template <int kRegisters>
MATMILL_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
MATMILL_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

/// An mbarrier: a phase ends when all its arrivals have come, and all the bytes that they announced.
struct Barrier {
  static constexpr int kBytes = 8;
  SharedAddress address;

  MATMILL_DEVICE void init(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }
  MATMILL_DEVICE void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
  }
  MATMILL_DEVICE void arrive_expecting(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }
  /// Arrives when this thread's earlier copy_word() and copy_chunk() calls have landed.
  MATMILL_DEVICE void arrive_after_copies() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address) : "memory");
  }
  [[nodiscard]] MATMILL_DEVICE bool has_passed(uint32_t parity) const {
    uint32_t passed;
    asm volatile("{.reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p;}"
                 : "=r"(passed)
                 : "r"(address), "r"(parity)
                 : "memory");
    return passed != 0;
  }
  MATMILL_DEVICE void wait(uint32_t parity) const {
    asm volatile(
        "{.reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again;}" ::"r"(address),
        "r"(parity)
        : "memory");
  }
};

/// Makes this thread's Barrier::init() calls visible to the copy engine and to the cluster.
MATMILL_DEVICE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

/// Orders ordinary writes to shared memory before reads of it by wgmma or the copy engine.
MATMILL_DEVICE void fence_for_async_reads() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// ---- Counters that blocks share

/// Leaves the issue slots to other warps for a moment.
MATMILL_DEVICE void doze() { asm volatile("nanosleep.u32 40;"); }

/// Whoever sees this thread's later writes with read_published() also sees every write that it has seen so far.
MATMILL_DEVICE void publish_writes() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

/// Lets the copy engine see the published writes that this thread has seen.
MATMILL_DEVICE void fence_for_async_fetches() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

MATMILL_DEVICE int32_t read_published(const int32_t* counter) {
  int32_t value;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  return value;
}

/// Passes on every write that this thread has seen to those of its block that see `value` with read_from_block().
MATMILL_DEVICE void tell_block(int32_t& shared, int32_t value) {
  asm volatile("st.release.cta.shared.s32 [%0], %1;" ::"r"(shared_address(&shared)), "r"(value) : "memory");
}

MATMILL_DEVICE int32_t read_from_block(const int32_t& shared) {
  int32_t value;
  asm volatile("ld.acquire.cta.shared.s32 %0, [%1];" : "=r"(value) : "r"(shared_address(&shared)) : "memory");
  return value;
}

/// For lines that are soon read for the last time, and should stay in L2 until then.
MATMILL_DEVICE void store_to_keep(void* to, Words<4> words) {
  constexpr uint64_t kEvictLast = 0x14F0000000000000;
  asm volatile("st.global.L2::cache_hint.v4.b32 [%0], {%1, %2, %3, %4}, %5;" ::"l"(to), "r"(words.word[0]),
               "r"(words.word[1]), "r"(words.word[2]), "r"(words.word[3]), "l"(kEvictLast));
}

// ---- Copies into shared memory

MATMILL_DEVICE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

struct BoxOrigin {
  int byte;
  int row;
  int batch;
};

/// Parts of the box outside the tensor arrive as zeros. Such a row takes four times as long as a real one.
MATMILL_DEVICE void copy_box(SharedAddress to, const TensorMap& map, BoxOrigin at, Barrier done, Eviction eviction) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
      "l"(&map), "r"(at.byte), "r"(at.row), "r"(at.batch), "r"(done.address), "l"(static_cast<uint64_t>(eviction))
      : "memory");
}

MATMILL_DEVICE void copy_bulk(SharedAddress to, const void* from, int bytes, Barrier done, Eviction eviction) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::
          "r"(to),
      "l"(from), "r"(bytes), "r"(done.address), "l"(static_cast<uint64_t>(eviction))
      : "memory");
}

MATMILL_DEVICE void prefetch_box(const TensorMap& map, BoxOrigin at, Eviction eviction) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global.L2::cache_hint [%0, {%1, %2, %3}], %4;" ::"l"(&map),
               "r"(at.byte), "r"(at.row), "r"(at.batch), "l"(static_cast<uint64_t>(eviction)));
}

MATMILL_DEVICE void prefetch_bulk(const void* from, int bytes, Eviction eviction) {
  asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(from), "r"(bytes),
               "l"(static_cast<uint64_t>(eviction)));
}

/// base + index * stride in one instruction, which the compiler would widen to several.
MATMILL_DEVICE const void* stepped(const void* base, uint32_t index, uint32_t stride) {
  const void* result;
  asm("mad.wide.u32 %0, %1, %2, %3;" : "=l"(result) : "r"(index), "r"(stride), "l"(base));
  return result;
}

MATMILL_DEVICE void copy_word(SharedAddress to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from));
}

/// Copies 16 bytes, or writes 16 zeros unless `real`.
MATMILL_DEVICE void copy_chunk(SharedAddress to, const void* from, bool real) {
  asm volatile("{.reg .pred p; setp.eq.b32 p, %2, 0; cp.async.cg.shared.global.L2::256B [%0], [%1], 16, p;}" ::"r"(to),
               "l"(from), "r"(int{real}));
}

MATMILL_DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// ---- Clusters

MATMILL_DEVICE int rank_in_cluster() { return static_cast<int>(__clusterRelativeBlockRank()); }
MATMILL_DEVICE int cluster_index() { return static_cast<int>(__clusterIdx().x); }
MATMILL_DEVICE int cluster_count() { return static_cast<int>(__clusterGridDimInClusters().x); }

MATMILL_DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory"); }
MATMILL_DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

MATMILL_DEVICE SharedAddress in_block(int rank, SharedAddress address) {
  SharedAddress remote;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(address), "r"(rank));
  return remote;
}

/// Writes 16 bytes to another block of the cluster and counts them on its barrier.
MATMILL_DEVICE void send_to_block(int rank, SharedAddress to, const float (&value)[4], Barrier done) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(
                   in_block(rank, to)),
               "f"(value[0]), "f"(value[1]), "f"(value[2]), "f"(value[3]), "r"(in_block(rank, done.address))
               : "memory");
}

MATMILL_DEVICE void arrive_in_block(int rank, Barrier barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(rank, barrier.address)) : "memory");
}

/// copy_box() into both blocks of a pair, each of whose barriers counts the bytes.
MATMILL_DEVICE void copy_box_to_pair(SharedAddress to, const TensorMap& map, BoxOrigin at, Barrier done,
                                     Eviction eviction) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], %6, %7;" ::"r"(to),
      "l"(&map), "r"(at.byte), "r"(at.row), "r"(at.batch), "r"(done.address), "h"(uint16_t{0b11}),
      "l"(static_cast<uint64_t>(eviction))
      : "memory");
}

MATMILL_DEVICE void copy_bulk_to_pair(SharedAddress to, const void* from, int bytes, Barrier done, Eviction eviction) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint"
      " [%0], [%1], %2, [%3], %4, %5;" ::"r"(to),
      "l"(from), "r"(bytes), "r"(done.address), "h"(uint16_t{0b11}), "l"(static_cast<uint64_t>(eviction))
      : "memory");
}

// ---- Copies out of shared memory

/// Parts of the box outside the tensor are dropped.
MATMILL_DEVICE void store_box(const TensorMap& map, BoxOrigin at, SharedAddress from) {
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(&map),
               "r"(at.byte), "r"(at.row), "r"(at.batch), "r"(from)
               : "memory");
  asm volatile("cp.async.bulk.commit_group;");
}

/// store_box() that adds to a tensor of float32, whose map counts columns in place of bytes.
MATMILL_DEVICE void add_box(const TensorMap& map, BoxOrigin at, SharedAddress from) {
  asm volatile("cp.reduce.async.bulk.tensor.3d.global.shared::cta.add.bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(&map),
               "r"(at.byte), "r"(at.row), "r"(at.batch), "r"(from)
               : "memory");
  asm volatile("cp.async.bulk.commit_group;");
}

/// Waits until all but this thread's latest kStillReading store_box() calls have read their source.
template <int kStillReading>
MATMILL_DEVICE void wait_for_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kStillReading) : "memory");
}

// ---- Tensor cores

/// A wgmma multiplies one step of a panel.
constexpr int kStepsPerPanel = 4;
constexpr int kStepBytes = kPanelBytes / kStepsPerPanel;

/// Describes rows of 128 bytes in the 128-byte swizzle, 1024 bytes to each 8 rows. Where the rows run along m or n
/// rather than k, the next 64 elements of a row lie one box further on.
MATMILL_DEVICE uint64_t panel_descriptor(SharedAddress address) {
  return (address & 0x3FFFF) >> 4 | uint64_t{kBoxBytes >> 4} << 16 | uint64_t{1024 >> 4} << 32 | uint64_t{1} << 62;
}

/// panel_descriptor(), for loops that are short of issue slots. No address has bit 31, but the assembler cannot know
/// that, so it keeps the high word in a register rather than setting it again for every wgmma.
MATMILL_DEVICE uint64_t held_panel_descriptor(SharedAddress address) {
  return panel_descriptor(address) | uint64_t{address >> 31} << 32;
}

/// The addition never carries, so only the low word changes.
MATMILL_DEVICE uint64_t moved(uint64_t descriptor, int bytes) {
  asm("{.reg .b32 low, high; mov.b64 {low, high}, %0; add.u32 low, low, %1; mov.b64 %0, {low, high};}"
      : "+l"(descriptor)
      : "r"(bytes >> 4));
  return descriptor;
}

MATMILL_DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
MATMILL_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kStillRunning>
MATMILL_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kStillRunning) : "memory");
}

/// Keeps the compiler from moving uses of `values` across this point.
template <int kCount>
MATMILL_DEVICE void pin(float (&values)[kCount]) {
  MATMILL_UNROLL
  for (float& value : values) asm volatile("" : "+f"(value)::"memory");
}

/// Predicated, where the compiler would branch.
MATMILL_DEVICE void add_product_if(bool wanted, float& sum, float a, float b) {
  asm("{.reg .pred p; setp.ne.b32 p, %3, 0; @p fma.rn.f32 %0, %1, %2, %0;}"
      : "+f"(sum)
      : "f"(a), "f"(b), "r"(int{wanted}));
}

/// Transposes an 8 x 8 matrix of 16-bit elements, of which each lane holds two.
MATMILL_DEVICE uint32_t transpose_8x8(uint32_t pair) {
  uint32_t result;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(result) : "r"(pair));
  return result;
}

/// An ordinary store would make the compiler keep a second copy of wgmma's sums.
MATMILL_DEVICE void store_two_floats(SharedAddress to, float first, float second) {
  asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(to), "f"(first), "f"(second) : "memory");
}

/// Stores four such matrices; lane 8i + r gives the address of matrix i's row r.
MATMILL_DEVICE void store_matrices(SharedAddress row, const Words<4>& pairs) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row), "r"(pairs.word[0]),
               "r"(pairs.word[1]), "r"(pairs.word[2]), "r"(pairs.word[3])
               : "memory");
}

/// Stores four such matrices transposed; lane 8i + r gives the address of matrix i's row r.
MATMILL_DEVICE void store_transposed(SharedAddress row, const Words<4>& pairs) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row), "r"(pairs.word[0]),
               "r"(pairs.word[1]), "r"(pairs.word[2]), "r"(pairs.word[3])
               : "memory");
}

}  // namespace matmill::kernels
