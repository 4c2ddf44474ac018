// Does nothing but be launched.
#pragma once

#include "kernels/simt.cuh"

namespace matmill::kernels {

struct Idle {
  struct Params {};
  static constexpr int kThreads = 128;
  static constexpr int kMinBlocks = 1;

  static MATMILL_DEVICE void run(const Params& /*params*/) { wait_for_previous_kernel(); }
};

}  // namespace matmill::kernels
