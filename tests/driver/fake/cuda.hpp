// A stand-in for the CUDA driver, NVRTC and cuBLASLt, with two cards. It holds each call to NVIDIA's documented rules
// and runs nothing: device addresses cannot be dereferenced, and a copy to the host gives zeros.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

namespace matmill::fake {

/// All but the memory are read once, when matmill first loads the libraries.
struct Machine {
  int driver_version = 13000;
  std::size_t cublaslt_version = 130100;
  int compute_capability = 90;
  int sm_count = 132;
  int l2_mib = 50;
  std::size_t memory_bytes = std::size_t{80} << 30;  ///< of each card
};

Machine& machine();

struct Failure {
  std::string function;  ///< without a suffix such as _v2; "" for none
  int status = 0;
  int calls_before = 0;  ///< that still succeed; negative once it has struck
  bool lasting = false;
};

Failure& planted_failure();

struct Launch {
  std::string kernel;  ///< its symbol, or "cublasLtMatmul" or "cuMemsetD8Async"
  int device = 0;
  const void* stream = nullptr;
  bool overlaps_previous = false;
};

/// Each returns what has happened since its last call.
std::vector<std::string> take_broken_rules();
std::vector<Launch> take_launches();
std::vector<std::string> take_compiled_sources();  ///< each after a line with its target

/// Allocations, streams, events and graphs that have not been given back.
std::size_t live_objects();

}  // namespace matmill::fake
