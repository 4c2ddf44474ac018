#pragma once

#include <cstdint>
#include <limits>
#include <string>
#include <utility>

#include "core/text.hpp"
#include "runtime/kernel.hpp"

namespace matmill {

/// A kernel with a one-dimensional grid, tied to the struct K that `type` names.
template <class K>
class PlainKernel {
 public:
  PlainKernel(std::string header, std::string type) : kernel_({std::move(header), std::move(type)}) {}

  [[nodiscard]] const KernelSpec& spec() const { return kernel_.spec(); }

  void launch(Device device, std::int64_t blocks, const typename K::Params& params, void* stream,
              unsigned shared_bytes = 0) const {
    if (blocks > std::numeric_limits<std::int32_t>::max()) {
      fail(ErrorCode::unsupported, "{} would need {} blocks, past the limit of 2^31; split the problem", spec().type,
           blocks);
    }
    kernel_.get(device).launch(
        {.grid = {static_cast<unsigned>(blocks), 1, 1}, .threads = K::kThreads, .shared_bytes = shared_bytes}, params,
        stream);
  }

 private:
  LazyKernel kernel_;
};

}  // namespace matmill
