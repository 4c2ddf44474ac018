#include "backends/cpu/cpu.hpp"

#include <vector>

#include "backends/cpu/panel_product.hpp"
#include "core/problem.hpp"
#include "kernels/elements.cuh"
#include "kernels/k_range.cuh"
#include "quantize/cpu/cpu.hpp"
#include "runtime/parallel.hpp"

namespace matmill::cpu {
namespace {

constexpr int kTileRows = 32 * kRowMultiple;
constexpr int kTileCols = 4 * kColMultiple;
/// Multiply-adds that take about as long as starting threads does.
constexpr double kWorkWorthThreads = 1 << 20;

/// Rows of one batch of `out` that share a batch of w and are few enough for a tile.
struct Strip {
  int64_t out_batch;
  int64_t expert;  ///< the batch of the bias, and of w unless it has only one
  int64_t first_row;
  int rows;
};

struct Strips {
  std::vector<Strip> list;
  bool overlap = false;  ///< offsets that fall can give a row to two experts; in order, the last one wins

  void add(int64_t out_batch, int64_t expert, int64_t first_row, int64_t rows) {
    if (rows > 0 && !list.empty() && list.back().out_batch == out_batch) {
      overlap = overlap || first_row < list.back().first_row + list.back().rows;
    }
    for (int64_t done = 0; done < rows; done += kTileRows) {
      list.push_back({out_batch, expert, first_row + done, static_cast<int>(lesser<int64_t>(kTileRows, rows - done))});
    }
  }
};

Strips strips_of(const Problem& problem) {
  Strips strips;
  const GroupIndex groups = group_index(problem);
  if (groups.kind == IndexKind::none) {
    for (int64_t batch = 0; batch < problem.out.batches; ++batch) strips.add(batch, batch, 0, problem.out.rows);
    return strips;
  }
  for (int32_t i = 0; i < groups.segments(); ++i) {
    const Segment segment = groups.segment(i);
    strips.add(groups.batch_of(segment), segment.expert, segment.first_row, segment.rows);
  }
  return strips;
}

/// A tile's rows of one operand, decoded one stretch of k at a time. Padding rows stay zero.
class Panel {
 public:
  Panel(const Tensor& tensor, int64_t batch, int64_t first_row, int rows, int multiple)
      : tensor_(tensor),
        batch_(tensor.batches == 1 ? 0 : batch),
        first_row_(first_row),
        rows_(rows),
        padded_rows_(round_up(rows, multiple)),
        values_(static_cast<std::size_t>(padded_rows_) * kPanelDepth) {}

  const float* decode(int64_t first_col, int depth) {
    for (int64_t row = 0; row < rows_; ++row) {
      const auto values = std::span(values_).subspan(row * kPanelDepth, depth);
      quantizing::cpu::decode_row(tensor_, batch_, first_row_ + row, first_col, values);
    }
    return values_.data();
  }

  /// Without columns there is nothing to scale, and the scales need not be set.
  [[nodiscard]] std::vector<float> outer_scales() const {
    std::vector<float> scales(rows_, 1.0F);
    for (int row = 0; row < rows_ && tensor_.cols > 0; ++row)
      scales[row] = outer_scale(tensor_, batch_, first_row_ + row);
    return scales;
  }

  [[nodiscard]] int padded_rows() const { return padded_rows_; }

 private:
  const Tensor& tensor_;
  int64_t batch_;
  int64_t first_row_;
  int rows_;
  int padded_rows_;
  std::vector<float> values_;
};

void compute_tile(const Problem& problem, const Strip& strip, int64_t first_col) {
  const int cols = static_cast<int>(lesser<int64_t>(kTileCols, problem.out.cols - first_col));
  Panel x(problem.x, strip.out_batch, strip.first_row, strip.rows, kRowMultiple);
  Panel w(problem.w, strip.expert, first_col, cols, kColMultiple);
  std::vector<float> sums(static_cast<std::size_t>(x.padded_rows()) * w.padded_rows());
  for (int64_t k = 0; k < problem.x.cols; k += kPanelDepth) {
    const int depth = static_cast<int>(lesser<int64_t>(kPanelDepth, problem.x.cols - k));
    add_panel_product(sums.data(), x.decode(k, depth), w.decode(k, depth), x.padded_rows(), w.padded_rows(), depth);
  }
  const std::vector<float> x_scales = x.outer_scales();
  const std::vector<float> w_scales = w.outer_scales();
  for (int64_t row = 0; row < strip.rows; ++row) {
    for (int col = 0; col < cols; ++col) {
      float value = sums[row * w.padded_rows() + col] * x_scales[row] * w_scales[col];
      if (problem.bias.data != nullptr) value += load_float(problem.bias, strip.expert, 0, first_col + col);
      store_float(problem.out.values, strip.out_batch, strip.first_row + row, first_col + col, value);
    }
  }
}

/// The product over one expert's range of k.
Problem within_range(Problem problem, int64_t expert) {
  const Segment range = k_ranges(problem).range(static_cast<int32_t>(expert));
  problem.x = columns_in(problem.x, range);
  problem.w = columns_in(problem.w, range);
  return problem;
}

class PanelCandidate final : public Candidate {
 public:
  [[nodiscard]] Backend backend() const override { return Backend::cpu; }
  [[nodiscard]] std::string config() const override { return "eigen"; }

  void launch(const Problem& problem, const Context& /*context*/) const override {
    const Strips strips = strips_of(problem);
    const auto across = static_cast<std::size_t>(ceil_div(problem.out.cols, kTileCols));
    const std::size_t tiles = strips.list.size() * across;
    const auto run_tile = [&](std::size_t tile) {
      const Strip& strip = strips.list[tile / across];
      compute_tile(problem.groups.divides_k ? within_range(problem, strip.expert) : problem, strip,
                   static_cast<int64_t>(tile % across) * kTileCols);
    };
    const Tensor& out = problem.out;
    const double work = static_cast<double>(out.batches * round_up(out.rows, kRowMultiple) * out.cols) *
                        static_cast<double>(problem.x.cols);
    if (!strips.overlap && work >= kWorkWorthThreads) return run_jobs(tiles, run_tile);
    for (std::size_t tile = 0; tile < tiles; ++tile) run_tile(tile);
  }
};

}  // namespace

Offer offer(const Problem& problem, Breadth /*breadth*/) {
  if (has_epilogue(problem)) return {{}, "it fuses no epilogue"};
  return {{std::make_shared<PanelCandidate>()}, {}};
}

}  // namespace matmill::cpu
