#include "backends/hopper/heuristics.hpp"

#include "backends/hopper/cost.hpp"
#include "backends/hopper/dense.hpp"

namespace matmill::hopper {

bool Crossover::has_few_rows(const Sizes& sizes) const {
  return sizes.m <= (sizes.n * sizes.batches <= 32 * sizes.sm_count ? narrow_rows : wide_rows);
}

bool Heuristics::favour_ours(Format format, const Sizes& sizes) const {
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
    case Format::fp32:
    case Format::tf32: return std::nullopt;
    default: return 4;
  }
}

}  // namespace matmill::hopper
