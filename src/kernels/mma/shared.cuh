// Asynchronous copies into shared memory, and loads from it. A place is an address in shared memory. The host imitates
// the instructions, so the tests' emulator runs them.
#pragma once

#include "kernels/simt.cuh"

namespace matmill::kernels {

constexpr int kChunkBytes = 16;  ///< what a thread copies at once, and a row of a matrix that ldmatrix loads
constexpr int kLineBytes = 128;  ///< a row of chunks that covers all banks

/// The offset of a chunk among lines. One chunk of eight neighbouring lines covers all banks too, and so do two of
/// four.
MATMILL_HD constexpr uint32_t swizzled(int line, int chunk) {
  return line * kLineBytes + (chunk ^ (line % 4 * 2 + line / 4 % 2)) * kChunkBytes;
}

/// For a chunk in the first four of eight lines: the same chunk, a multiple of four lines on.
MATMILL_HD constexpr uint32_t lines_later(uint32_t place, int lines) {
  return (place ^ swizzled(lines, 0) % kLineBytes) + lines * kLineBytes;
}

/// Keeps the compiler from taking a value apart, and working it out again in the main loop.
MATMILL_DEVICE uint32_t settled(uint32_t value) {
#ifdef __CUDACC__
  asm volatile("" : "+r"(value));
#endif
  return value;
}

#ifdef __CUDACC__

MATMILL_DEVICE uint32_t first_place() { return static_cast<uint32_t>(__cvta_generic_to_shared(shared_memory())); }

template <class T>
MATMILL_DEVICE T& in_shared(uint32_t place) {
  return *reinterpret_cast<T*>(shared_memory() + (place - first_place()));
}

/// Ends this thread's current group of copies.
MATMILL_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

#else

inline uint32_t first_place() { return 0; }

template <class T>
T& in_shared(uint32_t place) {
  expect_aligned(shared_memory() + place, alignof(T));
  return *reinterpret_cast<T*>(shared_memory() + place);
}

void start_emulated_copy(uint32_t to, const void* from, int size, int real);
void commit_copies();
void finish_emulated_copies(int pending_groups);
/// The chunk that each lane names.
const Words<8>* emulated_matrix_rows(uint32_t row);

#endif

/// If `wanted`, starts to copy a chunk or one word. With kPadded, only the first `real` bytes are read, however many
/// or few that names, and zeros follow them.
template <int kBytes, bool kPadded>
MATMILL_DEVICE void start_copy(uint32_t to, const void* from, bool wanted, int real) {
  static_assert(kBytes == kChunkBytes || kBytes == 4);
  real = kPadded ? lesser(greater(real, 0), kBytes) : kBytes;
#ifdef __CUDACC__
#define MATMILL_COPY(instruction)                                                                             \
  asm volatile("{.reg .pred wanted; setp.ne.u32 wanted, %2, 0; @wanted cp.async." instruction ";}" ::"r"(to), \
               "l"(from), "r"(static_cast<uint32_t>(wanted)), "r"(real)                                       \
               : "memory")
  if constexpr (kBytes == 4 && kPadded) MATMILL_COPY("ca.shared.global [%0], [%1], 4, %3");
  if constexpr (kBytes == 4 && !kPadded) MATMILL_COPY("ca.shared.global [%0], [%1], 4");
  if constexpr (kBytes != 4 && kPadded) MATMILL_COPY("cg.shared.global.L2::256B [%0], [%1], 16, %3");
  if constexpr (kBytes != 4 && !kPadded) MATMILL_COPY("cg.shared.global.L2::256B [%0], [%1], 16");
#undef MATMILL_COPY
#else
  if (wanted) start_emulated_copy(to, from, kBytes, real);
#endif
}

/// Waits for all of this thread's groups of copies but the last kPending.
template <int kPending>
MATMILL_DEVICE void wait_for_copies() {
#ifdef __CUDACC__
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
#else
  finish_emulated_copies(kPending);
#endif
}

/// Like in_shared(), but with no arithmetic on the address, and it stays where it is written.
template <int kCount>
MATMILL_DEVICE Words<kCount> load_shared(uint32_t place) {
#ifdef __CUDACC__
  Words<kCount> words;
  uint32_t* const word = words.word;
  if constexpr (kCount == 4) {
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(word[0]), "=r"(word[1]), "=r"(word[2]), "=r"(word[3])
                 : "r"(place)
                 : "memory");
  } else if constexpr (kCount == 2) {
    asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];" : "=r"(word[0]), "=r"(word[1]) : "r"(place) : "memory");
  } else {
    asm volatile("ld.shared.b32 %0, [%1];" : "=r"(word[0]) : "r"(place) : "memory");
  }
  return words;
#else
  return in_shared<Words<kCount>>(place);
#endif
}

/// A warp loads four matrices of 8 by 8 half words. Lane l names row l % 8 of matrix l / 8, and receives from each
/// matrix word l % 4 of row l / 4, or with kTransposed of that column.
template <bool kTransposed = false>
MATMILL_DEVICE void load_matrices(uint32_t (&words)[4], uint32_t row) {
#ifdef __CUDACC__
#define MATMILL_LOAD(order)                                                                \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" order ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])            \
               : "r"(row)                                                                  \
               : "memory")
  if constexpr (kTransposed) MATMILL_LOAD(".trans");
  if constexpr (!kTransposed) MATMILL_LOAD("");
#undef MATMILL_LOAD
#else
  const Words<8>* const rows = emulated_matrix_rows(row);
  const int line = lane_index() / 4;
  const int word = lane_index() % 4;
  const auto in_column = [&](int i) { return rows[i].word[line / 2] >> line % 2 * 16 & 0xFFFFU; };
  for (int i = 0; i < 4; ++i)
    words[i] = kTransposed ? in_column(8 * i + 2 * word) | in_column(8 * i + 2 * word + 1) << 16
                           : rows[8 * i + line].word[word];
#endif
}

}  // namespace matmill::kernels
