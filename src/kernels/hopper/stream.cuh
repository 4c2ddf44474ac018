// The streaming kernel: a dense product with few rows per weight, whose time is that of reading the weights once.
#pragma once

#include "kernels/hopper/accumulator.cuh"
#include "kernels/hopper/ring.cuh"
#include "kernels/hopper/split_sum.cuh"
#include "kernels/hopper/stream_quantize.cuh"
#include "kernels/hopper/w4a8.cuh"
#include "kernels/hopper/weights.cuh"

namespace matmill::kernels {

template <StreamShape kShape>
class Stream {
 public:
  using Params = StreamParams;
  static constexpr int kThreads = kShape.most_threads();
  static constexpr int kMinBlocks = 1;

  static MATMILL_DEVICE void run(const Params& params) {
    const Stream block(params);
    block.set_up();
    const int warp = uniform(warp_index());
    if (params.split > 1 && !block.inbox_in_ring() && warp < kShape.threads() / kWarpSize) cluster_arrive();
    if (warp < kConsumerWarps) {
      block.multiply(warp);
      return;
    }
    if (warp == kConsumerWarps) {
      if (elect_one()) block.fetch_operands();
    } else if (warp >= kShape.threads() / kWarpSize) {
      return idle(params);
    } else if (kShape.quantizes && warp >= kFirstQuantizingWarp) {
      if constexpr (kShape.quantizes) block.quantize_tokens(warp - kFirstQuantizingWarp);
    } else if constexpr (kOperands.scales_slabs()) {
      block.fetch_scales();
    }
    sync_warp();
    if (params.split > 1) block.wait_for_inboxes();
  }

 private:
  static constexpr Operands kOperands = kShape.operands;
  static constexpr int kConsumerWarps = kShape.consumer_warps();
  static constexpr int kFirstQuantizingWarp = kConsumerWarps + kShape.fetching_warps();
  static constexpr bool kQuantizesRows = kShape.quantizes && !kOperands.scales_token_blocks();
  static constexpr bool kFetchesTokenScales = !kShape.quantizes && kOperands.scales_token_blocks();
  static constexpr int kRowWarps = 4 * kShape.row_groups;
  static constexpr int kDecodedSteps = kShape.registers_per_thread() >= kShape.tokens / 2 + 64 ? 4 : 2;
  /// Overlapping holds each slot longer, which warpgroups that share a ring cannot spare. Shorter tiles gain nothing.
  static constexpr bool kOverlapsSlabs =
      kOperands.weight_only() && kShape.k_groups == 1 && kShape.tokens >= 64 && kDecodedSteps == 4;

  const Params& p_;
  SharedAddress shared_;
  int rank_;
  int tile_;
  int first_token_;
  int tokens_;
  int x_batch_;
  int w_batch_;
  int first_stage_;
  int stage_count_;

  /// A block has at most half of an SM's threads, so it can keep its twin away only with over 32 registers for each.
  /// The branch is never taken, and makes the assembler allot them.
  static MATMILL_DEVICE void idle(const Params& params) {
    wait_for_previous_kernel();
    if (kThreads == 1024 && params.stages == 0) {
      auto* const words = reinterpret_cast<volatile uint32_t*>(shared_memory());
      constexpr int kHeld = 33;
      uint32_t held[kHeld];
      MATMILL_UNROLL
      for (int i = 0; i < kHeld; ++i) held[i] = words[i];
      MATMILL_UNROLL
      for (int i = 0; i < kHeld; ++i) words[i] = held[i];
    }
  }

  MATMILL_DEVICE explicit Stream(const Params& params) : p_(params), shared_(shared_address(shared_memory())) {
    const auto split = static_cast<unsigned>(p_.split);
    const unsigned total = ceil_div(p_.weights.blocks, kShape.depth);
    tile_ = p_.by_split.quotient(blockIdx.x);
    rank_ = blockIdx.x - tile_ * split;
    first_token_ = blockIdx.y * p_.tile_tokens;
    tokens_ = lesser(p_.tile_tokens, p_.m - first_token_);
    x_batch_ = p_.x_batches > 1 ? blockIdx.z : 0;
    w_batch_ = p_.w_batches > 1 ? blockIdx.z : 0;
    first_stage_ = p_.by_split.quotient(total * rank_);
    stage_count_ = p_.by_split.quotient(total * (rank_ + 1)) - first_stage_;
  }

