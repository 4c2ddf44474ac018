// The element-wise steps that make inputs and judge outputs.
#pragma once

#include "kernels/elements.cuh"
#include "kernels/measure/expected.cuh"
#include "kernels/measure/for_each.cuh"
#include "kernels/measure/math.cuh"
#include "kernels/measure/random.cuh"
#include "kernels/measure/specified.cuh"

namespace matmill::kernels {

/// Bytes of 0xFF are NaN in every floating-point type that has one.
constexpr uint8_t kPoisonByte = 0xFF;

MATMILL_DEVICE void poison(void* data, DType type, int64_t offset) {
  if (bits_of(type) == 32) static_cast<uint32_t*>(data)[offset] = ~0U;
  if (bits_of(type) == 16) static_cast<uint16_t*>(data)[offset] = 0xFFFF;
  if (bits_of(type) == 8) static_cast<uint8_t*>(data)[offset] = kPoisonByte;
}

/// Fills a plain tensor with normal values.
struct Generate {
  Tensor target;
  uint64_t seed;
  float mean;
  float deviation;
  bool varied;     ///< each row, and each 128 x 128 block, is also multiplied by 1/2, 1 or 2
  int64_t one_at;  ///< the index of an element that is 1 instead, or -1

  MATMILL_DEVICE void operator()(int64_t index) const {
    const Position at = position_of(index, target.rows, target.cols);
    const uint64_t bits = random_bits(seed, index);
    const float uniform = (static_cast<float>(static_cast<uint32_t>(bits)) + 0.5F) * 0x1p-32F;
    const float angle = static_cast<float>(static_cast<uint32_t>(bits >> 40)) * 0x1p-23F;
    float value = deviation * square_root(-2.0F * logarithm(uniform)) * cosine_of_half_turns(angle);
    if (varied) {
      const uint64_t batch_seed = random_bits(~seed, at.batch);
      value *= factor(random_bits(batch_seed, at.row)) *
               factor(random_bits(random_bits(batch_seed, at.row / 128), at.col / 128));
    }
    store_float(target.values, at.batch, at.row, at.col, index == one_at ? 1.0F : mean + value);
  }

  static MATMILL_DEVICE float factor(uint64_t bits) {
    return power_of_two(static_cast<int>(static_cast<uint32_t>(bits) % 3) - 1);
  }
};

/// Fills a layer's tokens or its gate and up weights so that no rounding of the intermediate is near a tie. Each sum
/// has one term, a power of two; a gate is 16 or more, where SiLU is the identity; and the intermediates that share a
/// scale lie within six binades, so that every one is an FP8 code.
struct GenerateExact {
  Tensor target;
  uint64_t seed;
  bool tokens;

  MATMILL_DEVICE void operator()(int64_t index) const {
    const Position at = position_of(index, target.rows, target.cols);
    const auto bits = static_cast<uint32_t>(random_bits(seed, index));
    float value = (bits & 1U) != 0 ? 2.0F : 1.0F;
    if (tokens) {
      if (random_bits(~seed, at.row) % target.cols != static_cast<uint64_t>(at.col)) value = 0;
    } else if (at.row < target.rows / 2) {
      value *= 16;
    } else {
      value *= ((bits & 2U) != 0 ? -0x1p-6F : 0x1p-6F) * ((bits & 4U) != 0 ? 2.0F : 1.0F);
    }
    store_float(target.values, at.batch, at.row, at.col, value);
  }
};

/// Makes the marked rows of an unpacked tensor NaN, with the scales that are theirs alone.
struct PoisonRows {
  Tensor target;
  const uint8_t* marked;  ///< [batches, rows]
  bool zeros;             ///< instead, for a plain tensor

  MATMILL_DEVICE void operator()(int64_t index) const {
    if (marked[index / target.cols] == 0) return;
    const Position at = position_of(index, target.rows, target.cols);
    if (zeros) return store_float(target.values, at.batch, at.row, at.col, 0);
    poison(target.values.data, target.values.type, element_offset(target.values, at.batch, at.row, at.col));
    if (scale_block(target).rows != 1) return;
    const Place scale = scale_place(target, at.batch, at.row, at.col);
    poison(scale.data, target.scales.type, scale.offset);
  }
};

enum class RowState : uint8_t {
  untouched,  ///< belongs to no expert
  computed,
  contested,  ///< belongs to two experts, so either may win
};

MATMILL_DEVICE RowState state_of(const RowState* rows, int64_t line) {
  return rows == nullptr ? RowState::computed : rows[line];
}

/// Judges each element that the call should have written, then poisons it again.
struct Compare {
  Tensor out;
  Expected expected;
  const RowState* rows;  ///< [batches, rows]; null if all are computed
  Bound arithmetic;
  Bound rounding;

  MATMILL_DEVICE void operator()(int64_t index, Tally& tally) const {
    const Position at = position_of(index, out.rows, out.cols);
    const RowState state = state_of(rows, at.batch * out.rows + at.row);
    if (state == RowState::untouched) return;
    const int64_t offset = element_offset(out.values, at.batch, at.row, at.col);
    if (state == RowState::computed) {
      const double scale = specified::scaling(out, at.batch, at.row, at.col).scale;
      const auto value = static_cast<float>(specified::element(out.values, at.batch, at.row, at.col) * scale);
      const double reference = expected.values[index];
      const double radius = expected.radii[index];
      const double slack = arithmetic.tolerance(reference, radius);
      tally.judge(index, value, reference, slack,
                  out.encoding == Encoding::plain ? rounding.tolerance(reference, radius)
                                                  : rounding.tolerance(absolute(reference) + slack, scale));
      tally.checksum += random_bits(float_bits(value), index);
    }
    poison(out.values.data, out.values.type, offset);
  }
};

/// Counts the words that are not poison, and poisons them.
struct FindStrays {
  uint64_t* words;

  MATMILL_DEVICE void operator()(int64_t index, Tally& tally) const {
    if (words[index] == ~uint64_t{0}) return;
    tally.merge({1, index, 0, 0, 0, 0, 0, 0, 0});
    words[index] = ~uint64_t{0};
  }
};

/// Judges a quantized tensor against its source, with the element's scale as the radius.
struct CompareQuantized {
  Tensor source;
  Tensor quantized;
  Bound bound;
  const float* importance;  ///< optional: each column's weight in the sums of squares

  MATMILL_DEVICE void operator()(int64_t index, Tally& tally) const {
    const Position at = position_of(index, source.rows, source.cols);
    const double original = specified::element(source.values, at.batch, at.row, at.col);
    const auto decoded = static_cast<float>(specified::element(quantized, at.batch, at.row, at.col));
    const double scale = absolute(specified::scaling(quantized, at.batch, at.row, at.col).scale);
    const float weight = importance == nullptr ? 1.0F : square_root(importance[at.col]);
    tally.judge(index, decoded * weight, original * weight, bound.tolerance(original, scale) * weight);
    tally.checksum += random_bits(float_bits(decoded), index);
  }
};

}  // namespace matmill::kernels
