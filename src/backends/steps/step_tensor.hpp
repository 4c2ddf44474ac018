#pragma once

#include <cstdint>

#include "core/parts.hpp"
#include "matmill/describe.hpp"

namespace matmill {

/// What the copy engine and vector loads ask of every row's address.
constexpr int kRowAlignment = 16;

/// A canonical description, with its rows of values moved apart until they are aligned: every back end reads and
/// writes those fastest.
inline Tensor with_aligned_rows(Tensor tensor) {
  View& values = tensor.values;
  values.row_stride = round_up(tensor.cols, 8 * kRowAlignment / bits_of(values.type));
  values.batch_stride = tensor.rows * values.row_stride;
  return tensor;
}

/// Describes a tensor that steps keep in the workspace.
inline Tensor step_tensor(const Storage& storage, Extents extents) {
  return with_aligned_rows(describe(storage, extents.batches, extents.rows, extents.cols));
}

}  // namespace matmill
