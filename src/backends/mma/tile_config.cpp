#include "backends/mma/tile_config.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "backends/operands.hpp"
#include "core/text.hpp"

namespace matmill::mma {
namespace {

using kernels::TileShape;

constexpr int kMostStages = 6;
constexpr int kMostSplits = 32;
constexpr int kReservedBytes = 1024;  // by each block, of its SM's shared memory

/// Tokens and columns.
std::vector<std::pair<int, int>> tile_sizes(const kernels::Operands& operands) {
  if (operands.exact) return {{16, 64}, {16, 128}, {64, 128}, {64, 256}};  // scaling sums takes registers
  if (operands.weight_only()) return {{16, 64}, {16, 128}, {32, 128}, {64, 128}, {128, 128}, {128, 256}};
  // Promoting FP8 sums leaves no registers for more tokens. A gate with a quantized output needs 256 columns.
  if (bits_of(operands.x) == 8) return {{16, 128}, {16, 256}, {32, 128}, {64, 128}, {64, 256}};
  if (operands.x_transposed) return {{64, 128}, {128, 256}};
  return {{16, 128}, {32, 128}, {64, 128}, {128, 256}};
}

int blocks_per_sm(const TileShape& shape, int shared_bytes) {
  return std::min(shape.blocks_per_sm(), (shared_bytes + kReservedBytes) / (shape.shared_bytes() + kReservedBytes));
}

/// Two blocks share an SM if that leaves each three stages.
TileShape with_stages(TileShape shape, int shared_bytes) {
  shape.stages = 3;
  const int blocks = std::max(blocks_per_sm(shape, shared_bytes), 1);
  shape.stages = kMostStages;
  while (shape.stages > 2 && blocks_per_sm(shape, shared_bytes) < blocks) --shape.stages;
  return shape;
}

// The model counts cycles of an SM. Its figures come from the main loops' machine code and from NVIDIA's data sheets.
// Only the cost of a second launch was set by timings, of an H100.
constexpr double kCyclesPerSecond = 1.6e9;
constexpr double kL2BytesPerCycle = 28;
constexpr double kLaunchCycles = 5500;

/// Of two units that work at the same time, though never perfectly so.
double overlapped(double a, double b) { return std::max(a, b) + std::min(a, b) / 4; }

/// Of a warp's main loop.
double instructions_of(const TileShape& shape, const GpuInfo& gpu) {
  if (!shape.in_fp8()) return (shape.operands.weight_only() ? 165 : 60) + 1.4 * shape.tokens;
  return gpu.compute_capability < 89 ? 500 + 18.0 * shape.tokens : 100 + 4.0 * shape.tokens;
}

/// What the tensor cores, the instruction issue and L2 need.
double stage_cycles(const TileShape& shape, const GpuInfo& gpu) {
  constexpr int kSchedulers = 4;
  constexpr double kCyclesPerInstruction = 1.4;
  const bool has_full_rate = gpu.compute_capability % 10 == 0 && gpu.compute_capability <= 100;
  const bool multiplies_fp8_as_f16 = shape.in_fp8() && (has_full_rate || gpu.compute_capability < 89);
  const double products = shape.tokens * (multiplies_fp8_as_f16 ? 2 : 1);
  const double of_warp =
      overlapped(products * (has_full_rate ? 8 : 16), instructions_of(shape, gpu) * kCyclesPerInstruction);
  return overlapped(of_warp * shape.warps() / kSchedulers, shape.stage_bytes() / kL2BytesPerCycle);
}

int64_t stages_of(const TileShape& shape, const TileSizes& sizes) { return ceil_div(sizes.k, shape.stage_depth()); }

/// Where the rows vary, the last tile of a segment is half empty on average.
double tiles_of(const TileShape& shape, const TileSizes& sizes) {
  const double exact = static_cast<double>(sizes.rows) / shape.tokens;
  const double layers = sizes.rows_vary ? std::max(exact + 0.5, 1.0) : std::ceil(exact);
  return layers * static_cast<double>(sizes.segments * ceil_div(sizes.n, shape.columns));
}

double expected_cycles(const TileConfig& config, const TileSizes& sizes, const GpuInfo& gpu) {
  const TileShape& shape = config.shape;
  const double waves = std::ceil(tiles_of(shape, sizes) * config.splits / gpu.sm_count);
  const double work =
      waves * static_cast<double>(ceil_div(stages_of(shape, sizes), config.splits)) * stage_cycles(shape, gpu);
  const double weights = static_cast<double>(sizes.segments * sizes.n) * static_cast<double>(sizes.k);
  const double memory = weights * bits_of(sizes.operands.w) / 8 / (gpu.memory_gbps * 1e9) * kCyclesPerSecond;
  // Filling the ring and writing the output, during which only another block on the SM can multiply.
  const double ends =
      std::ceil(waves / blocks_per_sm(shape, gpu.shared_bytes)) * (2000 + shape.tokens * shape.columns / 8.0);
  const double sums = static_cast<double>(sizes.buffer_rows) * static_cast<double>(sizes.n * config.splits);
  const double second_launch = kLaunchCycles + 2 * sizeof(float) * sums / (kL2BytesPerCycle * gpu.sm_count);
  return overlapped(work, memory) + ends + (config.ends_apart(sizes) ? second_launch : 0);
}

/// Every split has some of k, and together they are no more blocks than run at once.
std::vector<TileConfig> with_every_split(const TileShape& shape, const TileSizes& sizes, const GpuInfo& gpu) {
  const int64_t stages = stages_of(shape, sizes);
  const int blocks = gpu.sm_count * (sizes.limits_sms ? 1 : 2);
  std::vector<TileConfig> configs;
  if (sizes.invariant || !sizes.may_split) return configs;
  for (int splits = 2; splits <= kMostSplits && splits * tiles_of(shape, sizes) <= blocks; ++splits) {
    if (ceil_div(stages, ceil_div(stages, splits)) == splits) configs.push_back({shape, splits});
  }
  return configs;
}

}  // namespace

std::string TileConfig::name() const {
  return text("tiles {}x{} stages={} splits={}", shape.tokens, shape.columns, shape.stages, splits);
}

KernelSpec tile_kernel(const TileShape& shape) {
  const auto& [operands, tokens, columns, stages] = shape;
  return {"kernels/mma/tiles.cuh", text("Tiles<TileShape{{.operands = {}, .tokens = {}, .columns = {}, .stages = {}}}>",
                                        spelled(operands), tokens, columns, stages)};
}

std::vector<TileShape> tile_shapes(const kernels::Operands& operands, int shared_bytes) {
  std::vector<TileShape> shapes;
  for (const auto& [tokens, columns] : tile_sizes(operands))
    shapes.push_back(with_stages({operands, tokens, columns}, shared_bytes));
  return shapes;
}

std::vector<TileConfig> tile_configs(const TileSizes& sizes, const GpuInfo& gpu, Breadth breadth) {
  const auto cycles = [&](const TileConfig& config) { return expected_cycles(config, sizes, gpu); };
  std::vector<TileConfig> configs;
  for (const TileShape& shape : tile_shapes(sizes.operands, gpu.shared_bytes)) {
    // The order of summation depends on the number of teams alone.
    if (sizes.invariant && sizes.operands.weight_only() && shape.teams() != 2) continue;
    configs.push_back({shape});
    const std::vector<TileConfig> split = with_every_split(shape, sizes, gpu);
    if (!split.empty()) configs.push_back(std::ranges::min(split, {}, cycles));
  }
  std::ranges::stable_sort(configs, {}, cycles);
  if (breadth == Breadth::default_only) configs.resize(1);
  return configs;
}

}  // namespace matmill::mma
