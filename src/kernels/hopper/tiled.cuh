// The tiled kernel: a persistent dense product with many rows per weight, whose time is that of the tensor cores.
#pragma once

#include "kernels/hopper/tiled_consumer.cuh"
#include "kernels/hopper/tiled_flipped.cuh"

namespace matmill::kernels {

template <TiledShape kShape>
class Tiled {
 public:
  using Params = TiledParams;
  static constexpr int kThreads = kTiledThreads;
  static constexpr int kMinBlocks = 1;

  static MATMILL_DEVICE void run(const Params& params) {
    const int warp = uniform(warp_index());
    set_up(params, warp);
    if (params.releases_next) release_next_kernel();
    if (warp >= kConsumerWarps) {
      shrink_registers<kProducerRegisters>();
      if (warp == kConsumerWarps) {
        if (elect_one()) Fetch::fetch_operands(params);
      } else if (warp >= kConsumerWarps + 2) {
        if constexpr (kScales) Fetch::fetch_scales(params);
      }
    } else {
      grow_registers<kConsumerRegisters>();
      wait_for_previous_kernel();
      if constexpr (kShape.flipped()) {
        FlippedConsumer<kShape>(params, warp).multiply_all();
      } else {
        TiledConsumer<kShape>(params, warp / 4).multiply_all();
      }
    }
  }

 private:
  using Fetch = TiledFetch<kShape>;
  static constexpr int kConsumerWarps = 8;
  static constexpr int kConsumerRegisters = kShape.flipped() || kShape.operands.w4a8() ? 240 : 232;
  static constexpr int kProducerRegisters = 504 - 2 * kConsumerRegisters;
  static constexpr bool kScales = kShape.stages_scales();

  static MATMILL_DEVICE void set_up(const Params& params, int warp) {
    // A stage is full after one arrival for the operands and one per scale thread. It is empty once the consumers of
    // the whole cluster have read it, since the next multicast overwrites it in every block.
    if (thread_index() == 0)
      BlockTile<kShape>::ring(params).init(kScales ? 1 + kScaleThreads : 1, kConsumerWarps * params.schedule.cluster());
    if (thread_index() == kConsumerWarps * kWarpSize) {
      prefetch_weight_map<kShape.operands>(params.weights);
      prefetch_map(params.tokens);
      prefetch_map(params.last_tokens);
    }
    if (kShape.stores_boxes() && thread_index() == kWarpSize) prefetch_map(params.out);
    publish_barriers();
    sync_block();
    const bool is_paired = params.schedule.cluster() > 1;
    if (is_paired) cluster_arrive();
    if (warp == kConsumerWarps + 1) {
      if (elect_one()) Fetch::prefetch_weights(params);
      sync_warp();
    }
    if (is_paired) cluster_wait();
  }
};

}  // namespace matmill::kernels
