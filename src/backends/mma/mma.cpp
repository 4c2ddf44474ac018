#include "backends/mma/mma.hpp"

#include <algorithm>
#include <cmath>

#include "backends/mma/strip_layer.hpp"
#include "backends/mma/tile_launch.hpp"
#include "backends/mma/tile_layer.hpp"
#include "backends/operands.hpp"
#include "core/problem.hpp"
#include "core/text.hpp"

namespace matmill::mma {
namespace {

/// Strips read and decode the weights again for every 8 tokens. They are still worth a second pass where they save a
/// quantizer's launch, and a place among the candidates for a few more.
int64_t most_strip_tokens(const Problem& problem) { return (quantizes_x(problem) ? 2 : 4) * kernels::kMostStripTokens; }

Offer offer_strips(const Problem& problem, const GpuInfo& gpu, Breadth breadth) {
  if (is_grouped(problem) || problem.out.batches > 1 || problem.x.rows > most_strip_tokens(problem) ||
      !strip_refusal(problem).empty()) {
    return {};
  }
  const StripSizes sizes = sizes_of(problem, gpu);
  Offer offered;
  for (const StripConfig& config : strip_configs(sizes, breadth == Breadth::all))
    offered.candidates.push_back(std::make_shared<StripProduct>(sizes, config));
  return offered;
}

Offer offer_tiles(const Problem& problem, const GpuInfo& gpu, Breadth breadth) {
  Offer offered = {{}, tile_refusal(problem)};
  if (!offered.refusal.empty()) return offered;
  for (const TileConfig& config : tile_configs(tile_sizes_of(problem), gpu, breadth))
    offered.candidates.push_back(std::make_shared<TileProduct>(problem, gpu, config));
  return offered;
}

/// Tiles take the most, so theirs is the refusal that counts.
template <class P>
BasicOffer<P> joined(const BasicOffer<P>& strips, BasicOffer<P> tiles, bool strips_first, Breadth breadth) {
  auto& all = tiles.candidates;
  all.insert(strips_first ? all.begin() : all.end(), strips.candidates.begin(), strips.candidates.end());
  if (all.empty()) return tiles;
  if (breadth == Breadth::default_only) all.resize(1);
  return {all, {}};
}

/// Tiles read rows of the canonical layout faster, and tokens sooner. Strips still win where they save a quantizer's
/// launch or a split of k, and for a weight so small that the time is mostly that of starting.
bool suits_strips(const Problem& problem) {
  constexpr int64_t kSmallBytes = 12 << 20;
  if (problem.x.rows > kernels::kMostStripTokens) return false;
  const bool is_small = problem.w.rows * problem.w.cols * bits_of(problem.w.values.type) / 8 <= kSmallBytes;
  return quantizes_x(problem) || (problem.w.packed && problem.x.rows <= 4) ||
         (is_small && (problem.x.rows == 1 || problem.w.cols <= 2048));
}

double bytes_of(const MoeProblem& layer) {
  return static_cast<double>(storage_bytes(layer.w_gate_up) + storage_bytes(layer.w_down));
}

double pairs_per_expert(const MoeProblem& layer) {
  const int64_t experts = layer.expert_map != nullptr ? layer.global_experts : layer.w_down.batches;
  return static_cast<double>(layer.x.rows * layer.top_k) / static_cast<double>(experts);
}

bool suits_strips(const MoeProblem& layer, const GpuInfo& gpu) {
  const bool is_cached = 2 * bytes_of(layer) <= static_cast<double>(gpu.l2_bytes);  // so a second read costs little
  return layer.x.rows <= 16 && (pairs_per_expert(layer) <= 2 || is_cached);
}

}  // namespace

Offer offer(const Problem& problem, const GpuInfo& gpu, Breadth breadth) {
  return joined(offer_strips(problem, gpu, breadth), offer_tiles(problem, gpu, breadth), suits_strips(problem),
                breadth);
}

MoeOffer offer(const MoeProblem& layer, const GpuInfo& gpu, Breadth breadth) {
  return joined(offer_strip_layer(layer, gpu, breadth), offer_tile_layer(layer, gpu, breadth), suits_strips(layer, gpu),
                breadth);
}

bool beats_cublaslt(const Problem& product, const GpuInfo& gpu) {
  if (is_grouped(product) || product.options.batch_invariant) return true;
  const Format format = format_of(product);
  if (is_plain(format)) return false;
  if (gpu.compute_capability == kHopper && multiplies_in_fp8(format) && !is_w4a8(format)) return false;
  const int64_t m = product.x.rows * (product.w.batches == 1 ? product.x.batches : 1);
  // Where cuBLASLt has no kernel for a format, it first decodes all of the weight. That is worth it once the time of
  // the product counts for more: soon on a card whose fastest instruction is not mma.sync, and late on the others.
  if (gpu.compute_capability >= kHopper && gpu.compute_capability < 120) return m <= 256;
  if (!multiplies_in_fp8(format) || is_w4a8(format)) return m <= 4096;
  if (gpu.compute_capability < 89) return m <= 256;  // every warp widens the tokens
  return format == Format::fp8_block || m <= 64;
}

bool leads(const MoeProblem& layer, const GpuInfo& gpu) {
  // Hopper's layer takes some 10 microseconds more to start and to end, but then streams a tenth faster.
  constexpr double kMostBytes = 240e6;
  if (gpu.compute_capability != kHopper) return true;
  return suits_strips(layer, gpu) && bytes_of(layer) * (1 - std::exp(-pairs_per_expert(layer))) <= kMostBytes &&
         !offer_strip_layer(layer, gpu, Breadth::default_only).candidates.empty();
}

std::vector<KernelSpec> default_kernels(int compute_capability) {
  using enum kernels::StripRole;
  std::vector<KernelSpec> specs;
  for (const kernels::Operands& operands : common_operands()) {
    for (const auto role : {dense, by_expert, by_token}) {
      if (role == dense && !operands.weight_only()) continue;
      for (const kernels::StripShape& shape : default_strip_shapes(operands, role, compute_capability))
        specs.push_back(strip_kernel(shape));
    }
    // Tiles are large, so only those of the commonest checkpoints ship, and none where they are never the default.
    const bool is_commonest = operands.x == DType::bf16 && operands.encoding != Encoding::mxfp8;
    if (compute_capability == kHopper || !is_commonest) continue;
    for (const kernels::TileShape& shape : tile_shapes(operands, shared_bytes_of(compute_capability)))
      specs.push_back(tile_kernel(shape));
    specs.push_back(add_splits_kernel());
  }
  return specs;
}

}  // namespace matmill::mma
