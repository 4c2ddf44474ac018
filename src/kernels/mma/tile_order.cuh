// Which tile has which number. Every block reads the group index for itself, so no kernel has to plan.
#pragma once

#include "kernels/mma/tile_params.cuh"
#include "kernels/warp_sums.cuh"

namespace matmill::kernels {

template <TileShape kShape>
class TileOrder {
 public:
  struct Found {
    Tile tile;       ///< may have no rows
    uint32_t count;  ///< of all tiles
  };

  /// For a whole block.
  static MATMILL_DEVICE Found find(const TileParams& p, uint32_t number) {
    const bool is_regular = p.groups.kind == IndexKind::none || p.groups.kind == IndexKind::aligned;
    const uint32_t layer = number / p.column_tiles;
    const auto [stack, all_layers] = is_regular ? regular_stack(p.groups, layer) : searched_stack(p.groups, layer);
    if (layer >= all_layers) return {};
    // Within a band the tiles along m vary fastest: its tokens stay in L2 while the weights stream past once.
    const uint32_t first_of_band = (layer - stack.first_layer) / p.band * p.band;
    const uint32_t in_band = number - (stack.first_layer + first_of_band) * p.column_tiles;
    const uint32_t height = lesser(p.band, stack.layers - first_of_band);
    const auto skipped = static_cast<int32_t>((first_of_band + in_band % height) * kShape.tokens);
    const auto [expert, first_row, rows] = stack.segment;
    const Segment range = kShape.takes_ranges() ? p.ranges.range(expert) : Segment{0, 0, p.k};
    return {{{expert, first_row + skipped, lesser(rows - skipped, int{kShape.tokens})},
             static_cast<int>(in_band / height) * tile_width(kShape.columns, p.epilogue),
             range.first_row,
             range.rows},
            static_cast<uint32_t>(lesser<uint64_t>(uint64_t{all_layers} * p.column_tiles, kMostTiles))};
  }

 private:
  /// A segment's rows, cut into layers of a tile's height. Layers are numbered through all segments.
  struct Stack {
    Segment segment;
    uint32_t first_layer;
    uint32_t layers;
  };

  struct Answer {
    Stack stack;  ///< anything, for a layer past the last
    uint32_t all_layers;
  };

  struct Notes {
    uint32_t layers_of_warps[kMostTileWarps];
    Answer answer;
  };
  static_assert(sizeof(Notes) <= kShape.shared_bytes() - kShape.notes_at());

  static MATMILL_DEVICE uint32_t layers_of(int32_t rows) {
    return ceil_div(static_cast<uint32_t>(rows), kShape.tokens);
  }

  /// Where every segment has room for as many rows. The grid then has no block past the last tile.
  static MATMILL_DEVICE Answer regular_stack(const GroupIndex& groups, uint32_t layer) {
    const uint32_t layers = layers_of(groups.kind == IndexKind::aligned ? kAlignedRows : groups.rows);
    const auto index = static_cast<int32_t>(layer / layers);
    return {{groups.segment(index), index * layers, layers}, groups.segments() * layers};
  }

  /// Each thread counts the layers of a few neighbouring experts, and the one that has this layer tells the others.
  static MATMILL_DEVICE Answer searched_stack(const GroupIndex& groups, uint32_t layer) {
    Notes& notes = in_shared<Notes>(first_place() + kShape.notes_at());
    const int each = ceil_div(groups.experts, kShape.threads());
    const int first = thread_index() * each;
    uint32_t own = 0;
    MATMILL_ROLLED
    for (int i = first; i < lesser(first + each, groups.experts); ++i) own += layers_of(groups.segment(i).rows);
    uint32_t end = warp_running_total(own);
    if (lane_index() == kWarpSize - 1) notes.layers_of_warps[warp_index()] = end;
    sync_block();
    MATMILL_UNROLL
    for (int warp = 0; warp < kShape.warps() - 1; ++warp) end += warp < warp_index() ? notes.layers_of_warps[warp] : 0;
    if (layer >= end - own && layer < end) {
      Stack stack = {{}, end - own, 0};
      MATMILL_ROLLED
      for (int i = first; stack.first_layer + stack.layers <= layer; ++i) {
        const Segment segment = groups.segment(i);
        stack = {segment, stack.first_layer + stack.layers, layers_of(segment.rows)};
      }
      notes.answer.stack = stack;
    }
    if (thread_index() == kShape.threads() - 1) notes.answer.all_layers = end;
    sync_block();
    return notes.answer;
  }
};

/// Where a warp stands in its tile.
template <TileShape kShape>
struct TileWarp {
  static MATMILL_DEVICE int team() { return kShape.teams() == 1 ? 0 : warp_index() / kShape.team_warps(); }
  static MATMILL_DEVICE int run_of(int stage) { return stage * kShape.teams() + team(); }

  /// Among the tile's columns. A warp has one strip in each half of those, unless they are the weight's contiguous
  /// axis.
  static MATMILL_DEVICE int first_column() {
    return warp_index() % kShape.team_warps() * (kShape.operands.w_transposed ? kWarpRows : kStripRows);
  }
  static constexpr int kStripDistance = kShape.operands.w_transposed ? kStripRows : kShape.columns / 2;

  /// The second half of a gated tile has up's rows. Past the weight's end lie copies of its last strip, whose sums are
  /// never stored.
  static MATMILL_DEVICE int first_weight_row(const Epilogue& epilogue, const Tile& tile, int strip) {
    const int second = epilogue.activator.gated() ? epilogue.out_columns : kStripDistance;
    return lesser(tile.first_column + first_column() + strip * second, (epilogue.columns - 1) & -kStripRows);
  }
};

}  // namespace matmill::kernels
