// The arithmetic of FP8 and int4. A codec measures chunks, turns a block's range into a scaling, and encodes with it.
#pragma once

#include "kernels/quantize/chunks.cuh"

namespace matmill {

/// Magnitude bits. A codec that does not tell the sides of zero apart keeps its amax in `above`.
struct Range {
  uint32_t above;
  uint32_t below;

  MATMILL_HD void include(Range other) { *this = {greater(above, other.above), greater(below, other.below)}; }
};

struct Fp8Codec {
  static constexpr bool kTwoSided = false;

  using Scaling = Fp8Scaling;

  static MATMILL_HD int group_size(const Tensor& /*target*/) { return kFp8GroupCols; }

  template <class Chunk>
  static MATMILL_HD Range measure(const Chunk& chunk) {
    return {chunk.amax_bits(), 0};
  }

  /// For a row, a group or a square block.
  static MATMILL_HD Scaling scaling(const Recipe& recipe, Range range) {
    const DType type = recipe.target.values.type;
    const Scaling usual = default_fp8_scaling(range.above, type, recipe.least_amax);
    if (recipe.rule == Rule::deepgemm_2025) {
      return {usual.scale,
              exact_mul(exact_reciprocal(floored_amax(range.above, recipe.least_amax)), largest_fp8(type))};
    }
    if (recipe.rule != Rule::ue8m0 || !is_finite(usual.scale)) return usual;
    const float power = decode_e8m0(encode_e8m0(usual.scale));
    return {power, exact_reciprocal(power)};
  }

  static MATMILL_HD Scaling tensor_scaling(float multiplier) { return {exact_reciprocal(multiplier), multiplier}; }

  static MATMILL_HD Scaling current_scaling(DType type, uint32_t amax_bits) {
    if (amax_bits == 0) return tensor_scaling(1.0F);
    return tensor_scaling(lesser(exact_div(largest_fp8(type), bits_float(amax_bits)), kLargestFloat));
  }

  static MATMILL_HD float next_delayed_scale(DType type, const DelayedState& state, int64_t batch, uint32_t amax_bits) {
    if (amax_bits == 0 || amax_bits >= kInfinityBits) return state.scale[batch] == 0 ? 1.0F : state.scale[batch];
    const float full_range = exact_mul(exact_reciprocal(bits_float(amax_bits)), largest_fp8(type));
    return lesser(exact_mul(full_range, power_of_two(-state.margin)), kLargestFloat);
  }

  /// For fp8_tensor. amax_bits() is called only if the batch has no scale from earlier steps.
  template <class Amax>
  static MATMILL_DEVICE Scaling batch_scaling(DType type, const DelayedState& state, int64_t batch, Amax amax_bits) {
    if (state.has_scale(batch)) return tensor_scaling(state.scale[batch]);
    const uint32_t amax = amax_bits();
    if (state.scale == nullptr) return current_scaling(type, amax);
    return tensor_scaling(next_delayed_scale(type, state, batch, amax));
  }

  static MATMILL_HD void store_scale(const Tensor& target, int64_t batch, int64_t row, int64_t col, Scaling scaling) {
    static_cast<float*>(target.scales.data)[element_offset(target.scales, batch, row, col)] =
        with_canonical_nan(scaling.scale);
  }

  template <class Chunk>
  static MATMILL_HD kernels::Words<2> encode(const Tensor& target, const Chunk& chunk, Scaling scaling) {
    float scaled[kChunk];
    MATMILL_UNROLL
    for (int i = 0; i < kChunk; ++i) scaled[i] = exact_mul(chunk[i], scaling.multiplier);
    return target.values.type == DType::e4m3 ? cast<DType::e4m3>(scaled) : cast<DType::e5m2>(scaled);
  }

 private:
  template <DType kType>
  static MATMILL_HD kernels::Words<2> cast(const float (&y)[kChunk]) {
    return {{encode_pair<kType>(y[0], y[1]) | encode_pair<kType>(y[2], y[3]) << 16,
             encode_pair<kType>(y[4], y[5]) | encode_pair<kType>(y[6], y[7]) << 16}};
  }
};

struct Mxfp8Codec : Fp8Codec {
  static MATMILL_HD int group_size(const Tensor& /*target*/) { return traits(Encoding::mxfp8).block.cols; }

  static MATMILL_HD Scaling scaling(const Recipe& recipe, Range range) {
    const Microscale scale = microscale(recipe.rule, range.above, largest_fp8(recipe.target.values.type));
    return {decode_e8m0(scale.code), scale.multiplier};
  }

