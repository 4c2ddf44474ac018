// The ranged kernel: a persistent product for experts with hundreds of tokens each, as in training. Their ranges divide
// the rows or, for the gradient of the weights, k.
#pragma once

#include "kernels/hopper/ranged_output.cuh"

namespace matmill::kernels {

/// Each warpgroup multiplies its box of x by all of the tile's w.
template <RangedShape kShape>
class RangedConsumer {
  using Stage = RangedStage<kShape>;
  using Output = RangedOutput<kShape>;

 public:
  MATMILL_DEVICE RangedConsumer(const RangedParams& params, int warp)
      : p_(params), warp_(warp), stages_(Stage::ring()), output_(params, warp) {}

  MATMILL_DEVICE void multiply_all() {
    float sums[kSums] = {};
    MATMILL_ROLLED
    for (;;) {
      const TileNote tile = await_stage().note();
      const int depth = uniform(tile.depth);
      if (depth == TileNote::kNoMore) break;
      if (kShape.is_fp8() || (kShape.divides_k && depth == 0)) clear(sums);
      if (uniform(depth == 0 || tile.columns == 0 || tile.rows <= warp_ / 4 * kSlabRows) != 0) {
        skip(greater(ceil_div(depth, kDepth), 1));
      } else if constexpr (kShape.is_fp8()) {
        add_scaled_blocks(sums, depth);
      } else if constexpr (kShape.divides_k) {
        multiply_range(sums, depth);
      } else {
        multiply_blocks(sums, ceil_div(depth, kDepth));
      }
      finish(sums, tile);
    }
    store_held(kBoxesOfW);
    output_.wait_until_read();
  }

 private:
  static constexpr int kSums = kBoxesOfW * Output::kSumsPerBox;
  static constexpr int kDepth = kShape.block_depth();
  static constexpr int kStepDepth = kDepth / kStepsPerPanel;
  /// Rounded sums wait in registers, and leave a box at a time while the next tile's products run.
  static constexpr bool kHolds = !kShape.is_fp8() && kShape.out != DType::f32;

  const RangedParams& p_;
  int warp_;
  Ring stages_;
  Output output_;
  typename Output::Rounded held_[kBoxesOfW] = {};
  int next_held_ = kBoxesOfW;

  static MATMILL_DEVICE void clear(float (&sums)[kSums]) {
    MATMILL_UNROLL
    for (float& sum : sums) sum = 0;
  }

  MATMILL_DEVICE void release(const Ring& stage) const { stage.release_to_cluster(p_.schedule.cluster); }

  MATMILL_DEVICE void release_and_advance() {
    release(stages_);
    stages_.advance();
  }

  [[nodiscard]] MATMILL_DEVICE Stage await_stage() const {
    stages_.wait_until_full();
    if constexpr (kShape.gathered != Gathered::neither) fence_for_async_reads();
    return {stages_.slot()};
  }

  [[nodiscard]] MATMILL_DEVICE uint64_t own_x(Stage stage) const {
    return panel_descriptor(stage.x() + warp_ / 4 * kBoxBytes);
  }

  MATMILL_DEVICE void skip(int stages) {
    MATMILL_ROLLED
    for (; stages > 0; --stages) {
      stages_.wait_until_full();
      release_and_advance();
    }
  }

  MATMILL_DEVICE void multiply_range(float (&sums)[kSums], int tokens) {
    const int blocks = (tokens + kStepDepth - 1) / kDepth;
    if (blocks > 0) multiply_blocks(sums, blocks);
    if (blocks * kDepth < tokens) multiply_last_steps(sums, tokens % kDepth, blocks > 0);
  }

  /// The tensor cores stay one stage ahead.
  MATMILL_DEVICE void multiply_blocks(float (&sums)[kSums], int blocks) {
    Ring previous = stages_;
    MATMILL_ROLLED
    for (int block = 0; block < blocks; ++block, stages_.advance()) {
      const Stage stage = await_stage();
      multiply_panels<kShape.x, kShape.w, kShape.x_transposed(), kShape.w_transposed>(
          sums, own_x(stage), panel_descriptor(stage.w()), block > 0);
      wgmma_wait<1>();
      if (block > 0) release(previous);
      previous = stages_;
      store_held(1);
    }
    wgmma_wait<0>();
    pin(sums);
    release(previous);
  }

