#include "backends/hopper/ranged.hpp"

#include "backends/hopper/operands.hpp"
#include "backends/hopper/variations.hpp"
#include "core/problem.hpp"
#include "core/text.hpp"
#include "kernels/hopper/ranged_params.cuh"

namespace matmill::hopper {
namespace {

using kernels::Gathered;
using kernels::RangedShape;

KernelSpec ranged_kernel(const RangedShape& shape) {
  const auto& [x, w, out, divides_k, w_transposed, gathered, stages] = shape;
  return {"kernels/hopper/ranged.cuh",
          text("Ranged<RangedShape{{.x = DType::{}, .w = DType::{}, .out = DType::{}, .divides_k = {}, "
               ".w_transposed = {}, .gathered = Gathered{{{}}}, .stages = {}}}>",
               name(x), name(w), name(out), divides_k, w_transposed, static_cast<int>(gathered), stages)};
}

/// FP8 has no registers to hold its output in, so it trades a stage for room.
RangedShape with_usual_stages(RangedShape shape) {
  shape.stages = shape.is_fp8() ? 3 : 4;
  return shape;
}

/// With a row for each token.
Tensor picked_matrix(const Problem& problem, Gathered gathered) {
  const Tensor& operand = gathered == Gathered::w ? problem.w : problem.x;
  return problem.groups.divides_k ? transposed(operand) : operand;
}

kernels::RangedOperand operand_of(const Tensor& tensor, const RangedShape& shape) {
  if (!shape.x_transposed()) return {tensor_map(tensor, kernels::kSlabRows), block_scales(tensor)};
  Tensor windows = transposed(tensor);
  windows.values.batch_stride = windows.values.row_stride =
      windows.rows > 1 ? windows.values.row_stride : round_up(windows.cols, 8);
  windows.batches = windows.rows;
  windows.rows = kernels::kSlabRows;
  return {tensor_map(windows, kernels::kSlabRows), {}};
}

/// The groups count slots, of which a gathered operand has none.
KRanges ranges_of(const Problem& problem, Gathered gathered) {
  KRanges ranges = problem.groups.divides_k ? k_ranges(problem) : KRanges{group_index(problem), 1};
  const int64_t slots = gathered == Gathered::x ? problem.w.cols : problem.x.cols;
  ranges.groups.rows = static_cast<int32_t>(problem.groups.divides_k ? slots : problem.out.rows);
  return ranges;
}

std::string task_refusal(const Problem& problem) {
  if (!problem.groups.divides_k) {
    const bool is_bare = problem.w.encoding == Encoding::plain && !is_transposed(problem.x) &&
                         problem.bias.data == nullptr && finish_of(problem) == kernels::Finish::direct;
    return is_bare && !problem.options.batch_invariant ? "" : "its rows take only bare 16-bit products";
  }
  if (problem.x.encoding == Encoding::plain && !(is_transposed(problem.x) && is_transposed(problem.w)))
    return "where groups divide k, 16-bit operands must be contiguous along m and n";
  return problem.epilogue.accumulate && problem.out.values.type != DType::f32 ? "only float32 is accumulated into" : "";
}

std::string ranged_refusal(const Problem& problem, Gathered gathered) {
  const Tensor& out = problem.out;
  for (std::string reason : {size_refusal(problem), task_refusal(problem)}) {
    if (!reason.empty()) return reason;
  }
  if (!has_aligned_runs(out, 128 / bits_of(out.values.type))) return "the rows of out must be whole runs of 16 bytes";
  if (ceil_div(out.rows, kernels::kRangedRows) * ceil_div(out.cols, kernels::kRangedColumns) > int64_t{1} << 29)
    return "an expert has more than 2^29 tiles";
  if (gathered != Gathered::neither) {
    const Tensor picked = picked_matrix(problem, gathered);
    if (!has_aligned_runs(picked, 8) || picked.rows * picked.values.row_stride >= int64_t{1} << 35)
      return "gathered tokens must be whole runs of 16 bytes, within 64 GiB";
  }
  for (std::string reason : {layout_refusal(problem.x, "x"), layout_refusal(problem.w, "w")}) {
    if (!reason.empty()) return reason;
  }
  return layout_refusal(out, "out");
}

struct RangedConfig {
  RangedShape shape;
  int cluster = 2;
  int band = 16;

