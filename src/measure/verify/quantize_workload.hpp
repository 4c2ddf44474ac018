#pragma once

#include "measure/verify/workload.hpp"

namespace matmill::measure {

/// Quantizes a normal bf16 matrix. The source takes the place of the weight, so it is what has copies.
std::unique_ptr<Workload> make_quantize_workload(const Case& spec, Memory& memory, int source_copies);

}  // namespace matmill::measure
