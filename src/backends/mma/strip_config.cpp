#include "backends/mma/strip_config.hpp"

#include <algorithm>
#include <bit>

#include "backends/operands.hpp"
#include "core/text.hpp"

namespace matmill::mma {

namespace {

using kernels::StripRole;
using kernels::StripShape;

/// Small tiles and many warps keep the most bytes in flight. A packed strip cannot be half gate and half up.
StripShape usual_shape(const kernels::Operands& operands, StripRole role) {
  if (role == StripRole::dense) return {operands, role, 2, operands.packed() ? 2 : 1, 16};
  if (!operands.packed()) return {operands, role, 1, 1, 32};
  if (operands.w4a8() && role == StripRole::by_token) return {operands, role, 1, 2, 24};
  if (role == StripRole::by_expert) return {operands, role, 2, 1, bits_of(operands.w) == 4 ? 24 : 16};
  const bool has_few_scales =
      operands.encoding == Encoding::mxfp4 || (operands.group_size >= 128 && !operands.asymmetric);
  return {operands, role, 1, 2, has_few_scales ? 32 : 24};
}

/// Code for Ada and Blackwell needs a few more registers, and the tightest shapes would spill.
StripShape usual_shape(const kernels::Operands& operands, StripRole role, int compute_capability) {
  StripShape shape = usual_shape(operands, role);
  if (compute_capability < 89 || compute_capability == kHopper) return shape;
  if (compute_capability >= 120 && operands.encoding == Encoding::nvfp4 && shape.strips == 2)
    return {operands, role, 2, 2, 8};
  shape.warps_per_sm = 16;
  const bool decodes_most = operands.encoding == Encoding::nvfp4 || operands.encoding == Encoding::mxfp8;
  if (role == StripRole::dense && decodes_most && compute_capability > kHopper) shape.depth = 1;
  return shape;
}

/// For a dense weight with too few rows to fill the card with the usual tiles.
StripShape narrow_shape(const kernels::Operands& operands) {
  return {operands, StripRole::dense, 1, operands.packed() ? 2 : 3, 16};
}

bool can_hold_gate(const StripShape& shape) { return shape.strips > 1 || !shape.operands.packed(); }

/// For a block that has an SM to itself.
StripShape deep_shape(const kernels::Operands& operands, StripRole role) { return {operands, role, 1, 2, 16}; }

bool fits(const StripConfig& config, const StripSizes& sizes) {
  return config.parts >= 1 && config.parts <= sizes.steps() &&
         config.teams * config.parts <= config.shape.most_warps() &&
         strip_layout(config, sizes).bytes <= sizes.most_shared_bytes;
}

/// With as many tokens as fit. A layer's blocks leave each other room: most of them have fewer tokens anyway.
StripConfig arranged(const StripShape& shape, const StripSizes& sizes, int warps, int parts) {
  constexpr int64_t kBytesPerWarp = 4096;
  if (sizes.role == StripRole::by_token) {
    const auto teams = static_cast<int>(sizes.top_k);
    return {shape, 1, teams, std::clamp(std::min(warps, shape.most_warps()) / teams, 1, sizes.steps())};
  }
  const bool is_dense = sizes.role == StripRole::dense;
  const int64_t row_bytes = strip_layout({shape}, sizes).bytes;
  const int64_t room = is_dense ? sizes.most_shared_bytes / row_bytes
                                : warps * kBytesPerWarp * 8 / (sizes.k * bits_of(staged_type(sizes.operands)));
  const auto most =
      static_cast<unsigned>(std::clamp<int64_t>(std::min(room, sizes.tokens), 1, kernels::kMostStripTokens));
  parts = std::min(parts, static_cast<int>(std::bit_floor<unsigned>(sizes.steps())));
  return {shape, static_cast<int>(is_dense ? most : std::bit_floor(most)), warps / parts, parts, is_dense ? 1 : 0};
}

StripConfig default_by_token(const StripSizes& sizes) {
  const StripShape shape = usual_shape(sizes.operands, sizes.role, sizes.compute_capability);
  const int64_t blocks = sizes.tokens * ceil_div(sizes.width, shape.tile_rows());
  const bool has_long_k = sizes.steps() * sizes.top_k >= 3 * kernels::kMostStripWarps;
  if (sizes.operands.packed()) return arranged(shape, sizes, has_long_k && blocks <= 2 * sizes.sm_count ? 16 : 8, 0);
  if (has_long_k && blocks <= sizes.sm_count) return arranged(deep_shape(sizes.operands, sizes.role), sizes, 16, 0);
  return arranged(shape, sizes, 8, 0);
}

/// As many warps share a tile's k as leave all of them on the card at once.
StripConfig default_dense(const StripSizes& sizes) {
  const StripShape usual = usual_shape(sizes.operands, sizes.role, sizes.compute_capability);
  const StripShape narrow = narrow_shape(sizes.operands);
  const int64_t rows = sizes.width * (sizes.gated ? 2 : 1) * ceil_div(sizes.tokens, kernels::kMostStripTokens);
  const bool gains_by_depth = !sizes.operands.packed() && sizes.steps() <= 4 * narrow.depth;  // all loads fly at once
  const bool is_narrow =
      (rows <= sizes.sm_count * narrow.tile_rows() || gains_by_depth) && (!sizes.gated || can_hold_gate(narrow));
  const StripShape shape = is_narrow ? narrow : usual;
  const int64_t room = int64_t{shape.warps_per_sm} * sizes.sm_count / ceil_div(rows, shape.tile_rows());
  const int parts = static_cast<int>(std::bit_floor<uint64_t>(std::clamp<int64_t>(room, 4, shape.most_warps())));
  // Each block stages the tokens, so with several it pays to have one block on an SM.
  const bool fills_sm = sizes.tokens > 2 && 2 * parts == shape.most_warps();
  const int least_warps = gains_by_depth && sizes.tokens <= 2 ? 4 : 8;
  return arranged(shape, sizes, fills_sm ? 2 * parts : std::max(parts, least_warps), parts);
}

/// The fewer the tiles and the longer k, the more warps share one.
StripConfig default_by_expert(const StripSizes& sizes) {
  const StripShape shape = usual_shape(sizes.operands, sizes.role, sizes.compute_capability);
  const int64_t tiles =
      std::min(sizes.pairs(), sizes.experts) * sizes.width * (sizes.gated ? 2 : 1) / shape.tile_rows();
  const int most = shape.most_warps();
  if (tiles <= 2 * sizes.sm_count && sizes.steps() >= 2 * most) return arranged(shape, sizes, most, most);
  if (sizes.operands.packed() && 8 * tiles <= int64_t{shape.warps_per_sm} * sizes.sm_count)
    return arranged(shape, sizes, 8, 8);
  const bool fills_card = 4 * tiles > int64_t{shape.warps_per_sm} * sizes.sm_count;
  const bool has_long_k = sizes.steps() > 16;
  if (!fills_card) return arranged(shape, sizes, has_long_k ? 8 : 4, 4);
  if (sizes.steps() < 16) return arranged(shape, sizes, 4, 1);
  const bool shares_tokens = has_long_k && sizes.tokens > 4;  // more teams then stage them once
  const int parts = sizes.operands.packed() && (!has_long_k || shares_tokens) ? 2 : 4;
  return arranged(shape, sizes, shares_tokens ? 8 : 4, parts);
}

}  // namespace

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
  if (sizes.role == StripRole::by_expert) return {along_n, static_cast<unsigned>(sizes.pairs()), 1};
  return {static_cast<unsigned>(ceil_div(sizes.tokens, config.capacity)), along_n, 1};
}

