// Refusing calls whose output shares memory with what they read.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "core/parts.hpp"

namespace matmill {

/// The bytes of a strided array.
struct Footprint {
  struct Axis {
    std::int64_t stride;  ///< in bytes
    std::int64_t last;    ///< its greatest index

    friend bool operator==(const Axis&, const Axis&) = default;
  };

  std::uintptr_t start;
  std::uintptr_t end;        ///< equal to `start` if the array is null or empty
  std::array<Axis, 4> axes;  ///< batches, rows, columns, and the bytes of an element

  static Footprint of(const View& view, Extents extents);
  static Footprint of(const void* data, std::int64_t bytes);

  friend bool operator==(const Footprint&, const Footprint&) = default;
};

/// Whether a byte belongs to both. Views that only interleave, such as column slices of one buffer, share none.
/// Strides so tangled that a brief search cannot tell count as overlapping.
bool overlap(const Footprint& a, const Footprint& b);

/// A valid tensor that a call writes. Its functions throw invalid_argument, naming the parts that overlap.
class Output {
 public:
  /// Its own parts must lie apart too.
  Output(const Tensor& tensor, std::string_view role);

  void require_apart(const Tensor& input, std::string_view role) const;
  /// For a copy, in which a part may also be the very same as its source.
  void require_apart_or_same(const Tensor& source, std::string_view role) const;
  /// An array that is null overlaps nothing.
  void require_apart(const View& input, Extents extents, std::string_view role) const;

  template <class T>
  void require_apart(const T* input, std::int64_t count, std::string_view role) const {
    require_apart(Footprint::of(input, count * static_cast<std::int64_t>(sizeof(T))), {role, "values"});
  }

 private:
  struct Part {
    Footprint footprint;
    std::string_view name;
  };

  void require_apart(const Footprint& input, PartName name, bool may_be_same = false) const;

  std::string_view role_;
  std::array<Part, 3> parts_;
  std::size_t count_ = 0;
};

}  // namespace matmill
