#include "tuning/recorder.hpp"

#include <pthread.h>

#include <algorithm>
#include <filesystem>
#include <mutex>
#include <thread>
#include <utility>

#include "core/warning.hpp"
#include "tuning/file.hpp"

namespace matmill::tuning {
namespace {

using Clock = std::chrono::steady_clock;

constexpr Clock::duration kLeastDelay = std::chrono::seconds(1);
/// Calls wait while a file is merged, so a large one is merged less often.
constexpr int kDelayPerSavingTime = 20;

/// Guards every recorder. fork() waits for it, or a child could inherit it locked by a thread that it lacks.
std::mutex& recording_mutex() {
  static std::mutex& mutex = *[] {
    const auto unlock = [] { recording_mutex().unlock(); };
    pthread_atfork([] { recording_mutex().lock(); }, unlock, unlock);
    return new std::mutex;
  }();
  return mutex;
}

}  // namespace

Recorder::Recorder(const std::string& path) {
  merge_into(path, {});
  path_ = std::filesystem::absolute(path);  // the program may change its folder while it records
}

void Recorder::forget_parents_calls() {
  if (const pid_t process = getpid(); std::exchange(process_, process) == process) return;
  unsaved_calls_.clear();
  will_save_ = false;
}

template <class Work>
void Recorder::try_writing(const Work& work) {
  if (std::exchange(has_failed_, true)) return;
  warning_of_errors([&] {
    work();
    has_failed_ = false;
  });
}

void Recorder::count(const Signature& problem) {
  const std::lock_guard lock(recording_mutex());
  forget_parents_calls();
  const auto place = unsaved_calls_.try_emplace(problem, 0);
  std::int64_t& calls = place.first->second;
  ++calls;
  if (place.second || is_finished_) {
    try_writing([&] {
      append_to(path_, {problem, calls});
      calls = 0;
    });
  } else if (!std::exchange(will_save_, true)) {
    save_later();
  }
}

void Recorder::save_later() {
  std::thread([self = shared_from_this(), delay = std::max(kLeastDelay, kDelayPerSavingTime * last_saving_time_)] {
    std::this_thread::sleep_for(delay);
    const std::lock_guard lock(recording_mutex());
    if (!self->is_finished_) self->try_writing([&] { self->save(); });
    self->will_save_ = false;
  }).detach();
}

void Recorder::save() {
  const Clock::time_point start = Clock::now();
  std::vector<Recorded> problems;
  problems.reserve(unsaved_calls_.size());
  for (const auto& [problem, calls] : unsaved_calls_) problems.push_back({problem, calls});
  merge_into(path_, {}, problems);
  for (auto& [problem, calls] : unsaved_calls_) calls = 0;
  last_saving_time_ = Clock::now() - start;
}

void Recorder::finish() {
  const std::lock_guard lock(recording_mutex());
  forget_parents_calls();
  is_finished_ = true;
  save();
}

}  // namespace matmill::tuning
