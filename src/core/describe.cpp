#include <utility>

#include "core/arena.hpp"
#include "core/parts.hpp"
#include "core/problem.hpp"
#include "core/text.hpp"
#include "kernels/packed_layout.cuh"

namespace matmill {
namespace {

void set_types(Tensor& tensor, const Storage& storage) {
  const EncodingTraits encoding = traits(storage.encoding);
  tensor.values.type = type_from(encoding.value_types, is_fp8(storage.encoding) ? storage.fp8_type : storage.type);
  if (encoding.scale_types != 0) tensor.scales.type = type_from(encoding.scale_types, storage.type);
  if (encoding.grouped) tensor.group_size = storage.group_size;
  if (encoding.zero_points) {
    tensor.zero_points.type = DType::u8;
    tensor.asymmetric = storage.asymmetric;
  }
}

std::size_t span_bytes(const View& view, Extents extents) {
  if (extents.empty()) return 0;
  const int64_t elements = element_offset(view, extents.batches - 1, extents.rows - 1, extents.cols - 1) + 1;
  return static_cast<std::size_t>(ceil_div(elements * bits_of(view.type), 8));
}

void place_parts(Tensor& tensor, Arena& arena) {
  validate(tensor, "the tensor");
  for_each_part(tensor, [&](View& view, Extents extents, std::string_view /*part*/) {
    const bool slabs = tensor.packed && &view == &tensor.values;
    view.data = arena.take(slabs ? static_cast<std::size_t>(packed::total_bytes(tensor)) : span_bytes(view, extents));
  });
}

}  // namespace

Tensor matrix(const void* data, DType type, std::int64_t rows, std::int64_t cols) {
  Tensor tensor = describe({.type = type}, 1, rows, cols);
  tensor.values.data = const_cast<void*>(data);
  return tensor;
}

Tensor transposed(const Tensor& tensor) {
  const ScaleBlock block = traits(tensor.encoding).block;
  require(block.rows == block.cols,
          "cannot transpose a {} tensor, whose scales run along its rows; quantize the transposed values instead",
          name(tensor.encoding));
  Tensor result = tensor;
  std::swap(result.rows, result.cols);
  std::swap(result.values.row_stride, result.values.col_stride);
  if (block.rows > 0) std::swap(result.scales.row_stride, result.scales.col_stride);
  return result;
}

Tensor describe(const Storage& storage, std::int64_t batches, std::int64_t rows, std::int64_t cols) {
  Tensor tensor;
  tensor.encoding = storage.encoding;
  tensor.batches = batches;
  tensor.rows = rows;
  tensor.cols = cols;
  set_types(tensor, storage);
  validate(tensor, "the tensor");
  for_each_part(tensor, [](View& view, Extents extents, std::string_view /*part*/) {
    view.row_stride = bits_of(view.type) == 4 ? round_up(extents.cols, 2) : extents.cols;
    view.batch_stride = extents.rows * view.row_stride;
  });
  return tensor;
}

std::size_t storage_bytes(const Tensor& tensor) {
  Tensor measured = tensor;
  Arena arena;
  place_parts(measured, arena);
  return arena.used();
}

Tensor place(Tensor tensor, void* storage) {
  Arena arena(storage);
  place_parts(tensor, arena);
  if (tensor.packed) tensor.scales.data = tensor.zero_points.data = nullptr;
  return tensor;
}

}  // namespace matmill
