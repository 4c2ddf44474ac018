// Named arrays, wherever they lie: in a file, or in a caller's memory.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "matmill/tensor.hpp"

namespace matmill::checkpoint {

using Shape = std::vector<std::int64_t>;

/// Row-major and little-endian. Nothing is read until it is asked for.
struct StoredArray {
  std::string dtype;  ///< as safetensors spells it: "BF16", "F8_E4M3", ...
  Shape shape;
  std::int64_t size = 0;               ///< in bytes
  std::function<void(void*)> copy_to;  ///< thread-safe
  std::string file;                    ///< its name without the folder; empty in memory

  [[nodiscard]] std::string bytes() const;
};

using Arrays = std::map<std::string, StoredArray, std::less<>>;

/// 0 for an unknown type.
std::int64_t element_bits(std::string_view dtype);

/// Throws invalid_argument, with `where`, for an unknown type or a shape beyond the limits.
std::int64_t array_bytes(std::string_view dtype, const Shape& shape, std::string_view where);

/// Empty unless it is a floating-point type that a Tensor can have.
std::optional<DType> float_type(std::string_view dtype);

/// Whether it is F32, F16 or BF16.
bool holds_plain_values(std::string_view dtype);

/// A negative size reads "any".
std::string shown(const Shape& shape);

}  // namespace matmill::checkpoint
