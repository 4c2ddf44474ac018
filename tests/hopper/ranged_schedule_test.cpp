#include "kernels/hopper/ranged_schedule.cuh"

#include <gtest/gtest.h>

#include <map>
#include <tuple>
#include <vector>

namespace matmill::kernels {
namespace {

using Corner = std::tuple<int, int, int>;  // batch, row, column
using Tiles = std::multimap<Corner, std::pair<int, int>>;

const std::vector<int32_t> kEnds = {650, 650, 651, 1163, 3900, 3965};
constexpr int kClusters = 5;

void expect_shared_operand(const RangedTile& first, const RangedTile& second) {
  ASSERT_NE(first.shares_x, first.shares_w);
  ASSERT_EQ(first.shares_x, second.shares_x);
  ASSERT_EQ(first.shares_w, second.shares_w);
  const auto shared = [](const RangedTile& tile) {
    return tile.shares_x ? std::pair(tile.note.row, tile.note.rows) : std::pair(tile.note.column, tile.note.columns);
  };
  EXPECT_EQ(shared(first), shared(second));
}

Tiles scheduled(const RangedSchedule& schedule) {
  Tiles tiles;
  for (int cluster = 0; cluster < kClusters; ++cluster) {
    schedule.for_each_turn(cluster, kClusters, [&](Segment segment, int turn) {
      if (schedule.cluster == 2)
        expect_shared_operand(schedule.tile(segment, turn, 0, 64), schedule.tile(segment, turn, 1, 64));
      for (int rank = 0; rank < schedule.cluster; ++rank) {
        const TileNote note = schedule.tile(segment, turn, rank, 64).note;
        if (note.rows * note.columns > 0)
          tiles.insert({{note.batch, note.row, note.column}, {note.rows, note.columns}});
      }
    });
  }
  return tiles;
}

Tiles all_tiles(const RangedSchedule& schedule) {
  Tiles tiles;
  for (int expert = 0; expert < std::ssize(kEnds); ++expert) {
    const int first = schedule.divides_k || expert == 0 ? 0 : kEnds[expert - 1];
    const int end = schedule.divides_k ? schedule.rows : kEnds[expert];
    for (int row = first; row < end; row += 128) {
      for (int column = 0; column < schedule.columns; column += 256) {
        tiles.insert({{schedule.divides_k ? expert : 0, row, column},
                      {std::min(128, end - row), std::min(256, schedule.columns - column)}});
      }
    }
  }
  return tiles;
}

TEST(RangedSchedule, TakesEachTileOnceAndPairsOnlyNeighbours) {
  const KRanges ranges = {{IndexKind::ends, kEnds.data(), static_cast<int32_t>(kEnds.size()), 4000}, 1};
  for (int flags = 0; flags < 16; ++flags) {
    for (const int rows : {8, 300, 2048, 2100}) {
      for (const int columns : {8, 512, 776, 4360}) {
        const RangedSchedule schedule = {.ranges = ranges,
                                         .rows = rows,
                                         .columns = columns,
                                         .cluster = (flags & 1) != 0 ? 2 : 1,
                                         .band = (flags & 2) != 0 ? 16 : 4,
                                         .divides_k = (flags & 4) != 0,
                                         .runs_along_columns = (flags & 8) != 0};
        ASSERT_EQ(scheduled(schedule), all_tiles(schedule)) << flags << ' ' << rows << ' ' << columns;
      }
    }
  }
}

}  // namespace
}  // namespace matmill::kernels