  [[nodiscard]] MATMILL_DEVICE Ring ring(int first_slot = 0) const { return {shared_, p_.stages, first_slot}; }

  [[nodiscard]] MATMILL_DEVICE SplitSum<kShape> split_sum() const {
    return {shared_ + p_.layout.inbox, {shared_ + kMaxStreamStages * Ring::kBytesPerSlot}, p_.split, rank_, tokens_};
  }

  [[nodiscard]] MATMILL_DEVICE bool inbox_in_ring() const { return p_.layout.inbox == StreamLayout::kTokens; }

  /// The cluster's barrier says that every inbox is ready: at once, or after the main loop if it reuses the ring.
  /// Producers could arrive at once either way, but compute-sanitizer holds an arriving warp until its block has come.
  MATMILL_DEVICE void wait_for_inboxes() const {
    if (inbox_in_ring()) cluster_arrive();
    cluster_wait();
  }

  [[nodiscard]] MATMILL_DEVICE int first_block(int stage) const { return (first_stage_ + stage) * kShape.depth; }

  [[nodiscard]] MATMILL_DEVICE int row_block(int row_group) const {
    return kShape.row_groups == 1 ? tile_ : paired_row_block<kShape.finish>(p_.weights, tile_, row_group);
  }

  [[nodiscard]] MATMILL_DEVICE Slab slab(int slot, int level, int row_group) const {
    constexpr int kSlabBytes = kOperands.slab_bytes();
    constexpr int kTokenBytes = kShape.token_block_bytes();
    constexpr int kScaleBytes = kShape.scale_block_bytes();
    const int block = slot * kShape.depth + level;
    const SharedAddress scales = shared_ + p_.layout.scales + block * kScaleBytes;
    return {shared_ + p_.layout.weights + (block * kShape.row_groups + row_group) * kSlabBytes,
            shared_ + StreamLayout::kTokens + block * kTokenBytes, scales + 4 * (kShape.tokens + row_group), scales,
            kShape.tokens * kPanelBytes};
  }

  [[nodiscard]] MATMILL_DEVICE SlabRow<kOperands> slab_row(int row_group) const {
    return {p_.weights, w_batch_, row_block(row_group), p_.eviction};
  }

  /// For one thread. While the previous kernel ends, the first weights are pulled into L2. That reads no value, and L2
  /// is where that kernel's writes arrive too, so it is right even if the weights are being written.
  MATMILL_DEVICE void prefetch() const {
    if (!kShape.quantizes) prefetch_map(p_.tokens);
    if (p_.constant_weights || p_.prefetch_stages == 0) return prefetch_weight_map<kOperands>(p_.weights);
    const SlabRow<kOperands> rows[2] = {slab_row(0), slab_row(1)};
    MATMILL_ROLLED
    for (int stage = 0; stage < lesser(p_.prefetch_stages, stage_count_); ++stage) {
      MATMILL_UNROLL
      for (int i = 0; i < kShape.depth * kShape.row_groups; ++i)
        rows[i / kShape.depth].prefetch_to_l2(first_block(stage) + i % kShape.depth);
    }
  }

  MATMILL_DEVICE void set_up() const {
    // A stage is full after one arrival for the operands, one per lane that copies scales, and one per quantizing warp.
    constexpr int kArrivals = 1 + (kOperands.scales_slabs() ? kWarpSize : 0) + kShape.quantizing_warps();
    if (thread_index() == 0) ring().init(kArrivals, kRowWarps);
    if (thread_index() == 2 * kWarpSize && p_.split > 1) split_sum().init();
    if (uniform(warp_index()) == kConsumerWarps && elect_one()) prefetch();
    if constexpr (kQuantizesRows) RowAmaxes<kShape>(p_, shared_).clear();
    publish_barriers();
    sync_block();
  }

