#include "tuning/session.hpp"

#include <cstdlib>
#include <mutex>
#include <utility>

#include "core/file.hpp"
#include "core/problem.hpp"
#include "core/warning.hpp"
#include "dispatch/bounded_cache.hpp"
#include "dispatch/problem_key.hpp"
#include "matmill/tuning.hpp"
#include "tuning/choice.hpp"
#include "tuning/recorder.hpp"

namespace matmill::tuning {
namespace {

constexpr std::size_t kChoicesPerGeneration = 8192;

template <class P>
struct Known {
  Choice<P> choice;
  Signature signature;
};

/// A table, and what has been worked out with it.
struct Choices {
  std::unique_ptr<const Table> table;  ///< may be null
  BoundedCache<Known<Problem>> products{kChoicesPerGeneration};
  BoundedCache<Known<MoeProblem>> layers{kChoicesPerGeneration};

  auto& cache_for(const Problem& /*problem*/) { return products; }
  auto& cache_for(const MoeProblem& /*problem*/) { return layers; }
};

class Session {
 public:
  /// Never destroyed, like the dispatcher's choices.
  static Session& instance() {
    static auto& session = *new Session;
    return session;
  }

  void use(const std::string& path) {
    auto choices = std::make_shared<Choices>();
    if (!path.empty()) choices->table = std::make_unique<const Table>(path, warn);
    const std::lock_guard lock(mutex_);
    choices_.swap(choices);
    publish();
  }

  void record(const std::string& path) {
    std::shared_ptr<Recorder> recorder = path.empty() ? nullptr : std::make_shared<Recorder>(path);
    {
      const std::lock_guard lock(mutex_);
      recorder_.swap(recorder);
      if (recorder_ && !std::exchange(saves_at_exit_, true)) {
        std::atexit([] { warning_of_errors([] { instance().record(""); }); });
      }
      publish();
    }
    if (recorder) recorder->finish();
  }

  template <class P>
  std::shared_ptr<const Choice<P>> choose(const P& problem, Purpose purpose) {
    std::unique_lock lock(mutex_);
    const std::shared_ptr<Choices> choices = choices_;
    const std::shared_ptr<Recorder> recorder = recorder_;
    lock.unlock();
    if ((!choices->table && !recorder) || is_empty(problem.out)) return matmill::choose(problem);
    const auto known = choices->cache_for(problem).get(ProblemKey(problem).bytes(), [&] {
      Choice<P> choice = *matmill::choose(problem);
      const auto offer_all = [&](Backend backend) { return offer(backend, problem, Breadth::all); };
      if (choices->table) choice = consult(*choices->table, problem, choice, offer_all);
      return std::make_shared<const Known<P>>(Known<P>{choice, signature_of(problem)});
    });
    if (recorder && purpose == Purpose::call) recorder->count(known->signature);
    return {known, &known->choice};
  }

 private:
  Session() {
    warning_of_errors([&] { use(environment("MATMILL_TUNING")); });
    warning_of_errors([&] { record(environment("MATMILL_RECORD")); });
    started_ = true;
    publish();
  }

  /// Until both variables have been read, other threads must come here and wait.
  void publish() const { may_be_in_use = !started_ || choices_->table || recorder_; }

  std::mutex mutex_;
  std::shared_ptr<Choices> choices_ = std::make_shared<Choices>();
  std::shared_ptr<Recorder> recorder_;
  bool started_ = false;
  bool saves_at_exit_ = false;
};

}  // namespace

std::shared_ptr<const Choice<Problem>> choose(const Problem& problem, Purpose purpose) {
  return Session::instance().choose(problem, purpose);
}

std::shared_ptr<const Choice<MoeProblem>> choose(const MoeProblem& problem, Purpose purpose) {
  return Session::instance().choose(problem, purpose);
}

}  // namespace matmill::tuning

void matmill::use_tuning(const std::string& path) { tuning::Session::instance().use(path); }
void matmill::record_problems(const std::string& path) { tuning::Session::instance().record(path); }
