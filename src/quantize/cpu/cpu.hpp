// Quantizing and decoding on the CPU.
#pragma once

#include <cstdint>
#include <span>

#include "kernels/groups.cuh"
#include "matmill/quantize.hpp"

namespace matmill::quantizing::cpu {

void quantize(const Tensor& source, const Tensor& target, const QuantizeOptions& options, const GroupIndex& owners);

void quantize_both_ways(const Tensor& source, const Tensor& target, const Tensor& transposed_target,
                        const QuantizeOptions& options);

void dequantize(const Tensor& source, const Tensor& target, bool outer_scales);

/// Part of a row, from a column that is a multiple of 16: the values times their block scales, without outer_scale().
void decode_row(const Tensor& tensor, std::int64_t batch, std::int64_t row, std::int64_t first_col,
                std::span<float> values);

}  // namespace matmill::quantizing::cpu
