// From a problem to what both kernels need to know about its operands.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "backends/operands.hpp"
#include "backends/steps/activations.hpp"
#include "kernels/hopper/params.cuh"
#include "runtime/gpu.hpp"
#include "runtime/kernel.hpp"

namespace matmill::hopper {

/// The rule of the kernels that `problem` breaks, or an empty string.
std::string refusal(const Problem& problem);

/// The parts of that about sizes and types, and about a tensor that the copy engine reads or writes.
std::string size_refusal(const Problem& problem);
std::string layout_refusal(const Tensor& operand, std::string_view role);

/// False for a gated activation whose up rows start where the kernels cannot fetch them.
bool fuses_gate(const Problem& problem);

/// Whether the output is only written, in 16 bits, and every run of 8 columns is 16 aligned bytes.
bool has_direct_output(const Problem& problem);

kernels::Finish finish_of(const Problem& problem);

/// What the choice of a dense kernel's configuration depends on.
struct Sizes {
  kernels::Operands operands;
  kernels::Finish finish = kernels::Finish::direct;
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  int64_t batches = 1;
  int sm_count = 0;
  int memory_gbps = kH100MemoryGbps;
  bool quantizes_x = false;
};

Sizes sizes_of(const Problem& problem, const GpuInfo& gpu);

/// Whether the next kernel may start its set-up early. Under a limit on SMs it may not, as it would take others.
inline bool releases_next(const Problem& problem) { return problem.options.max_sms == 0; }

/// As a C++ initializer.
using matmill::spelled;
std::string spelled(kernels::Finish finish);

/// Boxes of one panel by `box_rows` rows, swizzled. With `reads_ahead`, L2 also fetches the neighbouring panel.
/// The map counts a row's bytes, or for float32 its elements.
kernels::TensorMap tensor_map(const Tensor& operand, int box_rows, bool reads_ahead = true);

kernels::WeightSource weight_source(const Tensor& w, bool reads_ahead = true);

}  // namespace matmill::hopper
