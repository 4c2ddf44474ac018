// What the Hopper kernels' configurations and parameters have in common. The host includes this too.
#pragma once

#include "kernels/operands.cuh"

namespace matmill::kernels {

// The operands are swapped: weights are wgmma's 64-row A operand and tokens its N, so 5 tokens cost an N of 8.
// A block is the stretch of k that is fetched at once; a slab is 64 weight rows of one block.
constexpr int kSlabRows = packed::kSlabRows;
constexpr int kPanelBytes = 128;  ///< the width of a swizzled tile in shared memory
constexpr int kBoxBytes = kSlabRows * kPanelBytes;
constexpr int kWarpgroupSize = 128;
constexpr int kSharedLimit = 227 * 1024;

/// How a kernel ends.
enum class Finish : int32_t {
  direct,  ///< straight from the registers to a 16-bit output in which every run of 8 columns is 16 aligned bytes
  rows,    ///< the general epilogue
  /// Weights are gate rows and then as many up rows, each a whole number of slabs. The dense kernels then need the
  /// output of `direct`. The grouped one takes any, and without block scales also quarters of slabs.
  gated,
};

/// The general epilogue's shared memory; the padding avoids bank conflicts.
struct StagedRows {
  static constexpr int kRows = 32;
  alignas(16) float sums[kRows][2 * kSlabRows + 4];
};

/// A CUtensorMap.
struct alignas(64) TensorMap {
  uint64_t opaque[16];
};

struct WeightSource {
  TensorMap map;         ///< [batch, row, byte], in boxes of one slab; unused for packed weights
  const uint8_t* slabs;  ///< packed weights
  View block_scales;     ///< fp8_block
  int32_t row_blocks;    ///< slabs along n
  int32_t blocks;        ///< slabs along k
};

}  // namespace matmill::kernels