  /// One thread asks for each stage's tokens and weights together, since the copy engine works in order.
  /// Constant weights need not wait for the previous kernel.
  MATMILL_DEVICE void fetch_operands() const {
    constexpr int kSlabs = kShape.depth * kShape.row_groups;
    constexpr int kPanels = kShape.quantizes ? 0 : kOperands.panels();
    const int bytes = kShape.weight_stage_bytes() + kShape.depth * kPanels * kPanelBytes * p_.tile_tokens;
    const SlabRow<kOperands> rows[2] = {slab_row(0), slab_row(1)};
    const auto fetch_weights = [&](int slot, int block, Barrier full) {
      full.arrive_expecting(bytes);
      MATMILL_UNROLL
      for (int i = 0; i < kSlabs; ++i) {
        rows[i / kShape.depth].fetch(slab(slot, i % kShape.depth, i / kShape.depth).weights, block + i % kShape.depth,
                                     full);
      }
    };
    const auto fetch_tokens = [this](int slot, int block, Barrier full) {
      MATMILL_UNROLL
      for (int panel = 0; panel < kShape.depth * kPanels; ++panel) {
        const BoxOrigin origin = {(block * kPanels + panel) * kPanelBytes, first_token_, x_batch_};
        copy_box(slab(slot, 0, 0).tokens + panel * kShape.tokens * kPanelBytes, p_.tokens, origin, full,
                 Eviction::normal);
      }
    };
    const int head = lesser(p_.stages, stage_count_);
    if (p_.constant_weights) {
      MATMILL_ROLLED
      for (int slot = 0; slot < head; ++slot) fetch_weights(slot, first_block(slot), ring().full(slot));
    }
    wait_for_previous_kernel();
    MATMILL_ROLLED
    for (int slot = 0; slot < head; ++slot) {
      if (!p_.constant_weights) fetch_weights(slot, first_block(slot), ring().full(slot));
      fetch_tokens(slot, first_block(slot), ring().full(slot));
    }
    Ring stages = ring();
    stages.advance(p_.stages);
    MATMILL_ROLLED
    for (int stage = head; stage < stage_count_; ++stage, stages.advance()) {
      const Barrier full = stages.acquire();
      fetch_weights(stages.slot(), first_block(stage), full);
      fetch_tokens(stages.slot(), first_block(stage), full);
    }
    if (p_.releases_next) release_next_kernel();
  }

  /// Neighbouring lanes take neighbouring blocks of one row, which usually share a sector.
  MATMILL_DEVICE void fetch_scales() const {
    constexpr int kRowsAtOnce = kWarpSize / kShape.depth;
    constexpr int kRounds = kFetchesTokenScales ? ceil_div(kShape.tokens, kRowsAtOnce) : 1;
    const int level = lane_index() % kShape.depth;
    const int row = lane_index() / kShape.depth;
    const ScaleRow weights = slab_scales(p_.weights, w_batch_, row_block(row));
    ScaleRow tokens[kRounds];
    MATMILL_UNROLL
    for (int i = 0; i < kRounds; ++i)
      tokens[i] = ScaleRow(p_.token_scales, x_batch_, first_token_ + row + i * kRowsAtOnce);
    Ring stages = ring();
    wait_for_previous_kernel();
    MATMILL_ROLLED
    for (int stage = 0; stage < stage_count_; ++stage, stages.advance()) {
      const int block = lesser(first_block(stage) + level, p_.weights.blocks - 1);
      const Slab to = slab(stages.slot(), level, row);
      const Barrier full = stages.acquire();
      if (row < kShape.row_groups) weights.fetch(to.weight_scale, block);
      if constexpr (kFetchesTokenScales) {
        MATMILL_UNROLL
        for (int i = 0; i < kRounds; ++i) {
          if (row + i * kRowsAtOnce < tokens_) tokens[i].fetch(to.token_scales + 4 * (row + i * kRowsAtOnce), block);
        }
      }
      full.arrive_after_copies();
    }
    wait_for_copies();
  }

