#include "backends/hopper/heuristics.hpp"

#include "backends/hopper/cost.hpp"
#include "backends/hopper/dense.hpp"

namespace matmill::hopper {
namespace {

constexpr int64_t kTile = 128;

/// Whether a long k can be split within one wave of our narrowest tiles. cuBLASLt's default is then mostly slower, and
/// erratic, until m nears two whole tiles.
bool splits_long_k(const Sizes& sizes) {
  const int64_t tiles = sizes.batches * ceil_div(sizes.m, kTile) * ceil_div(sizes.n, kernels::kSlabRows);
  return sizes.k > 5120 && 4 * sizes.m <= 7 * kTile && 2 * tiles <= sizes.sm_count;
}

/// Whether whole square tiles fill between a half and three quarters of the card. There is then no room to split k,
/// and memory is not the limit, so we would only run the same tiles as cuBLASLt's one kernel for fp8-row.
bool part_fills_card(const Sizes& sizes) {
  const int64_t tiles = sizes.batches * (sizes.m / kTile) * ceil_div(sizes.n, kTile);
  return sizes.m % kTile == 0 && 2 * tiles > sizes.sm_count && 4 * tiles <= 3 * int64_t{sizes.sm_count};
}

/// The choice where the models are known to miss it.
std::optional<bool> favoured_by_rule(Format format, const Sizes& sizes) {
  if (sizes.finish != kernels::Finish::direct) return std::nullopt;
  if (bits_of(sizes.operands.w) == 16 && splits_long_k(sizes)) return true;
  if (format == Format::fp8_row && part_fills_card(sizes)) return false;
  return std::nullopt;
}

}  // namespace

bool Crossover::has_few_rows(const Sizes& sizes) const {
  return sizes.m <= (sizes.n * sizes.batches <= 32 * sizes.sm_count ? narrow_rows : wide_rows);
}

bool Heuristics::favour_ours(Format format, const Sizes& sizes) const {
  if (const std::optional<bool> ruled = favoured_by_rule(format, sizes)) return *ruled;
  const std::optional<std::size_t> index = crossover_index(format);
  if (!index || crossovers.at(*index).has_few_rows(sizes)) return true;
  // The general epilogue is not modelled. It costs less than decoding the weights.
  if (sizes.finish != kernels::Finish::direct) return sizes.operands.weight_only();
  return least_expected_ns(sizes, costs) < expected_ns(crossovers.at(*index).rival, sizes);
}

std::optional<std::size_t> crossover_index(Format format) {
  switch (format) {
    case Format::bf16:
    case Format::fp16: return 0;
    case Format::fp8_tensor: return 1;
    case Format::fp8_row: return 2;
    case Format::fp8_block: return 3;
    case Format::nvfp4:
    case Format::mxfp4:
    case Format::int4:
    case Format::fp8_a16:
    case Format::nvfp4_a16:
    case Format::mxfp4_a16:
    case Format::mxfp8:
    case Format::mxfp8_a16: return 4;
    case Format::int4_a8:
    case Format::mxfp4_a8:
    case Format::fp32:
    case Format::tf32: break;
  }
  return std::nullopt;
}

}  // namespace matmill::hopper
