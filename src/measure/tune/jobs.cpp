#include "measure/tune/jobs.hpp"

#include <algorithm>
#include <map>

#include "core/file.hpp"
#include "core/parse.hpp"
#include "measure/cases/cost.hpp"
#include "measure/cases/routing.hpp"
#include "measure/tune/tuner.hpp"

namespace matmill::measure {
namespace {

/// A grouped product with the work of a layer whose picks fall evenly, since a layer may not be routed yet.
Case product_like(const Case& layer) {
  const int64_t global_experts = std::max<int64_t>(std::ssize(layer.routing.expert_map), layer.experts);
  const auto picks = static_cast<int32_t>(layer.m * layer.routing.top_k * layer.experts / global_experts);
  const auto rows = rows_filling(picks, Grouping::offsets, std::vector<int32_t>(layer.experts, 1));
  return grouped_case(layer.format, Grouping::offsets, rows, layer.n / 2 * 3, layer.k);
}

/// Only the order matters, so an H100's round figures serve for every card.
double expected_us(const Case& spec) {
  if (spec.task == Task::layer) return expected_us(product_like(spec));
  constexpr double kLaunchUs = 2;
  constexpr double kBytesPerUs = 3e6;
  const double flops_per_us = spec.format == Format::fp32 ? 5e7 : multiplies_in_fp8(spec.format) ? 12e8 : 6e8;
  return kLaunchUs + std::max(flops(spec) / flops_per_us, traffic_bytes(spec) / kBytesPerUs);
}

int variable(const char* name, int least, int most) { return parse_size(name, environment(name), least, most); }

}  // namespace

std::vector<Job> plan_jobs(const std::vector<Case>& problems) {
  std::vector<Job> singles;
  for (const Case& spec : problems) {
    singles.push_back({spec, signature_of(spec), static_cast<double>(spec.calls) * expected_us(spec)});
  }
  std::ranges::stable_sort(singles, std::greater{}, &Job::worth);
  std::vector<Job> jobs;
  std::map<tuning::Signature, std::size_t> places;
  for (Job& job : singles) {
    const auto [place, is_new] = places.emplace(job.signature.bucket(), jobs.size());
    if (is_new) {
      jobs.push_back(std::move(job));
    } else {
      jobs[place->second].worth += job.worth;
    }
  }
  std::ranges::stable_sort(jobs, std::greater{}, &Job::worth);
  return jobs;
}

Rank Rank::from_environment() {
  struct Names {
    const char *index, *count, *local;
  };
  // SLURM_NTASKS would not do: it is also set for the one process of a batch script.
  for (const Names names :
       {Names{"RANK", "WORLD_SIZE", "LOCAL_RANK"}, Names{"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"}}) {
    if (environment(names.index).empty() || environment(names.count).empty()) continue;
    const int count = variable(names.count, 1, 1 << 20);
    return {variable(names.index, 0, count - 1), count,
            environment(names.local).empty() ? 0 : variable(names.local, 0, count - 1)};
  }
  return {};
}

std::vector<Job> Rank::share_of(const std::vector<Job>& jobs) const {
  std::vector<Job> share;
  for (auto i = static_cast<std::size_t>(index); i < jobs.size(); i += count) share.push_back(jobs[i]);
  return share;
}

}  // namespace matmill::measure
