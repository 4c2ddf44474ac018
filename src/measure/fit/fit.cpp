#include "measure/fit/fit.hpp"

#include <algorithm>
#include <cmath>

#include "backends/hopper/cost.hpp"
#include "core/text.hpp"

namespace matmill::measure {
namespace {

using hopper::CostModel;
using hopper::Crossover;
using hopper::Heuristics;
using hopper::RivalModel;

template <class Model>
struct Constant {
  const char* name;
  double Model::*member;
};

#define MATMILL_CONSTANT(Model, member) \
  Constant<Model> { #member, &Model::member }
constexpr std::array kCostConstants = {MATMILL_CONSTANT(CostModel, memory_share),
                                       MATMILL_CONSTANT(CostModel, reread),
                                       MATMILL_CONSTANT(CostModel, prefetched),
                                       MATMILL_CONSTANT(CostModel, l2_rate),
                                       MATMILL_CONSTANT(CostModel, sm_rate),
                                       MATMILL_CONSTANT(CostModel, latency),
                                       MATMILL_CONSTANT(CostModel, issue_stage),
                                       MATMILL_CONSTANT(CostModel, issue_copy),
                                       MATMILL_CONSTANT(CostModel, tensor_per_token),
                                       MATMILL_CONSTANT(CostModel, flipped_per_token),
                                       MATMILL_CONSTANT(CostModel, promote_per_token),
                                       MATMILL_CONSTANT(CostModel, block_scale_per_token),
                                       MATMILL_CONSTANT(CostModel, decode_int4),
                                       MATMILL_CONSTANT(CostModel, decode_unscaled),
                                       MATMILL_CONSTANT(CostModel, decode_fp4),
                                       MATMILL_CONSTANT(CostModel, decode_fp8),
                                       MATMILL_CONSTANT(CostModel, three_warpgroups),
                                       MATMILL_CONSTANT(CostModel, slab_latency),
                                       MATMILL_CONSTANT(CostModel, stage_latency),
                                       MATMILL_CONSTANT(CostModel, lone_stage_latency),
                                       MATMILL_CONSTANT(CostModel, launch),
                                       MATMILL_CONSTANT(CostModel, alone),
                                       MATMILL_CONSTANT(CostModel, crowded),
                                       MATMILL_CONSTANT(CostModel, spread),
                                       MATMILL_CONSTANT(CostModel, last_wave),
                                       MATMILL_CONSTANT(CostModel, crowded_split),
                                       MATMILL_CONSTANT(CostModel, wave),
                                       MATMILL_CONSTANT(CostModel, exchange),
                                       MATMILL_CONSTANT(CostModel, per_part),
                                       MATMILL_CONSTANT(CostModel, inbox_rate),
                                       MATMILL_CONSTANT(CostModel, store_rate),
                                       MATMILL_CONSTANT(CostModel, tiled_launch),
                                       MATMILL_CONSTANT(CostModel, tiled_pair),
                                       MATMILL_CONSTANT(CostModel, tiled_block),
                                       MATMILL_CONSTANT(CostModel, tiled_tensor),
                                       MATMILL_CONSTANT(CostModel, tiled_flipped),
                                       MATMILL_CONSTANT(CostModel, tiled_decode),
                                       MATMILL_CONSTANT(CostModel, tiled_box),
                                       MATMILL_CONSTANT(CostModel, power),
                                       MATMILL_CONSTANT(CostModel, sharpness)};
constexpr std::array kRivalConstants = {
    MATMILL_CONSTANT(RivalModel, launch),          MATMILL_CONSTANT(RivalModel, memory_share),
    MATMILL_CONSTANT(RivalModel, products_per_sm), MATMILL_CONSTANT(RivalModel, block),
    MATMILL_CONSTANT(RivalModel, split),           MATMILL_CONSTANT(RivalModel, ragged),
    MATMILL_CONSTANT(RivalModel, decode_share)};
#undef MATMILL_CONSTANT
static_assert(sizeof(CostModel) == kCostConstants.size() * sizeof(double), "list every constant of the cost model");
static_assert(sizeof(RivalModel) == kRivalConstants.size() * sizeof(double), "list every constant of cuBLASLt's model");

/// A configuration that is expected to be 2.5% slower is picked e times less often by the smoothed choice.
constexpr double kChoiceExponent = 40;
/// Predicting times keeps the constants meaningful beyond the sizes that were swept; picking well matters more.
constexpr double kTimeErrorWeight = 0.3;
constexpr double kLargeMissWeight = 8;
constexpr double kPriorWeight = 1e-4;
/// Users forgive a missed gain sooner than a default that is slower than cuBLASLt.
constexpr double kLossWeight = 8;

double expected_us(const TimedConfig& timed, const Sample& sample, const CostModel& costs) {
  return expected_ns(timed.config, sample.sizes, costs) / 1e3;
}

double squared_log(double ratio) { return std::log(ratio) * std::log(ratio); }

/// What a choice costs that takes `ratio` times as long as the best. One large miss counts for more than many small
/// ones.
double penalty(double ratio) { return std::log(ratio) + kLargeMissWeight * squared_log(ratio); }

/// The penalty of the choice, smoothed so that it has a slope, plus the error of the times near the best.
double cost_loss(const Sample& sample, const CostModel& costs) {
  const double best_us = std::ranges::min_element(sample.shortlist, {}, &TimedConfig::us)->us;
  std::vector<double> expected;
  for (const TimedConfig& timed : sample.shortlist) expected.push_back(expected_us(timed, sample, costs));
  const double least = std::ranges::min(expected);
  double shares = 0;
  double regrets = 0;
  double relevances = 0;
  double errors = 0;
  for (std::size_t i = 0; i < expected.size(); ++i) {
    const double slowdown = sample.shortlist[i].us / best_us;
    const double share = std::pow(least / expected[i], kChoiceExponent);
    const double relevance = 1 / (slowdown * slowdown);
    shares += share;
    regrets += share * penalty(slowdown);
    relevances += relevance;
    errors += relevance * squared_log(expected[i] / sample.shortlist[i].us);
  }
  return regrets / shares + kTimeErrorWeight * errors / relevances;
}

double to_three_digits(double value) { return std::stod(text("{:.3g}", value)); }

/// A pattern search: scales each constant in turn for as long as that helps, then does so in finer steps.
template <class Model, class Constants, class Loss>
Model minimize(const Model& start, const Constants& constants, const Loss& data_loss) {
  constexpr int kMostRoundsPerStep = 12;
  const auto loss_of = [&](const Model& model) {
    double loss = data_loss(model);
    for (const auto [name, member] : constants) loss += kPriorWeight * squared_log(model.*member / start.*member);
    return loss;
  };
  Model best = start;
  double least = loss_of(best);
  const auto improves = [&](double Model::*member, double factor) {
    Model model = best;
    model.*member = to_three_digits(model.*member * factor);
    const double loss = loss_of(model);
    if (!(loss < least - 1e-6)) return false;
    best = model;
    least = loss;
    return true;
  };
  for (const double step : {2.0, 1.3, 1.1, 1.03, 1.5, 1.1, 1.03, 1.01}) {
    bool moved = true;
    for (int round = 0; moved && round < kMostRoundsPerStep; ++round) {
      moved = false;
      for (const auto [name, member] : constants) moved |= improves(member, step) || improves(member, 1 / step);
    }
  }
  return best;
}

CostModel fit_costs(std::span<const Sample> samples, const CostModel& start) {
  return minimize(start, kCostConstants, [&](const CostModel& costs) {
    double loss = 0;
    for (const Sample& sample : samples) loss += cost_loss(sample, costs) / static_cast<double>(samples.size());
    return loss;
  });
}

/// A sample in the choice between our default and cuBLASLt's.
struct Contest {
  const Sample* sample;
  double expected_ns;  ///< ours
  double stake;        ///< what taking ours costs
};

/// What the choices cost, smoothed like cost_loss(), plus the error of cuBLASLt's times.
double crossover_loss(const std::vector<Contest>& contests, const Crossover& crossover) {
  double loss = 0;
  for (const auto& [sample, ours_ns, stake] : contests) {
    const double rival_ns = expected_ns(crossover.rival, sample->sizes);
    const double share =
        crossover.has_few_rows(sample->sizes) ? 1 : 1 / (1 + std::pow(ours_ns / rival_ns, kChoiceExponent));
    loss += share * stake + kTimeErrorWeight * squared_log(rival_ns / 1e3 / sample->cublaslt_us);
  }
  return loss / static_cast<double>(std::max<std::size_t>(contests.size(), 1));
}

/// The limits on rows and cuBLASLt's model are fitted in turn. A tie keeps the present value.
Crossover fit_crossover(std::span<const Sample> samples, const CostModel& costs, std::size_t index, Crossover best) {
  std::vector<Contest> contests;
  for (const Sample& sample : samples) {
    if (hopper::crossover_index(sample.format) != index) continue;
    const TimedConfig& ours = default_config(sample, costs);
    const double slowdown = ours.us / sample.cublaslt_us;
    contests.push_back({&sample, expected_us(ours, sample, costs) * 1e3,
                        slowdown > 1 ? kLossWeight * penalty(slowdown) : -penalty(1 / slowdown)});
  }
  for (int round = 0; round < 2; ++round) {
    best.rival = minimize(best.rival, kRivalConstants, [&](const RivalModel& rival) {
      return crossover_loss(contests, {best.narrow_rows, best.wide_rows, rival});
    });
    for (const auto member : {&Crossover::narrow_rows, &Crossover::wide_rows}) {
      for (const int64_t rows : {0, 8, 16, 32, 64, 128, 256, 512, 1024}) {
        Crossover other = best;
        other.*member = rows;
        if (crossover_loss(contests, other) < crossover_loss(contests, best)) best = other;
      }
    }
  }
  return best;
}

}  // namespace

const TimedConfig& default_config(const Sample& sample, const CostModel& costs) {
  return *std::ranges::min_element(sample.shortlist, {},
                                   [&](const TimedConfig& timed) { return expected_us(timed, sample, costs); });
}

double regret(const Sample& sample, const Heuristics& heuristics) {
  const bool is_ours = heuristics.favour_ours(sample.format, sample.sizes);
  return (is_ours ? default_config(sample, heuristics.costs).us : sample.cublaslt_us) / sample.best_us;
}

double least_regret(const Sample& sample) {
  const double ours = std::ranges::min_element(sample.shortlist, {}, &TimedConfig::us)->us;
  return std::min(ours, sample.cublaslt_us) / sample.best_us;
}

Heuristics fit_heuristics(std::span<const Sample> samples, const Heuristics& start) {
  Heuristics fitted = {fit_costs(samples, start.costs), {}};
  for (std::size_t index = 0; index < fitted.crossovers.size(); ++index) {
    fitted.crossovers.at(index) = fit_crossover(samples, fitted.costs, index, start.crossovers.at(index));
  }
  return fitted;
}

std::string source_of(const Heuristics& heuristics, const std::string& card) {
  std::string costs;
  for (const auto [name, member] : kCostConstants) costs += text("      .{} = {},\n", name, heuristics.costs.*member);
  std::string crossovers;
  for (const auto& [narrow, wide, rival] : heuristics.crossovers) {
    std::string constants;
    for (const auto [name, member] : kRivalConstants)
      constants += text("              .{} = {},\n", name, rival.*member);
    crossovers +=
        text("      Crossover{{\n          {},\n          {},\n          RivalModel{{\n{}          }},\n      }},\n",
             narrow, wide, constants);
  }
  return text(R"(// The heuristics for the {}. `scripts/refit` replaces this file.
#include "backends/hopper/heuristics.hpp"

namespace matmill::hopper {{

const Heuristics& shipped_heuristics() {{
  static constexpr CostModel kCosts = {{
{}  }};
  static constexpr std::array kCrossovers = {{
{}  }};
  static constexpr Heuristics kHeuristics = {{kCosts, kCrossovers}};
  return kHeuristics;
}}

}}  // namespace matmill::hopper
)",
              card, costs, crossovers);
}

}  // namespace matmill::measure
