// Questions about problems that every layer asks.
#pragma once

#include <cstdint>
#include <string_view>

#include "core/formats.hpp"
#include "kernels/groups.cuh"
#include "matmill/describe.hpp"

namespace matmill {

/// Each throws invalid_argument, naming the broken rule. Pointers are not looked at, apart from their alignment.
void validate(const Tensor& tensor, std::string_view role);
void validate(const Problem& problem);
void validate(const MoeProblem& problem);

/// Throws invalid_argument if a part that has elements is null, or if a problem's output overlaps an input.
void require_data(const Tensor& tensor, std::string_view role);
void require_data(const Problem& problem);
void require_data(const MoeProblem& problem);

/// The two halves of that for a layer.
class Output;
void require_arrays(const MoeProblem& problem);
void require_apart_from_inputs(const Output& out, const MoeProblem& problem);

inline bool is_empty(const Tensor& tensor) { return tensor.batches == 0 || tensor.rows == 0 || tensor.cols == 0; }

inline bool is_grouped(const Problem& problem) { return problem.groups.grouping != Grouping::none; }

inline bool quantizes_x(const Problem& problem) { return problem.quantize_x.encoding != Encoding::plain; }

/// Whether anything but a bias comes between the sums and a plain output.
inline bool has_epilogue(const Problem& problem) {
  return problem.epilogue.activation != Activation::none || problem.epilogue.accumulate ||
         problem.out.encoding != Encoding::plain;
}

inline bool is_aligned(const void* pointer, std::uintptr_t bytes) {
  return reinterpret_cast<std::uintptr_t>(pointer) % bytes == 0;
}

/// Which experts own the rows of x and out.
inline GroupIndex group_index(const Problem& problem) {
  if (problem.groups.divides_k) return {};
  return {static_cast<IndexKind>(problem.groups.grouping), problem.groups.index,
          static_cast<int32_t>(problem.w.batches), static_cast<int32_t>(problem.x.rows)};
}

/// For groups that divide k.
inline KRanges k_ranges(const Problem& problem) {
  return {{static_cast<IndexKind>(problem.groups.grouping), problem.groups.index,
           static_cast<int32_t>(problem.out.batches), static_cast<int32_t>(problem.x.cols)},
          problem.x.encoding == Encoding::plain ? 1 : traits(problem.x.encoding).block.cols};
}

/// The size that differs from call to call of one layer: the rows of x or, where groups divide k, its columns.
inline int64_t token_count(const Problem& problem) {
  return problem.groups.divides_k ? problem.x.cols : problem.x.rows;
}
inline int64_t token_count(const MoeProblem& problem) { return problem.x.rows; }

/// Whether the first product's input differs between a token's experts.
inline bool varies_x_by_expert(const MoeProblem& problem) {
  return problem.weights_on_input || problem.gate_up_order != nullptr;
}

/// The encoding that a layer gives x and its intermediate before multiplying them.
Encoding activation_encoding(const MoeProblem& problem);

/// The format of a layer's two products.
Format format_of(const MoeProblem& problem);

}  // namespace matmill
