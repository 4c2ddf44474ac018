// Spreading conversions over the CPU's cores.
#pragma once

#include <cstdint>
#include <functional>

#include "kernels/quantize/for_each.cuh"

namespace matmill::quantizing::cpu {

/// Calls visit(batch, row) for every row. Threads start only if there is enough work for them.
void for_each_row(kernels::JobSize size, const std::function<void(std::int64_t, std::int64_t)>& visit);

/// Runs a job of kernels/quantize/for_each.cuh.
template <class Job>
void for_each(const Job& job) {
  const kernels::JobSize size = job.size();
  for_each_row(size, [&](std::int64_t batch, std::int64_t row) {
    for (std::int64_t col = 0; col < size.cols; ++col) job(batch, row, col);
  });
}

}  // namespace matmill::quantizing::cpu
