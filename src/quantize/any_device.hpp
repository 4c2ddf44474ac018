// Quantizing, decoding and changing layouts on any device, for the layers above.
// Arguments are valid and not empty, a DeviceScope is open, and a workspace is aligned to 256 bytes.
#pragma once

#include <cstddef>
#include <vector>

#include "core/parts.hpp"
#include "kernels/groups.cuh"
#include "matmill/quantize.hpp"
#include "runtime/kernel.hpp"

namespace matmill::quantizing {

/// Of an nvfp4 target.
float divisor_for(const QuantizeOptions& options);

/// describe(), with the tensor divisor that the options need.
Tensor describe_target(const Storage& storage, Extents extents, const QuantizeOptions& options);

/// 0 on the CPU, and for all but nvfp4 and fp8-tensor targets.
std::size_t quantize_workspace_bytes(Device device, const Tensor& target, const QuantizeOptions& options = {});

/// With `owners`, which go with neither the Hadamard transform nor delayed scaling, only their rows enter an amax.
void quantize(Device device, const Tensor& source, const Tensor& target, const QuantizeOptions& options,
              const Context& context, const GroupIndex& owners = {});

void quantize_both_ways(Device device, const Tensor& source, const Tensor& target, const Tensor& transposed_target,
                        const QuantizeOptions& options, const Context& context);

/// For quantize() on a GPU, to fp8-row or with a static scale. If so, the target may be marked `packed`: its codes
/// are then written in the order of kernels/quantize/interleave.cuh.
bool can_interleave(const Tensor& source);

/// Copies FP8 codes into that order, on a GPU. The rows of both start on multiples of 16 bytes, and are padded to one
/// in the target.
void interleave(Device device, const Tensor& source, const View& target, void* stream);

/// Zeroes the rows of a grouped product's output that belong to no expert.
void clear_unowned_rows(Device device, const Tensor& out, const GroupIndex& owners, void* stream);

enum class Scales {
  all,
  blocks_only,  ///< leaves out outer_scale() of kernels/elements.cuh
};

void dequantize(Device device, const Tensor& source, const Tensor& target, Scales scales, void* stream);

/// Copies every part between tensors that differ only in their pointers, strides and packing.
void relayout(Device device, const Tensor& source, const Tensor& target, void* stream);

/// Zeroes the first column of a view of floats.
void clear(Device device, const View& view, std::int64_t batches, std::int64_t rows, void* stream);

std::size_t swizzled_scale_bytes(const Tensor& tensor);
void swizzle_scales(Device device, const Tensor& source, void* swizzled, void* stream);
void unswizzle_scales(Device device, const void* swizzled, const Tensor& target, void* stream);

/// What each call loads on a GPU. Pointers count only by their alignment.
std::vector<KernelSpec> quantize_kernels(const Tensor& source, const Tensor& target,
                                         const QuantizeOptions& options = {}, const GroupIndex& owners = {});
std::vector<KernelSpec> dequantize_kernels(const Tensor& source, const Tensor& target, Scales scales);
std::vector<KernelSpec> interleave_kernels();
std::vector<KernelSpec> pack_kernels();

/// The general kernels, and the fast ones for bf16.
std::vector<KernelSpec> default_kernels();

}  // namespace matmill::quantizing
