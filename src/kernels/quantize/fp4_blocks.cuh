// The arithmetic of nvfp4 and mxfp4, step by step and with every option. The CPU runs this; so does the GPU, except
// where quantize_fp4.cuh has a shorter way to the same bits.
#pragma once

#include "kernels/quantize/chunks.cuh"
#include "kernels/quantize/for_each.cuh"

namespace matmill {

/// Sixteen values, and for stochastic rounding the counter of the first.
struct Fp4Run {
  float values[kRun];
  bool stochastic;
  uint64_t counter;
  const float* importance;  ///< optional: of the first `cols` values; the others are padding
  int cols;
};

/// One way to scale a block.
struct Fp4Scale {
  uint8_t code;
  float multiplier;  ///< 0 turns the block into zeros, whatever it holds
  int candidate;     ///< 0, or 1 for Four Over Six's second, which draws its own noise
};

/// The output function of SplitMix64.
MATMILL_HD uint64_t scramble(uint64_t counter) {
  uint64_t bits = counter * 0x9E3779B97F4A7C15U;
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9U;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EBU;
  return bits ^ bits >> 31;
}

/// Takes the neighbour further from zero with a probability of `value`'s share of the way to it.
MATMILL_HD uint8_t encode_e2m1_stochastically(float value, uint32_t noise) {
  if (is_nan(value)) return 0;
  const float size = lesser(magnitude(value), 6.0F);
  const int binade = size < 2 ? 0 : size < 4 ? 1 : 2;
  // In 2^-24 of a step, so that the noise's carry does the rounding.
  const auto steps = static_cast<uint32_t>(exact_mul(size, power_of_two(25 - binade)));
  return static_cast<uint8_t>((((steps + (noise >> 8)) >> 24) + 2 * binade) | (value < 0 ? 8U : 0U));
}

MATMILL_HD uint8_t encode_value(const Fp4Run& run, int i, Fp4Scale scale) {
  const float scaled = scale.multiplier == 0 ? 0.0F : exact_mul(run.values[i], scale.multiplier);
  if (!run.stochastic) return encode_e2m1(scaled);
  return encode_e2m1_stochastically(scaled, static_cast<uint32_t>(scramble(run.counter + i) >> 32 * scale.candidate));
}

MATMILL_HD kernels::Words<2> encode_run(const Fp4Run& run, Fp4Scale scale) {
  kernels::Words<2> codes = {};
  MATMILL_UNROLL
  for (int i = 0; i < kRun; ++i) codes.word[i / 8] |= static_cast<uint32_t>(encode_value(run, i, scale)) << i % 8 * 4;
  return codes;
}

/// The E2M1 magnitude nearest to a size below 7. The last bit of 2^22 times a number is worth one step at that number,
/// and below 2 the step stays 0.5. The products are exact, so fusing them changes no bit.
MATMILL_HD float nearest_e2m1(float size) {
#if MATMILL_ARCH
  const float anchor = fmaxf(size, 1.5F);
  return exact_fma(anchor, 0x1p22F, exact_fma(anchor, -0x1p22F, size));
#else
  const float anchor = greater(size, 1.5F) * 0x1p22F;
  return size - anchor + anchor;
#endif
}

/// Adds a run's weighted squared errors, in units of its scale. Without `clips`, scaled values must be below 7.
MATMILL_HD float add_scaled_errors(float total, const Fp4Run& run, float multiplier, bool clips) {
  float errors[kRun];
  MATMILL_SIDE_BY_SIDE
  for (int i = 0; i < kRun; ++i) {
    const float size = exact_mul(magnitude(run.values[i]), multiplier);
    errors[i] = exact_add(nearest_e2m1(clips ? lesser(size, 6.0F) : size), -size);
  }
  MATMILL_UNROLL
  for (int i = 0; i < kRun; ++i) {
    const bool weighs = run.importance != nullptr && i < run.cols;
    total = exact_fma(weighs ? exact_mul(errors[i], run.importance[i]) : errors[i], errors[i], total);
  }
  return total;
}

/// Keeps the best of the scales that it is shown, largest first; a tie keeps the larger.
struct ScaleSearch {
  Fp4Scale best = {};
  float least = 0;
  bool empty = true;

  /// `size` is the scale, in any unit that all candidates share.
  MATMILL_HD void consider(Fp4Scale scale, float size, float scaled_errors) {
    const float error = exact_mul(scaled_errors, exact_mul(size, size));
    if (empty || error < least) *this = {scale, error, false};
  }

