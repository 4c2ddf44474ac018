// nvfp4 and mxfp4 from dense 16-bit values, in few enough instructions to keep up with memory.
// The bits are those of fp4_blocks.cuh, which also takes the rare blocks that break an assumption made here.
#pragma once

#include "kernels/quantize/fp4_blocks.cuh"
#include "kernels/quantize/walk.cuh"

namespace matmill::kernels {

struct EncodedRun {
  Words<2> codes;
  uint8_t scale;
};

/// A run in units of its scale: the nearest E2M1 magnitudes, and the sign bits of the codes.
struct RoundedRun {
  float magnitudes[kRun];
  Words<2> signs;
  float squared_error;

  /// Needs a multiplier that is_ordinary(), and without kClips, products below 7.
  template <bool kClips = false>
  static MATMILL_DEVICE RoundedRun make(const Fp4Run& run, float multiplier) {
    RoundedRun rounded = {};
    MATMILL_UNROLL
    for (int i = kRun - 1; i >= 0; --i) {
      const float scaled = exact_fma(run.values[i], multiplier, 0.0F);  // the sum turns -0 into +0
      const float size = kClips ? lesser(magnitude(scaled), 6.0F) : magnitude(scaled);
      rounded.magnitudes[i] = nearest_e2m1(size);
      rounded.signs.word[i / 8] = shift_in_nibble(rounded.signs.word[i / 8], float_bits(scaled));
      const float error = rounded.magnitudes[i] - size;
      rounded.squared_error = exact_fma(error, error, rounded.squared_error);
    }
    return rounded;
  }

  /// With a smaller one, a negative value could underflow to -0, whose code has no sign.
  static MATMILL_DEVICE bool is_ordinary(float multiplier) { return multiplier >= 0x1p-16F; }

  [[nodiscard]] MATMILL_DEVICE Words<2> codes() const {
    Words<2> result = {};
    MATMILL_UNROLL
    for (int i = 0; i < kRun; ++i) {
      // This lines E2M1's subnormal up with float32's, which leaves the code in bits 22 to 24 and nothing else.
      const uint32_t code = float_bits(exact_mul(magnitudes[i], 0x1p-126F));
      const int place = i % 8 * 4;
      result.word[i / 8] += place < 22 ? code >> ((22 - place) & 31) : code << ((place - 22) & 31);
    }
    MATMILL_UNROLL
    for (int i = 0; i < 2; ++i) result.word[i] |= signs.word[i] & 0x88888888U;
    return result;
  }

 private:
  static MATMILL_DEVICE uint32_t shift_in_nibble(uint32_t word, uint32_t from_top_of) {
#if MATMILL_ARCH
    return __funnelshift_l(from_top_of, word, 4);
#else
    return word << 4 | from_top_of >> 28;
#endif
  }
};

template <Rule kRule>
struct FastNvfp4 {
  static constexpr int kBlockCols = 16;
  static constexpr int kMinBlocks = is_four_over_six(kRule) || kRule == Rule::search ? 6 : 8;
  Nvfp4Scaler scaler;

  static MATMILL_DEVICE FastNvfp4 make(const Recipe& recipe, int64_t batch, bool stores_tensor_scale) {
    const float amax = nvfp4_tensor_scale(amax_bits_in_warp(recipe.amax, batch));
    if (stores_tensor_scale) {
      const View& view = recipe.target.tensor_scale;
      static_cast<float*>(view.data)[batch * view.batch_stride] = amax;
    }
    return {Nvfp4Scaler::make(kRule, false, amax)};
  }

