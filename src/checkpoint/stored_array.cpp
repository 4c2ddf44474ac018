#include "checkpoint/stored_array.hpp"

#include <algorithm>

#include "core/json.hpp"
#include "core/text.hpp"

namespace matmill::checkpoint {

std::string StoredArray::bytes() const {
  std::string contents(size, '\0');
  copy_to(contents.data());
  return contents;
}

std::int64_t element_bits(std::string_view dtype) {
  if (dtype == "F4") return 4;
  if (dtype.starts_with("F6_")) return 6;
  if (is_among(dtype, {"BOOL", "U8", "I8"}) || dtype.starts_with("F8_")) return 8;
  if (is_among(dtype, {"F16", "BF16", "I16", "U16"})) return 16;
  if (is_among(dtype, {"F32", "I32", "U32"})) return 32;
  return is_among(dtype, {"F64", "I64", "U64", "C64"}) ? 64 : 0;
}

std::int64_t array_bytes(std::string_view dtype, const Shape& shape, std::string_view where) {
  std::int64_t bits = element_bits(dtype);
  require(bits != 0, "{} has the unknown dtype {}", where, dtype);
  require(shape.size() <= 8, "{} has {} dimensions; a tensor has at most 8", where, shape.size());
  std::int64_t most = std::int64_t{1} << 48;
  for (const std::int64_t extent : shape) {
    require(extent >= 0 && extent <= most, "{} has a negative size, or a shape of over 2^48 elements", where);
    most /= std::max<std::int64_t>(extent, 1);
    bits *= extent;
  }
  require(bits % 8 == 0, "{} is {} {}, which ends inside a byte", where, dtype, shown(shape));
  return bits / 8;
}

std::optional<DType> float_type(std::string_view dtype) {
  if (dtype == "F32") return DType::f32;
  if (dtype == "F16") return DType::f16;
  if (dtype == "BF16") return DType::bf16;
  if (dtype == "F8_E4M3") return DType::e4m3;
  if (dtype == "F8_E5M2") return DType::e5m2;
  return dtype == "F8_E8M0" ? std::optional(DType::e8m0) : std::nullopt;
}

bool holds_plain_values(std::string_view dtype) { return is_among(dtype, {"F32", "F16", "BF16"}); }

std::string shown(const Shape& shape) {
  std::string words;
  for (const std::int64_t size : shape)
    words += (words.empty() ? "" : ", ") + (size < 0 ? "any" : std::to_string(size));
  return '[' + words + ']';
}

}  // namespace matmill::checkpoint
