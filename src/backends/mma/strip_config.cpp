#include "backends/mma/strip_config.hpp"

#include <algorithm>
#include <bit>

#include "backends/operands.hpp"
#include "core/text.hpp"

namespace matmill::mma {

using kernels::StripRole;
using kernels::StripShape;

std::string StripConfig::name() const {
  return text("strips {}x{} depth={} teams={} parts={} prefetch={} occ={}", capacity, shape.tile_rows(), shape.depth,
              teams, parts, prefetch_steps, shape.warps_per_sm);
}

KernelSpec strip_kernel(const StripShape& shape) {
  const auto& [operands, role, strips, depth, warps_per_sm] = shape;
  return {"kernels/mma/strips.cuh", text("Strips<StripShape{{.operands = {}, .role = StripRole{{{}}}, .strips = {}, "
                                         ".depth = {}, .warps_per_sm = {}}}>",
                                         spelled(operands), static_cast<int>(role), strips, depth, warps_per_sm)};
}

std::array<unsigned, 3> strip_grid(const StripConfig& config, const StripSizes& sizes) {
  const int tiles = sizes.role == StripRole::by_token ? 1 : config.teams;
  const auto along_n =
      static_cast<unsigned>(ceil_div(sizes.width, tiles * config.shape.tile_rows() / (sizes.gated ? 2 : 1)));
  if (sizes.role == StripRole::by_expert) return {along_n, static_cast<unsigned>(sizes.tokens * sizes.top_k), 1};
  return {static_cast<unsigned>(ceil_div(sizes.tokens, config.capacity)), along_n, 1};
}

kernels::StripLayout strip_layout(const StripConfig& config, const StripSizes& sizes) {
  const int rows = sizes.role == StripRole::by_token ? config.teams : config.capacity;
  return kernels::strip_layout(config.shape, static_cast<int>(sizes.k), rows, config.capacity,
                               config.teams * config.parts);
}

std::vector<StripConfig> strip_configs(const StripSizes& sizes, bool /*all*/) {
  std::vector<StripConfig> configs;
  const int64_t row_bytes = sizes.k * bits_of(sizes.operands.x) / 8;
  const auto o = sizes.operands;
  const auto r = sizes.role;
  const auto shapes = o.packed() ? std::vector<StripShape>{{o, r, 2, 1, 24},
                                                           {o, r, 2, 2, 16},
                                                           {o, r, 4, 1, 16},
                                                           {o, r, 1, 2, 32},
                                                           {o, r, 1, 4, 16}}
                                 : std::vector<StripShape>{{o, r, 2, 1, 16}, {o, r, 2, 2, 16}, {o, r, 1, 2, 24},
                                                           {o, r, 1, 4, 16}, {o, r, 1, 2, 16}, {o, r, 1, 1, 32}};
  for (const StripShape& shape : shapes) {
    if (sizes.gated && shape.strips == 1 && o.packed()) continue;
    for (const int warps : {8, 4, 16}) {
      for (const int teams : {1, 2, 4, 8}) {
        StripConfig config = {shape, 1, teams, warps / teams};
        if (sizes.role == StripRole::by_token) {
          if (teams > 1) continue;
          config.teams = static_cast<int>(sizes.top_k);
          config.parts = warps / config.teams;
        } else {
          config.capacity = static_cast<int>(std::bit_floor<uint64_t>(
              std::clamp<int64_t>((warps << 12) / row_bytes, 1, std::min<int64_t>(sizes.tokens, 8))));
          if (sizes.role == StripRole::dense) config.capacity = static_cast<int>(std::min<int64_t>(sizes.tokens, 8));
          if (teams > 1 && config.parts * 16 < sizes.steps()) continue;
        }
        if (warps > shape.most_warps() || config.parts < 1 || config.parts > sizes.steps() ||
            strip_layout(config, sizes).bytes > 160 << 10)
          continue;
        if (sizes.role == StripRole::dense) config.prefetch_steps = 1;
        configs.push_back(config);
      }
    }
  }
  return configs;
}

}  // namespace matmill::mma