  static MATMILL_HD void store_scale(const Tensor& target, int64_t batch, int64_t row, int64_t col, Scaling scaling) {
    static_cast<uint8_t*>(target.scales.data)[element_offset(target.scales, batch, row, col)] =
        static_cast<uint8_t>(float_bits(scaling.scale) >> 23);
  }
};

/// Spreads the 16 codes over a range that holds 0. The scale is rounded up, so no value is off by over half a step.
struct Int4Codec {
  static constexpr bool kTwoSided = true;

  struct Scaling {
    uint16_t scale_code;
    float multiplier;
    int32_t zero_point;
  };

  static MATMILL_HD int group_size(const Tensor& target) { return target.group_size; }

  template <class Chunk>
  static MATMILL_HD Range measure(const Chunk& chunk) {
    // As signed integers, floats above zero order by magnitude; as unsigned ones, those below zero come last.
    int32_t highest = 0;
    uint32_t lowest = kSignBit;
    MATMILL_UNROLL
    for (int i = 0; i < kChunk; ++i) {
      highest = greater(highest, static_cast<int32_t>(float_bits(chunk[i])));
      lowest = greater(lowest, float_bits(chunk[i]));
    }
    return {static_cast<uint32_t>(highest), lowest & ~kSignBit};
  }

  static MATMILL_HD Scaling scaling(const Recipe& recipe, Range range) {
    constexpr uint16_t kNanCode = 0x7FFF;
    const Tensor& target = recipe.target;
    const uint32_t amax = greater(range.above, range.below);
    if (amax == 0 || amax >= kInfinityBits) return {amax == 0 ? uint16_t{0} : kNanCode, 0.0F, 8};
    const float above = bits_float(target.asymmetric ? range.above : amax);
    const float below = bits_float(target.asymmetric ? range.below : amax);
    const float step = exact_div(exact_add(exact_mul(above, 0.5F), exact_mul(below, 0.5F)), 7.5F);
    const bool bf16 = target.scales.type == DType::bf16;
    const uint16_t code = round_up_to_half(bf16, greater(step, 0x1p-126F));
    const float multiplier = exact_reciprocal(bf16 ? decode_bf16(code) : decode_f16(code));
    return {code, multiplier, target.asymmetric ? lesser(nearest_integer(exact_mul(below, multiplier)), 15) : 8};
  }

  static MATMILL_HD void store_scale(const Tensor& target, int64_t batch, int64_t row, int64_t col, Scaling scaling) {
    static_cast<uint16_t*>(target.scales.data)[element_offset(target.scales, batch, row, col)] = scaling.scale_code;
    if (!target.asymmetric) return;
    static_cast<uint8_t*>(target.zero_points.data)[element_offset(target.zero_points, batch, row, col)] =
        static_cast<uint8_t>(scaling.zero_point);
  }

  template <class Chunk>
  static MATMILL_HD kernels::Words<1> encode(const Tensor& /*target*/, const Chunk& chunk, Scaling scaling) {
    if (scaling.multiplier == 0) return {{0x88888888U}};
    uint32_t codes = 0;
    MATMILL_UNROLL
    for (int i = 0; i < kChunk; ++i) {
      const int code = nearest_integer(exact_mul(chunk[i], scaling.multiplier)) + scaling.zero_point;
      codes += static_cast<uint32_t>(lesser(greater(code, 0), 15)) << 4 * i;
    }
    return {{codes}};
  }

 private:
  /// Past 2^22 the result only keeps its sign and stays large, which is all that a clamp needs.
  static MATMILL_HD int32_t nearest_integer(float value) {
    constexpr float kAnchor = 0x1.8p23F;
    const float sum = exact_add(greater(value, -0x1p22F), kAnchor);
    return static_cast<int32_t>(float_bits(sum) - float_bits(kAnchor));
  }

  /// Stops at the largest finite f16.
  static MATMILL_HD uint16_t round_up_to_half(bool bf16, float value) {
    if (bf16) return static_cast<uint16_t>((float_bits(value) + 0xFFFFU) >> 16);
    const uint16_t nearest = encode_f16(value);
    return static_cast<uint16_t>(lesser(nearest + (decode_f16(nearest) < value ? 1 : 0), 0x7BFF));
  }
};

template <class Codec, class Chunk>
MATMILL_HD void encode_chunk(const Tensor& target, Cursor at, const Chunk& chunk, typename Codec::Scaling scaling) {
  if (at.exists()) Chunk::store(target.values, at, Codec::encode(target, chunk, scaling));
}

}  // namespace matmill