  [[nodiscard]] MATMILL_DEVICE EncodedRun encode(const Fp4Run& run, uint32_t amax_bits) const {
    const float ideal = scaler.ideal_scale(amax_bits);
    if constexpr (kRule == Rule::search) return search(run, amax_bits, ideal);
    const Fp4Scale six = scaler.candidate(ideal, 0);
    const Fp4Scale four = is_four_over_six(kRule) ? scaler.candidate(ideal, 1) : six;
    // The second candidate's multiplier is the smaller one. A NaN or infinite amax fails the comparison.
    const bool ordinary = four.code == 0 || (six.code != 0 && RoundedRun::is_ordinary(four.multiplier));
    if (!ordinary || !(exact_mul(bits_float(amax_bits), six.multiplier) < 7)) return encode_generally(run, amax_bits);
    RoundedRun best = RoundedRun::make(run, six.multiplier);
    if constexpr (is_four_over_six(kRule)) {
      const RoundedRun other = RoundedRun::make(run, four.multiplier);
      const bool wins = four_wins(run, six, best, four, other);
      MATMILL_UNROLL
      for (int i = 0; i < kRun; ++i) best.magnitudes[i] = wins ? other.magnitudes[i] : best.magnitudes[i];
      return {best.codes(), wins ? four.code : six.code};
    } else {
      return {best.codes(), six.code};
    }
  }

 private:
  [[nodiscard]] MATMILL_DEVICE EncodedRun encode_generally(const Fp4Run& run, uint32_t amax_bits) const {
    Nvfp4Scaler general = scaler;
    general.rule = kRule;
    const Fp4Scale scale = general.choose(amax_bits, [&](auto visit) { visit(run); });
    return {encode_run(run, scale), scale.code};
  }

  /// Only the least of the scales can clip.
  [[nodiscard]] MATMILL_DEVICE EncodedRun search(const Fp4Run& run, uint32_t amax_bits, float ideal) const {
    constexpr int kLast = Nvfp4Scaler::kSearched - 1;
    if (amax_bits == 0) return {};
    if (ideal == 0 || !RoundedRun::is_ordinary(scaler.searched(ideal, kLast).multiplier) ||
        !(exact_mul(bits_float(amax_bits), scaler.searched(ideal, 1).multiplier) < 7)) {
      return encode_generally(run, amax_bits);
    }
    ScaleSearch found;
    MATMILL_UNROLL
    for (int index = kLast; index >= 0; --index) {
      const Fp4Scale scale = scaler.searched(ideal, index);
      found.consider(scale, decode_e4m3(scale.code), add_scaled_errors(0, run, scale.multiplier, index == 0));
    }
    return {RoundedRun::make<true>(run, found.best.multiplier).codes(), found.best.code};
  }

  [[nodiscard]] MATMILL_DEVICE bool four_wins(const Fp4Run& run, Fp4Scale six, const RoundedRun& by_six, Fp4Scale four,
                                              const RoundedRun& by_four) const {
    if constexpr (kRule == Rule::mse) {
      // In units of the first scale, each error is within 2^-18 of the defined one, so a sum S of 16 squares is within
      // 2^-16 * (S + 1). Outside twice that, and with no square near underflow, the estimates settle it.
      const float ratio = scaler.unit * decode_e4m3(four.code) * six.multiplier;
      const float first = by_six.squared_error;
      const float second = by_four.squared_error * ratio * ratio;
      if (magnitude(first - second) > (first + second + 2) * 0x1p-15F && six.multiplier < 0x1p40F) {
        return second < first;
      }
    }
    return defined_error(run, by_four, four) < defined_error(run, by_six, six);
  }

  [[nodiscard]] MATMILL_DEVICE float defined_error(const Fp4Run& run, const RoundedRun& rounded, Fp4Scale scale) const {
    // Dividing by 1536 is multiplying by 2/3 and 2^-10. A third of a float is never closer than 1/6 ulp to a rounding
    // boundary, so two terms of 2/3 round it correctly.
    constexpr float kTwoThirds = 0x1.555554p-1F;
    constexpr float kTwoThirdsRest = 0x1.555556p-25F;
    const float block = decode_e4m3(scale.code);
    float total = 0;
    MATMILL_UNROLL
    for (int i = 0; i < kRun; ++i) {
      const float product = exact_mul(exact_mul(rounded.magnitudes[i], block), scaler.amax);
      const float third = exact_fma(product, kTwoThirds, exact_mul(product, kTwoThirdsRest));
      total = accumulate_error(kRule, total, exact_fma(third, 0x1p-10F, -magnitude(run.values[i])));
    }
    return total;
  }
};

struct FastMxfp4 {
  static constexpr int kBlockCols = 32;
  static constexpr int kMinBlocks = 8;
  Rule rule;

