// A side stream with its graphs and its clock. On the CPU each is its plain counterpart: calls run at once.
#pragma once

#include <functional>
#include <memory>

#include "matmill/problem.hpp"

namespace matmill::measure {

/// Does not wait for the default stream, so work that strays onto that one races. Needs a DeviceScope.
class Stream {
 public:
  explicit Stream(Device device);

  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] void* handle() const { return stream_.get(); }

  /// Captures what `enqueue` puts in this stream, and returns a function that replays it there.
  [[nodiscard]] std::function<void()> capture(const std::function<void()>& enqueue) const;

  /// Waits for what `enqueue` puts in this stream, and returns its microseconds. Earlier work does not count.
  [[nodiscard]] double time_us(const std::function<void()>& enqueue) const;

 private:
  Device device_;
  std::shared_ptr<void> stream_;
  std::shared_ptr<void> start_;
  std::shared_ptr<void> end_;
};

}  // namespace matmill::measure