  /// Every warp arrives at every stage, with work or without, so that the ring cannot lap any.
  MATMILL_DEVICE void quantize_tokens(int warp) const {
    using Share = GroupShare<kShape>;
    const int sharers = Share::per_stage(tokens_);
    const int period = kShape.quantizing_warps() / sharers;
    Share share(p_, warp % sharers);
    int own_stage = warp / sharers;
    Fp8Scaling row_scaling = {};
    wait_for_previous_kernel();
    typename Share::Values values = share.load(first_block(own_stage), own_stage < stage_count_);
    if constexpr (kQuantizesRows) {
      const RowAmaxes<kShape> amaxes(p_, shared_);
      amaxes.gather(kConsumerWarps + warp);
      row_scaling = amaxes.scaling(share.token());
    }
    Ring stages = ring();
    MATMILL_ROLLED
    for (int stage = 0; stage < stage_count_; ++stage, stages.advance()) {
      const bool is_own = stage == own_stage;
      if (is_own) {
        share.quantize(values, row_scaling);
        own_stage += period;
      }
      const Barrier full = stages.acquire();
      if (is_own) share.store(slab(stages.slot(), share.level(), 0));
      sync_warp();
      if (lane_index() == 0) full.arrive();
      if (is_own) values = share.load(first_block(own_stage), own_stage < stage_count_);
    }
  }

  using Sums = float[kShape.tokens / 2];

  template <class Add>
  MATMILL_DEVICE void for_each_stage(int k_group, Add add) const {
    Ring stages = ring(k_group);
    MATMILL_ROLLED
    for (int stage = k_group; stage < stage_count_; stage += kShape.k_groups) {
      stages.wait_until_full();
      add(stages.slot());
      stages.release();
      stages.advance(kShape.k_groups);
    }
  }

  /// Decodes each slab's first steps while the tensor cores still multiply the slab before. The last slot is never
  /// released, since no producer waits for it.
  template <class Sum>
  MATMILL_DEVICE void add_overlapped(Sum& accumulator, int row_group) const {
    Ring stages = ring();
    Ring previous = stages;
    MATMILL_ROLLED
    for (int stage = 0; stage < stage_count_; ++stage, previous = stages, stages.advance()) {
      stages.wait_until_full();
      MATMILL_UNROLL
      for (int level = 0; level < kShape.depth; ++level) {
        const Slab own = slab(stages.slot(), level, row_group);
        accumulator.add(typename Sum::Opened(own), own, 0, [&] {
          if (level == 0 && stage > 0) previous.release();
        });
      }
    }
    accumulator.settle();
  }

  [[nodiscard]] MATMILL_DEVICE bool adds_bias(int k_group) const {
    return p_.epilogue.bias.data && rank_ == 0 && k_group == 0;
  }

  /// Runs the main loop whose wgmma is just tall enough for the tile's tokens.
  template <int kHeight>
  MATMILL_DEVICE void add_products(Sums& sums, int row_group, int k_group) const {
    if constexpr (kHeight > kShape.height_for(1)) {
      if (p_.tile_tokens <= kHeight - 8) return add_products<kHeight - 8>(sums, row_group, k_group);
    }
    const auto keep = [&sums](const auto& accumulator) {
      MATMILL_UNROLL
      for (int i = 0; i < kHeight / 2; ++i) sums[i] = accumulator.parts[0][i];
    };
    if constexpr (kOperands.w4a8()) {
      W4a8Accumulator<kOperands, kHeight, 1, kShape.registers_per_thread() >= kHeight + kW4a8Registers ? 128 : 64>
          accumulator;
      Ring stages = ring(k_group);
      accumulator.template add_stages<kShape.depth>(
          stages, ceil_div(stage_count_ - k_group, kShape.k_groups), kShape.k_groups,
          [&](int slot, int level) { return slab(slot, level, row_group); },
          [](const Ring& stage) { stage.wait_until_full(); }, [](const Ring& stage) { stage.release(); });
      keep(accumulator);
    } else {
      Accumulator<kOperands, kHeight, 1, Budget{kDecodedSteps}> accumulator;
      if constexpr (kOverlapsSlabs) {
        add_overlapped(accumulator, row_group);
      } else {
        for_each_stage(k_group, [&](int slot) {
          MATMILL_UNROLL
          for (int level = 0; level < kShape.depth; ++level) accumulator.add(slab(slot, level, row_group));
          accumulator.settle();
        });
      }
      keep(accumulator);
    }
  }

