// The float64 reference of an epilogue, and the steps that only its outputs need.
#pragma once

#include "kernels/measure/reference_activation.cuh"
#include "kernels/measure/steps.cuh"

namespace matmill::kernels {

/// From the sums to what `calls` equal calls leave. The result's radii are the whole allowance but the last rounding.
struct ReferenceEpilogue {
  static constexpr double kFactorError = 0x1p-19;
  static constexpr double kAdditionError = 0x1p-22;

  ReferenceActivation activated;
  View addend;  ///< dense; null unless the calls accumulate
  Bound rounding;
  int32_t calls;
  Expected out;

  MATMILL_DEVICE void operator()(int64_t index) const {
    auto [value, spread] = activated(index / activated.cols, index % activated.cols);
    if (addend.data != nullptr) {
      const double old = load_float(addend.data, addend.type, index);
      const double largest = absolute(old) + calls * (absolute(value) + spread);
      spread = calls * (spread + kAdditionError * largest) + (calls - 1) * rounding.tolerance(largest, 0);
      value = old + calls * value;
    }
    out.values[index] = value;
    out.radii[index] = static_cast<float>(spread);
  }
};

/// Puts what a call is to accumulate into in the rows that it should write.
struct PlaceAddend {
  View addend;  ///< dense
  Tensor out;
  const RowState* rows;

  MATMILL_DEVICE void operator()(int64_t index) const {
    if (state_of(rows, index / out.cols) == RowState::untouched) return;
    const Position at = position_of(index, out.rows, out.cols);
    store_float(out.values, at.batch, at.row, at.col, load_float(addend.data, addend.type, index));
  }
};

/// Judges each scale of an fp8-group output: it is max(amax, 1e-4) / 448 for some right values. Then poisons it.
struct CompareGroupScales {
  Tensor out;
  Expected expected;
  const RowState* rows;
  Bound arithmetic;

  MATMILL_DEVICE void operator()(int64_t index, Tally& tally) const {
    const int64_t line = index / scale_cols(out);
    const RowState state = state_of(rows, line);
    if (state == RowState::untouched) return;
    const Position at = position_of(index, out.rows, scale_cols(out));
    const int64_t offset = element_offset(out.scales, at.batch, at.row, at.col);
    if (state == RowState::computed) {
      double least = 1e-4;
      double most = least;
      for (int64_t col = at.col * 128; col < lesser(at.col * 128 + 128, out.cols); ++col) {
        const double size = absolute(expected.values[line * out.cols + col]);
        const double slack = arithmetic.tolerance(size, expected.radii[line * out.cols + col]);
        least = size != size ? size : greater(least, size - slack);
        most = greater(most, size + slack);
      }
      tally.judge(index, load_float(out.scales.data, DType::f32, offset), (most + least) / 2 / 448,
                  (most - least) / 2 / 448, 0x1p-22 * most / 448);
    }
    poison(out.scales.data, DType::f32, offset);
  }
};

}  // namespace matmill::kernels
