#include "backends/hopper/gradient.hpp"

#include <algorithm>
#include <array>

#include "backends/hopper/tiled_config.hpp"
#include "backends/hopper/variations.hpp"
#include "core/problem.hpp"
#include "core/text.hpp"

namespace matmill::hopper {
namespace {

using kernels::Gathered;
using kernels::GradientShape;
using kernels::Sharing;

constexpr int kTileRows = kernels::kTileBoxesOfX * kernels::kSlabRows;
constexpr int kTileColumns = kernels::kMostBoxes * kernels::kSlabRows;

/// In the tiled kernel's schedule, x has the place of the weights and w that of the tokens.
constexpr Sharing kSharesX = Sharing::weights;
constexpr Sharing kSharesW = Sharing::tokens;

struct GradientConfig {
  GradientShape shape;
  Sharing sharing = Sharing::nothing;
  int band = kUsualBand;

  [[nodiscard]] std::string name() const {
    constexpr std::array kShared = {"nothing", "w", "x"};
    return text("gradient shares={} stages={} band={}", kShared.at(static_cast<std::size_t>(sharing)), shape.stages,
                band);
  }
};

KernelSpec gradient_kernel(const GradientShape& shape) {
  const auto& [x, w, out, gathered, stages] = shape;
  return {"kernels/hopper/gradient.cuh",
          text("Gradient<GradientShape{{.x = DType::{}, .w = DType::{}, .out = DType::{}, .gathered = Gathered{{{}}}, "
               ".stages = {}}}>",
               name(x), name(w), name(out), static_cast<int>(gathered), stages)};
}

/// FP8 has no registers to hold its output in, so it trades a stage for room.
GradientShape default_shape(DType x, DType w, DType out, Gathered gathered = Gathered::neither) {
  return {x, w, out, gathered, bits_of(x) == 8 ? 3 : 4};
}

int64_t tiles_of_expert(const Tensor& out, Sharing sharing) {
  return round_up(ceil_div(out.rows, kTileRows), sharing == kSharesW ? 2 : 1) *
         round_up(ceil_div(out.cols, kTileColumns), sharing == kSharesX ? 2 : 1);
}

/// What a pair of blocks can fetch once for both, in the order of the traffic that it saves.
std::vector<Sharing> sharings(const GradientShape& shape, const GpuInfo& gpu) {
  std::vector<Sharing> possible;
  if (gpu.sm_count > 1 && shape.gathered != Gathered::w) possible.push_back(kSharesW);
  if (gpu.sm_count > 1 && shape.gathered != Gathered::x) possible.push_back(kSharesX);
  possible.push_back(Sharing::nothing);
  return possible;
}

/// Pairs are worth an eighth more tiles.
GradientConfig default_config(const Problem& problem, const GpuInfo& gpu, Gathered gathered) {
  const GradientShape shape =
      default_shape(problem.x.values.type, problem.w.values.type, problem.out.values.type, gathered);
  const int64_t fewest = tiles_of_expert(problem.out, Sharing::nothing);
  const std::vector<Sharing> possible = sharings(shape, gpu);
  return {shape, *std::ranges::find_if(possible, [&](Sharing sharing) {
            return tiles_of_expert(problem.out, sharing) <= fewest + fewest / 8;
          })};
}

kernels::GradientOperand operand_of(const Tensor& tensor) {
  const auto rows = static_cast<int32_t>(tensor.rows);
  if (tensor.encoding != Encoding::plain) return {tensor_map(tensor, kernels::kSlabRows), block_scales(tensor), rows};
  Tensor windows = transposed(tensor);
  windows.values.batch_stride = windows.values.row_stride =
      windows.rows > 1 ? windows.values.row_stride : round_up(windows.cols, 8);
  windows.batches = windows.rows;
  windows.rows = kernels::kSlabRows;
  return {tensor_map(windows, kernels::kSlabRows), {}, rows};
}

class GradientProduct final : public Product {
 public:
  GradientProduct(const Problem& problem, const GpuInfo& gpu, const GradientConfig& config)
      : Product(problem, config.name(), gradient_kernel(config.shape)),
        schedule_(tiled_schedule({.sharing = config.sharing, .band = config.band}, {.operands = {},
                                                                                    .m = problem.out.cols,
                                                                                    .n = problem.out.rows,
                                                                                    .batches = problem.out.batches,
                                                                                    .sm_count = gpu.sm_count})),
        launch_({{static_cast<unsigned>(schedule_.clusters * schedule_.cluster()), 1, 1},
                 kernels::kTiledThreads,
                 static_cast<unsigned>(gradient_layout(config.shape).bytes),
                 static_cast<unsigned>(schedule_.cluster())}) {}

  void launch(const Problem& problem, const Context& context) const override {
    const kernels::GradientParams params = {.x = operand_of(problem.x),
                                            .w = operand_of(problem.w),
                                            .out = tensor_map(problem.out, kernels::kWarpTokens),
                                            .picked = {},
                                            .ranges = k_ranges(problem),
                                            .schedule = schedule_,
                                            .accumulate = problem.epilogue.accumulate,
                                            .releases_next = releases_next(problem)};
    kernel_.get(problem.device).launch(launch_, params, context.stream);
  }

 private:
  kernels::TiledSchedule schedule_;
  LaunchShape launch_;
};

}  // namespace

std::vector<KernelSpec> default_gradient_kernels() {
  return {gradient_kernel(default_shape(DType::bf16, DType::bf16, DType::bf16)),
          gradient_kernel(default_shape(DType::e4m3, DType::e4m3, DType::bf16))};
}

std::string gradient_refusal(const Problem& problem) {
  const Tensor& x = problem.x;
  const Tensor& w = problem.w;
  const Tensor& out = problem.out;
  if (std::string reason = size_refusal(problem); !reason.empty()) return reason;
  if (x.encoding == Encoding::plain && !(is_transposed(x) && is_transposed(w)))
    return "where groups divide k, 16-bit operands must be contiguous along m and n";
  if (problem.epilogue.accumulate && out.values.type != DType::f32) return "only float32 is accumulated into";
  if (!has_aligned_runs(out, 128 / bits_of(out.values.type))) return "the rows of out must be whole runs of 16 bytes";
  if (out.batches * tiles_of_expert(out, kSharesW) > int64_t{1} << 29) return "there are more than 2^29 tiles";
  std::string reason = layout_refusal(x, "x");
  if (reason.empty()) reason = layout_refusal(w, "w");
  return reason.empty() ? layout_refusal(out, "out") : reason;
}

Offer offer_gradient(const Problem& problem, const GpuInfo& gpu, Breadth breadth) {
  Variations all(default_config(problem, gpu, Gathered::neither));
  if (breadth == Breadth::all) {
    for (const Sharing sharing : sharings(all.configs.front().shape, gpu))
      all.vary([&](GradientConfig& c) { c.sharing = sharing; });
    all.vary([](GradientConfig& c) { c.shape.stages = c.shape.stages == 3 ? 4 : 3; });
    if (problem.out.cols > kUsualBand * kTileColumns) all.vary([](GradientConfig& c) { c.band *= 2; });
  }
  Offer result;
  for (const GradientConfig& config : all.configs)
    result.candidates.push_back(std::make_shared<GradientProduct>(problem, gpu, config));
  return result;
}

}  // namespace matmill::hopper
