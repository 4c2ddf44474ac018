// An x in a block-scaled format, for tensor cores that cannot multiply it.
#pragma once

#include <vector>

#include "core/arena.hpp"
#include "runtime/kernel.hpp"

namespace matmill {

/// The values of x as the kernels read them. An FP4 or MXFP8 x is first decoded to bf16, exactly, and keeps
/// only its outer scale.
class Activations {
 public:
  Activations(const Problem& problem, Arena& arena);

  /// Runs the decoding, if there is any.
  void prepare(void* stream) const;
  [[nodiscard]] std::vector<KernelSpec> kernels() const;
  [[nodiscard]] const Tensor& tensor() const { return tensor_; }

 private:
  const Problem& problem_;
  Tensor tensor_;
};

}  // namespace matmill
