#include "measure/verify/concurrency.hpp"

#include "core/text.hpp"
#include "matmill/matmill.hpp"

namespace matmill::measure {

Case rival_case(Case spec) {
  spec.m *= 2;
  spec.n *= 2;
  ++spec.seed;
  return spec;
}

Verdict examine_concurrently(const Case& spec, const Stream& stream, Workload& workload, const Contender& contender) {
  constexpr int kRounds = 4;
  const Device device = stream.device();
  const Case larger = rival_case(spec);
  Memory memory(device);
  const std::unique_ptr<Workload> other = make_workload(larger, memory);
  const Lineup lineup = other->lineup(contender.backend, Breadth::default_only);
  if (lineup.contenders.empty()) return {};
  const Contender& rival = lineup.contenders.front();
  other->prepare();
  synchronize(device);

  Workspace workspace(device);
  const Context context = workspace.context(contender.workspace_bytes, stream.handle());
  const auto replay = stream.capture([&] { contender.call(0, context); });
  rival.call(0, workspace.context(rival.workspace_bytes + 2 * context.workspace_bytes, stream.handle()));
  synchronize(device);
  Verdict verdict = other->verify();

  const Stream second_stream(device);
  const Buffer second_workspace(device, rival.workspace_bytes);
  for (int round = 0; round < kRounds; ++round) {
    rival.call(0, context_of(second_stream, second_workspace));
    replay();
  }
  synchronize(device);
  for (const Verdict& next : {other->verify(), workload.verify()}) {
    if (verdict.ok()) verdict = next;
  }
  if (!verdict.ok()) verdict.fault = "beside a problem of twice the m and n: " + verdict.fault;
  return verdict;
}

// Too few tiles to fill an H100, so that the two streams share it unevenly.
Case busy_case(Device device) {
  return device.is_cpu() ? dense_case(Format::bf16, 2, 16, 16) : dense_case(Format::bf16, 384, 4096, 4096);
}

Verdict examine_replays(const Stream& stream, Workload& workload, const Buffer& workspace,
                        const std::function<void()>& replay, int count, uint64_t checksum) {
  constexpr int kBusyCalls = 4;  // together far longer than the host takes to launch the replay
  const Device device = stream.device();
  const Case spec = busy_case(device);
  Memory memory(device);
  ProductWorkload busy(spec, memory);
  busy.prepare();
  const Stream second_stream(device);
  const Buffer second_workspace(device, workspace_bytes(busy.problem()));
  const auto keep_busy = second_stream.capture([&] {
    for (int call = 0; call < kBusyCalls; ++call) matmul(busy.problem(), context_of(second_stream, second_workspace));
  });
  const auto both = [&] {
    keep_busy();
    replay();
  };
  for (int round = 1; round <= count; ++round) {
    Verdict verdict = run_and_verify(stream, workload, workspace, both, static_cast<uint8_t>(round));
    if (verdict.ok() && verdict.checksum != checksum) verdict.fault = "the bits differ from the first run's";
    if (verdict.ok()) continue;
    verdict.fault = text("in replay {} of {} beside a busy stream: {}", round, count, verdict.fault);
    return verdict;
  }
  Verdict verdict = busy.verify();
  if (!verdict.ok()) verdict.fault = "in the busy stream beside its replays: " + verdict.fault;
  return verdict;
}

}  // namespace matmill::measure
