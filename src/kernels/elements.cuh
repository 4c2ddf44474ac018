// Single elements of any tensor, canonical or packed, on the host and the device. General rather than fast.
//
// An element decodes to element_value * block_scale * outer_scale. The outer scale is constant along a row, so a
// product can apply it once, after the sum.
#pragma once

#include "kernels/codecs.cuh"
#include "kernels/packed_layout.cuh"

namespace matmill {

MATMILL_HD uint8_t load_nibble(const void* data, int64_t offset) {
  return static_cast<const uint8_t*>(data)[offset >> 1] >> (offset & 1) * 4 & 0xF;
}

/// `offset` counts elements. Takes every type but i32 and i64.
MATMILL_HD float load_float(const void* data, DType type, int64_t offset) {
  const auto* bytes = static_cast<const uint8_t*>(data);
  switch (type) {
    case DType::f32: return static_cast<const float*>(data)[offset];
    case DType::f16: return decode_f16(static_cast<const uint16_t*>(data)[offset]);
    case DType::bf16: return decode_bf16(static_cast<const uint16_t*>(data)[offset]);
    case DType::e4m3: return decode_e4m3(bytes[offset]);
    case DType::e5m2: return decode_e5m2(bytes[offset]);
    case DType::e8m0: return decode_e8m0(bytes[offset]);
    case DType::e2m1: return decode_e2m1(load_nibble(data, offset));
    case DType::u4: return load_nibble(data, offset);
    case DType::u8:
    case DType::i32:
    case DType::i64: break;
  }
  return bytes[offset];
}

/// Takes f32, f16, bf16, e4m3 and e5m2.
MATMILL_HD void store_float(void* data, DType type, int64_t offset, float value) {
  switch (type) {
    case DType::f16: static_cast<uint16_t*>(data)[offset] = encode_f16(value); return;
    case DType::bf16: static_cast<uint16_t*>(data)[offset] = encode_bf16(value); return;
    case DType::e4m3: static_cast<uint8_t*>(data)[offset] = encode_e4m3(value); return;
    case DType::e5m2: static_cast<uint8_t*>(data)[offset] = encode_e5m2(value); return;
    case DType::f32:
    case DType::e2m1:
    case DType::u4:
    case DType::e8m0:
    case DType::u8:
    case DType::i32:
    case DType::i64: break;
  }
  static_cast<float*>(data)[offset] = value;
}

MATMILL_HD float load_float(const View& view, int64_t batch, int64_t row, int64_t col) {
  return load_float(view.data, view.type, element_offset(view, batch, row, col));
}

MATMILL_HD void store_float(const View& view, int64_t batch, int64_t row, int64_t col, float value) {
  store_float(view.data, view.type, element_offset(view, batch, row, col), value);
}

/// `value` rounded to f32, f16 or bf16.
MATMILL_HD float round_to(DType type, float value) {
  if (type == DType::bf16) return decode_bf16(encode_bf16(value));
  return type == DType::f16 ? decode_f16(encode_f16(value)) : value;
}

/// An element of one of a tensor's arrays.
struct Place {
  void* data;
  int64_t offset;
};

MATMILL_HD uint8_t* slab_of(const Tensor& tensor, int64_t batch, int64_t row, int64_t col) {
  return static_cast<uint8_t*>(tensor.values.data) + packed::slab_offset(tensor, batch, row, col);
}

MATMILL_HD int row_in_slab(int64_t row) { return static_cast<int>(row & (packed::kSlabRows - 1)); }
MATMILL_HD int col_in_slab(int64_t col) { return static_cast<int>(col & (packed::kSlabCols - 1)); }

/// position / block, for a block that is a power of two from 16 to 128, 1, or 0 for everything.
MATMILL_HD int64_t block_of(int64_t position, int block) {
  if (block <= 1) return position * block;
  return position >> (block == 128 ? 7 : 4 + block / 32);
}

MATMILL_HD Place place_in_blocks(const Tensor& tensor, const View& view, int slab_start, int64_t batch, int64_t row,
                                 int64_t col) {
  if (tensor.packed) {
    return {slab_of(tensor, batch, row, col) + slab_start,
            packed::slab_layout(tensor).scale_index(row_in_slab(row), col_in_slab(col))};
  }
  const ScaleBlock block = scale_block(tensor);
  return {view.data, element_offset(view, batch, block_of(row, block.rows), block_of(col, block.cols))};
}

/// Where the scale and the zero point that apply to element (batch, row, col) lie.
MATMILL_HD Place scale_place(const Tensor& tensor, int64_t batch, int64_t row, int64_t col) {
  return place_in_blocks(tensor, tensor.scales, packed::slab_layout(tensor).code_bytes, batch, row, col);
}

MATMILL_HD Place zero_point_place(const Tensor& tensor, int64_t batch, int64_t row, int64_t col) {
  const int start = tensor.packed ? packed::slab_layout(tensor).zero_points_start() : 0;
  return place_in_blocks(tensor, tensor.zero_points, start, batch, row, col);
}

/// Where a value of at least 8 bits lies.
MATMILL_HD Place value_place(const Tensor& tensor, int64_t batch, int64_t row, int64_t col) {
  if (!tensor.packed) return {tensor.values.data, element_offset(tensor.values, batch, row, col)};
  return {slab_of(tensor, batch, row, col), packed::fp8_place(row_in_slab(row), col_in_slab(col))};
}

/// The code of a 4-bit tensor.
MATMILL_HD uint8_t load_code(const Tensor& tensor, int64_t batch, int64_t row, int64_t col) {
  if (!tensor.packed) return load_nibble(tensor.values.data, element_offset(tensor.values, batch, row, col));
  const packed::CodePlace place = packed::code_place(row_in_slab(row), col_in_slab(col));
  const uint32_t word = reinterpret_cast<const uint32_t*>(slab_of(tensor, batch, row, col))[place.word];
  return static_cast<uint8_t>(packed::extract_code(tensor.encoding, place, word));
}

MATMILL_HD int zero_point(const Tensor& tensor, int64_t batch, int64_t row, int64_t col) {
  if (!tensor.asymmetric) return 8;
  const Place place = zero_point_place(tensor, batch, row, col);
  return static_cast<const uint8_t*>(place.data)[place.offset];
}

/// The element before any scale; for int4, less its zero point.
MATMILL_HD float element_value(const Tensor& tensor, int64_t batch, int64_t row, int64_t col) {
  if (!is_four_bit(tensor.encoding)) {
    const Place place = value_place(tensor, batch, row, col);
    return load_float(place.data, tensor.values.type, place.offset);
  }
  const uint8_t code = load_code(tensor, batch, row, col);
  if (!is_integer(tensor.encoding)) return decode_e2m1(code);
  return static_cast<float>(code - zero_point(tensor, batch, row, col));
}

/// 1 for plain, fp8-tensor and fp8-row tensors.
MATMILL_HD float block_scale(const Tensor& tensor, int64_t batch, int64_t row, int64_t col) {
  if (!has_block_scales(tensor.encoding)) return 1.0F;
  const Place place = scale_place(tensor, batch, row, col);
  return load_float(place.data, tensor.scales.type, place.offset);
}

/// The outer scale as stored: for nvfp4, before tensor_divisor.
MATMILL_HD float stored_outer_scale(const Tensor& tensor, int64_t batch, int64_t row) {
  if (!has_outer_scale(tensor.encoding)) return 1.0F;
  const View& view = outer_scale_view(tensor);
  const int64_t scale_row = has_row_scales(tensor) ? row : 0;
  return static_cast<const float*>(view.data)[element_offset(view, batch, scale_row, 0)];
}

/// The scale of an fp8-tensor tensor or of an fp8-row row, nvfp4's tensor_scale / tensor_divisor, or else 1.
template <class Real = float>
MATMILL_HD Real outer_scale(const Tensor& tensor, int64_t batch, int64_t row) {
  const Real scale = stored_outer_scale(tensor, batch, row);
  return has_tensor_scale(tensor.encoding) ? scale / tensor.tensor_divisor : scale;
}

/// value * block scale * stored outer scale / divisor, from left to right, each step rounded to Real.
template <class Real>
MATMILL_HD Real decode_element(const Tensor& tensor, int64_t batch, int64_t row, int64_t col) {
  const float value = element_value(tensor, batch, row, col);
  if (tensor.encoding == Encoding::plain) return value;
  const float block = block_scale(tensor, batch, row, col);
  const float outer = stored_outer_scale(tensor, batch, row);
  const bool divides = has_tensor_scale(tensor.encoding);
  if constexpr (sizeof(Real) == sizeof(float)) {
    const float product = exact_mul(exact_mul(value, block), outer);
    return divides ? exact_div(product, tensor.tensor_divisor) : product;
  } else {
    const Real product = Real{value} * block * outer;
    return divides ? product / tensor.tensor_divisor : product;
  }
}

}  // namespace matmill
