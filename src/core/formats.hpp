// The table of kernels/formats.cuh as lists and words.
#pragma once

#include <array>
#include <bit>
#include <string>

#include "kernels/formats.cuh"

namespace matmill {

/// Every Encoding or Format, in order.
template <class Enum>
constexpr auto table_rows() {
  constexpr int kCount = [] {
    int count = 0;
    while (traits(static_cast<Enum>(count)).name != nullptr) ++count;
    return count;
  }();
  std::array<Enum, kCount> rows{};
  for (int i = 0; i < kCount; ++i) rows[i] = static_cast<Enum>(i);
  return rows;
}

inline constexpr auto kEncodings = table_rows<Encoding>();
inline constexpr auto kFormats = table_rows<Format>();

constexpr bool is_half(DType type) { return contains(kHalfTypes, type); }
constexpr bool is_plain(DType type) { return contains(kPlainTypes, type); }

/// The only type of a set, or `chosen` where there are several.
constexpr DType type_from(uint32_t types, DType chosen) {
  return std::has_single_bit(types) ? static_cast<DType>(std::countr_zero(types)) : chosen;
}

/// "f32, f16 or bf16", say, for a set of DType, Encoding or ScaleRule.
template <class Enum>
std::string alternatives(uint32_t set) {
  std::string words;
  for (; set != 0; set &= set - 1) {
    if (!words.empty()) words += std::has_single_bit(set) ? " or " : ", ";
    words += name(static_cast<Enum>(std::countr_zero(set)));
  }
  return words;
}

}  // namespace matmill
