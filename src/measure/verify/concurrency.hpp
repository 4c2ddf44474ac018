#pragma once

#include "measure/verify/trial.hpp"

namespace matmill::measure {

/// The larger problem that examine_concurrently() runs beside a case.
Case rival_case(Case spec);

/// Captures `contender` in a graph, lets a larger problem outgrow the same Workspace, and then replays the graph while
/// the larger problem runs in a second stream. Both must stay right. `spec` is a dense case.
Verdict examine_concurrently(const Case& spec, const Stream& stream, Workload& workload, const Contender& contender);

/// The product that keeps the second stream of examine_replays() busy.
Case busy_case(Device device);

/// Runs `replay` `count` times, each while a second stream is busy and with other garbage in the workspace. Every
/// result must be right, with the `checksum` of the first run.
Verdict examine_replays(const Stream& stream, Workload& workload, const Buffer& workspace,
                        const std::function<void()>& replay, int count, uint64_t checksum);

}  // namespace matmill::measure