  /// for_each_run(visit) calls visit(run) for each run of the block.
  template <class ForEachRun>
  MATMILL_HD void score(Fp4Scale scale, float size, ForEachRun for_each_run) {
    float errors = 0;
    for_each_run([&](const Fp4Run& run) { errors = add_scaled_errors(errors, run, scale.multiplier, true); });
    consider(scale, size, errors);
  }
};

/// What a block's amax maps to.
MATMILL_HD float fp4_top(Rule rule, bool unbiased) {
  const float top = rule == Rule::static_4 ? 4.0F : 6.0F;
  return unbiased ? exact_mul(top, 16.0F / 17.0F) : top;
}

/// Four Over Six and the search keep the first scale to 256, which leaves room for the larger candidates.
MATMILL_HD float nvfp4_divisor(Rule rule, bool unbiased) {
  return exact_mul(fp4_top(rule, unbiased), is_four_over_six(rule) || rule == Rule::search ? 256.0F : 448.0F);
}

MATMILL_HD Fp4Scale mxfp4_scale(Rule rule, uint32_t amax_bits) {
  const Microscale scale = microscale(rule, amax_bits, 6.0F);
  return {scale.code, scale.multiplier, 0};
}

/// Tries the least scale that does not clip, its half and its quarter.
template <class ForEachRun>
MATMILL_HD Fp4Scale search_mxfp4_scale(uint32_t amax_bits, ForEachRun for_each_run) {
  const Fp4Scale widest = mxfp4_scale(Rule::static_6, amax_bits);
  if (widest.multiplier == 0) return widest;
  ScaleSearch search;
  MATMILL_ROLLED
  for (int less = 0; less < lesser<int>(3, widest.code); ++less) {
    const Fp4Scale scale = {static_cast<uint8_t>(widest.code - less), exact_mul(widest.multiplier, power_of_two(less)),
                            0};
    search.score(scale, power_of_two(-less), for_each_run);
  }
  return search.best;
}

/// The tensor scale that nvfp4 stores. A smaller nonzero amax would make the multipliers overflow.
MATMILL_HD float nvfp4_tensor_scale(uint32_t amax_bits) {
  return amax_bits == 0 ? 0.0F : with_canonical_nan(bits_float(greater(amax_bits, float_bits(0x1p-100F))));
}

MATMILL_HD float accumulate_error(Rule rule, float total, float error) {
  if (rule == Rule::abs_max) return greater(total, magnitude(error));
  return exact_add(total, rule == Rule::mse ? exact_mul(error, error) : magnitude(error));
}

/// What the blocks of one nvfp4 batch share.
struct Nvfp4Scaler {
  /// The search tries one scale of each mantissa. On normal data, more find nothing better.
  static constexpr int kSearched = 8;

  Rule rule;
  float top;
  float divisor;
  float amax;
  float gain;  ///< 0 for an amax of 0, Inf or NaN, which makes every scale and code 0
  float unit;

  static MATMILL_HD Nvfp4Scaler make(Rule rule, bool unbiased, float amax) {
    const float divisor = nvfp4_divisor(rule, unbiased);
    const float gain = amax == 0 || !is_finite(amax) ? 0.0F : exact_div(divisor, amax);
    return {rule, fp4_top(rule, unbiased), divisor, amax, gain, exact_reciprocal(gain)};
  }

  /// The scale before rounding. It is never NaN, even where a caller's amax hides one.
  [[nodiscard]] MATMILL_HD float ideal_scale(uint32_t amax_bits) const {
    return exact_mul(exact_div(bits_float(lesser(amax_bits, float_bits(kLargestFloat))), top), gain);
  }

  [[nodiscard]] MATMILL_HD float multiplier_for(uint8_t code) const {
    return exact_reciprocal(exact_mul(unit, decode_e4m3(code)));
  }

  [[nodiscard]] MATMILL_HD Fp4Scale candidate(float ideal, int index) const {
    const uint8_t code = encode_e4m3(index == 0 ? ideal : exact_mul(ideal, 1.5F));
    return {code, code == 0 ? 0.0F : multiplier_for(code), index};
  }

  /// The search's candidates are consecutive codes from about 8/9 of the ideal scale, so they include Four Over Six's.
  [[nodiscard]] MATMILL_HD Fp4Scale searched(float ideal, int index) const {
    constexpr int kLargestCode = 0x7E;
    const int lowest =
        lesser(greater<int>(encode_e4m3(exact_mul(ideal, 8.0F / 9.0F)), 1), kLargestCode + 1 - kSearched);
    const auto code = static_cast<uint8_t>(lowest + index);
    return {code, multiplier_for(code), 0};
  }

  [[nodiscard]] MATMILL_HD float add_errors(float total, const Fp4Run& run, Fp4Scale scale) const {
    const float block = decode_e4m3(scale.code);
    MATMILL_UNROLL
    for (int i = 0; i < kRun; ++i) {
      const float product = exact_mul(exact_mul(decode_e2m1(encode_value(run, i, scale)), block), amax);
      total = accumulate_error(rule, total, exact_add(exact_div(product, divisor), -run.values[i]));
    }
    return total;
  }