  [[nodiscard]] std::string name() const {
    return text("ranged cluster={} stages={} band={}{}", cluster, shape.stages, band,
                shape.gathered == Gathered::neither ? "" : " gathers");
  }
};

RangedConfig default_config(const Problem& problem, const GpuInfo& gpu, Gathered gathered) {
  return {with_usual_stages({problem.x.values.type, problem.w.values.type, problem.out.values.type,
                             problem.groups.divides_k, is_transposed(problem.w), gathered}),
          gpu.sm_count > 1 ? 2 : 1};
}

/// For a Problem, or for a product of a training pass that gathers.
template <class P>
class RangedProduct final : public BasicCandidate<P> {
 public:
  RangedProduct(const GpuInfo& gpu, const RangedConfig& config)
      : ranged_(config),
        kernel_(ranged_kernel(config.shape)),
        launch_({{static_cast<unsigned>(gpu.sm_count / config.cluster * config.cluster), 1, 1},
                 kernels::kRangedThreads,
                 static_cast<unsigned>(ranged_layout(config.shape).bytes),
                 static_cast<unsigned>(config.cluster)}) {}

  [[nodiscard]] Backend backend() const override { return Backend::hopper; }
  [[nodiscard]] std::string config() const override { return ranged_.name(); }
  [[nodiscard]] std::vector<KernelSpec> kernels() const override { return {kernel_.spec()}; }

  void launch(const P& product, const Context& context) const override {
    if constexpr (std::is_same_v<P, Problem>) {
      run(product, {}, context.stream);
    } else {
      const Tensor tokens = picked_matrix(product.problem, ranged_.shape.gathered);
      run(product.problem,
          {static_cast<const uint8_t*>(tokens.values.data), static_cast<uint32_t>(tokens.values.row_stride / 8),
           static_cast<int32_t>(tokens.cols), product.token_of_slot},
          context.stream);
    }
  }

 private:
  void run(const Problem& problem, const kernels::PickedTokens& picked, void* stream) const {
    const RangedShape& shape = ranged_.shape;
    const kernels::RangedParams params = {.x = operand_of(problem.x, shape),
                                          .w = operand_of(problem.w, shape),
                                          .out_map = tensor_map(problem.out, kernels::kOutBoxRows),
                                          .out = problem.out.values,
                                          .picked = picked,
                                          .schedule = {.ranges = ranges_of(problem, shape.gathered),
                                                       .rows = static_cast<int32_t>(problem.out.rows),
                                                       .columns = static_cast<int32_t>(problem.out.cols),
                                                       .cluster = ranged_.cluster,
                                                       .band = ranged_.band,
                                                       .divides_k = shape.divides_k,
                                                       .runs_along_columns = shape.gathered == Gathered::w},
                                          .k = static_cast<int32_t>(problem.w.cols),
                                          .accumulate = problem.epilogue.accumulate,
                                          .releases_next = releases_next(problem)};
    kernel_.get(problem.device).launch(launch_, params, stream);
  }

  RangedConfig ranged_;
  LazyKernel kernel_;
  LaunchShape launch_;
};

}  // namespace

std::vector<KernelSpec> default_ranged_kernels() {
  return {ranged_kernel({.w_transposed = true}), ranged_kernel({.divides_k = true, .w_transposed = true}),
          ranged_kernel(with_usual_stages({.x = DType::e4m3, .w = DType::e4m3, .divides_k = true}))};
}

bool fills_ranged_tiles(const Problem& problem) {
  if (problem.groups.grouping == Grouping::aligned) return false;  // each block would read all of its long index
  return problem.out.batches * problem.out.rows >= 2 * kernels::kRangedRows * problem.w.batches;
}

Offer offer_ranged(const Problem& problem, const GpuInfo& gpu, Breadth breadth) {
  Offer result = {{}, ranged_refusal(problem, Gathered::neither)};
  if (!result.refusal.empty()) return result;
  Variations all(default_config(problem, gpu, Gathered::neither));
  if (breadth == Breadth::all) {
    all.vary([](RangedConfig& c) { c.cluster = 1; });
    all.vary([](RangedConfig& c) { c.shape.stages = c.shape.stages == 3 ? 4 : 3; });
    all.vary([](RangedConfig& c) { c.band = 4; });
  }
  for (const RangedConfig& config : all.configs)
    result.candidates.push_back(std::make_shared<RangedProduct<Problem>>(gpu, config));
  return result;
}

training::GatheringOffer offer_gathering(const training::SlotProduct& product, const GpuInfo& gpu) {
  const Gathered gathered = product.gathered == &Problem::x ? Gathered::x : Gathered::w;
  if (std::string reason = ranged_refusal(product.problem, gathered); !reason.empty()) return {{}, reason};
  return {{std::make_shared<RangedProduct<training::SlotProduct>>(gpu, default_config(product.problem, gpu, gathered))},
          {}};
}

}  // namespace matmill::hopper
