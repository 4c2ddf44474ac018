// The rule that picks a back end, apart from the machine, so that it can be tested anywhere.
#pragma once

#include <optional>
#include <span>
#include <string>

#include "core/problem.hpp"
#include "core/text.hpp"
#include "dispatch/dispatch.hpp"
#include "dispatch/registry.hpp"
#include "matmill/describe.hpp"

namespace matmill {

/// Takes the default of the first of `entries` that offers one. If that expects to lose, it gives way to the first
/// later one that offers one, does not expect to lose, and is no last resort. No further back end is asked, so its
/// libraries stay unloaded.
template <class P>
Choice<P> prefer(std::span<const Registration> entries, const P& problem, const GpuInfo& gpu) {
  std::string notes;
  std::optional<Choice<P>> reserve;
  for (const Registration& entry : entries) {
    if (problem.device.is_cpu() ? !entry.runs_on_cpu : !entry.runs_on(gpu.compute_capability)) continue;
    const auto expects_to_lose = entry.service(problem).expects_to_lose;
    const auto loses = [&] {
      return expects_to_lose != nullptr && !is_empty(problem.out) && expects_to_lose(problem, gpu);
    };
    if (reserve && (entry.is_last_resort || loses())) continue;
    const BasicOffer<P> offered = default_offer(entry, problem);
    const std::string_view title = name(entry.backend);
    if (offered.candidates.empty()) {
      notes += text("; {} refused: {}", title, offered.refusal);
      continue;
    }
    if (reserve) {
      return {offered.candidates.front(), text("{} is expected to be faster than {}{}", title, reserve->reason, notes)};
    }
    reserve = Choice<P>{offered.candidates.front(), std::string(title)};
    if (!loses()) break;
  }
  if (!reserve) fail(ErrorCode::unsupported, "no back end serves this problem{}", notes);
  return {reserve->candidate, text("{} is the fastest back end that serves it{}", reserve->reason, notes)};
}

}  // namespace matmill
