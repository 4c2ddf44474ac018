// What the three fake libraries share: one lock, the planted failure, and the rules of memory and streams.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <functional>

#include "driver/fake/cuda.hpp"

namespace matmill::fake {

/// Runs the body of an exported `function` under the lock, unless the planted failure strikes. A broken rule is noted
/// and gives the status `refusal`.
int serve(const char* function, int refusal, const std::function<void()>& body);
CUresult serve_driver(const char* function, const std::function<void()>& body);

void demand(bool holds, const char* rule);
/// Ends the call with a status that is not the caller's fault.
[[noreturn]] void decline(int status);

int current_device();
/// For one block, once its kernel has opted in.
inline int most_shared_bytes() {
  const int card = machine().compute_capability;
  return (card == 80 ? 163 : card / 10 == 9 || card / 10 == 10 ? 227 : 99) << 10;
}

/// The bytes lie in one allocation of the current context's card.
void demand_memory(const void* start, std::uint64_t bytes, const char* rule);
/// For a call that a capture forbids, unless the thread has relaxed its mode.
void demand_safety_from_capture();
/// Adds work to a stream of the current context, or to its graph while it is being captured.
void enqueue(CUstream stream, const std::string& kernel, bool overlaps_previous = false);

inline bool is_multiple(const void* address, std::uintptr_t unit) {
  return reinterpret_cast<std::uintptr_t>(address) % unit == 0;
}

}  // namespace matmill::fake
