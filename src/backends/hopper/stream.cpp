// Launching the streaming kernel.
#include "backends/hopper/stream.hpp"

#include "backends/hopper/cost.hpp"
#include "backends/hopper/product.hpp"

namespace matmill::hopper {
namespace {

/// The fewest whose registers fill over half of an SM.
unsigned threads_to_exclude_twins(const kernels::StreamShape& shape, int registers) {
  const int warps_per_sm = 16384 / (32 * round_up(std::max(registers, 8), 8)) * 4;
  const int threads = 32 * (warps_per_sm / 2 + 1);
  return static_cast<unsigned>(threads <= shape.most_threads() ? std::max(threads, shape.threads()) : shape.threads());
}

class StreamProduct final : public Product {
 public:
  StreamProduct(const Problem& problem, const Sizes& sizes, const StreamConfig& config)
      : Product(problem, config.name(), stream_kernel(config.shape)),
        stream_(config),
        launch_(stream_launch(config, sizes)),
        spreads_(config.shares_sm() && int64_t{launch_.grid[0]} * launch_.grid[1] * launch_.grid[2] <=
                                           config.split * resident_clusters(sizes.sm_count, config.split, 1)) {}

  void launch(const Problem& problem, const Context& context) const override {
    Arena arena(context.workspace);
    const auto tile_tokens = static_cast<int32_t>(ceil_div(problem.x.rows, launch_.grid[1]));
    const bool reads_once = launch_.grid[1] == 1 && problem.w.batches == problem.out.batches;
    const kernels::StreamParams params = {
        .weights = weight_source(problem.w, stream_.reads_ahead),
        .tokens = stream_.shape.quantizes ? kernels::TensorMap{}
                                          : tensor_map(prepare_x(problem, arena, context.stream), tile_tokens),
        .token_scales = block_scales(problem.x),
        .plain_tokens = {static_cast<const uint16_t*>(problem.x.values.data), problem.x.values.row_stride,
                         static_cast<int32_t>(problem.x.cols), problem.x.values.type, input_scaling(problem)},
        .epilogue = epilogue_of(problem),
        .layout = stream_.layout(),
        .m = static_cast<int32_t>(problem.x.rows),
        .tile_tokens = tile_tokens,
        .x_batches = static_cast<int32_t>(problem.x.batches),
        .w_batches = static_cast<int32_t>(problem.w.batches),
        .split = stream_.split,
        .by_split = kernels::SplitDivisor(stream_.split),
        .stages = stream_.stages,
        .prefetch_stages = stream_.prefetch_stages,
        .constant_weights = problem.options.constant_weights,
        .releases_next = releases_next(problem),
        .eviction = reads_once ? kernels::Eviction::first : kernels::Eviction::normal};
    const Kernel kernel = kernel_.get(problem.device);
    LaunchShape launch = launch_;
    if (spreads_) launch.threads = threads_to_exclude_twins(stream_.shape, kernel.registers());
    kernel.launch(launch, params, context.stream);
  }

 private:
  StreamConfig stream_;
  LaunchShape launch_;
  bool spreads_;
};

}  // namespace

std::shared_ptr<const Candidate> stream_product(const Problem& problem, const Sizes& sizes,
                                                const StreamConfig& config) {
  return std::make_shared<StreamProduct>(problem, sizes, config);
}

}  // namespace matmill::hopper
