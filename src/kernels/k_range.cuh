#pragma once

#include "kernels/formats.cuh"
#include "kernels/groups.cuh"

namespace matmill {

/// The columns of a plain or fp8_group operand that one of KRanges names.
MATMILL_HD Tensor columns_in(Tensor tensor, Segment range) {
  const auto skip = [](View& view, int64_t cols) {
    view.data = static_cast<uint8_t*>(view.data) + cols * view.col_stride * (bits_of(view.type) / 8);
  };
  tensor.cols = range.rows;
  skip(tensor.values, range.first_row);
  if (tensor.encoding != Encoding::plain) skip(tensor.scales, range.first_row / traits(Encoding::fp8_group).block.cols);
  return tensor;
}

}  // namespace matmill
