#include "report/comparison.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <tuple>

#include "core/text.hpp"

namespace matmill::report {
namespace {

using Rows = std::vector<const ResultRow*>;

/// Without a limit, more noise than this keeps a case from reading `same`.
constexpr double kMostNoise = 0.1;

auto key_of(const ResultRow& row) { return std::tuple(row.suite, row.label, row.format, shape_of(row), row.mode); }

auto cases_of(const Report& report) {
  std::map<decltype(key_of({})), Rows> cases;
  for (const ResultRow& row : report.results) cases[key_of(row)].push_back(&row);
  return cases;
}

/// What the API runs or, where --backend left that out, the first candidate that was timed.
const ResultRow& main_row(const Rows& rows) {
  auto found = std::ranges::find_if(rows, [](const ResultRow* row) { return row->chosen; });
  if (found == rows.end()) found = std::ranges::find_if(rows, [](const ResultRow* row) { return row->time_us > 0; });
  return found == rows.end() ? *rows.front() : **found;
}

std::vector<std::string> warnings_of(const Report& before, const Report& after) {
  std::vector<std::string> warnings;
  for (const auto& [key, value] : before.device) {
    const auto other = after.device.find(key);
    if (other == after.device.end() || other->second == value) continue;
    warnings.push_back(
        text("the {} differ: {} and {}", key == "name" ? "cards" : key + " values", value, other->second));
  }
  if (before.method != after.method || before.seed != after.seed)
    warnings.emplace_back("the timing methods or seeds differ");
  if (std::min(before.method.windows, after.method.windows) < 3) {
    warnings.emplace_back("fewer than 3 windows say little about noise; raise --windows");
  }
  if (!before.interrupted.empty() || !after.interrupted.empty()) warnings.emplace_back("a run stopped early");
  return warnings;
}

Verdict judge(double before_us, double after_us, double noise_us, std::optional<double> limit) {
  const double allowance_us = before_us * limit.value_or(kMostNoise);
  if (limit && after_us - noise_us > before_us + allowance_us) return Verdict::failed;
  const bool may_hide_a_failure = noise_us > allowance_us && after_us + noise_us > before_us + allowance_us;
  if (limit && may_hide_a_failure) return Verdict::noisy;
  if (after_us - noise_us > before_us) return Verdict::slower;
  if (after_us + noise_us < before_us) return Verdict::faster;
  return may_hide_a_failure ? Verdict::noisy : Verdict::same;
}

/// `before` has a time; `after` may be null.
Change change_of(const ResultRow& before, const ResultRow* after, std::optional<double> limit) {
  if (after == nullptr || !after->time_us) {
    return {Verdict::lost, before, before.time_us, {}, 0, after == nullptr ? "missing" : after->reason};
  }
  const double noise_us = before.ci95_us.value_or(0) + after->ci95_us.value_or(0);
  return {judge(before.time_us.value_or(0), *after->time_us, noise_us, limit),
          *after,
          before.time_us,
          after->time_us,
          noise_us,
          before.backend == after->backend ? "" : text("{} to {}", before.backend, after->backend)};
}

}  // namespace

std::string_view name(Verdict verdict) {
  constexpr auto kNames =
      std::to_array<std::string_view>({"wrong", "lost", "failed", "noisy", "slower", "faster", "new", "same"});
  return kNames.at(static_cast<std::size_t>(verdict));
}

std::optional<double> Change::growth() const {
  return before_us && after_us ? std::optional(*after_us / *before_us - 1) : std::nullopt;
}

std::int64_t Comparison::count(Verdict verdict) const { return std::ranges::count(changes, verdict, &Change::verdict); }

bool Comparison::passes() const {
  const std::int64_t gated = count(Verdict::lost) + count(Verdict::failed) + count(Verdict::noisy);
  return count(Verdict::wrong) == 0 && (!limit || gated == 0);
}

std::string Comparison::summary() const {
  using enum Verdict;
  std::string words = text("{} slower, {} faster, {} within noise, {} too noisy to judge, {} lost, {} new, {} wrong.",
                           count(failed) + count(slower), count(faster), count(same), count(noisy), count(lost),
                           count(added), count(wrong));
  double log_sum = 0;
  int compared = 0;
  for (const Change& change : changes) {
    log_sum += std::log1p(change.growth().value_or(0));
    compared += change.growth() ? 1 : 0;
  }
  if (compared > 0) words += text(" Time changed by {:+.1f}% (geometric mean).", 100 * std::expm1(log_sum / compared));
  return words;
}

Comparison compare(const Report& before, const Report& after, std::optional<double> limit) {
  const auto old_cases = cases_of(before);
  const auto new_cases = cases_of(after);
  require(std::ranges::any_of(new_cases, [&](const auto& one) { return old_cases.contains(one.first); }),
          "the runs have no case in common; run the same selection");
  Comparison comparison{limit, {}, warnings_of(before, after)};
  std::vector<Change>& changes = comparison.changes;
  for (const ResultRow& row : after.results) {
    if (row.status != Status::wrong) continue;
    changes.push_back({Verdict::wrong, row, {}, {}, 0, text("{} [{}]: {}", row.backend, row.config, row.reason)});
  }
  for (const auto& [key, rows] : old_cases) {
    const ResultRow* now = new_cases.contains(key) ? &main_row(new_cases.at(key)) : nullptr;
    const bool is_listed = now != nullptr && now->status == Status::wrong;
    if (main_row(rows).time_us && !is_listed) changes.push_back(change_of(main_row(rows), now, limit));
  }
  require(!changes.empty(), "the first run has no timed case to compare with");
  for (const auto& [key, rows] : new_cases) {
    const ResultRow& row = main_row(rows);
    const bool had_time = old_cases.contains(key) && main_row(old_cases.at(key)).time_us;
    if (row.time_us && !had_time) changes.push_back({Verdict::added, row, {}, row.time_us, 0, {}});
  }
  std::ranges::stable_sort(changes, {}, [](const Change& change) {
    return std::pair(change.verdict, -std::abs(change.growth().value_or(0)));
  });
  return comparison;
}

}  // namespace matmill::report
