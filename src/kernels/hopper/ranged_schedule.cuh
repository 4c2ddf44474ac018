// Which tile a block of the ranged kernel takes next. The host includes this too.
#pragma once

#include "kernels/groups.cuh"
#include "kernels/hopper/params.cuh"

namespace matmill::kernels {

/// A tile is two boxes of x, one for each warpgroup, by four boxes of w.
constexpr int kBoxesOfX = 2;
constexpr int kBoxesOfW = 4;
constexpr int kRangedRows = kBoxesOfX * kSlabRows;
constexpr int kRangedColumns = kBoxesOfW * kSlabRows;

/// What the producers tell the consumers with a tile's first stage.
struct alignas(16) TileNote {
  static constexpr int32_t kNoMore = -1;

  int32_t batch;  ///< of out
  int32_t row;
  int32_t rows;
  int32_t column;
  int32_t columns;  ///< like `rows`, 0 in the partner of a last tile
  int32_t depth;    ///< along k, or kNoMore. A tile without depth has one stage, which holds only this note.
};

struct RangedTile {
  TileNote note;
  Segment segment;
  /// What it has in common with the other tile of its pair.
  bool shares_x;
  bool shares_w;
};

/// An expert's tiles lie on a path that runs to and fro within a band. So any two in a row are neighbours, and a pair
/// of blocks that takes them fetches one operand once for both, even where a band has an odd number of tiles.
struct RangedSchedule {
  KRanges ranges;
  int32_t rows;  ///< of out
  int32_t columns;
  int32_t cluster;
  int32_t band;  ///< even
  bool divides_k;
  bool runs_along_columns;  ///< so most pairs share x, and not w

  /// Of a cluster.
  [[nodiscard]] MATMILL_HD int32_t turns(Segment segment) const {
    return ceil_div(row_tiles(segment) * ceil_div(columns, kRangedColumns), cluster);
  }

  /// `depth` is k, unless the groups divide it.
  [[nodiscard]] MATMILL_HD RangedTile tile(Segment segment, int32_t turn, int32_t rank, int32_t depth) const {
    const uint32_t down = row_tiles(segment);
    const uint32_t across = ceil_div(columns, kRangedColumns);
    const uint32_t runs = runs_along_columns ? down : across;
    const uint32_t first = turn * cluster / (band * runs) * band;
    const uint32_t length = lesser<uint32_t>(band, (runs_along_columns ? across : down) - first);
    const uint32_t of_first_block = turn * cluster - first * runs;
    const uint32_t run = (of_first_block + rank) / length;
    const uint32_t step = (of_first_block + rank) % length;
    const uint32_t place = first + (run % 2 == 0 ? step : length - 1 - step);
    const bool turns_around = of_first_block % length == length - 1;

    const auto row = static_cast<int32_t>(runs_along_columns ? run : place) * kRangedRows;
    const auto column = static_cast<int32_t>(runs_along_columns ? place : run) * kRangedColumns;
    const TileNote note = {.batch = divides_k ? segment.expert : ranges.groups.batch_of(segment),
                           .row = (divides_k ? 0 : segment.first_row) + row,
                           .rows = lesser(greater(rows_of(segment) - row, 0), kRangedRows),
                           .column = column,
                           .columns = lesser(greater(columns - column, 0), kRangedColumns),
                           .depth = divides_k ? segment.rows : depth};
    return {note, segment, cluster > 1 && turns_around != runs_along_columns,
            cluster > 1 && turns_around == runs_along_columns};
  }

  /// Calls `work(segment, turn)` for every `clusters`th turn of all experts, from `first`.
  template <class Work>
  MATMILL_HD void for_each_turn(int32_t first, int32_t clusters, Work work) const {
    int32_t turn = first;
    MATMILL_ROLLED
    for (int32_t i = 0; i < ranges.groups.segments(); ++i) {
      const Segment segment = divides_k ? ranges.range(i) : ranges.groups.segment(i);
      const int32_t all = turns(segment);
      MATMILL_ROLLED
      for (; turn < all; turn += clusters) work(segment, turn);
      turn -= all;
    }
  }

 private:
  [[nodiscard]] MATMILL_HD int32_t rows_of(Segment segment) const { return divides_k ? rows : segment.rows; }
  [[nodiscard]] MATMILL_HD int32_t row_tiles(Segment segment) const { return ceil_div(rows_of(segment), kRangedRows); }
};

}  // namespace matmill::kernels
