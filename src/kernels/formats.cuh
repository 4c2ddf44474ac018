// The table of encodings and formats. Code asks it for properties, and names an encoding only where that one needs
// code of its own. Python reads the table through the C ABI.
#pragma once

#include "kernels/portable.cuh"

#ifndef __CUDACC__
#include "matmill/problem.hpp"
#endif

namespace matmill {

/// A set of enumerators, with a bit for each.
template <auto... kMembers>
constexpr uint32_t kSetOf = (0U | ... | (1U << static_cast<int>(kMembers)));

template <class Enum>
MATMILL_HD constexpr bool contains(uint32_t set, Enum value) {
  return static_cast<uint32_t>(value) < 32 && (set >> static_cast<int>(value) & 1U) != 0;
}

constexpr uint32_t kHalfTypes = kSetOf<DType::f16, DType::bf16>;
constexpr uint32_t kPlainTypes = kSetOf<DType::f32> | kHalfTypes;
constexpr uint32_t kFp8Types = kSetOf<DType::e4m3, DType::e5m2>;

/// The rows and columns of values that share one scale: powers of two, or 0 for all of them.
struct ScaleBlock {
  int rows;
  int cols;
};

/// Where the float32 lies that is constant along a row, so that a product can apply it once, after the sum.
enum class OuterScale : int32_t {
  none,
  scales,        ///< the tensor has no others
  tensor_scale,  ///< one for each batch, over tensor_divisor, beside the blocks' scales
};

struct EncodingTraits {
  const char* name = nullptr;  ///< null for a value that is no encoding
  uint32_t value_types = 0;    ///< Storage chooses, where a set has several
  uint32_t scale_types = 0;
  ScaleBlock block = {0, 0};
  bool grouped = false;      ///< a block has Tensor::group_size columns
  bool zero_points = false;  ///< codes are integers, counted from 8 or, if the tensor is asymmetric, from its own
  OuterScale outer = OuterScale::none;
  bool packs = false;  ///< a weight has the layout of packed_layout.cuh too
};

MATMILL_HD constexpr EncodingTraits traits(Encoding encoding) {
  constexpr uint32_t kFloat = kSetOf<DType::f32>;
  switch (encoding) {
    case Encoding::plain: return {.name = "plain", .value_types = kPlainTypes};
    case Encoding::fp8_tensor:
      return {.name = "fp8-tensor", .value_types = kFp8Types, .scale_types = kFloat, .outer = OuterScale::scales};
    case Encoding::fp8_row:
      return {.name = "fp8-row",
              .value_types = kFp8Types,
              .scale_types = kFloat,
              .block = {1, 0},
              .outer = OuterScale::scales};
    case Encoding::fp8_group:
      return {.name = "fp8-group", .value_types = kFp8Types, .scale_types = kFloat, .block = {1, 128}};
    case Encoding::fp8_block:
      return {.name = "fp8-block", .value_types = kFp8Types, .scale_types = kFloat, .block = {128, 128}};
    case Encoding::int4:
      return {.name = "int4",
              .value_types = kSetOf<DType::u4>,
              .scale_types = kHalfTypes,
              .block = {1, 0},
              .grouped = true,
              .zero_points = true,
              .packs = true};
    case Encoding::nvfp4:
      return {.name = "nvfp4",
              .value_types = kSetOf<DType::e2m1>,
              .scale_types = kSetOf<DType::e4m3>,
              .block = {1, 16},
              .outer = OuterScale::tensor_scale,
              .packs = true};
    case Encoding::mxfp4:
      return {.name = "mxfp4",
              .value_types = kSetOf<DType::e2m1>,
              .scale_types = kSetOf<DType::e8m0>,
              .block = {1, 32},
              .packs = true};
    case Encoding::mxfp8:
      return {.name = "mxfp8",
              .value_types = kFp8Types,
              .scale_types = kSetOf<DType::e8m0>,
              .block = {1, 32},
              .packs = true};
  }
  return {};
}

/// A property of every encoding, in four bits each.
template <class Property>
MATMILL_HD constexpr uint64_t table_column(Property property) {
  uint64_t column = 0;
  for (int i = 0; traits(static_cast<Encoding>(i)).name != nullptr; ++i) {
    column |= static_cast<uint64_t>(property(traits(static_cast<Encoding>(i)))) << 4 * i;
  }
  return column;
}

/// property(traits(encoding)), which is below 16. Where the encoding is known only at run time this is a shift and a
/// mask, whereas each call of traits() would leave its whole switch in the kernel.
template <class Property>
MATMILL_HD constexpr auto look_up(Encoding encoding, Property /*property*/) {
  constexpr uint64_t kColumn = table_column(Property{});
  return static_cast<decltype(Property{}({}))>(kColumn >> 4 * (static_cast<int>(encoding) & 15) & 15);
}

MATMILL_HD constexpr bool is_fp8(Encoding encoding) {
  return look_up(encoding, [](EncodingTraits row) { return row.value_types == kFp8Types; });
}
MATMILL_HD constexpr bool is_e2m1(Encoding encoding) {
  return look_up(encoding, [](EncodingTraits row) { return row.value_types == kSetOf<DType::e2m1>; });
}
MATMILL_HD constexpr bool is_integer(Encoding encoding) {
  return look_up(encoding, [](EncodingTraits row) { return row.zero_points; });
}
MATMILL_HD constexpr bool is_four_bit(Encoding encoding) {
  return look_up(encoding, [](EncodingTraits row) { return (row.value_types & kSetOf<DType::u4, DType::e2m1>) != 0; });
}
/// Whether the scales are E8M0, as in the OCP's microscaling formats.
MATMILL_HD constexpr bool is_microscaled(Encoding encoding) {
  return look_up(encoding, [](EncodingTraits row) { return row.scale_types == kSetOf<DType::e8m0>; });
}
/// Whether any scale is not the outer one.
MATMILL_HD constexpr bool has_block_scales(Encoding encoding) {
  return look_up(encoding, [](EncodingTraits row) { return row.scale_types != 0 && row.outer != OuterScale::scales; });
}
MATMILL_HD constexpr bool has_outer_scale(Encoding encoding) {
  return look_up(encoding, [](EncodingTraits row) { return row.outer != OuterScale::none; });
}
MATMILL_HD constexpr bool has_tensor_scale(Encoding encoding) {
  return look_up(encoding, [](EncodingTraits row) { return row.outer == OuterScale::tensor_scale; });
}
/// Whether quantizing gives a whole batch one outer scale, and so needs the batch's amax.
MATMILL_HD constexpr bool has_batch_scale(Encoding encoding) {
  return look_up(encoding, [](EncodingTraits row) {
    return row.outer == OuterScale::tensor_scale || (row.outer == OuterScale::scales && row.block.rows == 0);
  });
}

/// Whether the outer scale differs between rows.
MATMILL_HD constexpr bool has_row_scales(const Tensor& tensor) {
  return (has_outer_scale(tensor.encoding) && !has_batch_scale(tensor.encoding)) || tensor.tensor_scale_per_row;
}

MATMILL_HD constexpr int64_t outer_scale_rows(const Tensor& tensor) { return has_row_scales(tensor) ? tensor.rows : 1; }

MATMILL_HD constexpr bool has_zero_points(const Tensor& tensor) {
  return is_integer(tensor.encoding) && tensor.asymmetric;
}

MATMILL_HD constexpr const View& outer_scale_view(const Tensor& tensor) {
  return has_tensor_scale(tensor.encoding) ? tensor.tensor_scale : tensor.scales;
}

MATMILL_HD constexpr int bit_width(int value) {
  int width = 0;
  while (value >> width != 0) ++width;
  return width;
}

MATMILL_HD constexpr ScaleBlock scale_block(const Tensor& tensor) {
  const int rows = look_up(tensor.encoding, [](EncodingTraits row) { return bit_width(row.block.rows); });
  const int cols = look_up(tensor.encoding, [](EncodingTraits row) { return bit_width(row.block.cols); });
  const bool grouped = look_up(tensor.encoding, [](EncodingTraits row) { return row.grouped; });
  return {1 << rows >> 1, grouped ? tensor.group_size : 1 << cols >> 1};
}

MATMILL_HD constexpr int64_t scale_rows(const Tensor& tensor) {
  return scale_block(tensor).rows == 0 ? 1 : ceil_div(tensor.rows, scale_block(tensor).rows);
}

MATMILL_HD constexpr int64_t scale_cols(const Tensor& tensor) {
  return scale_block(tensor).cols == 0 ? 1 : ceil_div(tensor.cols, scale_block(tensor).cols);
}

#ifndef __CUDACC__

/// What the tensor cores multiply, on a card that has them for the format.
enum class Precision : int32_t { fp32, tf32, half, fp8, block_scaled };

struct FormatTraits {
  const char* name = nullptr;  ///< null for a value that is no format
  Encoding x = Encoding::plain;
  Encoding w = Encoding::plain;
  Precision arithmetic = Precision::half;
  uint32_t plain_types = 0;    ///< of a plain x, and of a plain w, which has x's
  uint32_t other_weights = 0;  ///< the encodings that may stand in for w
};

constexpr FormatTraits traits(Format format) {
  using enum Encoding;
  switch (format) {
    case Format::fp32: return {"fp32", plain, plain, Precision::fp32, kSetOf<DType::f32>};
    case Format::tf32: return {"tf32", plain, plain, Precision::tf32, kSetOf<DType::f32>};
    case Format::fp16: return {"fp16", plain, plain, Precision::half, kSetOf<DType::f16>};
    case Format::bf16: return {"bf16", plain, plain, Precision::half, kSetOf<DType::bf16>};
    case Format::fp8_tensor: return {"fp8-tensor", fp8_tensor, fp8_tensor, Precision::fp8};
    case Format::fp8_row: return {"fp8-row", fp8_row, fp8_row, Precision::fp8};
    case Format::fp8_block: return {"fp8-block", fp8_group, fp8_block, Precision::fp8, 0, kSetOf<fp8_group>};
    case Format::nvfp4: return {"nvfp4", nvfp4, nvfp4, Precision::block_scaled};
    case Format::mxfp4: return {"mxfp4", mxfp4, mxfp4, Precision::block_scaled};
    case Format::int4: return {"int4", plain, int4, Precision::half, kHalfTypes};
    case Format::fp8_a16:
      return {"fp8-a16", plain, fp8_row, Precision::half, kHalfTypes, kSetOf<fp8_tensor, fp8_block>};
    case Format::nvfp4_a16: return {"nvfp4-a16", plain, nvfp4, Precision::half, kHalfTypes};
    case Format::mxfp4_a16: return {"mxfp4-a16", plain, mxfp4, Precision::half, kHalfTypes};
    case Format::mxfp8: return {"mxfp8", mxfp8, mxfp8, Precision::block_scaled};
    case Format::mxfp8_a16: return {"mxfp8-a16", plain, mxfp8, Precision::half, kHalfTypes};
    case Format::int4_a8: return {"int4-a8", fp8_row, int4, Precision::fp8};
    case Format::mxfp4_a8: return {"mxfp4-a8", fp8_row, mxfp4, Precision::fp8};
  }
  return {};
}

constexpr bool takes_weights(Format format, Encoding w) {
  return w == traits(format).w || contains(traits(format).other_weights, w);
}
constexpr bool is_plain(Format format) { return traits(format).w == Encoding::plain; }
constexpr bool is_weight_only(Format format) { return traits(format).x == Encoding::plain && !is_plain(format); }
/// Whether FP8 activations meet 4-bit weights.
constexpr bool is_w4a8(Format format) { return is_fp8(traits(format).x) && is_four_bit(traits(format).w); }
constexpr bool multiplies_in_fp8(Format format) { return traits(format).arithmetic == Precision::fp8; }

#endif

}  // namespace matmill
