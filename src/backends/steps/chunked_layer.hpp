// A long batch as several calls of a shorter layer, which bounds the workspace.
#pragma once

#include <cstdint>
#include <functional>

#include "backends/candidate.hpp"

namespace matmill::chunked_layer {

/// Tokens times top_k. Each chunk reads the weights again, so it must give many experts several tiles of rows.
constexpr std::int64_t kMostSlots = 65536;

/// `offer_layer` asks a back end about one chunk, which may be the whole problem.
MoeOffer offer(const MoeProblem& problem, const std::function<MoeOffer(const MoeProblem&)>& offer_layer);

}  // namespace matmill::chunked_layer
