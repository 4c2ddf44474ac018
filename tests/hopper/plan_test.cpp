// The grouped kernel's list of work, run on the host.
#include "kernels/hopper/plan.cuh"

#include <gtest/gtest.h>

#include <array>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

#include "support/simt_emulator.hpp"

namespace matmill::kernels {
namespace {

struct Planned {
  PlanHeader header = {-1, -1, {-1, -1}};
  std::vector<Chunk> tall;
  std::vector<Chunk> short_ones;
  std::vector<int32_t> items_done = std::vector<int32_t>(kMostSlices, -1);
  std::vector<int32_t> progress;
  Plan plan;

  Planned(const GroupIndex& groups, int capacity)
      : tall(capacity), short_ones(groups.segments()), progress(1 + groups.segments(), -1), plan{&header,
                                                                                                 tall.data(),
                                                                                                 short_ones.data(),
                                                                                                 items_done.data(),
                                                                                                 progress.data(),
                                                                                                 capacity} {
    emulate<PlanGroups>(1, {groups, plan});
    for (const int32_t taken : header.items_taken) EXPECT_EQ(taken, 0);
    EXPECT_EQ(items_done, std::vector<int32_t>(kMostSlices));
    EXPECT_EQ(progress, std::vector<int32_t>(progress.size()));
  }
};

template <class ItemOf>
std::vector<WorkItem> all_items(ItemOf item_of) {
  std::vector<WorkItem> items;
  for (WorkItem item; (item = item_of(static_cast<int>(items.size()))).tiles > 0;) items.push_back(item);
  return items;
}

std::vector<WorkItem> items_of(const GroupIndex& groups, const ItemOrder& order, int capacity) {
  const Planned planned(groups, capacity);
  return all_items([&](int number) { return order.item(planned.plan, planned.header, number); });
}

TEST(HopperPlan, CoversEveryRowAndTileOnceInOrder) {
  std::minstd_rand random(1);
  for (int round = 0; round < 40; ++round) {
    const int experts = round == 0 ? 1024 : 1 + static_cast<int>(random() % 20);
    std::vector<int32_t> offsets = {0};
    for (int e = 0; e < experts; ++e)
      offsets.push_back(offsets.back() + static_cast<int>(random() % (e % 3 == 0 ? 700 : 70)));
    const int rows = offsets.back();
    const ItemOrder order = {{1 + round % 4, 1}, {1 + round % 7, 1 + round % 3}};
    std::vector<std::vector<int>> visits(rows);
    std::array<int, 2> latest_experts = {};
    for (const WorkItem& item :
         items_of({IndexKind::offsets, offsets.data(), experts, rows}, order, rows / 128 + experts)) {
      ASSERT_GT(item.rows, 0);
      ASSERT_GE(item.expert, std::exchange(latest_experts.at(item.tall), item.expert));
      ASSERT_LE(item.rows, item.tall ? kMaxChunkRows : kMaxShortRows);
      ASSERT_GE(item.first_row, offsets[item.expert]);
      ASSERT_EQ(item.segment_rows, offsets[item.expert + 1] - offsets[item.expert]);
      ASSERT_LE(item.first_row + item.rows, offsets[item.expert + 1]);
      for (int row = item.first_row; row < item.first_row + item.rows; ++row) {
        visits[row].resize((item.tall ? order.tall : order.short_ones).tiles);
        for (int tile = 0; tile < item.tiles; ++tile) ++visits[row].at(item.first_tile + tile);
      }
    }
    for (const std::vector<int>& tiles : visits) {
      ASSERT_FALSE(tiles.empty());
      ASSERT_EQ(tiles, std::vector<int>(tiles.size(), 1));
    }
  }
}

// A slice whose count of items came out wrong would be summed too early, or never.
TEST(HopperPlan, FinishesEachSliceOfColumnsBeforeTheNext) {
  std::minstd_rand random(2);
  const auto up_to = [&](int most) { return 1 + static_cast<int>(random() % most); };
  for (int round = 0; round < 200; ++round) {
    std::vector<int32_t> offsets = {0};
    for (int e = up_to(9); e > 0; --e) offsets.push_back(offsets.back() + (round % 20 == 0 ? 0 : up_to(300) - 1));
    const int rows = offsets.back();
    const Planned planned({IndexKind::offsets, offsets.data(), static_cast<int>(offsets.size()) - 1, rows}, 64);
    const int slice_tiles = up_to(3);
    const int narrow_tiles = up_to(24);
    const int tiles = ceil_div(narrow_tiles, 2);
    const ItemOrder order = {{slice_tiles, 1}, {2 * slice_tiles, up_to(2)}};
    const SlicedOrder sliced = {ceil_div(tiles, slice_tiles), tiles, narrow_tiles};
    std::vector<int> done(sliced.slices);
    std::vector<int> narrow_tiles_of_row(rows);
    for (const WorkItem& item :
         all_items([&](int number) { return sliced.item(order, planned.plan, planned.header, number); })) {
      ASSERT_TRUE(item.slice == 0 || done.at(item.slice - 1) == order.count(planned.header));
      ++done.at(item.slice);
      for (int i = 0; i < item.rows * item.tiles; ++i) {
        const int tile = item.first_tile + i % item.tiles;
        const int width = item.tall != 0 ? 2 : 1;
        ASSERT_EQ(tile * width / (2 * slice_tiles), item.slice);
        narrow_tiles_of_row.at(item.first_row + i / item.tiles) += std::min(width, narrow_tiles - tile * width);
      }
    }
    ASSERT_EQ(done, std::vector<int>(sliced.slices, order.count(planned.header)));
    ASSERT_EQ(narrow_tiles_of_row, std::vector<int>(rows, narrow_tiles));
  }
}

TEST(HopperPlan, StaysInBoundsWhenOffsetsOverlap) {
  constexpr int kRows = 1000;
  const std::vector<int32_t> offsets = {-5, 1 << 30, 0, 900, 10, 1000, 3, 2000};
  const std::vector<WorkItem> items = items_of({IndexKind::offsets, offsets.data(), 7, kRows}, {{2, 1}, {4, 1}}, 20);
  EXPECT_EQ(items.size(), 2 * 20);
  for (const WorkItem& item : items) {
    EXPECT_GE(item.first_row, 0);
    EXPECT_LE(item.first_row + item.rows, kRows);
    EXPECT_LT(item.expert, 7);
  }
}

}  // namespace
}  // namespace matmill::kernels
