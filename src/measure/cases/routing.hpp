// How many rows each expert gets, and which experts each token picks.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "measure/cases/case.hpp"

namespace matmill::measure {

/// The recorded skewed counts of the `moe` suite; they repeat after 256 experts.
std::vector<std::int32_t> recorded_rows(std::int32_t experts);

std::span<const std::string_view> distribution_names();

/// Draws from one of distribution_names(). `mean_rows` does not apply to "recorded" and "unbalanced".
std::vector<std::int32_t> draw_rows(std::string_view distribution, std::int32_t experts, std::int32_t mean_rows,
                                    std::uint64_t seed);

/// As few tokens as give expert e `rows[e]` choices; spare choices are -1. No token picks an expert twice unless the
/// expert has more rows than there are tokens.
LayerRouting routing_with_rows(std::span<const std::int32_t> rows, std::int32_t top_k);

/// Each token picks `top_k` different experts, all equally likely.
LayerRouting random_routing(std::int64_t tokens, std::int32_t top_k, std::int32_t experts, std::uint64_t seed);

/// Rows per expert, in proportion to `popularity`, for which grouped_case() has a buffer of `m` rows.
std::vector<std::int32_t> rows_filling(std::int32_t m, Grouping grouping, std::span<const std::int32_t> popularity);

/// Each token picks `top_k` experts in proportion to `popularity`, and none twice while there are others.
LayerRouting skewed_routing(std::int64_t tokens, std::int32_t top_k, std::span<const std::int32_t> popularity);

}  // namespace matmill::measure