  /// for_each_run(visit) calls visit(run) for each run of the block.
  template <class ForEachRun>
  [[nodiscard]] MATMILL_HD Fp4Scale choose(uint32_t amax_bits, ForEachRun for_each_run) const {
    const float ideal = ideal_scale(amax_bits);
    if (rule == Rule::search && ideal != 0) {
      ScaleSearch search;
      MATMILL_ROLLED
      for (int index = kSearched - 1; index >= 0; --index) {
        const Fp4Scale scale = searched(ideal, index);
        search.score(scale, decode_e4m3(scale.code), for_each_run);
      }
      return search.best;
    }
    Fp4Scale best = candidate(ideal, 0);
    if (!is_four_over_six(rule)) return best;
    float least = 0;
    MATMILL_ROLLED
    for (int index = 0; index < 2; ++index) {
      const Fp4Scale scale = candidate(ideal, index);
      float error = 0;
      for_each_run([&](const Fp4Run& run) { error = add_errors(error, run, scale); });
      if (index == 1 && error < least) best = scale;
      least = error;
    }
    return best;
  }
};

namespace kernels {

/// A job (see for_each.cuh) that stores each batch's nvfp4 tensor scale.
struct StoreTensorScales {
  Recipe recipe;

  [[nodiscard]] MATMILL_HD JobSize size() const { return {recipe.target.batches, 1, 1}; }

  MATMILL_HD void operator()(int64_t batch, int64_t /*row*/, int64_t /*col*/) const {
    uint32_t amax = 0;
    for (int part = 0; part < recipe.amax.count; ++part) amax = greater(amax, recipe.amax.bits(batch, part));
    store_float(recipe.target.tensor_scale, batch, 0, 0, nvfp4_tensor_scale(amax));
  }
};

/// A job that quantizes one block per item, after StoreTensorScales.
struct QuantizeFp4Blocks {
  Recipe recipe;

  [[nodiscard]] MATMILL_HD int width() const { return scale_block(recipe.target).cols; }
  [[nodiscard]] MATMILL_HD int height() const { return recipe.square_blocks ? width() : 1; }
  [[nodiscard]] MATMILL_HD JobSize size() const {
    return {recipe.target.batches, ceil_div(recipe.target.rows, height()), scale_cols(recipe.target)};
  }

  MATMILL_HD void operator()(int64_t batch, int64_t block_row, int64_t block_col) const {
    const Tensor& target = recipe.target;
    Block block = {recipe, batch, block_row * height(), block_col * width()};
    block.rows = static_cast<int>(lesser<int64_t>(height(), target.rows - block.first_row));
    block.cols = static_cast<int>(lesser<int64_t>(width(), target.cols - block.first_col));
    uint32_t amax = 0;
    block.for_each_run(true, [&](const Fp4Run& run) { amax = greater(amax, amax_bits_of(run.values)); });
    const Fp4Scale scale = choose_scale(block, amax);
    block.for_each_run(false, [&](const Fp4Run& run) {
      store_codes_bytewise(target.values, Cursor::at(recipe, batch, block.row, block.col), encode_run(run, scale));
      static_cast<uint8_t*>(target.scales.data)[element_offset(target.scales, batch, block.row, block_col)] =
          scale.code;
    });
  }

 private:
  /// Holds one run at a time, so a block of a single run is read only once.
  struct Block {
    const Recipe& recipe;
    int64_t batch;
    int64_t first_row;
    int64_t first_col;
    int rows = 0;
    int cols = 0;
    int64_t row = 0;
    int64_t col = 0;
    Fp4Run run = {};

    template <class Visit>
    MATMILL_HD void for_each_run(bool first_pass, Visit visit) {
      MATMILL_ROLLED
      for (row = first_row; row < first_row + rows; ++row) {
        MATMILL_ROLLED
        for (col = first_col; col < first_col + cols; col += kRun) {
          if (first_pass || rows > 1 || cols > kRun) load();
          visit(run);
        }
      }
    }

    MATMILL_HD void load() {
      load_values(recipe.source, Cursor::at(recipe, batch, row, col), run.values);
      if (recipe.hadamard) rotate(run.values, recipe.source.type);
      run.importance = recipe.importance.from(batch, col);
      run.cols = static_cast<int>(first_col + cols - col);
      run.stochastic = recipe.stochastic;
      run.counter = scramble(recipe.seed + 1) + (batch * recipe.target.rows + row) * recipe.target.cols + col;
    }
  };

  [[nodiscard]] MATMILL_HD Fp4Scale choose_scale(Block& block, uint32_t amax) const {
    const auto for_each_run = [&](auto visit) { block.for_each_run(false, visit); };
    if (is_microscaled(recipe.target.encoding)) {
      return recipe.rule == Rule::search ? search_mxfp4_scale(amax, for_each_run) : mxfp4_scale(recipe.rule, amax);
    }
    const float tensor_amax = stored_outer_scale(recipe.target, block.batch, 0);
    return Nvfp4Scaler::make(recipe.rule, recipe.unbiased, tensor_amax).choose(amax, for_each_run);
  }
};

}  // namespace kernels
}  // namespace matmill
