#include "cli/interrupt.hpp"

#include <gtest/gtest.h>

#include <thread>

namespace matmill::cli {
namespace {

[[noreturn]] void interrupt_twice(std::chrono::milliseconds pause) {
  const InterruptWatch watch;
  std::raise(SIGINT);
  std::this_thread::sleep_for(pause);
  std::raise(SIGINT);
  _exit(watch.seen() ? 0 : 1);
}

TEST(InterruptWatch, ACtrlCThatArrivesTwiceIsOneRequest) {
  EXPECT_EXIT(interrupt_twice({}), testing::ExitedWithCode(0), "");
}

TEST(InterruptWatch, ALaterCtrlCEndsTheProcess) {
  EXPECT_EXIT(interrupt_twice(std::chrono::milliseconds(400)), testing::KilledBySignal(SIGINT), "");
}

}  // namespace
}  // namespace matmill::cli
