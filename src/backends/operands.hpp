// From a problem to what all our tensor-core kernels need to know about its operands.
#pragma once

#include <string>
#include <vector>

#include "kernels/operands.cuh"
#include "kernels/quantize/input_scaling.cuh"
#include "matmill/problem.hpp"

namespace matmill {

int64_t element_bytes(const View& view);

bool has_aligned_rows(const Tensor& tensor, int64_t alignment);

/// Whether every run of `count` columns is contiguous, and aligned to its size.
bool has_aligned_runs(const Tensor& tensor, int count);

/// Whether the kernels read a tensor along its rows' axis rather than along k.
bool is_transposed(const Tensor& tensor);

/// The tensor with its contiguous axis as the columns.
Tensor as_stored(const Tensor& tensor);

/// Whether the tensor cores lack x's encoding, so that it is decoded to bf16 first.
inline bool is_decoded(const Tensor& x) { return traits(x.encoding).packs; }

kernels::Operands operands_of(const Problem& problem);

/// The formats whose kernels ship compiled.
std::vector<kernels::Operands> common_operands();

/// As a C++ initializer.
std::string spelled(const kernels::Operands& operands);

/// A tensor's scales, stepping over batches and rows only if it has several.
View outer_scales(const Tensor& tensor);
View block_scales(const Tensor& tensor);

kernels::Epilogue epilogue_of(const Problem& problem);

/// For a kernel that quantizes x itself.
kernels::InputScaling input_scaling(const Problem& problem);

}  // namespace matmill
