#include "tuning/session.hpp"

#include <cstdlib>
#include <mutex>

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
  bool has_entry = false;
};

/// A table, and what has been worked out with it.
struct Choices {
  std::unique_ptr<const Table> table;  ///< may be null
  BoundedCache<Known<Problem>> products{kChoicesPerGeneration};
  BoundedCache<Known<MoeProblem>> layers{kChoicesPerGeneration};
  BoundedCache<Known<MoePassProblem>> passes{kChoicesPerGeneration};
  std::atomic<int64_t> calls = 0;
  std::atomic<int64_t> hits = 0;

  auto& cache_for(const Problem& /*problem*/) { return products; }
  auto& cache_for(const MoeProblem& /*problem*/) { return layers; }
  auto& cache_for(const MoePassProblem& /*problem*/) { return passes; }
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
    if ((!choices->table && !recorder) || is_empty(problem.out) || token_count(problem) == 0)
      return matmill::choose(problem);
    const auto known = choices->cache_for(problem).get(ProblemKey(problem).bytes(), [&] {
      Choice<P> choice = *matmill::choose(problem);
      const auto offer_all = [&](Backend backend) { return offer(backend, problem, Breadth::all); };
      if (choices->table) choice = consult(*choices->table, problem, choice, offer_all);
      const Signature signature = signature_of(problem);
      const bool has_entry = choices->table && choices->table->find(problem.device, signature).entry != nullptr;
      return std::make_shared<const Known<P>>(Known<P>{choice, signature, has_entry});
    });
    if (recorder && purpose == Purpose::call) recorder->count(known->signature);
    if (choices->table && purpose == Purpose::call) {
      ++choices->calls;
      choices->hits += known->has_entry ? 1 : 0;
    }
    return {known, &known->choice};
  }

  TuningHits hits() {
    const std::lock_guard lock(mutex_);
    return {choices_->calls, choices_->hits};
  }

 private:
  Session() {
    warning_of_errors([&] { use(environment("MATMILL_TUNING")); });
    warning_of_errors([&] { record(environment("MATMILL_RECORD")); });
    started_ = true;
    publish();
    std::atexit([] { instance().end(); });
  }

  void end() {
    warning_of_errors([&] { record(""); });
    const std::lock_guard lock(mutex_);
    if (choices_->calls == 0 || choices_->hits > 0) return;
    choices_->table->warn_once(
        text("it served none of this program's {} calls; record them with MATMILL_RECORD, and tune that",
             choices_->calls.load()));
  }

  /// Until both variables have been read, other threads must come here and wait.
  void publish() const { may_be_in_use = !started_ || choices_->table || recorder_; }

  std::mutex mutex_;
  std::shared_ptr<Choices> choices_ = std::make_shared<Choices>();
  std::shared_ptr<Recorder> recorder_;
  bool started_ = false;
};

}  // namespace

std::shared_ptr<const Choice<Problem>> choose(const Problem& problem, Purpose purpose) {
  return Session::instance().choose(problem, purpose);
}

std::shared_ptr<const Choice<MoeProblem>> choose(const MoeProblem& problem, Purpose purpose) {
  return Session::instance().choose(problem, purpose);
}

std::shared_ptr<const Choice<MoePassProblem>> choose(const MoePassProblem& problem, Purpose purpose) {
  return Session::instance().choose(problem, purpose);
}

}  // namespace matmill::tuning

void matmill::use_tuning(const std::string& path) { tuning::Session::instance().use(path); }
matmill::TuningHits matmill::tuning_hits() { return tuning::Session::instance().hits(); }
void matmill::record_problems(const std::string& path) { tuning::Session::instance().record(path); }