  /// Skips the steps of a last block that hold only zeros. The other warpgroup fills the gaps between the rest.
  MATMILL_DEVICE void multiply_last_steps(float (&sums)[kSums], int tokens, bool keep) {
    const Stage stage = await_stage();
    MATMILL_ROLLED
    for (int token = (kDepth - tokens) / kStepDepth * kStepDepth; token < kDepth; token += kStepDepth) {
      wgmma_begin();
      Wgmma<2 * kSums, kShape.x, kShape.w>::template from_shared<true, true>(
          sums, moved(own_x(stage), token * kPanelBytes), moved(panel_descriptor(stage.w()), token * kPanelBytes),
          keep);
      wgmma_commit();
      wgmma_wait<0>();
      pin(sums);
      keep = true;
    }
    release_and_advance();
  }

  /// Each sum of a block has a scale of its own: its row's times its column's. While one warpgroup adds half of a
  /// block, the other's product runs.
  MATMILL_DEVICE void add_scaled_blocks(float (&sums)[kSums], int tokens) {
    constexpr int kHalf = kSums / 2;
    constexpr int kReads = kHalf / 8;
    constexpr int kEarlyReads = 3;
    float block[kHalf] = {};
    MATMILL_ROLLED
    for (int left = tokens; left > 0; left -= kDepth) {
      const Stage stage = await_stage();
      MATMILL_UNROLL
      for (int half = 0; half < 2; ++half) {
        multiply_panels<kShape.x, kShape.w>(block, own_x(stage), panel_descriptor(stage.w() + half * 2 * kBoxBytes),
                                            false);
        const float* const of_rows = &shared_at<float>(stage.x_scales()) + warp_ * kOutBoxRows + lane_index() / 4;
        const float rows[2] = {of_rows[0], of_rows[8]};
        const Words<4>* const of_columns =
            &shared_at<Words<4>>(stage.w_scales()) + half * 4 * kReads + lane_index() % 4;
        Words<4> early[kEarlyReads];
        MATMILL_UNROLL
        for (int read = 0; read < kEarlyReads; ++read) early[read] = of_columns[4 * read];
        wgmma_wait<0>();
        pin(block);
        MATMILL_UNROLL
        for (int read = 0; read < kReads; ++read) {
          const Words<4> columns = read < kEarlyReads ? early[read % kEarlyReads] : of_columns[4 * read];
          MATMILL_UNROLL
          for (int i = 0; i < 8; ++i) {
            float& sum = sums[half * kHalf + 8 * read + i];
            sum = __fmaf_rn(block[8 * read + i], rows[i / 2 % 2] * bits_float(columns.word[i / 4 * 2 + i % 2]), sum);
          }
        }
        pin(sums);
      }
      release_and_advance();
    }
  }

  MATMILL_DEVICE void finish(const float (&sums)[kSums], const TileNote& tile) {
    store_held(kBoxesOfW);
    output_.aim_at(tile);
    MATMILL_UNROLL
    for (int box = 0; box < kBoxesOfW; ++box) {
      if constexpr (kHolds) {
        held_[box] = Output::round(sums + box * Output::kSumsPerBox);
      } else {
        output_.store(sums + box * Output::kSumsPerBox, box);
      }
    }
    next_held_ = 0;
  }

  MATMILL_DEVICE void store_held(int boxes) {
    if constexpr (kHolds) {
      const int end = lesser(next_held_ + boxes, kBoxesOfW);
      MATMILL_UNROLL
      for (int box = 0; box < kBoxesOfW; ++box) {
        if (box >= next_held_ && box < end) output_.store(held_[box], box);
      }
      next_held_ = end;
    }
  }
};

template <RangedShape kShape>
class Ranged {
 public:
  using Params = RangedParams;
  static constexpr int kThreads = kRangedThreads;
  static constexpr int kMinBlocks = 1;

  static MATMILL_DEVICE void run(const Params& params) {
    using Fetch = RangedFetch<kShape>;
    const int warp = uniform(warp_index());
    // A stage is empty once the consumers of the whole cluster have read it.
    if (thread_index() == 0)
      RangedStage<kShape>::ring().init(Fetch::kArrivals, kRangedConsumerWarps * params.schedule.cluster);
    publish_barriers();
    sync_block();
    if (params.schedule.cluster > 1) {
      cluster_arrive();
      cluster_wait();
    }
    wait_for_previous_kernel();
    if (params.releases_next) release_next_kernel();
    if (warp >= kRangedConsumerWarps) {
      shrink_registers<504 - 2 * kConsumerRegisters>();
      if (kShape.threads_copy() || warp == kRangedConsumerWarps) Fetch(params, warp - kRangedConsumerWarps).fetch_all();
    } else {
      grow_registers<kConsumerRegisters>();
      RangedConsumer<kShape>(params, warp).multiply_all();
    }
  }

 private:
  static constexpr int kConsumerRegisters = kShape.gathered == Gathered::neither ? 232 : 224;
};

}  // namespace matmill::kernels
