// Compiles kernels into a folder, for a package to carry: Hopper's default ones and, with `all`, those of every
// ordinary checkpoint; then the other cards' default ones, the most needed first, until the package is full.
#include <algorithm>
#include <cstdio>
#include <filesystem>
#include <map>
#include <string_view>

#include "dispatch/checkpoint_kernels.hpp"
#include "dispatch/dispatch.hpp"
#include "runtime/kernel_cache.hpp"

namespace matmill {
namespace {

/// Of a wheel's 25 MB. The library, the command and the Python package take over 4.
constexpr double kMostZippedBytes = 20e6;
/// The measured gains of zip's compression, the entries' names included. Small kernels and Blackwell's gain less.
constexpr double kHopperRatio = 3.85;
constexpr double kOtherRatio = 3.1;
/// Kernels that a card adds in its turn.
constexpr std::size_t kTurn = 4;

double bytes_in(const std::string& folder) {
  double bytes = 0;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) bytes += static_cast<double>(entry.file_size());
  return bytes;
}

void add_other_cards(const std::string& folder) {
  const double most_bytes = bytes_in(folder) + (kMostZippedBytes - bytes_in(folder) / kHopperRatio) * kOtherRatio;
  std::map<int, std::vector<KernelSpec>> waiting;
  for (const int card : kShippedCards) {
    if (card != kHopper) waiting[card] = default_kernels_by_need(card);
  }
  while (!waiting.empty()) {
    for (auto& [card, specs] : waiting) {
      if (bytes_in(folder) >= most_bytes) return;
      const auto turn = std::span(specs).first(std::min(kTurn, specs.size()));
      compile_into(folder, turn, card);
      specs.erase(specs.begin(), specs.begin() + std::ssize(turn));
    }
    std::erase_if(waiting, [](const auto& card) { return card.second.empty(); });
  }
}

}  // namespace
}  // namespace matmill

int main(int count, char** arguments) {
  using namespace matmill;
  const std::string_view which = count == 3 ? arguments[2] : "";
  if (which != "all" && which != "default") {
    std::fputs("usage: matmill_ship_kernels FOLDER all|default\n", stderr);
    return 2;
  }
  try {
    compile_into(arguments[1], default_kernels(kHopper), kHopper);
    if (which == "all") compile_into(arguments[1], checkpoint_kernels(), kHopper);
    add_other_cards(arguments[1]);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
