#include <array>

#include "kernels/formats.cuh"
#include "matmill/describe.hpp"
#include "matmill/quantize.hpp"

namespace matmill {
namespace {

template <class Enum, std::size_t N>
std::string_view pick(const std::array<std::string_view, N>& names, Enum value) {
  const auto index = static_cast<std::size_t>(value);
  return index < N ? names[index] : "unknown";
}

template <class Enum>
std::string_view name_in_table(Enum value) {
  const char* known = traits(value).name;
  return known != nullptr ? known : "unknown";
}

}  // namespace

std::string_view name(DType type) {
  static constexpr auto kNames =
      std::to_array<std::string_view>({"f32", "f16", "bf16", "e4m3", "e5m2", "e2m1", "u4", "e8m0", "u8", "i32", "i64"});
  return pick(kNames, type);
}

std::string_view name(Encoding encoding) { return name_in_table(encoding); }

std::string_view name(Format format) { return name_in_table(format); }

std::string_view name(Backend backend) {
  static constexpr auto kNames =
      std::to_array<std::string_view>({"auto", "hopper", "cublaslt", "generic", "cpu", "mma"});
  return pick(kNames, backend);
}

std::string_view name(Grouping grouping) {
  static constexpr auto kNames =
      std::to_array<std::string_view>({"none", "offsets", "starts", "ends", "aligned", "masked"});
  return pick(kNames, grouping);
}

std::string_view name(Activation activation) {
  static constexpr auto kNames = std::to_array<std::string_view>(
      {"none", "gelu", "gelu-tanh", "swiglu", "silu", "relu2", "geglu", "geglu-tanh", "reglu2"});
  return pick(kNames, activation);
}

std::string_view name(ScaleRule rule) {
  static constexpr auto kNames = std::to_array<std::string_view>(
      {"automatic", "static_6", "static_4", "mse", "mae", "abs_max", "ocp_floor", "ue8m0", "deepgemm_2025", "search"});
  return pick(kNames, rule);
}

std::string_view name(Rounding rounding) {
  static constexpr auto kNames = std::to_array<std::string_view>({"nearest", "stochastic", "stochastic_unbiased"});
  return pick(kNames, rounding);
}

}  // namespace matmill
