#include "support/simt_emulator.hpp"

#include <ucontext.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <deque>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "kernels/mma/shared.cuh"

namespace matmill {
namespace {

using kernels::kWarpSize;
using Posted = kernels::Words<8>;
using Lanes = std::array<Posted, kWarpSize>;

constexpr std::size_t kStackBytes = std::size_t{128} * 1024;

enum class State { runnable, at_warp_barrier, at_block_barrier, ended };

struct PendingCopy {
  int group;
  std::uint8_t* to;
  int size;
  std::array<std::uint8_t, 16> bytes;
};

struct Fiber {
  ucontext_t context;
  State state = State::ended;
  Posted posted{};  ///< what it brings to a warp barrier
  std::deque<PendingCopy> copies;
  int copy_groups = 0;
};

/// Each warp runs as far as it can before the next starts, so that a missing block barrier shows.
class Grid {
 public:
  Grid(std::int64_t blocks, int threads, const std::function<void()>& body, std::size_t shared_bytes)
      : blocks_(blocks),
        body_(body),
        shared_(shared_bytes),
        fibers_(threads),
        stacks_(new char[threads * kStackBytes]) {
    current = this;
    for (Fiber& fiber : fibers_) getcontext(&fiber.context);
  }

  void run_block(std::int64_t block, int row) {
    row_ = row;
    block_ = block;
    waited_ = false;
    std::ranges::fill(shared_, 0xFF);
    for (std::size_t i = 0; i < fibers_.size(); ++i) start(fibers_[i], stacks_.get() + i * kStackBytes);
    do {
      for (int first = 0; first < static_cast<int>(fibers_.size()); first += kWarpSize) run_warp(first);
    } while (open_block_barrier());
    if (!waited_) throw_fault("no thread waited for the previous kernel");
  }

  void pause(State state) {
    fibers_[thread_].state = state;
    swapcontext(&fibers_[thread_].context, &scheduler_);
  }

  /// Meets the rest of the warp and returns what each lane brought.
  const Lanes& exchange(const Posted& words) {
    fibers_[thread_].posted = words;
    pause(State::at_warp_barrier);
    return lanes_;
  }

  void fault(const char* message) {
    fault_ = message;
    pause(State::ended);
  }

  /// Spoils the destination at once and fills it as late as it may, so that a read on either side of the wait shows.
  void start_copy(std::uint32_t to, const void* from, int size, int real) {
    if (to % size != 0 || to + size > shared_.size()) fault("a copy to a misaligned or missing part of shared memory");
    Fiber& fiber = fibers_[thread_];
    PendingCopy& copy = fiber.copies.emplace_back(PendingCopy{fiber.copy_groups, shared() + to, size, {}});
    std::copy_n(static_cast<const std::uint8_t*>(from), real, copy.bytes.data());
    std::memset(copy.to, 0xFF, size);
  }

  void commit_copies() { ++fibers_[thread_].copy_groups; }

  void finish_copies(int pending_groups) {
    Fiber& fiber = fibers_[thread_];
    for (; !fiber.copies.empty() && fiber.copies.front().group < fiber.copy_groups - pending_groups;
         fiber.copies.pop_front()) {
      const PendingCopy& copy = fiber.copies.front();
      std::memcpy(copy.to, copy.bytes.data(), copy.size);
    }
  }

  void note_wait() { waited_ = true; }
  [[nodiscard]] std::uint8_t* shared() { return shared_.data(); }
  [[nodiscard]] int thread() const { return thread_; }
  [[nodiscard]] std::int64_t block() const { return block_; }
  [[nodiscard]] int row() const { return row_; }
  [[nodiscard]] std::int64_t blocks() const { return blocks_; }

  static inline thread_local Grid* current = nullptr;

 private:
  static void enter() {
    current->body_();
    if (!current->fibers_[current->thread_].copies.empty()) current->fault("a thread ended with a copy in flight");
    current->pause(State::ended);
  }

  static void start(Fiber& fiber, char* stack) {
    fiber.context.uc_stack.ss_sp = stack;
    fiber.context.uc_stack.ss_size = kStackBytes;
    fiber.context.uc_link = nullptr;
    makecontext(&fiber.context, enter, 0);
    fiber.state = State::runnable;
  }

