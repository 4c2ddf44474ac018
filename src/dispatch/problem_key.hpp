// Everything about a problem that a choice may depend on.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include "matmill/training.hpp"

namespace matmill {

/// Every field of a problem, with pointers reduced to their alignment (up to 256 bytes; null counts as aligned) and
/// optional ones also to their presence. Fields are copied one by one, so struct padding plays no part.
class ProblemKey {
 public:
  explicit ProblemKey(const Problem& problem);
  explicit ProblemKey(const MoeProblem& problem);
  explicit ProblemKey(const MoePassProblem& problem);

  [[nodiscard]] std::string_view bytes() const {
    return {reinterpret_cast<const char*>(words_.data()), size_ * sizeof(std::int64_t)};
  }

 private:
  template <class... Fields>
  void add_words(Fields... fields);
  template <class... Fields>
  void add_bytes(Fields... fields);
  void add(const View& view);
  void add_optional(const View& view);
  void add(const Tensor& tensor);
  void add(Activation activation, const SwigluParameters& swiglu);
  void add(Device device, const Options& options);

  std::array<std::int64_t, 192> words_;  // left uninitialised past size_: keys are built on every call
  std::size_t size_ = 0;
};

}  // namespace matmill
