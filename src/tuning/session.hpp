// The process's tuning file and recording, as the API's calls meet them.
#pragma once

#include <atomic>
#include <memory>

#include "dispatch/dispatch.hpp"

namespace matmill::tuning {

/// False once the first call has found that neither is in use. Calls then pay for this one load and nothing else.
inline std::atomic<bool> may_be_in_use = true;

/// For a program that must run the default choices, whatever the variables say. Call it before any product.
inline void ignore_environment() { may_be_in_use = false; }

enum class Purpose { question, call };

/// Like matmill::choose(), but follows the tuning file, and records a call.
std::shared_ptr<const Choice<Problem>> choose(const Problem& problem, Purpose purpose);
std::shared_ptr<const Choice<MoeProblem>> choose(const MoeProblem& problem, Purpose purpose);
std::shared_ptr<const Choice<MoePassProblem>> choose(const MoePassProblem& problem, Purpose purpose);

}  // namespace matmill::tuning
