#pragma once

#include <cstddef>
#include <vector>

#include "runtime/gpu.hpp"

namespace matmill::measure {

/// Owns a workload's memory. Each piece is an allocation of its exact size, so that a memory checker sees overruns.
class Memory {
 public:
  enum class Kind {
    real,
    pretend,  ///< hands out aligned addresses that must not be used, which is enough to list candidates
  };

  explicit Memory(Device device, Kind kind = Kind::real) : device_(device), kind_(kind) {}

  [[nodiscard]] Device device() const { return device_; }

  /// Null for no elements.
  template <class T = std::byte>
  T* take(std::size_t count) {
    alignas(256) static std::byte pretended[256];
    if (count == 0) return nullptr;
    if (kind_ == Kind::pretend) return static_cast<T*>(static_cast<void*>(pretended));
    return static_cast<T*>(buffers_.emplace_back(device_, count * sizeof(T)).data());
  }

  template <class T>
  T* upload(const std::vector<T>& values) {
    T* data = take<T>(values.size());
    if (data != nullptr && kind_ == Kind::real) copy_and_wait(device_, data, values.data(), values.size() * sizeof(T));
    return data;
  }

 private:
  Device device_;
  Kind kind_;
  std::vector<Buffer> buffers_;
};

}  // namespace matmill::measure
