// Counts a program's calls in a file.
#pragma once

#include <sys/types.h>
#include <unistd.h>

#include <chrono>
#include <map>
#include <memory>
#include <string>

#include "tuning/signature.hpp"

namespace matmill::tuning {

/// A process may end without notice, as workers do by a signal or by _exit(). So a problem's first call is written at
/// once, and a thread saves the later ones shortly after. Thread-safe; a forked child counts only its own calls.
class Recorder : public std::enable_shared_from_this<Recorder> {
 public:
  /// Creates the file. Throws Error if it cannot be written or holds something else.
  explicit Recorder(const std::string& path);

  /// Warns once if the file cannot be written, and then keeps the counts for finish().
  void count(const Signature& problem);

  /// Saves, or throws Error. Calls that other threads still have under way then save their own counts.
  void finish();

 private:
  void forget_parents_calls();
  template <class Work>
  void try_writing(const Work& work);
  void save();
  void save_later();

  std::string path_;
  pid_t process_ = getpid();
  std::map<Signature, std::int64_t> unsaved_calls_;  ///< has every problem that was met
  std::chrono::steady_clock::duration last_saving_time_{};
  bool will_save_ = false;
  bool has_failed_ = false;
  bool is_finished_ = false;
};

}  // namespace matmill::tuning