  static MATMILL_DEVICE FastMxfp4 make(const Recipe& recipe, int64_t /*batch*/, bool /*stores_tensor_scale*/) {
    return {recipe.rule};
  }

  [[nodiscard]] MATMILL_DEVICE EncodedRun encode(const Fp4Run& run, uint32_t amax_bits) const {
    const Fp4Scale scale = mxfp4_scale(rule, amax_bits);
    if (scale.multiplier == 0) return {{}, scale.code};
    if (!RoundedRun::is_ordinary(scale.multiplier)) return {encode_run(run, scale), scale.code};
    return {RoundedRun::make<true>(run, scale.multiplier).codes(), scale.code};
  }
};

/// The walk's units are runs. Needs what DenseChunk does, and whole blocks.
template <class Scheme, DType kType>
struct QuantizeFp4 {
  using Params = QuantizeParams;
  using Chunk = DenseChunk<kType>;
  static constexpr int kThreads = 128;
  static constexpr int kMinBlocks = Scheme::kMinBlocks;
  static constexpr int kRunsPerBlock = Scheme::kBlockCols / kRun;

  static MATMILL_DEVICE void run(const Params& params) {
    const Recipe& recipe = params.recipe;
    const Tensor& target = recipe.target;
    const Walk& walk = params.walk;
    const int64_t batch = walk.batch_of(block_from_the_end());
    const int64_t tile = walk.place_in_batch(block_from_the_end());
    const Spot spot = walk.spot(tile, kThreads, thread_index());
    const int64_t row = spot.band * walk.band_rows;
    const int64_t col = spot.unit * kRun;
    const int rows = static_cast<int>(greater<int64_t>(lesser<int64_t>(walk.band_rows, target.rows - row), 0));
    const auto* source =
        static_cast<const uint16_t*>(recipe.source.data) + element_offset(recipe.source, batch, row, col);
    auto* codes = static_cast<uint8_t*>(target.values.data) + (element_offset(target.values, batch, row, col) >> 1);
    auto* scale = static_cast<uint8_t*>(target.scales.data) +
                  element_offset(target.scales, batch, row, spot.unit / kRunsPerBlock);
    begin_streaming();

    Chunk low = {};
    Chunk high = {};
    const auto fetch = [&] {
      low = {load_words<4>(source)};
      high = {load_words<4>(source + kChunk)};
      source += recipe.source.row_stride;
    };
    if (rows > 0) fetch();
    const Scheme scheme = Scheme::make(recipe, batch, tile == 0 && thread_index() == 0);
    MATMILL_ROLLED
    for (int step = 0; step < walk.band_rows; ++step) {
      uint32_t amax = amax_bits_of_pair<kType>(larger_halves<kType>(low.largest_pair(), high.largest_pair()));
      Fp4Run run = {};
      MATMILL_UNROLL
      for (int i = 0; i < kRun; ++i) run.values[i] = i < kChunk ? low[i % kChunk] : high[i % kChunk];
      if (step + 1 < rows) fetch();
      if constexpr (kRunsPerBlock == 2) amax = greater(amax, shuffle_xor_bits(amax, 1));
      const EncodedRun encoded = scheme.encode(run, amax);
      if (step < rows) {
        store_words(codes, encoded.codes);
        if (thread_index() % kRunsPerBlock == 0) *scale = encoded.scale;
      }
      codes += target.values.row_stride >> 1;
      scale += target.scales.row_stride;
    }
  }
};

}  // namespace matmill::kernels
