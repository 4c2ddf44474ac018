#include "measure/cases/routing.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "core/text.hpp"
#include "measure/cases/dice.hpp"

namespace matmill::measure {
namespace {

// One draw of unbalanced_count(), shared with the recorded figures of other libraries.
constexpr std::array<int32_t, 256> kRecordedRows = {
    14,  16, 6,  32, 23,  6,   11, 26, 29,  48,  12, 20, 31, 30, 17,  203, 28,  580, 12,  87,  6,    13,  12, 10,
    29,  14, 22, 30, 34,  28,  25, 19, 90,  32,  31, 21, 18, 13, 15,  57,  59,  23,  23,  22,  463,  80,  31, 32,
    27,  50, 27, 28, 18,  3,   2,  90, 6,   6,   56, 9,  31, 97, 60,  13,  4,   13,  31,  14,  16,   64,  20, 9,
    662, 3,  3,  13, 21,  52,  17, 13, 17,  286, 8,  18, 17, 20, 24,  13,  30,  17,  17,  4,   4,    62,  22, 44,
    123, 31, 3,  20, 106, 227, 33, 17, 2,   16,  1,  47, 5,  18, 14,  20,  36,  81,  48,  19,  10,   5,   25, 57,
    45,  23, 30, 6,  30,  50,  19, 19, 51,  1,   9,  21, 18, 7,  110, 29,  14,  47,  29,  28,  13,   27,  13, 58,
    120, 10, 1,  98, 11,  972, 4,  19, 22,  4,   20, 28, 20, 2,  4,   48,  122, 1,   26,  21,  11,   19,  41, 15,
    28,  15, 10, 13, 28,  26,  18, 15, 128, 62,  24, 3,  67, 18, 245, 31,  103, 16,  59,  479, 13,   15,  2,  20,
    2,   8,  45, 9,  24,  12,  29, 2,  22,  58,  17, 24, 38, 21, 9,   5,   29,  19,  19,  83,  1024, 803, 42, 3,
    6,   5,  1,  5,  25,  120, 12, 15, 13,  635, 17, 1,  6,  26, 97,  7,   141, 60,  116, 10,  15,   28,  2,  109,
    32,  1,  26, 28, 26,  30,  47, 32, 56,  3,   11, 50, 20, 6,  84,  7};

/// 70% of experts get 1 to 32 rows, 15% 32 to 64, 10% 64 to 128 and 5% 128 to 1024.
int64_t unbalanced_count(Dice& dice) {
  const int64_t percentile = dice.between(0, 99);
  if (percentile < 70) return dice.between(1, 32);
  if (percentile < 85) return dice.between(32, 64);
  return percentile < 95 ? dice.between(64, 128) : dice.between(128, 1024);
}

/// The expert of rank r gets a share proportional to 1 / r.
std::vector<int32_t> zipf_rows(int32_t experts, int32_t mean_rows, Dice& dice) {
  double harmonic = 0;
  for (int32_t rank = 1; rank <= experts; ++rank) harmonic += 1.0 / rank;
  std::vector<int32_t> rows(experts);
  for (int32_t rank = 1; rank <= experts; ++rank) {
    rows[rank - 1] = static_cast<int32_t>(std::min(1e9, 1.0 * experts * mean_rows / (harmonic * rank)));
  }
  dice.shuffle(rows, experts);
  return rows;
}

}  // namespace

std::vector<int32_t> recorded_rows(int32_t experts) {
  std::vector<int32_t> rows(experts);
  for (std::size_t expert = 0; expert < rows.size(); ++expert) {
    rows[expert] = kRecordedRows[expert % kRecordedRows.size()];
  }
  return rows;
}

std::span<const std::string_view> distribution_names() {
  static constexpr std::array<std::string_view, 5> kNames = {"recorded", "unbalanced", "uniform", "random", "zipf"};
  return kNames;
}

std::vector<int32_t> draw_rows(std::string_view distribution, int32_t experts, int32_t mean_rows, uint64_t seed) {
  Dice dice(seed);
  if (distribution == "recorded") return recorded_rows(experts);
  if (distribution == "zipf") return zipf_rows(experts, mean_rows, dice);
  std::vector<int32_t> rows(experts, mean_rows);
  if (distribution == "uniform") return rows;
  require(distribution == "unbalanced" || distribution == "random", "unknown distribution '{}'", distribution);
  for (int32_t& count : rows) {
    count = static_cast<int32_t>(distribution == "random" ? dice.between(0, int64_t{2} * mean_rows)
                                                          : unbalanced_count(dice));
  }
  return rows;
}

LayerRouting routing_with_rows(std::span<const int32_t> rows, int32_t top_k) {
  const int64_t tokens = ceil_div(std::accumulate(rows.begin(), rows.end(), int64_t{0}), top_k);
  LayerRouting routing;
  routing.top_k = top_k;
  routing.ids.assign(tokens * top_k, -1);
  int64_t dealt = 0;
  for (int32_t expert = 0; expert < std::ssize(rows); ++expert) {
    for (int32_t i = 0; i < rows[expert]; ++i, ++dealt) routing.ids[dealt % tokens * top_k + dealt / tokens] = expert;
  }
  return routing;
}

LayerRouting random_routing(int64_t tokens, int32_t top_k, int32_t experts, uint64_t seed) {
  require(top_k <= experts, "top-k is {}, but there are only {} experts to pick from", top_k, experts);
  Dice dice(seed);
  std::vector<int32_t> deck(experts);
  std::iota(deck.begin(), deck.end(), 0);
  LayerRouting routing;
  routing.top_k = top_k;
  for (int64_t token = 0; token < tokens; ++token) {
    dice.shuffle(deck, top_k);
    routing.ids.insert(routing.ids.end(), deck.begin(), deck.begin() + top_k);
  }
  return routing;
}

std::vector<int32_t> rows_filling(int32_t m, Grouping grouping, std::span<const int32_t> popularity) {
  const int64_t all = std::accumulate(popularity.begin(), popularity.end(), int64_t{0});
  require(all > 0, "the routing gives no expert a row");
  std::vector<int32_t> rows;
  if (grouping == Grouping::masked) {
    const int32_t most = std::ranges::max(popularity);
    for (const int64_t share : popularity) rows.push_back(static_cast<int32_t>(share * m / most));
    return rows;
  }
  const int64_t unit = grouping == Grouping::aligned ? kAlignedRows : 1;
  const auto units = static_cast<double>(ceil_div(m, unit));
  int64_t dealt = 0;
  for (int64_t so_far = 0; const int32_t share : popularity) {
    so_far += share;
    const int64_t end =
        std::min<int64_t>(m, unit * std::llround(static_cast<double>(so_far) / static_cast<double>(all) * units));
    rows.push_back(static_cast<int32_t>(end - std::exchange(dealt, end)));
  }
  return rows;
}

LayerRouting skewed_routing(int64_t tokens, int32_t top_k, std::span<const int32_t> popularity) {
  const int64_t all = std::accumulate(popularity.begin(), popularity.end(), int64_t{0});
  require(all > 0, "the routing gives no expert a row");
  Dice dice(0);
  LayerRouting routing;
  routing.top_k = top_k;
  std::vector<int32_t> open;
  for (int64_t pick = 0, left = 0; pick < tokens * top_k; ++pick) {
    if (pick % top_k == 0 || left == 0) {
      open.assign(popularity.begin(), popularity.end());
      left = all;
    }
    int32_t expert = 0;
    for (int64_t roll = dice.between(0, left - 1); roll >= open[expert]; ++expert) roll -= open[expert];
    left -= std::exchange(open[expert], 0);
    routing.ids.push_back(expert);
  }
  return routing;
}

}  // namespace matmill::measure
