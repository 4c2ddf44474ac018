#include "backends/hopper/heuristics.hpp"

namespace matmill::hopper {

bool Crossover::favours_ours(const Sizes& sizes) const {
  const int64_t columns = sizes.n * sizes.batches;
  if (sizes.m <= (columns <= 32 * sizes.sm_count ? narrow_rows : wide_rows)) return true;
  return sizes.finish == kernels::Finish::direct && sizes.m > 1024 && columns >= large_outputs / sizes.m;
}

bool Heuristics::favour_ours(Format format, const Sizes& sizes) const {
  const std::optional<std::size_t> index = crossover_index(format);
  return !index || crossovers.at(*index).favours_ours(sizes);
}

std::optional<std::size_t> crossover_index(Format format) {
  switch (format) {
    case Format::bf16:
    case Format::fp16: return 0;
    case Format::fp8_tensor: return 1;
    case Format::fp8_row: return 2;
    case Format::fp8_block: return 3;
    default: return std::nullopt;
  }
}

}  // namespace matmill::hopper
