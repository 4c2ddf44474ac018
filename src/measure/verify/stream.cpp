#include "measure/verify/stream.hpp"

#include <chrono>

#include "runtime/driver.hpp"

namespace matmill::measure {
namespace {

std::shared_ptr<void> make_event() {
  CUevent event = nullptr;
  check(driver().cuEventCreate(&event, CU_EVENT_DEFAULT), "cuEventCreate");
  return {event, driver().cuEventDestroy};
}

}  // namespace

Stream::Stream(Device device) : device_(device) {
  if (device.is_cpu()) return;
  CUstream stream = nullptr;
  check(driver().cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING), "cuStreamCreate");
  stream_.reset(stream, driver().cuStreamDestroy);
  start_ = make_event();
  end_ = make_event();
}

std::function<void()> Stream::capture(const std::function<void()>& enqueue) const {
  if (device_.is_cpu()) return enqueue;
  auto* const stream = static_cast<CUstream>(handle());
  CUgraph graph = nullptr;
  check(driver().cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL), "cuStreamBeginCapture");
  try {
    enqueue();
  } catch (...) {
    if (driver().cuStreamEndCapture(stream, &graph) == CUDA_SUCCESS) driver().cuGraphDestroy(graph);
    throw;
  }
  check(driver().cuStreamEndCapture(stream, &graph), "capturing a graph");
  CUgraphExec instance = nullptr;
  const CUresult result = driver().cuGraphInstantiateWithFlags(&instance, graph, 0);
  driver().cuGraphDestroy(graph);
  check(result, "cuGraphInstantiate");
  return [stream, owned = std::shared_ptr<CUgraphExec_st>(instance, driver().cuGraphExecDestroy)] {
    check(driver().cuGraphLaunch(owned.get(), stream), "cuGraphLaunch");
  };
}

double Stream::time_us(const std::function<void()>& enqueue) const {
  if (device_.is_cpu()) {
    const auto start = std::chrono::steady_clock::now();
    enqueue();
    return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count();
  }
  auto* const stream = static_cast<CUstream>(handle());
  auto* const start = static_cast<CUevent>(start_.get());
  auto* const end = static_cast<CUevent>(end_.get());
  check(driver().cuEventRecord(start, stream), "cuEventRecord");
  enqueue();
  check(driver().cuEventRecord(end, stream), "cuEventRecord");
  check(driver().cuEventSynchronize(end), "work on the GPU");
  float milliseconds = 0;
  check(driver().cuEventElapsedTime(&milliseconds, start, end), "cuEventElapsedTime");
  return milliseconds * 1e3;
}

}  // namespace matmill::measure
