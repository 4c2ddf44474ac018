// Jobs: work made of independent items, which runs the same on the CPU (quantize/cpu/for_each.hpp) and the GPU.
// A job has `JobSize size() const` and `void operator()(batch, row, col) const`.
#pragma once

#include "kernels/simt.cuh"

#ifdef __CUDACC__
#define MATMILL_SIDE_BY_SIDE MATMILL_UNROLL
#else
// The host's compiler turns a short loop into vectors only if it has not unrolled it first.
#define MATMILL_SIDE_BY_SIDE _Pragma("GCC unroll 1")
#endif

namespace matmill::kernels {

struct JobSize {
  int64_t batches;
  int64_t rows;
  int64_t cols;

  [[nodiscard]] MATMILL_HD int64_t items() const { return batches * rows * cols; }
};

/// Any number of blocks.
template <class Job>
struct JobKernel {
  using Params = Job;
  static constexpr int kThreads = 128;
  static constexpr int kMinBlocks = 1;

  static MATMILL_DEVICE void run(const Job& job) {
    const JobSize size = job.size();
    wait_for_previous_kernel();
    MATMILL_ROLLED
    for (int64_t item = block_index() * kThreads + thread_index(); item < size.items();
         item += block_count() * kThreads) {
      const int64_t line = item / size.cols;
      const int64_t batch = line / size.rows;
      job(batch, line - batch * size.rows, item - line * size.cols);
    }
  }
};

}  // namespace matmill::kernels
