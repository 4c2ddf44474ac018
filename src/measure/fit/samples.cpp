#include "measure/fit/samples.hpp"

#include <algorithm>
#include <array>
#include <limits>
#include <map>

#include "measure/verify/product_workload.hpp"

namespace matmill::measure {
namespace {

/// A row does not record its layouts. These suites have only the canonical one.
constexpr auto kPlainSuites = std::to_array<std::string_view>({"broad", "decode", "prefill", "sweep", "fp4", "shape"});
constexpr std::size_t kWeightsPerLeftOut = 4;

struct Timings {
  std::map<std::string, double> ours;
  std::optional<double> cublaslt_us;
  double best_us = std::numeric_limits<double>::infinity();

  void add(const report::ResultRow& row) {
    if (row.status != report::Status::ok || !(row.time_us > 0)) return;
    const double us = row.time_us.value_or(0);
    best_us = std::min(best_us, us);
    const bool is_first_algorithm =
        row.backend == name(Backend::cublaslt) && row.config.find(" #0 ") != std::string::npos;
    if (row.baseline || is_first_algorithm) cublaslt_us = us;
    if (row.backend == name(Backend::hopper)) ours[row.config] = us;
  }
};

std::optional<hopper::Sizes> sizes_if_served(const Case& spec, const GpuInfo& gpu) {
  Memory memory(Device::cpu(), Memory::Kind::pretend);
  const ProductWorkload workload(spec, memory);
  if (!hopper::refusal(workload.problem()).empty()) return std::nullopt;
  return hopper::sizes_of(workload.problem(), gpu);
}

std::optional<Sample> sample_of(Format format, const hopper::Sizes& sizes, const Timings& timings) {
  if (!timings.cublaslt_us) return std::nullopt;
  Sample sample{format, sizes, {}, *timings.cublaslt_us, timings.best_us};
  for (const hopper::DenseConfig& config : hopper::dense_shortlist(sizes)) {
    const auto timed = timings.ours.find(name_of(config));
    if (timed == timings.ours.end()) return std::nullopt;
    sample.shortlist.push_back({config, timed->second});
  }
  return sample;
}

}  // namespace

Samples samples_of(std::span<const report::ResultRow> rows, const GpuInfo& gpu) {
  using Weight = std::pair<int64_t, int64_t>;
  std::map<Weight, std::size_t> weight_numbers;
  std::map<std::tuple<Format, Weight, int64_t>, Timings> cases;
  for (const report::ResultRow& row : rows) {
    const auto format = std::ranges::find(all_formats(), row.format, [](Format known) { return name(known); });
    if (format == all_formats().end() || std::ranges::count(kPlainSuites, row.suite) == 0 || row.mode != "default" ||
        std::min({row.m, row.n, row.k}) < 1 || std::max({row.m, row.n, row.k}) > 1 << 24) {
      continue;
    }
    weight_numbers.try_emplace({row.n, row.k}, weight_numbers.size());
    cases[{*format, {row.n, row.k}, row.m}].add(row);
  }

  Samples samples;
  for (const auto& [key, timings] : cases) {
    const auto& [format, weight, m] = key;
    const auto sizes = sizes_if_served(dense_case(format, m, weight.first, weight.second), gpu);
    if (!sizes) continue;
    const bool is_left_out = weight_numbers.at(weight) % kWeightsPerLeftOut == kWeightsPerLeftOut - 1;
    if (std::optional<Sample> sample = sample_of(format, *sizes, timings)) {
      (is_left_out ? samples.left_out : samples.fitted).push_back(std::move(*sample));
    } else {
      ++samples.incomplete;
    }
  }
  return samples;
}

}  // namespace matmill::measure
