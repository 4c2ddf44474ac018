#include "runtime/older_card.hpp"

#include <algorithm>
#include <array>

#include "core/file.hpp"
#include "core/text.hpp"

namespace matmill {
namespace {

/// Those whose PTX every later card runs. Hopper's and Blackwell's kernels may be specific to their architecture.
constexpr std::array kOlderCards = {80, 86, 89};

}  // namespace

GpuInfo as_treated(GpuInfo gpu) {
  const std::string setting = environment("MATMILL_TREAT_AS");
  if (setting.empty() || setting == dotted(gpu.compute_capability)) return gpu;
  const auto older = std::ranges::find(kOlderCards, setting, dotted);
  require(
      older != kOlderCards.end() && *older < gpu.compute_capability,
      "MATMILL_TREAT_AS is '{}', but it must be 8.0, 8.6 or 8.9, and at most the card's own {}; correct or unset it",
      setting.substr(0, 24), dotted(gpu.compute_capability));
  gpu.name += text(", treated as {}", setting);
  gpu.compute_capability = *older;
  gpu.shared_bytes = std::min(gpu.shared_bytes, shared_bytes_of(*older));
  gpu.stands_in = true;
  return gpu;
}

}  // namespace matmill
