#include <algorithm>

#include "backends/steps/moe_step_params.hpp"
#include "backends/training/steps.hpp"
#include "runtime/parallel.hpp"

namespace matmill::training {
namespace {

using kernels::kSlotTile;
using kernels::SlotSpot;

void run(const kernels::SortStep& step) {
  route_on_cpu(step.route);
  for (uint32_t pair = 0; pair < step.route.choices.pairs; ++pair) {
    if (const int32_t slot = step.route.slot_of_pair[pair]; slot >= 0) step.copy_weight(pair, slot);
  }
}

void run(const kernels::TileListStep& step) {
  int32_t used = 0;
  for (int32_t expert = 0; expert < step.groups.experts; ++expert) used = step.list(expert, used);
  std::fill(step.tiles + used, step.tiles + step.capacity, Segment{});
}

void run(const kernels::BiasGradientStep& step) {
  for (int64_t expert = 0; expert < step.out.batches; ++expert) {
    for (int64_t col = 0; col < step.out.cols; col += kChunk) {
      float sums[kChunk] = {};  // NOLINT(modernize-avoid-c-arrays)
      step.add<false>(expert, col, 0, 1, sums);
      for (int i = 0; i < kChunk && col + i < step.out.cols; ++i)
        store_float(step.out.values, expert, 0, col + i, sums[i]);
    }
  }
}

void run(const kernels::RouterGradientStep& step) {
  for (uint32_t pair = 0; pair < step.choices.pairs; ++pair) step.store(pair, step.share(pair, 0, 1));
}

/// Casts `count` values, `stride` apart, as one group of a row.
void cast_group(const float* values, int64_t stride, int64_t count, const kernels::CastTarget& target, int64_t row,
                int64_t group) {
  uint32_t amax = 0;
  for (int64_t i = 0; i < count; ++i) amax = greater(amax, magnitude_bits(values[i * stride]));
  const Fp8Scaling scaling = kernels::training_scaling(amax);
  store_float(target.scales, 0, row, group, scaling.scale);
  for (int64_t i = 0; i < count; ++i) {
    store_float(target.codes, 0, row, group * kSlotTile + i, exact_mul(values[i * stride], scaling.multiplier));
  }
}

template <DType kType, class SlotStep>
void run_tile(const SlotStep& step, int64_t number, int64_t band) {
  const Segment tile = step.grid.tiles[number];
  if (tile.rows == 0) return;
  const int64_t cols = lesser<int64_t>(kSlotTile, step.grid.cols - band * kSlotTile);
  std::vector<float> values(SlotStep::kOutputs * kSlotTile * kSlotTile);
  const auto line = [&](int64_t output, int64_t row) { return &values[(output * kSlotTile + row) * kSlotTile]; };
  for (int row = 0; row < tile.rows; ++row) {
    float dot = 0;
    for (int col = 0; col < cols; col += kChunk) {
      const SlotSpot at = SlotSpot::in(tile, row, band * kSlotTile + col, step.grid.cols);
      kernels::Halves outputs[SlotStep::kOutputs];  // NOLINT(modernize-avoid-c-arrays)
      dot += step.template compute<kType>(step.template load<false>(at), outputs);
      for (int output = 0; output < SlotStep::kOutputs; ++output) {
        kernels::store_halves<false>(step.targets[output].plain, at, outputs[output]);
        for (int i = 0; i < kChunk; ++i) line(output, row)[col + i] = DenseChunk<kType>{outputs[output]}[i];
      }
    }
    if constexpr (requires { step.dots; }) step.dots[(tile.first_row + row) * step.grid.across() + band] = dot;
  }
  for (int output = 0; output < SlotStep::kOutputs; ++output) {
    const kernels::SlotTarget& target = step.targets[output];
    for (int row = 0; row < tile.rows && target.rows.codes.data != nullptr; ++row) {
      cast_group(line(output, row), 1, cols, target.rows, tile.first_row + row, band);
    }
    for (int col = 0; col < cols && target.columns.codes.data != nullptr; ++col) {
      cast_group(line(output, 0) + col, kSlotTile, kSlotTile, target.columns, band * kSlotTile + col, number);
    }
  }
}

template <class SlotStep>
void run(const SlotStep& step) {
  const auto run_one = step.grid.type == DType::bf16 ? run_tile<DType::bf16, SlotStep> : run_tile<DType::f16, SlotStep>;
  run_jobs(step.grid.tile_count, [&](std::size_t number) {
    for (int64_t band = 0; band < step.grid.across(); ++band) run_one(step, static_cast<int64_t>(number), band);
  });
}

}  // namespace

void run_on_cpu(const Step& step) {
  std::visit([](const auto& each) { run(each); }, step);
}

}  // namespace matmill::training
