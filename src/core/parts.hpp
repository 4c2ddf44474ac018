// A tensor as the strided arrays that it is made of.
#pragma once

#include <cstdint>
#include <string_view>

#include "core/formats.hpp"

namespace matmill {

struct Extents {
  std::int64_t batches;
  std::int64_t rows;
  std::int64_t cols;

  [[nodiscard]] bool empty() const { return batches == 0 || rows == 0 || cols == 0; }
};

inline Extents extents_of(const Tensor& tensor) { return {tensor.batches, tensor.rows, tensor.cols}; }

/// Calls visit(view, extents, name) for each view that the tensor reads. T is Tensor or const Tensor.
template <class T, class Visit>
void for_each_part(T& tensor, Visit visit) {
  visit(tensor.values, extents_of(tensor), "values");
  if (tensor.encoding == Encoding::plain) return;
  if (!tensor.packed) {
    const Extents scales = {tensor.batches, scale_rows(tensor), scale_cols(tensor)};
    visit(tensor.scales, scales, "scales");
    if (has_zero_points(tensor)) visit(tensor.zero_points, scales, "zero points");
  }
  if (has_tensor_scale(tensor.encoding)) {
    visit(tensor.tensor_scale, Extents{tensor.batches, outer_scale_rows(tensor), 1}, "tensor scale");
  }
}

/// Names a view in an error: "x" and "scales", say.
struct PartName {
  std::string_view role;
  std::string_view part;
};

/// Each throws invalid_argument, naming the broken rule.
void validate_extents(Extents extents, std::string_view role);
void validate_view(const View& view, Extents extents, PartName name);
/// For a tensor that is written: no two elements of a part may share an address.
void validate_writable(const Tensor& tensor, std::string_view role);

template <class Enum>
bool is_between(Enum value, Enum first, Enum last) {
  return value >= first && value <= last;
}

}  // namespace matmill
