#include "measure/fit/samples.hpp"

#include <algorithm>
#include <limits>

#include "core/text.hpp"

namespace matmill::measure {
namespace {

/// Where a rule passes cuBLASLt over, its time still shows the fixed costs that larger products hide. With very few
/// rows it behaves too differently.
std::optional<Sample> rival_alone(const TimedCase& timed, Sample sample) {
  constexpr int64_t kMostFewRows = 64;
  const auto rival = std::ranges::find(timed.timings, kRivalLabel, &LabelledTime::label);
  if (rival == timed.timings.end() || timed.sizes.m <= kMostFewRows ||
      hopper::favoured_by_rule(timed.format, timed.sizes) != true) {
    return std::nullopt;
  }
  sample.options = {{rival->label, rival->us, estimate(hopper::rival_of(timed.format), timed.sizes)}};
  return sample;
}

}  // namespace

Sample::Sample(const TimedCase& timed)
    : name(text("{} {}x{}x{}", matmill::name(timed.format), timed.sizes.m, timed.sizes.n, timed.sizes.k)),
      format(timed.format),
      best_us(std::ranges::min(timed.timings, {}, &LabelledTime::us).us),
      attainable_us(std::numeric_limits<double>::infinity()) {
  constexpr double kCardsDiffer = 0.03;  // by this much in how the two back ends compare
  const LabelledTime& first = timed.timings.front();
  const auto add = [&](std::string_view label, hopper::Estimate estimate, bool is_eligible) {
    const auto found = std::ranges::find(timed.timings, label, &LabelledTime::label);
    const auto us = found == timed.timings.end() ? std::nullopt : std::optional(found->us);
    attainable_us = std::min(attainable_us, us.value_or(attainable_us));
    const double lead = (label == kRivalLabel) == (first.label == kRivalLabel) ? 0 : kCardsDiffer;
    if (is_eligible)
      options.push_back({std::string(label), us, std::move(estimate), us && *us * (1 + lead) <= first.us});
  };
  const hopper::Sizes& sizes = timed.sizes;
  const std::optional<bool> is_ours = hopper::favoured_by_rule(format, sizes);
  for (const hopper::DenseConfig& config : hopper::dense_shortlist(sizes))
    add(label_of(config), estimate(config, sizes), is_ours != false);
  add(kRivalLabel, estimate(hopper::rival_of(format), sizes), is_ours != true);
}

const Option& Sample::choice(const hopper::CostModel& model) const {
  return *std::ranges::min_element(options, {}, [&](const Option& option) { return option.expected_ns(model); });
}

Samples::Samples(const std::vector<TimedCase>& cases) {
  for (const TimedCase& timed : cases) {
    Sample sample(timed);
    const auto is_untimed = [](const Option& option) { return !option.us; };
    switch (timed.use) {
      case Use::fit:
        if (std::optional<Sample> rival = rival_alone(timed, sample)) fitted.push_back(std::move(*rival));
        std::erase_if(sample.options, is_untimed);
        if (!sample.options.empty()) fitted.push_back(std::move(sample));
        break;
      case Use::test:
        if (std::ranges::any_of(sample.options, is_untimed)) {
          ++incomplete;
        } else {
          left_out.push_back(std::move(sample));
        }
        break;
      case Use::keep:
        require(std::ranges::any_of(sample.options, &Option::keeps_pace),
                "{} is to keep the speed of {}, which can no longer be its default; measure it again", sample.name,
                timed.timings.front().label);
        kept.push_back(std::move(sample));
        break;
    }
  }
}

}  // namespace matmill::measure
