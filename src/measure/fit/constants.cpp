#include "measure/fit/constants.hpp"

#include <array>

#include "core/text.hpp"

namespace matmill::measure {
namespace {

using hopper::CostModel;
using hopper::RivalModel;

template <class Model>
struct Constant {
  const char* name;
  double Model::*member;
  Unknown range;
};

// At its highest clock of 1.98 GHz, an SM takes 64 bytes from L2 in a cycle, and two cycles for the products of a token
// with a slab and a panel.
constexpr double kMostSmRate = 127;
constexpr double kMostL2Rate = 16700;
constexpr double kLeastTensorNs = 1.01;

#define MATMILL_COST(member, ...)                \
  Constant<CostModel> {                          \
#member, &CostModel::member, { __VA_ARGS__ } \
  }
#define MATMILL_RIVAL(member, ...)                \
  Constant<RivalModel> {                          \
#member, &RivalModel::member, { __VA_ARGS__ } \
  }
// The least, the start and the most.
constexpr std::array kCostConstants = {
    MATMILL_COST(memory_share, 0.7, 0.9, 1),
    MATMILL_COST(reread, 0.01, 0.5, 1),
    MATMILL_COST(prefetched, 0.01, 0.3, 1),
    MATMILL_COST(l2_rate, 3000, 7000, kMostL2Rate),
    MATMILL_COST(twin_reads, 0.01, 0.2, 1),
    MATMILL_COST(sm_rate, 40, 100, kMostSmRate),
    MATMILL_COST(token_reads, 0.1, 1, 1),
    MATMILL_COST(latency, 400, 800, 2000),
    MATMILL_COST(slot_held, 0.01, 1, 2),
    MATMILL_COST(issue_stage, 1, 20, 200),
    MATMILL_COST(issue_copy, 1, 10, 100),
    MATMILL_COST(tensor_per_token, kLeastTensorNs, 1.1, 2),
    MATMILL_COST(flipped_per_token, kLeastTensorNs, 1.1, 2),
    MATMILL_COST(tensor_in_lanes, 0.01, 0.5, 1),
    MATMILL_COST(promote_per_token, 0.05, 0.5, 3),
    MATMILL_COST(block_scale_per_token, 0.05, 1, 3),
    MATMILL_COST(decode_int4, 50, 150, 400),
    MATMILL_COST(decode_unscaled, 50, 150, 400),
    MATMILL_COST(decode_fp4, 50, 150, 400),
    MATMILL_COST(decode_fp8, 50, 150, 400),
    MATMILL_COST(slab_latency, 1, 20, 300),
    MATMILL_COST(stage_latency, 1, 100, 400),
    MATMILL_COST(lone_stage_latency, 1, 100, 400),
    MATMILL_COST(launch, 200, 1000, 4000),
    MATMILL_COST(wide, 10, 300, 2000),
    MATMILL_COST(spread, 10, 500, 4000),
    MATMILL_COST(twins, 10, 1000, 4000),
    MATMILL_COST(crowded_split, 10, 200, 1000),
    MATMILL_COST(alone, 10, 1000, 4000),
    MATMILL_COST(wave, 10, 1000, 4000),
    MATMILL_COST(exchange, 10, 300, 2000),
    MATMILL_COST(late_exchange, 10, 300, 2000),
    MATMILL_COST(per_part, 1, 50, 300),
    MATMILL_COST(inbox_rate, 10, 50, 250),
    MATMILL_COST(tiled_launch, 500, 2500, 6000),
    MATMILL_COST(tiled_pair, 10, 500, 4000),
    MATMILL_COST(tiled_reread, 0.01, 0.3, 1),
    MATMILL_COST(tiled_latency, 400, 800, 2000),
    MATMILL_COST(tiled_tensor, kLeastTensorNs, 1.1, 2),
    MATMILL_COST(tiled_flipped, kLeastTensorNs, 1.1, 2),
    MATMILL_COST(tiled_tensor_in_lanes, 0.01, 0.5, 1),
    MATMILL_COST(tiled_decode, 0.5, 1, 3),
    MATMILL_COST(tiled_box, 10, 200, 1000),
    MATMILL_COST(tiled_epilogue, 10, 200, 1000),
    MATMILL_COST(power, 0.01, 0.2, 0.5),
};
constexpr std::array kRivalConstants = {
    MATMILL_RIVAL(launch, 1000, 3000, 12000),  MATMILL_RIVAL(memory_share, 0.5, 0.85, 1),
    MATMILL_RIVAL(tensor_share, 0.2, 0.7, 1),  MATMILL_RIVAL(block, 10, 150, 1000),
    MATMILL_RIVAL(split, 1000, 15000, 100000), MATMILL_RIVAL(ragged, 0.01, 0.3, 1),
};
#undef MATMILL_COST
#undef MATMILL_RIVAL
static_assert(sizeof(CostModel) == kCostConstants.size() * sizeof(double) + sizeof(CostModel::rivals),
              "list every constant of the cost model");
static_assert(sizeof(RivalModel) == kRivalConstants.size() * sizeof(double), "list every constant of cuBLASLt's model");

/// Calls `visit` with the range and the value of each constant.
template <class Visit>
void for_each_constant(CostModel& model, const Visit& visit) {
  for (const auto& constant : kCostConstants) visit(constant.range, model.*constant.member);
  for (RivalModel& rival : model.rivals) {
    for (const auto& constant : kRivalConstants) visit(constant.range, rival.*constant.member);
  }
}

}  // namespace

std::vector<Unknown> unknown_constants() {
  std::vector<Unknown> unknowns;
  CostModel model = {};
  for_each_constant(model, [&](const Unknown& range, double /*value*/) { unknowns.push_back(range); });
  return unknowns;
}

CostModel model_of(std::span<const double> values) {
  CostModel model = {};
  auto next = values.begin();
  for_each_constant(model, [&](const Unknown& /*range*/, double& value) { value = *next++; });
  return model;
}

std::string source_of(const CostModel& model, const std::string& cards) {
  std::string costs;
  for (const auto& [name, member, range] : kCostConstants) costs += text("      .{} = {},\n", name, model.*member);
  std::string rivals;
  for (const RivalModel& rival : model.rivals) {
    rivals += "      RivalModel{\n";
    for (const auto& [name, member, range] : kRivalConstants)
      rivals += text("          .{} = {},\n", name, rival.*member);
    rivals += "      },\n";
  }
  return text(R"(// Fitted to timings of the {}. `scripts/refit` replaces this file.
#include "backends/hopper/heuristics.hpp"

namespace matmill::hopper {{

const CostModel& shipped_costs() {{
  static constexpr std::array kRivals = {{
{}  }};
  static constexpr CostModel kCosts = {{
{}      .rivals = kRivals,
  }};
  return kCosts;
}}

}}  // namespace matmill::hopper
)",
              cards, rivals, costs);
}

}  // namespace matmill::measure
