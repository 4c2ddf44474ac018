// Between the C ABI's structs and the C++ API's.
#pragma once

#include "core/formats.hpp"
#include "core/text.hpp"
#include "matmill/checkpoint.hpp"
#include "matmill/matmill.h"
#include "matmill/quantize.hpp"
#include "matmill/training.hpp"

namespace matmill {

/// Each throws if a reserved field is set.
Tensor from_c(const matmill_tensor& tensor);
Storage from_c(const matmill_storage& storage);
Problem from_c(const matmill_problem& problem);
Problem from_c(const matmill_problem& problem, const matmill_call& call);
MoeProblem from_c(const matmill_moe_problem& problem);
MoeProblem from_c(const matmill_moe_problem& problem, const matmill_moe_call& call);
MoePassProblem from_c(const matmill_moe_pass_problem& problem);
Context from_c(const matmill_context& context);
QuantizeOptions from_c(const matmill_quantize_options& options);
NamedArray from_c(const matmill_named_array& array);

matmill_tensor to_c(const Tensor& tensor);
matmill_encoding_traits to_c(const EncodingTraits& row);
matmill_format_traits to_c(const FormatTraits& row);

template <class T>
T& not_null(T* pointer, const char* argument) {
  require(pointer != nullptr, "the argument `{}` is null", argument);
  return *pointer;
}

template <class C>
auto required(const C* pointer, const char* argument) {
  return from_c(not_null(pointer, argument));
}

template <class C>
auto or_default(const C* pointer) {
  return pointer != nullptr ? from_c(*pointer) : decltype(from_c(*pointer)){};
}

}  // namespace matmill
