// Writes that stop part of the way.
#pragma once

#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

namespace matmill {

/// While it lives, no file of this process can grow past `bytes`.
class FullDisk {
 public:
  explicit FullDisk(rlim_t bytes, void (*on_overflow)(int) = SIG_IGN) : handler_(std::signal(SIGXFSZ, on_overflow)) {
    getrlimit(RLIMIT_FSIZE, &previous_);
    const rlimit limit = {bytes, previous_.rlim_max};
    setrlimit(RLIMIT_FSIZE, &limit);
  }
  FullDisk(const FullDisk&) = delete;
  FullDisk& operator=(const FullDisk&) = delete;
  ~FullDisk() {
    setrlimit(RLIMIT_FSIZE, &previous_);
    std::signal(SIGXFSZ, handler_);
  }

 private:
  void (*handler_)(int);
  rlimit previous_ = {};
};

template <class Work>
auto with_room_for(rlim_t bytes, const Work& work) {
  const FullDisk disk(bytes);
  return work();
}

/// Does the work in a child process, which is killed when a file passes `bytes`. False if none did.
template <class Work>
bool is_killed_writing(rlim_t bytes, const Work& work) {
  const pid_t child = fork();
  if (child == 0) {
    prctl(PR_SET_DUMPABLE, 0);
    const FullDisk disk(bytes, SIG_DFL);  // TSan runs no handler in the child of a process with threads
    [&]() noexcept { work(); }();
    _exit(0);
  }
  int status = 0;
  waitpid(child, &status, 0);
  return WIFSIGNALED(status) && WTERMSIG(status) == SIGXFSZ;
}

}  // namespace matmill
