// Devices and their memory. The driver is loaded on first use; without it these throw ErrorCode::unavailable.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "matmill/problem.hpp"

namespace matmill {

constexpr int kH100MemoryGbps = 3352;
constexpr int kAmpere = 80;
constexpr int kHopper = 90;

/// The most shared memory that a block may have on such a card. An SM has 1 KiB more, which each block reserves.
constexpr int shared_bytes_of(int compute_capability) {
  if (compute_capability >= kHopper && compute_capability < 120) return 227 << 10;
  return (compute_capability == kAmpere || compute_capability == 87 ? 163 : 99) << 10;
}

struct GpuInfo {
  std::string name;
  int compute_capability = 0;  ///< major * 10 + minor
  int sm_count = 0;
  std::int64_t l2_bytes = 0;
  std::int64_t memory_bytes = 0;
  std::string pci_bus_id;
  int memory_gbps = kH100MemoryGbps;                       ///< the peak, from the clock and the width of the bus
  int shared_bytes = shared_bytes_of(compute_capability);  ///< the most for a block, static and dynamic together
  bool stands_in = false;  ///< for an older card, which the name, compute capability and shared memory then describe
};

/// A compute capability as people write it, such as "8.9".
std::string dotted(int compute_capability);

/// 0 where the driver or a device is missing; never throws.
int gpu_count();

/// One line that says why gpu_count() is 0.
std::string why_no_gpu();

const GpuInfo& gpu_info(Device device);

/// Makes a context of `device` current for this thread and restores the previous one. A current context that already
/// belongs to the device is kept; otherwise the primary one is used. Does nothing for the CPU.
class DeviceScope {
 public:
  explicit DeviceScope(Device device);
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope();

 private:
  bool pushed_ = false;
};

/// Lets this thread load modules, create handles and allocate while a stream is being captured.
class RelaxedCapture {
 public:
  RelaxedCapture();
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;
  ~RelaxedCapture();

 private:
  int previous_mode_ = 0;
};

/// Uninitialised memory on a GPU or the CPU, aligned to 256 bytes. Throws ErrorCode::out_of_memory.
class Buffer {
 public:
  Buffer() = default;
  Buffer(Device device, std::size_t bytes);
  Buffer(Buffer&& other) noexcept;
  Buffer& operator=(Buffer&& other) noexcept;
  ~Buffer();

  [[nodiscard]] void* data() const { return data_; }
  [[nodiscard]] std::size_t size() const { return size_; }
  [[nodiscard]] Device device() const { return device_; }

 private:
  Device device_;
  void* data_ = nullptr;
  std::size_t size_ = 0;
};

/// Copies between any of host memory and `device`'s, after all of its earlier work, and waits for the copy.
void copy_and_wait(Device device, void* destination, const void* source, std::size_t bytes);

/// Sets bytes of `device`'s memory, in stream order.
void fill_bytes(Device device, void* destination, std::uint8_t value, std::size_t bytes, void* stream = nullptr);

/// Waits for all work on the device and reports any fault in it.
void synchronize(Device device);

std::int64_t free_memory(Device device);

}  // namespace matmill