kernels::StripLayout strip_layout(const StripConfig& config, const StripSizes& sizes) {
  const int rows = sizes.role == StripRole::by_token ? config.teams : config.capacity;
  return kernels::strip_layout(config.shape, static_cast<int>(sizes.k), rows, config.capacity,
                               config.teams * config.parts);
}

std::vector<StripShape> default_strip_shapes(const kernels::Operands& operands, StripRole role,
                                             int compute_capability) {
  const StripShape usual = usual_shape(operands, role, compute_capability);
  if (role == StripRole::dense) return {usual, narrow_shape(operands)};
  if (role != StripRole::by_token || operands.packed()) return {usual};
  return {usual, deep_shape(operands, role)};
}

std::vector<StripConfig> strip_configs(const StripSizes& sizes, bool all) {
  const StripConfig best = sizes.role == StripRole::dense      ? default_dense(sizes)
                           : sizes.role == StripRole::by_token ? default_by_token(sizes)
                                                               : default_by_expert(sizes);
  if (!fits(best, sizes)) return {};
  std::vector<StripConfig> configs = {best};
  if (!all) return configs;
  for (const StripShape& shape : default_strip_shapes(sizes.operands, sizes.role, sizes.compute_capability)) {
    if (sizes.role == StripRole::dense && sizes.gated && !can_hold_gate(shape)) continue;
    for (const auto& [warps, parts] : {std::pair{4, 1}, {4, 2}, {4, 4}, {8, 2}, {8, 4}, {8, 8}, {16, 8}, {16, 16}}) {
      const StripConfig other = arranged(shape, sizes, warps, parts);
      if (fits(other, sizes) && std::ranges::count(configs, other.name(), &StripConfig::name) == 0)
        configs.push_back(other);
    }
  }
  return configs;
}

}  // namespace matmill::mma
