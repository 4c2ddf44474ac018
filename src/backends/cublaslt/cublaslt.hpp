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

/// Whether there are so many rows that the library's kernels for Blackwell's own tensor cores, block-scaled or grouped,
/// are expected to beat any on mma.sync. x is quantized already. offer() may still refuse.
bool leads_on_blackwell(const Problem& problem, const GpuInfo& gpu);

/// Such as "13.1.0". Needs no GPU; throws ErrorCode::unavailable without the library.
std::string version();

std::vector<KernelSpec> default_kernels(int compute_capability);

}  // namespace matmill::cublaslt