  void run_warp(int first) {
    const int last = std::min(first + kWarpSize, static_cast<int>(fibers_.size()));
    while (true) {
      int meeting = 0;
      for (thread_ = first; thread_ < last; ++thread_) {
        if (fibers_[thread_].state == State::runnable) swapcontext(&scheduler_, &fibers_[thread_].context);
        if (fault_ != nullptr) throw_fault(fault_);
        meeting += fibers_[thread_].state == State::at_warp_barrier ? 1 : 0;
      }
      if (meeting == 0) return;
      if (meeting != last - first) throw_fault("only part of a warp reached a shuffle, vote or warp barrier");
      lanes_ = {};
      for (int i = first; i < last; ++i) {
        lanes_[i - first] = fibers_[i].posted;
        fibers_[i].state = State::runnable;
      }
    }
  }

  bool open_block_barrier() {
    const auto waiting = std::ranges::count(fibers_, State::at_block_barrier, &Fiber::state);
    if (waiting == 0) return false;
    if (waiting != std::ssize(fibers_)) throw_fault("only part of the block reached a barrier");
    for (Fiber& fiber : fibers_) fiber.state = State::runnable;
    return true;
  }

  [[noreturn]] void throw_fault(const char* message) const {
    throw std::logic_error("emulated block " + std::to_string(block_) + ": " + message);
  }

  std::int64_t blocks_;
  const std::function<void()>& body_;
  std::vector<std::uint8_t> shared_;
  std::vector<Fiber> fibers_;
  std::unique_ptr<char[]> stacks_;
  ucontext_t scheduler_{};
  Lanes lanes_{};
  std::int64_t block_ = 0;
  int row_ = 0;
  int thread_ = 0;
  bool waited_ = false;
  const char* fault_ = nullptr;
};

}  // namespace

void emulate_grid(std::int64_t blocks, int threads, const std::function<void()>& body, int rows,
                  std::size_t shared_bytes) {
  Grid grid(blocks, threads, body, shared_bytes);
  for (std::int64_t block = 0; block < blocks * rows; ++block)
    grid.run_block(block % blocks, static_cast<int>(block / blocks));
}

namespace kernels {

int thread_index() { return Grid::current->thread(); }
int64_t block_index() { return Grid::current->block(); }
int block_row() { return Grid::current->row(); }
int64_t block_count() { return Grid::current->blocks(); }
uint8_t* shared_memory() { return Grid::current->shared(); }
void sync_block() { Grid::current->pause(State::at_block_barrier); }
void sync_warp() { Grid::current->exchange({}); }
void wait_for_previous_kernel() { Grid::current->note_wait(); }

const Words<8>* words_of_warp(const Words<8>& words) { return Grid::current->exchange(words).data(); }
uint32_t shuffle_bits(uint32_t value, int lane) { return words_of_warp({{value}})[lane & (kWarpSize - 1)].word[0]; }
uint32_t shuffle_xor_bits(uint32_t value, int mask) { return shuffle_bits(value, lane_index() ^ mask); }

uint32_t warp_max(uint32_t value) {
  for (const Posted& lane : Grid::current->exchange({{value}})) value = std::max(value, lane.word[0]);
  return value;
}

uint32_t ballot(bool vote) {
  uint32_t votes = 0;
  for (const Posted& lane : Grid::current->exchange({{vote ? 1U << lane_index() : 0U}})) votes |= lane.word[0];
  return votes;
}

void start_emulated_copy(uint32_t to, const void* from, int size, int real) {
  expect_aligned(from, size);
  Grid::current->start_copy(to, from, size, real);
}

const Words<8>* emulated_matrix_rows(uint32_t row) {
  const Words<4> own = in_shared<Words<4>>(row);
  const uint32_t banks = 1U << row % kLineBytes / kChunkBytes;
  const Words<8>* const rows = words_of_warp({{own.word[0], own.word[1], own.word[2], own.word[3], banks}});
  for (int other = lane_index() / 8 * 8; other < lane_index(); ++other) {
    if (rows[other].word[4] == banks) Grid::current->fault("two rows of a matrix lie in the same banks");
  }
  return rows;
}

void commit_copies() { Grid::current->commit_copies(); }
void finish_emulated_copies(int pending_groups) { Grid::current->finish_copies(pending_groups); }

int32_t atomic_add(int32_t* target, int32_t value) {
  const int32_t old = *target;
  *target += value;
  return old;
}

uint32_t atomic_max(uint32_t* target, uint32_t value) {
  const uint32_t old = *target;
  *target = std::max(old, value);
  return old;
}

void expect_aligned(const void* address, int bytes) {
  if (reinterpret_cast<std::uintptr_t>(address) % bytes != 0) Grid::current->fault("a misaligned vector access");
}

}  // namespace kernels
}  // namespace matmill
