// Launching the tiled kernel.
#include "backends/hopper/tiled.hpp"

#include "backends/hopper/product.hpp"
#include "core/problem.hpp"

namespace matmill::hopper {
namespace {

bool lie_in_fours(const Tensor& x) {
  const View scales = block_scales(x);
  return scales.col_stride == 1 && is_aligned(scales.data, 16) &&
         (scale_cols(x) | scales.row_stride | scales.batch_stride) % 4 == 0;
}

class TiledProduct final : public Product {
 public:
  TiledProduct(const Problem& problem, const Sizes& sizes, const TiledConfig& config)
      : Product(problem, config.name(), tiled_kernel(config.shape)),
        tiled_(config),
        schedule_(tiled_schedule(config, sizes)),
        launch_({{static_cast<unsigned>(schedule_.clusters * schedule_.cluster()), 1, 1},
                 kernels::kTiledThreads,
                 static_cast<unsigned>(config.layout().bytes),
                 static_cast<unsigned>(schedule_.cluster())}) {}

  void launch(const Problem& problem, const Context& context) const override {
    Arena arena(context.workspace);
    const Tensor x = prepare_x(problem, arena, context.stream);
    const kernels::TensorMap tokens = tensor_map(x, kernels::kBoxTokens);
    const auto last_tokens = static_cast<int>(x.rows % kernels::kBoxTokens);
    const kernels::TiledParams params = {
        .weights = weight_source(problem.w),
        .tokens = tokens,
        .last_tokens = last_tokens == 0 ? tokens : tensor_map(x, last_tokens),
        .out = output_map(problem.out),
        .token_scales = block_scales(problem.x),
        .epilogue = epilogue_of(problem),
        .layout = tiled_.layout(),
        .schedule = schedule_,
        .m = static_cast<int32_t>(problem.x.rows),
        .x_batches = static_cast<int32_t>(problem.x.batches),
        .w_batches = static_cast<int32_t>(problem.w.batches),
        .eviction = tiled_.streams_weights ? kernels::Eviction::first : kernels::Eviction::normal,
        .scales_in_fours = lie_in_fours(problem.x),
        .releases_next = releases_next(problem)};
    kernel_.get(problem.device).launch(launch_, params, context.stream);
  }

 private:
  [[nodiscard]] kernels::TensorMap output_map(const Tensor& out) const {
    if (!tiled_.shape.stores_boxes()) return {};
    return tensor_map(out, tiled_.shape.flipped() ? kernels::kWarpTokens : kernels::kBoxTokens);
  }

  TiledConfig tiled_;
  kernels::TiledSchedule schedule_;
  LaunchShape launch_;
};

}  // namespace

std::shared_ptr<const Candidate> tiled_product(const Problem& problem, const Sizes& sizes, const TiledConfig& config) {
  return std::make_shared<TiledProduct>(problem, sizes, config);
}

}  // namespace matmill::hopper
