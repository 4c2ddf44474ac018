// The float64 reference product.
#pragma once

#include <vector>

#include "kernels/groups.cuh"
#include "kernels/measure/reference.cuh"
#include "measure/verify/memory.hpp"
#include "runtime/kernel.hpp"

namespace matmill::measure {

kernels::Expected take_expected(Memory& memory, int64_t elements);

/// Writes the rows of operands.out that `runs` cover, and waits for them.
void reference_product(Device device, const kernels::ReferenceOperands& operands,
                       const std::vector<kernels::RowRun>& runs);

/// out[e] = x * w^T over expert e's range of columns, or zeros without one. With `casts`, each range of both is cast
/// for training first.
void reference_over_ranges(Device device, const Tensor& x, const Tensor& w, const std::vector<Segment>& ranges,
                           int64_t experts, bool casts, const kernels::Expected& out);

/// What its casts of one operand load.
std::vector<KernelSpec> kernels_to_cast_ranges(const Tensor& operand, const std::vector<Segment>& ranges);

/// `runs` cut to the height that the GPU's kernel takes.
std::vector<kernels::RowRun> tiles_of(const std::vector<kernels::RowRun>& runs);

KernelSpec reference_kernel();

}  // namespace matmill::measure
