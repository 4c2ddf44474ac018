// int4 with the scale that gives each group the least weighted squared error. The CPU and the GPU both run this.
#pragma once

#include "kernels/quantize/block_codecs.cuh"
#include "kernels/quantize/for_each.cuh"

namespace matmill::kernels {

/// A job that quantizes one group per item. The candidates cover the group's whole range, and then ever less of it,
/// down to about half.
struct SearchInt4 {
  static constexpr int kCandidates = 24;
  static constexpr int kAtOnce = 12;  ///< that one pass over the group scores, side by side

  Recipe recipe;

  [[nodiscard]] MATMILL_HD JobSize size() const {
    return {recipe.target.batches, recipe.target.rows, scale_cols(recipe.target)};
  }

  MATMILL_HD void operator()(int64_t batch, int64_t row, int64_t index) const {
    const Tensor& target = recipe.target;
    const int64_t width = target.group_size == 0 ? target.cols : target.group_size;
    const Group group = {recipe, batch, row, index * width, lesser((index + 1) * width, target.cols)};
    Range range = {};
    group.for_each_chunk([&](Cursor, const AnyChunk& chunk, int64_t) { range.include(Int4Codec::measure(chunk)); });
    const Scaling best = search(group, range);
    Int4Codec::store_scale(target, batch, row, index, best);
    group.for_each_chunk(
        [&](Cursor at, const AnyChunk& chunk, int64_t) { encode_chunk<Int4Codec>(target, at, chunk, best); });
  }

 private:
  using Scaling = Int4Codec::Scaling;

  struct Group {
    const Recipe& recipe;
    int64_t batch;
    int64_t row;
    int64_t first_col;
    int64_t end_col;

    template <class Visit>
    MATMILL_HD void for_each_chunk(Visit visit) const {
      MATMILL_ROLLED
      for (int64_t col = first_col; col < end_col; col += kChunk) {
        const Cursor at = Cursor::at(recipe, batch, row, col);
        visit(at, AnyChunk::load(recipe.source, at), col);
      }
    }
  };

  /// Some candidates, with their errors so far in units of their own steps.
  struct Trials {
    float multipliers[kAtOnce];
    float middles[kAtOnce];  ///< of the codes' values
    float errors[kAtOnce];

    MATMILL_HD void add(float value, float weight) {
      constexpr float kAnchor = 0x1.8p23F;  // its last bit is worth 1
      MATMILL_SIDE_BY_SIDE
      for (int i = 0; i < kAtOnce; ++i) {
        // Mirrored about their middle, and moved by half a step, the codes are the integers 1 to 8.
        const float place = exact_add(magnitude(exact_add(exact_mul(value, multipliers[i]), -middles[i])), 0.5F);
        const float error = exact_add(exact_add(exact_add(lesser(place, 8.0F), kAnchor), -kAnchor), -place);
        errors[i] = exact_add(errors[i], exact_mul(exact_mul(error, error), weight));
      }
    }
  };

  [[nodiscard]] MATMILL_HD Scaling candidate(Range range, int index) const {
    const float share = exact_div(static_cast<float>(2 * kCandidates - index), 2 * kCandidates);
    const auto shrunk = [share](uint32_t bits) { return float_bits(exact_mul(bits_float(bits), share)); };
    return Int4Codec::scaling(recipe, {shrunk(range.above), shrunk(range.below)});
  }

  /// A tie keeps the wider range.
  [[nodiscard]] MATMILL_HD Scaling search(const Group& group, Range range) const {
    const Scaling widest = Int4Codec::scaling(recipe, range);
    if (widest.multiplier == 0) return widest;
    int best = 0;
    float least = 0;
    MATMILL_ROLLED
    for (int first = 0; first < kCandidates; first += kAtOnce) {
      Trials trials = {};
      MATMILL_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        const Scaling scaling = candidate(range, first + i);
        trials.multipliers[i] = scaling.multiplier;
        trials.middles[i] = 7.5F - static_cast<float>(scaling.zero_point);
      }
      group.for_each_chunk([&](Cursor at, const AnyChunk& chunk, int64_t col) {
        const float* weights = recipe.importance.from(group.batch, col);
        MATMILL_UNROLL
        for (int i = 0; i < kChunk; ++i) {
          if (i < at.cols) trials.add(chunk[i], weights == nullptr ? 1.0F : weights[i]);
        }
      });
      MATMILL_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        const float step = exact_div(widest.multiplier, trials.multipliers[i]);
        const float error = exact_mul(trials.errors[i], exact_mul(step, step));
        if (first + i != 0 && !(error < least)) continue;
        best = first + i;
        least = error;
      }
    }
    return candidate(range, best);
  }
};

}  // namespace matmill::kernels
