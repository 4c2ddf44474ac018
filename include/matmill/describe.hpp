// Building tensor descriptions, and the names of things.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "matmill/error.hpp"
#include "matmill/problem.hpp"

namespace matmill {

/// A plain row-major matrix.
MATMILL_API Tensor matrix(const void* data, DType type, std::int64_t rows, std::int64_t cols);

/// The same memory with rows and columns exchanged. Takes plain, fp8-tensor and fp8-block tensors.
MATMILL_API Tensor transposed(const Tensor& tensor);

/// The choices that an encoding leaves open.
struct Storage {
  Encoding encoding = Encoding::plain;
  DType type = DType::bf16;       ///< plain: the values' type; int4: the scales' type
  DType fp8_type = DType::e4m3;   ///< the FP8 encodings' value type
  std::int32_t group_size = 128;  ///< int4: 32, 64, 128, or 0 for a whole row
  bool asymmetric = false;        ///< int4
};

/// The canonical layout, with null pointers: every part is row-major and dense, and 4-bit rows are whole bytes.
MATMILL_API Tensor describe(const Storage& storage, std::int64_t batches, std::int64_t rows, std::int64_t cols);

/// The size of one buffer that holds all parts of `tensor` at their strides.
MATMILL_API std::size_t storage_bytes(const Tensor& tensor);

/// `tensor` with its parts placed in `storage`, each a multiple of 256 bytes from its start.
MATMILL_API Tensor place(Tensor tensor, void* storage);

/// Throws Error if x and w do not pair.
MATMILL_API Format format_of(const Problem& problem);

MATMILL_API std::string_view name(DType type);
MATMILL_API std::string_view name(Encoding encoding);
MATMILL_API std::string_view name(Format format);
MATMILL_API std::string_view name(Backend backend);
MATMILL_API std::string_view name(Grouping grouping);
MATMILL_API std::string_view name(Activation activation);

}  // namespace matmill
