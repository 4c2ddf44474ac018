// An x that the tensor cores cannot multiply as it is.
#pragma once

#include <vector>

#include "core/arena.hpp"
#include "runtime/kernel.hpp"

namespace matmill {

/// What a kernel needs of FP8 codes that meet 4-bit weights.
enum class W4a8Tokens {
  widened,      ///< decoded to bf16, without their scales
  interleaved,  ///< in the order of kernels/quantize/interleave.cuh
};

/// Whether x has such codes, and no quantizer has interleaved them.
bool has_raw_w4a8_tokens(const Problem& problem);

/// The values of x as the kernels read them. An FP4 or MXFP8 x is first decoded to bf16, exactly, and keeps
/// only its outer scale.
class Activations {
 public:
  Activations(const Problem& problem, Arena& arena, W4a8Tokens wanted = W4a8Tokens::widened);

  /// Runs the decoding or the copy, if there is any.
  void prepare(void* stream) const;
  [[nodiscard]] std::vector<KernelSpec> kernels() const;
  [[nodiscard]] const Tensor& tensor() const { return tensor_; }

 private:
  const Problem& problem_;
  bool interleaves_;
  bool decodes_;
  Tensor tensor_;
};

}  // namespace matmill
