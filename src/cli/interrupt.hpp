#pragma once

#include <unistd.h>

#include <array>
#include <atomic>
#include <chrono>
#include <csignal>

namespace matmill::cli {

/// Turns Ctrl-C, SIGTERM and a closed terminal or pipe into a request to stop after the current case, so that the
/// results so far are kept. A second Ctrl-C ends the process at once, and SIGTERM within ten seconds.
class InterruptWatch {
 public:
  InterruptWatch() {
    signal_ = 0;
    first_ctrl_c_ = kNever;
    for (std::size_t i = 0; i < kSignals.size(); ++i) {
      struct sigaction action {};
      action.sa_handler = note;
      action.sa_flags = SA_RESTART;
      sigaction(kSignals[i], nullptr, &previous_[i]);
      const bool is_under_nohup = kSignals[i] == SIGHUP && previous_[i].sa_handler == SIG_IGN;
      if (!is_under_nohup) sigaction(kSignals[i], &action, nullptr);
    }
  }
  InterruptWatch(const InterruptWatch&) = delete;
  InterruptWatch& operator=(const InterruptWatch&) = delete;
  ~InterruptWatch() {
    for (std::size_t i = 0; i < kSignals.size(); ++i) sigaction(kSignals[i], &previous_[i], nullptr);
  }

  [[nodiscard]] bool seen() const { return signal_ != 0; }

 private:
  using Clock = std::chrono::steady_clock;

  static constexpr std::array kSignals = {SIGINT, SIGTERM, SIGHUP, SIGPIPE};
  static constexpr unsigned kSecondsOfGrace = 10;
  /// `timeout` signals both the process and its group, and launchers pass on a Ctrl-C that the terminal sent too.
  static constexpr std::chrono::milliseconds kLongestEcho{300};
  static constexpr Clock::time_point kNever = Clock::time_point::min();

  static void note(int signal) {
    if (signal_.exchange(signal) != SIGTERM && signal == SIGTERM) alarm(kSecondsOfGrace);  // a kernel may hang
    if (signal != SIGINT) return;
    const Clock::time_point now = Clock::now();
    Clock::time_point first = kNever;
    if (first_ctrl_c_.compare_exchange_strong(first, now) || now - first <= kLongestEcho) return;
    std::signal(SIGINT, SIG_DFL);
    std::raise(SIGINT);
  }

  static inline std::atomic<int> signal_ = 0;
  static inline std::atomic<Clock::time_point> first_ctrl_c_ = kNever;
  std::array<struct sigaction, kSignals.size()> previous_{};
};

}  // namespace matmill::cli
