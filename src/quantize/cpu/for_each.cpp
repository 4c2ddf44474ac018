#include "quantize/cpu/for_each.hpp"

#include "runtime/parallel.hpp"

namespace matmill::quantizing::cpu {

void for_each_row(kernels::JobSize size, const std::function<void(int64_t, int64_t)>& visit) {
  constexpr int64_t kItemsPerShare = 1 << 14;
  const int64_t lines = size.batches * size.rows;
  const int64_t share = ceil_div(kItemsPerShare, greater<int64_t>(size.cols, 1));
  const auto run_share = [&](std::size_t index) {
    const int64_t first = static_cast<int64_t>(index) * share;
    for (int64_t line = first; line < lesser(first + share, lines); ++line) visit(line / size.rows, line % size.rows);
  };
  if (lines <= share) {
    run_share(0);
  } else {
    run_jobs(static_cast<std::size_t>(ceil_div(lines, share)), run_share);
  }
}

}  // namespace matmill::quantizing::cpu
