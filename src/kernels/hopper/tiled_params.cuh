// The tiled kernel's configuration, schedule and parameters. The host includes this too.
#pragma once

#include "kernels/hopper/params.cuh"

namespace matmill::kernels {

/// What is compiled in. A tile is two slabs of weights, one per warpgroup, by up to four boxes of 64 tokens.
struct TiledShape {
  Operands operands;
  Finish finish = Finish::direct;
  int staged_boxes = 2;  ///< per warpgroup, for output that drains while the next tile runs

  /// Whether tokens are wgmma's rows; see flipped.cuh.
  [[nodiscard]] MATMILL_HD constexpr bool flipped() const {
    return operands.main_loop() == MainLoop::fp8 && finish != Finish::rows;
  }
  /// How many tokens the tensor cores multiply for a tile of `boxes` that has `count` real ones. Only weight-only
  /// products with few tiles are bound by those.
  [[nodiscard]] MATMILL_HD constexpr int height_for(int boxes, int count) const {
    const int whole = 64 * boxes;
    return operands.weight_only() && boxes > 1 && finish != Finish::rows
               ? greater(lesser(round_up(count, 16), whole), whole - 48)
               : whole;
  }
  /// Whether the copy engine writes the output.
  [[nodiscard]] MATMILL_HD constexpr bool stores_boxes() const { return finish == Finish::direct || flipped(); }
  /// Whether block scales pass through the ring. Flipped consumers read their own, which leaves room for a stage more.
  [[nodiscard]] MATMILL_HD constexpr bool stages_scales() const { return operands.scales_slabs() && !flipped(); }
};

/// What the two blocks of a cluster fetch only once, by multicast. Their tiles are neighbours along the other axis.
enum class Sharing : int32_t { nothing, tokens, weights };

MATMILL_HD constexpr int32_t cluster_size(Sharing sharing) { return sharing == Sharing::nothing ? 1 : 2; }

constexpr int kTiledThreads = 3 * kWarpgroupSize;
constexpr int kBoxTokens = 64;
constexpr int kMostBoxes = 4;
constexpr int kWarpTokens = 16;  ///< of a flipped box
constexpr int kLapBlocks = 4;    ///< a flipped tile makes whole laps around a ring of this many stages
constexpr int kMaxTiledStages = 12;

/// Offsets into shared memory, which starts with the staged output. A stage is one panel deep.
struct TiledLayout {
  int32_t stages;
  int32_t boxes;  ///< of tokens, that a stage has room for
  int32_t tokens;
  int32_t weights;
  int32_t scales;  ///< per stage: a float per token, or for weight-only formats just the slabs'
  int32_t barriers;
  int32_t bytes;
};

MATMILL_HD constexpr int scale_stage_bytes(const TiledShape& shape, int boxes) {
  if (!shape.stages_scales()) return 0;
  return shape.operands.scales_token_blocks() ? 4 * boxes * kBoxTokens : 16;
}

MATMILL_HD constexpr TiledLayout tiled_layout(const TiledShape& shape, int tile_boxes) {
  constexpr int kBarrierBytes = 16 * kMaxTiledStages;
  const int boxes = shape.flipped() ? kMostBoxes : tile_boxes;
  const int tokens = 2 * shape.staged_boxes * kBoxBytes;
  const int weight_bytes = 2 * shape.operands.slab_bytes();
  const int scale_bytes = scale_stage_bytes(shape, boxes);
  const int stages = lesser((kSharedLimit - tokens - kBarrierBytes) / (boxes * kBoxBytes + weight_bytes + scale_bytes),
                            kMaxTiledStages);
  const int weights = tokens + stages * boxes * kBoxBytes;
  const int scales = weights + stages * weight_bytes;
  const int barriers = scales + stages * scale_bytes;
  return {stages, boxes, tokens, weights, scales, barriers, barriers + kBarrierBytes};
}

/// A block's piece of the output.
struct Piece {
  int32_t batch;
  int32_t pair;  ///< of slabs
  int32_t first_token;
  int32_t boxes;  ///< of tokens, the same for a whole cluster; 0 if the cluster's tokens lie past m
};

/// Clusters take the pieces in turn. Tiles are numbered in bands of a few along m, so that those in flight share
/// operands in L2. The tiles of a last wave that would leave clusters idle are cut along m, which needs no reduction
/// and changes no bit of the result.
struct TiledSchedule {
  Sharing sharing;
  int32_t clusters;
  int32_t all_boxes;  ///< along m; like all below, counted for one block of each cluster
  int32_t boxes;      ///< per whole tile
  int32_t row_tiles;
  int32_t columns;
  int32_t band;
  int32_t whole_tiles;
  int32_t cuts;  ///< pieces per tile after the whole ones
  int32_t pieces;

  [[nodiscard]] MATMILL_HD constexpr int32_t cluster() const { return cluster_size(sharing); }

  [[nodiscard]] MATMILL_HD constexpr Piece piece(int32_t number, int32_t rank) const {
    const bool whole = number < whole_tiles;
    const uint32_t late = number - whole_tiles;
    const uint32_t tile = whole ? number : whole_tiles + late / cuts;
    const int32_t cut = whole ? 0 : static_cast<int32_t>(late % cuts);
    const int32_t height = whole ? boxes : ceil_div(boxes, cuts);

    const uint32_t in_batch = tile % (row_tiles * columns);
    const int32_t first_row = static_cast<int32_t>(in_batch / (band * columns)) * band;
    const uint32_t in_band = in_batch - first_row * columns;
    const uint32_t rows = lesser(band, row_tiles - first_row);
    const int32_t first_box = (first_row + static_cast<int32_t>(in_band % rows)) * boxes + cut * height;
    const int32_t count = greater(lesser(lesser(height, boxes - cut * height), all_boxes - first_box), 0);
    const auto column = static_cast<int32_t>(in_band / rows);
    return {static_cast<int32_t>(tile / (row_tiles * columns)), sharing == Sharing::tokens ? 2 * column + rank : column,
            (sharing == Sharing::weights ? 2 * first_box + rank * count : first_box) * kBoxTokens, count};
  }
};

struct TiledParams {
  WeightSource weights;
  TensorMap tokens;       ///< in boxes of one panel by 64 rows
  TensorMap last_tokens;  ///< in boxes of m % 64 rows; the rest of such a box holds anything, and is never stored
  TensorMap out;          ///< in boxes of 64 rows, or 16 if flipped; see TiledShape::stores_boxes()
  View token_scales;      ///< fp8_group
  Epilogue epilogue;
  TiledLayout layout;
  TiledSchedule schedule;
  int32_t m;
  int32_t x_batches;
  int32_t w_batches;
  Eviction eviction;     ///< of the weights
  bool scales_in_fours;  ///< each four of a row of token_scales are 16 aligned bytes
  bool releases_next;
};

}  // namespace matmill::kernels
