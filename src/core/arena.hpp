#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/portable.cuh"
#include "matmill/describe.hpp"

namespace matmill {

/// Hands out 256-byte-aligned pieces of a workspace.
class Arena {
 public:
  static constexpr std::size_t kAlignment = 256;

  /// Measures the size that the same code needs. No piece is null, which would read as absent and allow no offset.
  Arena() = default;
  explicit Arena(void* base) : base_(reinterpret_cast<std::uintptr_t>(base)) {}

  template <class T = std::byte>
  T* take(std::size_t count) {
    const std::uintptr_t address = base_ + used_;
    used_ += round_up(count * sizeof(T), kAlignment);
    return reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr): there may be no memory
  }

  Tensor take(const Tensor& description) { return place(description, take(storage_bytes(description))); }

  [[nodiscard]] std::size_t used() const { return used_; }

 private:
  std::uintptr_t base_ = kAlignment;
  std::size_t used_ = 0;
};

}  // namespace matmill
