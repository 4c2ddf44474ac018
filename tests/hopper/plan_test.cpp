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

std::vector<WorkItem> items_of(const GroupIndex& groups, const ItemOrder& order, int capacity) {
  PlanHeader header = {-1, -1, {-1, -1}};
  std::vector<Chunk> tall(capacity);
  std::vector<Chunk> short_ones(groups.segments());
  const Plan plan = {&header, tall.data(), short_ones.data(), capacity};
  emulate<PlanGroups>(1, {groups, plan});
  for (const int32_t taken : header.items_taken) EXPECT_EQ(taken, 0);
  std::vector<WorkItem> items;
  for (WorkItem item; (item = order.item(plan, header, static_cast<int>(items.size()))).tiles > 0;)
    items.push_back(item);
  return items;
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
