// The grouped kernel's configuration, shared-memory layout and parameters. The host includes this too.
#pragma once

#include "kernels/hopper/params.cuh"
#include "kernels/hopper/plan.cuh"
#include "kernels/moe/combine.cuh"

namespace matmill::kernels {

/// What is compiled in. A stage holds two slabs for each of two warpgroups. In a wide tile they are different rows
/// of one block (256 rows of weights); in a narrow one, the same rows of two blocks (128 rows).
struct GroupedShape {
  Operands operands;
  Finish finish = Finish::direct;
  bool gathers = false;  ///< the tokens are rows picked from x, which the copy engine cannot fetch
  bool narrow_short_tiles = false;
  bool sums = false;  ///< it is a layer's second product, and makes the weighted sum too

  /// A layer's second product can start on an expert as soon as the first has finished it.
  [[nodiscard]] MATMILL_HD constexpr bool reports_progress() const { return gathers; }
  [[nodiscard]] MATMILL_HD constexpr bool may_await_progress() const { return !gathers && finish == Finish::direct; }
  [[nodiscard]] MATMILL_HD constexpr int token_bytes() const { return operands.panels() * kMaxChunkRows * kPanelBytes; }
  [[nodiscard]] MATMILL_HD constexpr int weight_bytes() const { return 4 * operands.slab_bytes(); }
  /// The tokens' scales, then the slabs'.
  [[nodiscard]] MATMILL_HD constexpr int scale_bytes() const {
    return operands.scales_slabs() ? 4 * (kMaxChunkRows + 4) : 0;
  }
};

constexpr int kGroupedThreads = 3 * kWarpgroupSize;
constexpr int kQueueSlots = 4;

struct QueuedItem {
  WorkItem item;
  int32_t x_rows[kMaxChunkRows];
};

/// What a kernel that makes the weighted sum keeps in shared memory.
struct alignas(16) SumNotes {
  struct Choice {
    int32_t slot;
    float weight;
  };

  Choice first_choices[2 * kWarpgroupSize];  ///< of each consuming thread, which needs it for every slice
  int32_t items[kMostSlices];                ///< that this block has claimed of each slice
  int32_t reached[8];                        ///< by each consuming warp, which is done with the slices before it
  int32_t complete_slices;                   ///< in all blocks
};

/// A warpgroup's room for transposing 64 tokens by 64 columns; the padding avoids bank conflicts.
constexpr int kStagedTokens = 64;
constexpr int kStagedRowBytes = 2 * kSlabRows + 16;
constexpr int kStagingBytes = kStagedTokens * kStagedRowBytes;
static_assert(sizeof(StagedRows) <= 2 * kStagingBytes);

/// Offsets into shared memory, which starts with the stages' tokens.
struct GroupedLayout {
  int stages;
  int weights;
  int scales;
  int staging;
  int queue;
  int sum_notes;
  int barriers;
  int bytes;
};

MATMILL_HD constexpr GroupedLayout grouped_layout(const GroupedShape& shape) {
  constexpr int kQueueBytes = kQueueSlots * sizeof(QueuedItem);
  constexpr int kBarrierBytes = 256;
  const int notes_bytes = shape.sums ? sizeof(SumNotes) : 0;
  const int stages = (kSharedLimit - 2 * kStagingBytes - kQueueBytes - notes_bytes - kBarrierBytes) /
                     (shape.token_bytes() + shape.weight_bytes() + shape.scale_bytes());
  const int weights = stages * shape.token_bytes();
  const int scales = weights + stages * shape.weight_bytes();
  const int staging = scales + stages * shape.scale_bytes();
  const int queue = staging + 2 * kStagingBytes;
  const int barriers = queue + kQueueBytes + notes_bytes;
  return {stages, weights, scales, staging, queue, queue + kQueueBytes, barriers, barriers + kBarrierBytes};
}

constexpr int kTileHeights = 5;

/// wgmma's N for each kind of tile.
MATMILL_HD constexpr int height_of_kind(int kind) { return kind == 0 ? 16 : 32 * kind; }

/// Tokens that are gathered, a row at a time. Rows are whole chunks of 16 bytes, and span less than 64 GiB.
struct TokenRows {
  const uint8_t* data;
  uint32_t row_chunks;  ///< the stride, in units of 16 bytes
  int32_t row_bytes;
  const int32_t* gather;  ///< the row of x behind each row of the output
};

/// Views of x and the output have a batch_stride of 0 unless the buffer is masked: their batch is the expert.
struct GroupedParams {
  WeightSource weights;
  TensorMap tokens[kTileHeights];  ///< unless they are gathered: [expert or 0, row, byte], in boxes of one panel
  TokenRows token_rows;
  View token_scales;  ///< fp8_group
  Epilogue epilogue;
  Plan plan;
  ItemOrder order;
  int32_t experts;
  int32_t prefetch_stages;  ///< how many stages of weights each block pulls into L2 before the dependency wait
  int32_t counter;          ///< of the plan's
  bool evict_first;         ///< for the weights of short chunks
  bool pairs_stages;        ///< wide tiles fetch two at a time
  bool x_per_expert;
  bool releases_next;
  bool stores_lines;  ///< a gated output is only written, and its rows are whole aligned runs of 16 bytes
  /// For a layer's second product that starts while the first still runs: the first one's tiles along n. Otherwise 0.
  int32_t awaited_tiles = 0;
  SlicedOrder sliced{};
  CombineParams sum{};
};

}  // namespace matmill::kernels
