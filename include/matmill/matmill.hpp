// The C++ API. Calls are thread-safe, asynchronous on the context's stream, and can be captured in a CUDA graph.
// They report failure by throwing matmill::Error.
#pragma once

#include <cstddef>
#include <memory>
#include <string>

#include "matmill/describe.hpp"
#include "matmill/error.hpp"
#include "matmill/problem.hpp"

namespace matmill {

/// The workspace that the call needs. Pointers count only by their alignment, so operands may still be null.
MATMILL_API std::size_t workspace_bytes(const Problem& problem);
MATMILL_API std::size_t workspace_bytes(const MoeProblem& problem);

MATMILL_API void matmul(const Problem& problem, const Context& context = {});
MATMILL_API void moe(const MoeProblem& problem, const Context& context = {});

/// Loads, and compiles if need be, the kernels that the call would run with any number of rows up to x's.
MATMILL_API void warm(const Problem& problem);
MATMILL_API void warm(const MoeProblem& problem);

/// What a call runs, and why.
struct Explanation {
  Backend backend = Backend::automatic;
  std::string config;
  std::string reason;
};

MATMILL_API Explanation explain(const Problem& problem);
MATMILL_API Explanation explain(const MoeProblem& problem);

/// Owns device memory for Context::workspace. Use one per stream.
class MATMILL_API Workspace {
 public:
  explicit Workspace(Device device);
  Workspace(Workspace&&) noexcept;
  Workspace& operator=(Workspace&&) noexcept;
  ~Workspace();

  /// A context with at least `bytes`. Outgrown memory is kept until destruction, so captured graphs stay valid.
  Context context(std::size_t bytes, void* stream = nullptr);

 private:
  struct Blocks;
  std::unique_ptr<Blocks> blocks_;
};

}  // namespace matmill
