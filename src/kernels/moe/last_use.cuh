// Reading scratch memory for the last time. The host includes this too.
#pragma once

#include "kernels/simt.cuh"

namespace matmill::kernels {

constexpr int kLineBytes = 128;

/// load_words() from global memory, which L2 then evicts first.
MATMILL_DEVICE Words<4> load_last_time(const void* address) {
#ifdef __CUDACC__
  Words<4> words;
  asm volatile("ld.global.cs.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.word[0]), "=r"(words.word[1]), "=r"(words.word[2]), "=r"(words.word[3])
               : "l"(address));
  return words;
#else
  return load_words<4>(address);
#endif
}

#ifdef __CUDACC__
/// The same, or zeros. Predicated, where the compiler would branch.
MATMILL_DEVICE Words<4> load_last_time_if(bool wanted, const void* address) {
  Words<4> words = {};
  asm volatile("{.reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.cs.v4.b32 {%0, %1, %2, %3}, [%4];}"
               : "+r"(words.word[0]), "+r"(words.word[1]), "+r"(words.word[2]), "+r"(words.word[3])
               : "l"(address), "r"(int{wanted}));
  return words;
}
#endif

/// Spares L2 writing an aligned line back to memory, after which the line holds anything.
MATMILL_DEVICE void discard_line(void* line) {
#ifdef __CUDACC__
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory");
#else
  expect_aligned(line, kLineBytes);
  __builtin_memset(line, 0xFF, kLineBytes);
#endif
}

}  // namespace matmill::kernels
