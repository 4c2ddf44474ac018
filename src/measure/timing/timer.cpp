#include "measure/timing/timer.hpp"

#include <algorithm>
#include <chrono>
#include <thread>

#include "kernels/measure/idle.cuh"
#include "measure/verify/steps.hpp"
#include "runtime/gpu.hpp"

namespace matmill::measure {
namespace {

/// Long enough for the clock to settle at the power limit, and for NVML's average to cover only this work.
constexpr double kHeatingUs = 1.5e6;
/// Keeps a rotation that takes no measurable time from being repeated without end.
constexpr double kLeastRotationUs = 1;

/// A Hopper card has two lasting states, which differ by up to 0.35 µs between the kernels of a graph. A burst of
/// overlapping launches, like ours, tends to leave it in the faster one, and a burst of ordinary launches in the
/// slower. Programs make the latter all the time, so everything is timed in that state.
void settle_launch_latency(const Stream& stream) {
  constexpr int kBursts = 24;
  constexpr int kLaunches = 16;
  if (stream.device().is_cpu()) return;
  const Kernel idle = Kernel::load(stream.device(), idle_kernel());
  for (int burst = 0; burst < kBursts; ++burst) {
    for (int i = 0; i < kLaunches; ++i) {
      idle.launch({.grid = {128, 1, 1}, .threads = kernels::Idle::kThreads, .overlaps = false}, kernels::Idle::Params{},
                  burst % 2 == 0 ? nullptr : stream.handle());
    }
    synchronize(stream.device());
  }
}

/// Microseconds per rotation.
double time_window(const Stream& stream, const Rotation& rotation, int64_t repeats) {
  if (!stream.device().is_cpu()) rotation();  // keeps the queue full, so that the first timed one pays no launch gap
  const double us = stream.time_us([&] {
    for (int64_t i = 0; i < repeats; ++i) rotation();
  });
  return us / static_cast<double>(repeats);
}

/// Warms up, and returns the rotations in a window.
int64_t calibrate(const Stream& stream, const Rotation& rotation, int calls, const Method& method) {
  for (int64_t done = 0; done < method.warmup; done += calls) rotation();
  const double us = std::max(time_window(stream, rotation, 1), kLeastRotationUs);
  const auto repeats_in = [&](double span_us) { return std::max<int64_t>(1, static_cast<int64_t>(span_us / us)); };
  if (method.sustained) time_window(stream, rotation, repeats_in(kHeatingUs));
  return method.iterations ? ceil_div(*method.iterations, calls) : repeats_in(method.window_ms * 1e3);
}

struct Samples {
  std::vector<double> us;
  std::vector<double> watts;
  std::vector<double> clock_mhz;

  [[nodiscard]] Timing summary() const {
    if (watts.empty()) return {estimate(us), {}};
    return {estimate(us), PowerSample{estimate(watts).median, estimate(clock_mhz).median}};
  }
};

}  // namespace

std::vector<Timing> time_in_turns(const Stream& stream, const std::vector<Rotation>& rotations, int calls,
                                  const Method& method, const PowerMeter* meter) {
  settle_launch_latency(stream);
  std::vector<int64_t> repeats;
  repeats.reserve(rotations.size());
  for (const Rotation& rotation : rotations) repeats.push_back(calibrate(stream, rotation, calls, method));

  std::vector<Samples> samples(rotations.size());
  for (int window = 0; window < method.windows; ++window) {
    for (std::size_t i = 0; i < rotations.size(); ++i) {
      std::this_thread::sleep_for(std::chrono::duration<double, std::milli>(method.rest_ms));
      samples[i].us.push_back(time_window(stream, rotations[i], repeats[i]) / calls);
      if (const std::optional<PowerSample> power = meter == nullptr ? std::nullopt : meter->sample()) {
        samples[i].watts.push_back(power->watts);
        samples[i].clock_mhz.push_back(power->clock_mhz);
      }
    }
  }
  std::vector<Timing> timings(samples.size());
  std::ranges::transform(samples, timings.begin(), &Samples::summary);
  return timings;
}

}  // namespace matmill::measure
