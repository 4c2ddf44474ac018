// What a tuning entry is about: a problem without its pointers, and the machine and code that it was measured with.
#pragma once

#include <compare>
#include <cstdint>
#include <string>

#include "matmill/training.hpp"

namespace matmill::tuning {

struct Signature {
  std::string words;   ///< all but m: "bf16 n=1000 k=2048 x=bf16 w=bf16 w.transposed out=bf16"
  std::int64_t m = 0;  ///< rows of x, or its columns where groups divide k

  /// With m raised to the end of its bucket: 1, 2, 4, 8, 16, 24, 32, and from there four steps to each doubling.
  [[nodiscard]] Signature bucket() const;

  friend auto operator<=>(const Signature&, const Signature&) = default;
};

/// The name of a field, in the letters that signatures have.
std::string as_word(std::string_view field);

/// `problem` is valid.
Signature signature_of(const Problem& problem);
Signature signature_of(const MoeProblem& problem);
Signature signature_of(const MoePassProblem& problem);

struct Origin {
  std::string card;
  std::string library;
  std::string kernels;   ///< a hash of all device code
  std::string cublaslt;  ///< its version, if the entry is one of its algorithms

  friend bool operator==(const Origin&, const Origin&) = default;
};

/// Of an entry for `backend` that is made here and now. Loads cuBLASLt only for its own entries.
Origin origin_of(Device device, Backend backend);

}  // namespace matmill::tuning
