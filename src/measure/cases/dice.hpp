#pragma once

#include <initializer_list>
#include <iterator>
#include <utility>
#include <vector>

#include "kernels/measure/random.cuh"

namespace matmill::measure {

/// Random choices that, unlike those of <random>'s distributions, are the same with every standard library.
class Dice {
 public:
  explicit Dice(uint64_t seed) : seed_(kernels::random_bits(seed, 0)) {}

  /// Both ends are included.
  int64_t between(int64_t least, int64_t most) {
    return least +
           static_cast<int64_t>(kernels::random_bits(seed_, rolls_++) % static_cast<uint64_t>(most - least + 1));
  }

  bool one_in(int64_t count) { return between(1, count) == 1; }

  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[between(0, std::ssize(choices) - 1)];
  }

  /// Makes the first `count` items a random sample of all.
  void shuffle(std::vector<int32_t>& items, int64_t count) {
    for (int64_t i = 0; i < count; ++i) std::swap(items[i], items[between(i, std::ssize(items) - 1)]);
  }

 private:
  uint64_t seed_;
  uint64_t rolls_ = 0;
};

}  // namespace matmill::measure
