// NVIDIA's cuBLASLt, with conversions around it where it cannot take a problem as it is.
#pragma once

#include <string>
#include <vector>

#include "backends/candidate.hpp"
#include "runtime/gpu.hpp"

namespace matmill::cublaslt {

/// A candidate for each algorithm that the heuristic returns on the most direct route that has any.
Offer offer(const Problem& problem, const GpuInfo& gpu, Breadth breadth);

/// For a product of two FP8 operands: whether the loaded version applies their types and scales by itself. Otherwise
/// offer() goes by way of decoding or of a float32 result, which no model of its speed describes.
bool has_fp8_arithmetic(const Problem& problem);

/// Such as "13.1.0". Needs no GPU; throws ErrorCode::unavailable without the library.
std::string version();

std::vector<KernelSpec> default_kernels();

}  // namespace matmill::cublaslt