  MATMILL_DEVICE void accumulate(Sums& sums, int row_warp, int k_group) const {
    const int row_group = row_warp / 4;
    const int warp_column = row_block(row_group) * kSlabRows + row_warp % 4 * 16;
    ResultScales<kOperands, kShape.tokens> scales(p_.epilogue, x_batch_, w_batch_, warp_column, [this](int token) {
      return first_token_ + lesser(token, tokens_ - 1);
    });
    const Bias bias = adds_bias(k_group) ? Bias(p_.epilogue, blockIdx.z, warp_column) : Bias();
    if constexpr (kQuantizesRows) {
      const RowAmaxes<kShape> amaxes(p_, shared_);
      amaxes.gather(k_group * kRowWarps + row_warp);
      scales.set_token_scale(amaxes.scaling(lane_index()).scale);
    }
    add_products<kShape.tokens>(sums, row_group, k_group);
    scales.apply(p_.epilogue, sums);
    if (adds_bias(k_group)) bias.apply(sums);
  }

  MATMILL_DEVICE void accumulate_flipped(Sums& sums, int row_warp, int k_group) const {
    const int first_token = row_warp / 4 * kSlabRows;
    FlippedBlock<kOperands, kShape.finish> block;
    static_assert(kConsumerWarps == 8);
    const Stagger<> stagger;
    for_each_stage(k_group, [&](int slot) {
      MATMILL_UNROLL
      for (int level = 0; level < kShape.depth; ++level) {
        const BlockScales scales = block.start_staged(slab(slot, level, 0), first_token, stagger);
        wgmma_wait<0>();
        block.add_to(sums, scales);
      }
    });
    if (adds_bias(k_group))
      add_flipped_bias(sums, p_.epilogue, blockIdx.z, paired_columns<kShape.finish>(p_.weights, tile_));
  }

  MATMILL_DEVICE void store_own(Sums& sums, const OutputTile& output, int row_warp) const {
    if constexpr (kShape.finish == Finish::gated) apply_flipped_gate(sums, p_.epilogue);
    MATMILL_UNROLL
    for (int i = 0; i < kShape.tokens / 8 / kShape.fragments_per_share(); ++i) {
      const auto fragment = SplitSum<kShape>::fragment_of(sums, row_warp, i);
      output.store_fragment<kShape.flipped()>(fragment.sums, fragment.token,
                                              (tile_ * SplitSum<kShape>::kSharesPerRow + fragment.step) * 16);
    }
  }

  MATMILL_DEVICE void multiply(int warp) const {
    const int row_warp = warp % kRowWarps;
    wait_for_previous_kernel();

    Sums sums = {};
    if constexpr (kShape.flipped()) {
      accumulate_flipped(sums, row_warp, warp / kRowWarps);
    } else {
      accumulate(sums, row_warp, warp / kRowWarps);
    }

    const OutputTile output = {p_.epilogue, static_cast<int>(blockIdx.z), first_token_, tokens_};
    if constexpr (kShape.finishes_in_registers()) {
      if (split_sum().parts() == 1) return store_own(sums, output, row_warp);
    }
    if (p_.split > 1) {
      wait_for_inboxes();
    } else if (inbox_in_ring()) {
      sync_threads(1, kConsumerWarps * kWarpSize);
    }
    split_sum().finish(sums, output, tile_);
  }
};

}  // namespace matmill::kernels
