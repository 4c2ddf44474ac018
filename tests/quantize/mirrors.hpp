// Running a conversion of host tensors on the first GPU, or in the emulator.
#pragma once

#include <vector>

#include "quantize/host_tensor.hpp"
#include "support/gpu.hpp"
#include "support/simt_emulator.hpp"

namespace matmill {

/// Launches the kernels of a plan.
struct Emulation {
  template <class K>
  void operator()(K /*kernel*/, int64_t blocks, const typename K::Params& params) const {
    emulate<K>(blocks, params);
  }
};

enum class Processor { cpu, emulator, gpu };

class OnEachProcessor : public testing::TestWithParam<Processor> {
 protected:
  void SetUp() override {
    if (GetParam() != Processor::gpu) return;
    MATMILL_SKIP_WITHOUT_GPU();
  }

  static bool is_emulated() { return GetParam() == Processor::emulator; }
  /// Where the memory lies.
  static Device device() { return GetParam() == Processor::gpu ? Device::cuda() : Device::cpu(); }
};

/// Mirrors host memory on a device, and copies it back in finish().
class Mirrors {
 public:
  explicit Mirrors(Device device) : device_(device) {}

  template <class T>
  T* of(std::span<T> host) {
    if (device_.is_cpu() || host.empty()) return host.data();
    const Entry& entry = entries_.emplace_back(Entry{host.data(), Buffer(device_, host.size_bytes())});
    copy_and_wait(device_, entry.buffer.data(), host.data(), host.size_bytes());
    return static_cast<T*>(entry.buffer.data());
  }

  Tensor of(const HostTensor& tensor) { return place(tensor, of(tensor.bytes())); }

  QuantizeOptions of(QuantizeOptions options, const HostTensor& target) {
    const auto mirror = [&](const float* array, int64_t per_batch) {
      return of(std::span(const_cast<float*>(array), array == nullptr ? 0 : target->batches * per_batch));
    };
    options.amax = mirror(options.amax, 1);
    const int64_t weights = (options.importance_per_batch ? target->batches : 1) * target->cols;
    options.importance =
        of(std::span(const_cast<float*>(options.importance), options.importance == nullptr ? 0 : weights));
    options.delayed.scale = mirror(options.delayed.scale, 1);
    options.delayed.amax_history = mirror(options.delayed.amax_history, options.delayed.history_length);
    return options;
  }

  void finish() const {
    for (const Entry& entry : entries_) copy_and_wait(device_, entry.host, entry.buffer.data(), entry.buffer.size());
  }

 private:
  struct Entry {
    void* host;
    Buffer buffer;
  };

  Device device_;
  std::vector<Entry> entries_;
};

/// The workspace is misaligned and holds NaNs. The arrays of the options are on the host.
inline void quantize_on(Device device, const HostTensor& source, const HostTensor& target, QuantizeOptions options) {
  Mirrors mirrors(device);
  options = mirrors.of(options, target);
  std::vector<uint8_t> workspace(quantize_workspace_bytes(device, source, target, options) + 1, 0xFF);
  const Context context = {nullptr, mirrors.of(std::span(workspace)) + 1, workspace.size() - 1};
  quantize(device, mirrors.of(source), mirrors.of(target), options, context);
  mirrors.finish();
}

}  // namespace matmill
