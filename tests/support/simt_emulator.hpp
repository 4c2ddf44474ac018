// Runs plain kernels on the host: one block at a time, with a fiber for each thread.
#pragma once

#include <cstdint>
#include <functional>

#include "kernels/simt.cuh"

namespace matmill {

/// Throws std::logic_error for what would hang or fault on a card: a barrier or shuffle that some thread misses, a
/// misaligned vector access, a copy that is never waited for, or a block that never waits for the previous kernel. Also
/// for a bank conflict in ldmatrix.
void emulate_grid(std::int64_t blocks, int threads, const std::function<void()>& body, int rows = 1,
                  std::size_t shared_bytes = 0);

template <class K>
void emulate(std::int64_t blocks, const typename K::Params& params) {
  emulate_grid(blocks, K::kThreads, [&params] { K::run(params); });
}

}  // namespace matmill
