// The only code that calls cuBLASLt.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "backends/cublaslt/gemm.hpp"
#include "matmill/problem.hpp"

namespace matmill::cublaslt {

struct Algorithm {
  std::array<std::uint64_t, 8> opaque{};  ///< a cublasLtMatmulAlgo_t
  std::size_t workspace_bytes = 0;
  std::string name;
};

/// Whether the loaded version multiplies groups of such operands.
bool has_groups_of(ScaleMode mode);

/// The library's descriptors for every Gemm that differs from one only in its pointers. Thread-safe.
class Operation {
 public:
  /// Throws ErrorCode::unavailable without the library.
  Operation(Device device, const Gemm& gemm);
  Operation(const Operation&) = delete;
  Operation& operator=(const Operation&) = delete;
  ~Operation();

  /// The heuristic's proposals that reduce in float32 and keep all of k, best first. There may be none.
  /// Needs a DeviceScope and a RelaxedCapture, like the constructor.
  [[nodiscard]] std::vector<Algorithm> algorithms() const;

  void launch(const Gemm& gemm, const Algorithm& algorithm, void* workspace, void* stream) const;

 private:
  struct Descriptors;
  std::unique_ptr<const Descriptors> descriptors_;
};

}  // namespace matmill::cublaslt
