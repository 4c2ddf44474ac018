#include <array>

#include "kernels/quantize/recipe.cuh"
#include "quantize/cpu/cpu.hpp"
#include "quantize/cpu/for_each.hpp"

namespace matmill::quantizing::cpu {
namespace {

constexpr std::size_t kSmallestBlock = 16;

/// The value of every code of a type of up to 8 bits.
template <DType kType>
const std::array<float, 256>& code_values() {
  static const auto table = [] {
    std::array<float, 256> values = {};
    for (std::size_t i = 0; i < values.size(); ++i) {
      const auto code = static_cast<uint8_t>(i);
      values[i] = load_float(&code, kType, 0);
    }
    return values;
  }();
  return table;
}

template <class Code, class Decode>
void load_codes(const View& view, int64_t offset, std::span<float> values, Decode decode) {
  const Code* codes = static_cast<const Code*>(view.data) + offset;
  const int64_t stride = view.col_stride;
  for (int64_t i = 0; i < std::ssize(values); ++i) values[i] = decode(codes[i * stride]);
}

const std::array<float, 256>& fp8_values(DType type) {
  return type == DType::e4m3 ? code_values<DType::e4m3>() : code_values<DType::e5m2>();
}

void load_values(const View& view, int64_t offset, std::span<float> values) {
  if (view.type == DType::f32) {
    load_codes<float>(view, offset, values, [](float value) { return value; });
  } else if (view.type == DType::bf16) {
    load_codes<uint16_t>(view, offset, values, [](uint16_t code) { return decode_bf16(code); });
  } else if (view.type == DType::f16) {
    load_codes<uint16_t>(view, offset, values, [](uint16_t code) { return decode_f16(code); });
  } else {
    const auto& table = fp8_values(view.type);
    load_codes<uint8_t>(view, offset, values, [&](uint8_t code) { return table[code]; });
  }
}

/// At most 16 values, from a multiple of 16.
void load_four_bit_run(const Tensor& tensor, int64_t batch, int64_t row, int64_t col, std::span<float> values) {
  const bool integer = is_integer(tensor.encoding);
  const auto& table = integer ? code_values<DType::u4>() : code_values<DType::e2m1>();
  const auto zero = static_cast<float>(integer ? zero_point(tensor, batch, row, col) : 0);
  if (!tensor.packed) {
    const int64_t offset = element_offset(tensor.values, batch, row, col);
    for (int i = 0; i < std::ssize(values); ++i) values[i] = table[load_nibble(tensor.values.data, offset + i)] - zero;
    return;
  }
  const auto* words = reinterpret_cast<const uint32_t*>(slab_of(tensor, batch, row, col));
  for (int i = 0; i < std::ssize(values); ++i) {
    const packed::CodePlace place = packed::code_place(row_in_slab(row), col_in_slab(col) + i);
    values[i] = table[packed::extract_code(tensor.encoding, place, words[place.word])] - zero;
  }
}

/// Likewise.
void load_packed_fp8_run(const Tensor& tensor, int64_t batch, int64_t row, int64_t col, std::span<float> values) {
  const auto& table = fp8_values(tensor.values.type);
  const Place first = value_place(tensor, batch, row, col);
  const uint8_t* codes = static_cast<const uint8_t*>(first.data) + first.offset;
  for (int i = 0; i < std::ssize(values); ++i) values[i] = table[codes[packed::fp8_place(0, i)]];
}

}  // namespace

void decode_row(const Tensor& tensor, int64_t batch, int64_t row, int64_t first_col, std::span<float> values) {
  const bool four_bit = is_four_bit(tensor.encoding);
  if (!four_bit && !tensor.packed) {
    load_values(tensor.values, element_offset(tensor.values, batch, row, first_col), values);
  }
  if (!has_block_scales(tensor.encoding)) return;
  for (std::size_t done = 0; done < values.size(); done += kSmallestBlock) {
    const std::span run = values.subspan(done, lesser(kSmallestBlock, values.size() - done));
    const int64_t col = first_col + static_cast<int64_t>(done);
    if (four_bit) {
      load_four_bit_run(tensor, batch, row, col, run);
    } else if (tensor.packed) {
      load_packed_fp8_run(tensor, batch, row, col, run);
    }
    const float scale = block_scale(tensor, batch, row, col);
    for (float& value : run) value *= scale;
  }
}

void dequantize(const Tensor& source, const Tensor& target, bool outer_scales) {
  const float divisor = outer_scales && has_tensor_scale(source.encoding) ? source.tensor_divisor : 1;
  for_each_row({source.batches, source.rows, source.cols}, [&](int64_t batch, int64_t row) {
    const float scale = outer_scales ? stored_outer_scale(source, batch, row) : 1;
    std::array<float, 256> buffer = {};
    for (int64_t col = 0; col < source.cols; col += std::ssize(buffer)) {
      const auto values = std::span(buffer).first(lesser<int64_t>(std::ssize(buffer), source.cols - col));
      decode_row(source, batch, row, col, values);
      for (int64_t i = 0; i < std::ssize(values); ++i) {
        store_float(target.values, batch, row, col + i, with_canonical_nan(values[i] * scale / divisor));
      }
    }
  });
}

}  // namespace matmill::quantizing::cpu
