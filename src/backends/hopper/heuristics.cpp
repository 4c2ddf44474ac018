#include "backends/hopper/heuristics.hpp"

#include "backends/hopper/cost.hpp"
#include "backends/hopper/dense.hpp"
#include "core/text.hpp"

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

/// How a format's products are divided between our kernels and cuBLASLt's.
struct Contest {
  Rival rival;
  int64_t narrow_rows;  ///< ours take this many, if the weight has at most 32 columns per SM and needs a split of k
  int64_t wide_rows;
};

Contest contest_of(Format format) {
  switch (format) {
    case Format::bf16:
    case Format::fp16: return {Rival::sixteen_bit, 64, 64};
    case Format::fp8_tensor: return {Rival::fp8_tensor, 128, 64};
    case Format::fp8_row: return {Rival::fp8_row, 1024, 1024};
    case Format::fp8_block: return {Rival::fp8_block, 1024, 1024};
    case Format::nvfp4:
    case Format::mxfp4:
    case Format::int4:
    case Format::fp8_a16:
    case Format::nvfp4_a16:
    case Format::mxfp4_a16:
    case Format::mxfp8:
    case Format::mxfp8_a16: return {Rival::sixteen_bit, 1024, 1024};
    // These have no timings. cuBLASLt would decode both operands and then multiply at half of FP8's rate.
    case Format::int4_a8:
    case Format::mxfp4_a8: return {Rival::sixteen_bit, INT64_MAX, INT64_MAX};
    case Format::fp32:
    case Format::tf32: break;
  }
  fail(ErrorCode::internal, "the Hopper kernels do not take {}", name(format));
}

}  // namespace

Rival rival_of(Format format) { return contest_of(format).rival; }

std::optional<bool> favoured_by_rule(Format format, const Sizes& sizes) {
  const bool is_direct = sizes.finish == kernels::Finish::direct;
  if (is_direct && sizes.operands.main_loop() == kernels::MainLoop::halves && splits_long_k(sizes)) return true;
  if (is_direct && format == Format::fp8_row && part_fills_card(sizes)) return false;
  // cuBLASLt would first copy x, to pad its rows.
  if (is_direct && format == Format::fp8_block && sizes.m % 4 != 0) return true;
  const Contest contest = contest_of(format);
  if (sizes.m <= (sizes.n * sizes.batches <= 32 * sizes.sm_count ? contest.narrow_rows : contest.wide_rows))
    return true;
  // The general epilogue is not modelled. It costs less than decoding the weights.
  if (!is_direct) return sizes.finish == kernels::Finish::gated || sizes.operands.weight_only();
  return std::nullopt;
}

bool favour_ours(Format format, const Sizes& sizes, const CostModel& model) {
  if (const std::optional<bool> ruled = favoured_by_rule(format, sizes)) return *ruled;
  return least_expected_ns(sizes, model) < estimate(rival_of(format), sizes)(model);
}

}  // namespace matmill::hopper
