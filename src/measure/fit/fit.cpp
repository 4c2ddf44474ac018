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

struct Constant {
  const char* name;
  double CostModel::*member;
};

#define MATMILL_CONSTANT(member) \
  Constant { #member, &CostModel::member }
constexpr std::array kConstants = {MATMILL_CONSTANT(memory_share),
                                   MATMILL_CONSTANT(l2_rate),
                                   MATMILL_CONSTANT(sm_rate),
                                   MATMILL_CONSTANT(latency),
                                   MATMILL_CONSTANT(tensor_per_token),
                                   MATMILL_CONSTANT(promote_per_token),
                                   MATMILL_CONSTANT(decode),
                                   MATMILL_CONSTANT(slab_latency),
                                   MATMILL_CONSTANT(stage_latency),
                                   MATMILL_CONSTANT(launch),
                                   MATMILL_CONSTANT(alone),
                                   MATMILL_CONSTANT(wave),
                                   MATMILL_CONSTANT(exchange),
                                   MATMILL_CONSTANT(per_part),
                                   MATMILL_CONSTANT(inbox_rate),
                                   MATMILL_CONSTANT(store_rate),
                                   MATMILL_CONSTANT(tiled_launch),
                                   MATMILL_CONSTANT(tiled_block),
                                   MATMILL_CONSTANT(tiled_tensor),
                                   MATMILL_CONSTANT(tiled_promote),
                                   MATMILL_CONSTANT(tiled_box),
                                   MATMILL_CONSTANT(sharpness)};
#undef MATMILL_CONSTANT
static_assert(sizeof(CostModel) == kConstants.size() * sizeof(double), "list every constant of the cost model");

/// A configuration that is expected to be 2.5% slower is picked e times less often by the smoothed choice.
constexpr double kChoiceExponent = 40;
/// Predicting times keeps the constants meaningful beyond the sizes that were swept; picking well matters more.
constexpr double kTimeErrorWeight = 0.3;
constexpr double kPriorWeight = 1e-4;
/// Users forgive a missed gain sooner than a default that is slower than cuBLASLt.
constexpr double kLossWeight = 3;

double expected_us(const TimedConfig& timed, const Sample& sample, const CostModel& costs) {
  return std::visit([&](const auto& config) { return expected_ns(config, sample.sizes, costs); }, timed.config) / 1e3;
}

double squared_log(double ratio) { return std::log(ratio) * std::log(ratio); }

/// The logarithm of the regret, smoothed so that it has a slope, plus the error of the times near the best.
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
    regrets += share * std::log(slowdown);
    relevances += relevance;
    errors += relevance * squared_log(expected[i] / sample.shortlist[i].us);
  }
  return regrets / shares + kTimeErrorWeight * errors / relevances;
}

double to_three_digits(double value) { return std::stod(text("{:.3g}", value)); }

/// A pattern search: scales each constant in turn for as long as that helps, then does so in finer steps.
CostModel fit_costs(std::span<const Sample> samples, const CostModel& start) {
  constexpr int kMostRoundsPerStep = 12;
  const auto loss_of = [&](const CostModel& costs) {
    double loss = 0;
    for (const Sample& sample : samples) loss += cost_loss(sample, costs) / static_cast<double>(samples.size());
    for (const auto [name, member] : kConstants) loss += kPriorWeight * squared_log(costs.*member / start.*member);
    return loss;
  };
  CostModel best = start;
  double least = loss_of(best);
  const auto improves = [&](double CostModel::*member, double factor) {
    CostModel costs = best;
    costs.*member = to_three_digits(costs.*member * factor);
    const double loss = loss_of(costs);
    if (!(loss < least - 1e-6)) return false;
    best = costs;
    least = loss;
    return true;
  };
  for (const double step : {1.3, 1.1, 1.03, 1.01}) {
    bool moved = true;
    for (int round = 0; moved && round < kMostRoundsPerStep; ++round) {
      moved = false;
      for (const auto [name, member] : kConstants) moved |= improves(member, step) || improves(member, 1 / step);
    }
  }
  return best;
}

/// The three limits cover separate sizes, so each is fitted by itself. A tie keeps the present value.
Crossover fit_crossover(std::span<const Sample> samples, const CostModel& costs, std::size_t index, Crossover best) {
  std::vector<std::pair<hopper::Sizes, double>> stakes;  // what taking our kernel costs
  for (const Sample& sample : samples) {
    if (hopper::crossover_index(sample.format) != index) continue;
    const double slowdown = std::log(default_config(sample, costs).us / sample.cublaslt_us);
    stakes.emplace_back(sample.sizes, slowdown > 0 ? kLossWeight * slowdown : slowdown);
  }
  const auto loss_of = [&](const Crossover& crossover) {
    double loss = 0;
    for (const auto& [sizes, stake] : stakes) loss += crossover.favours_ours(sizes) ? stake : 0;
    return loss;
  };
  const auto choose = [&](int64_t Crossover::*member, std::initializer_list<int64_t> values) {
    for (const int64_t value : values) {
      Crossover crossover = best;
      crossover.*member = value;
      if (loss_of(crossover) < loss_of(best)) best = crossover;
    }
  };
  for (const auto member : {&Crossover::narrow_rows, &Crossover::wide_rows}) {
    choose(member, {0, 8, 16, 32, 64, 128, 256, 512, 1024});
  }
  choose(&Crossover::large_outputs, {Crossover::kNever, 1 << 26, 1 << 24, 1 << 22, 1 << 20});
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
  for (const auto [name, member] : kConstants) costs += text("      .{} = {},\n", name, heuristics.costs.*member);
  std::string crossovers;
  for (const auto [narrow, wide, large] : heuristics.crossovers) {
    crossovers += text("      Crossover{{.narrow_rows = {}, .wide_rows = {}, .large_outputs = {}}},\n", narrow, wide,
                       large == Crossover::kNever ? "Crossover::kNever" : std::to_string(large));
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
