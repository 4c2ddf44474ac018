// The grouped kernel: one persistent launch over unpadded rows, in which each tile picks its own height.
#pragma once

#include "kernels/hopper/accumulator.cuh"
#include "kernels/hopper/grouped_fetch.cuh"
#include "kernels/hopper/grouped_lines.cuh"
#include "kernels/hopper/grouped_schedule.cuh"
#include "kernels/hopper/grouped_sum.cuh"
#include "kernels/hopper/rows.cuh"
#include "kernels/hopper/w4a8.cuh"

namespace matmill::kernels {

template <GroupedShape kShape>
class Grouped {
 public:
  using Params = GroupedParams;
  static constexpr int kThreads = kGroupedThreads;
  static constexpr int kMinBlocks = 1;

  static MATMILL_DEVICE void run(const Params& params) {
    // A stage is full after one arrival for the boxes and one per row thread. The scheduler's lanes fill an item, and
    // every other working warp reads it.
    if (thread_index() == 0) {
      Tile::stage_ring().init(1 + Fetch::kRowThreads, kConsumerWarps);
      Tile::item_ring().init(kWarpSize, kConsumerWarps + 1 + Fetch::kRowThreads / kWarpSize);
      Tile::item_wanted().init(1);
    }
    if constexpr (kShape.sums) SliceProgress<kShape>::clear();
    if (!kShape.gathers && warp_index() == 1 && lane_index() < kTileHeights) prefetch_map(params.tokens[lane_index()]);
    if (thread_index() == 2 * kWarpSize) prefetch_weight_map<kOperands>(params.weights);
    publish_barriers();
    sync_block();
    const int warp = uniform(warp_index());
    if (elect_one()) {
      MATMILL_ROLLED
      for (int stage = warp; stage < params.prefetch_stages; stage += kThreads / kWarpSize)
        Fetch::prefetch_weights(params, stage);
    }
    sync_warp();
    if (!kShape.may_await_progress() || params.awaited_tiles == 0) wait_for_previous_kernel();
    if (params.releases_next) release_next_kernel();

    if (warp >= kConsumerWarps) {
      shrink_registers<kShape.gathers ? 56 : 40>();
      if (warp == kConsumerWarps) {
        GroupedSchedule<kShape>(params).run();
      } else if (warp == kConsumerWarps + 1) {
        Fetch::fetch_boxes(params);
      } else if (kShape.sums && warp == kConsumerWarps + 3) {
        SliceProgress<kShape>::follow(params);
      } else if constexpr (Fetch::kRowThreads > 0) {
        Fetch::fetch_rows(params);
      }
    } else {
      grow_registers<kShape.gathers ? 224 : 232>();
      multiply(params, warp / 4);
    }
  }

 private:
  using Tile = GroupedTile<kShape>;
  using Fetch = GroupedFetch<kShape>;
  using Lines = LineWriter<kShape.sums>;
  static constexpr Operands kOperands = kShape.operands;
  static constexpr int kConsumerWarps = 8;

  static MATMILL_DEVICE SharedAddress staging_of(int warpgroup) {
    return Tile::at(Tile::kLayout.staging + warpgroup * kStagingBytes);
  }

  static MATMILL_DEVICE void multiply(const Params& p, int warpgroup) {
    Ring stages = Tile::stage_ring();
    WeightedSum<kShape> sum(p);
    Tile::for_each_item([&](const WorkItem& item, const int32_t* x_rows) MATMILL_INLINED {
      if constexpr (kShape.sums) sum.catch_up(item.slice);
      const int height = uniform(tile_height(item));
      const int end = uniform(item.first_tile + item.tiles);
      MATMILL_ROLLED
      for (int tile = uniform(item.first_tile); tile < end; ++tile) {
        const Task task = {p, item, x_rows, tile, warpgroup};
        switch (height) {
          case 16: task.template run<16>(stages); break;
          case 32: task.template run<32>(stages); break;
          case 64: task.template run<64>(stages); break;
          case 96: task.template run<96>(stages); break;
          default: task.run_tallest(stages);
        }
      }
    });
    if constexpr (kShape.sums) sum.finish();
  }

  /// One warpgroup's share of one tile.
  struct Task {
    const Params& p;
    const WorkItem& item;
    const int32_t* x_rows;
    int tile;
    int warpgroup;

    MATMILL_DEVICE void run_tallest(Ring& stages) const {
      if constexpr (kOperands.scales_token_blocks() && kShape.finish == Finish::direct && !kShape.gathers) {
        run_flipped(stages);
      } else if constexpr (kOperands.scales_token_blocks() && kShape.finish == Finish::gated) {
        p.stores_lines ? run_flipped(stages) : run<kMaxChunkRows>(stages);
      } else {
        run<kMaxChunkRows>(stages);
      }
    }

    /// The warpgroup multiplies half of the tokens by all four slabs; see flipped.cuh.
    MATMILL_DEVICE void run_flipped(Ring& stages) const {
      const Tile geometry(p, item.expert, kMaxChunkRows);
      const int first_token = warpgroup * kSlabRows;
      FlippedSums halves[2] = {};
      FlippedBlock<kOperands, kShape.finish> block;
      const Stagger<!kShape.gathers> stagger;  // gathering leaves no register for it
      MATMILL_ROLLED
      for (int stage = 0; stage < geometry.stages(); ++stage, stages.advance()) {
        wait_for(stages);
        MATMILL_UNROLL
        for (int half = 0; half < 2; ++half) {
          const BlockScales scales = block.start_staged(geometry.slab(stages.slot(), 0, half), first_token, stagger);
          wgmma_wait<0>();
          if (half == 1) stages.release();
          block.add_to(halves[half], scales);
        }
      }
      const Lines writer = {{p.epilogue, item.expert, item.first_row, item.rows}, staging_of(warpgroup)};
      MATMILL_UNROLL
      for (int half = 0; half < 2; ++half) {
        const int column = geometry.row_block(tile, 0, half) * kSlabRows;
        if (p.epilogue.bias.data)
          add_flipped_bias(halves[half], p.epilogue, item.expert, {{column, column + kSlabRows}});
        if constexpr (kShape.finish == Finish::direct) writer.write_flipped(halves[half], first_token, column);
      }
      if constexpr (kShape.finish == Finish::gated) {
        apply_gate<kSlabRows>(p.epilogue, halves[0], halves[1]);
        if (p.epilogue.out.type != DType::e4m3)
          return writer.write_flipped(halves[0], first_token, 2 * tile * kSlabRows);
        sync_threads(3, 2 * kWarpgroupSize);  // the other warpgroup may still read a shorter tile's staged rows
        writer.write_quantized(halves[0], first_token, tile);
      }
    }

    static MATMILL_DEVICE void wait_for(const Ring& stage) {
      stage.wait_until_full();
      if constexpr (kShape.gathers) fence_for_async_reads();
    }

    template <int kHalves, class Sums>
    MATMILL_DEVICE void add_stages(Sums& sums, const Tile& geometry, Ring& stages) const {
      MATMILL_ROLLED
      for (int stage = 0; stage < geometry.stages(); ++stage, stages.advance()) {
        wait_for(stages);
        MATMILL_UNROLL
        for (int half = 0; half < 2; ++half) sums.add(geometry.slab(stages.slot(), warpgroup, half), half % kHalves);
        sums.settle();
        stages.release();
      }
    }

    /// add_stages() for tiles that are bound by decoding, which goes on with the next stage while this one's products
    /// end. The assembler cannot leave those running from one round of a loop to the next.
    template <int kHalves, class Sums>
    MATMILL_DEVICE void add_decoding_ahead(Sums& sums, const Tile& geometry, Ring& stages) const {
      const auto slab = [&](const Ring& stage, int half) { return geometry.slab(stage.slot(), warpgroup, half); };
      wait_for(stages);
      typename Sums::Opened opened(slab(stages, 0));
      MATMILL_ROLLED
      for (int left = geometry.stages(); left > 0; --left, stages.advance()) {
        sums.add(opened, slab(stages, 0));
        sums.add(slab(stages, 1), kHalves - 1);
        if (left > 1) {
          Ring next = stages;
          next.advance();
          wait_for(next);
          opened = typename Sums::Opened(slab(next, 0));
        }
        sums.settle();
        stages.release();
      }
    }

    template <int kTokens, int kHalves>
    static MATMILL_DEVICE auto accumulator_for() {
      if constexpr (kOperands.w4a8()) {
        return W4a8Accumulator<kOperands, kTokens, kHalves, 96>{};
      } else {
        constexpr int kEarlyFragments = kShape.gathers && kTokens == kMaxChunkRows ? 4 : 16;
        return Accumulator<kOperands, kTokens, kHalves, Budget{.early_fragments = kEarlyFragments}>{};
      }
    }

    template <int kTokens>
    MATMILL_DEVICE void run(Ring& stages) const {
      constexpr int kHalves = kShape.narrow_short_tiles && kTokens <= kMaxShortRows ? 1 : 2;
      const Tile geometry(p, item.expert, kTokens);
      const int columns[2] = {geometry.row_block(tile, warpgroup, 0) * kSlabRows,
                              geometry.row_block(tile, warpgroup, 1) * kSlabRows + geometry.row_shift(1)};
      const int warp_offset = thread_index() % kWarpgroupSize / kWarpSize * 16;
      const auto scales_for = [&](int half) {
        return ResultScales<kOperands, kTokens>(p.epilogue, item.expert, item.expert, columns[half] + warp_offset,
                                                [this](int token) { return x_rows[token]; });
      };
      const ResultScales<kOperands, kTokens> scales[2] = {scales_for(0), scales_for(kHalves - 1)};

      auto accumulator = accumulator_for<kTokens, kHalves>();
      auto& halves = accumulator.parts;
      if constexpr (kOperands.w4a8()) {
        accumulator.template add_stages<2>(
            stages, geometry.stages(), 1, [&](int slot, int half) { return geometry.slab(slot, warpgroup, half); },
            [](const Ring& stage) { wait_for(stage); }, [](const Ring& stage) { stage.release(); });
      } else if constexpr (kOperands.weight_only() && kTokens <= kMaxShortRows) {
        add_decoding_ahead<kHalves>(accumulator, geometry, stages);
      } else {
        add_stages<kHalves>(accumulator, geometry, stages);
      }
      MATMILL_UNROLL
      for (int half = 0; half < kHalves; ++half) {
        // Gathering leaves too few registers to hold the scales from the start.
        (kShape.gathers ? scales_for(half) : scales[half]).apply(p.epilogue, halves[half]);
        if (p.epilogue.bias.data) Bias(p.epilogue, item.expert, columns[half] + warp_offset).apply(halves[half]);
      }

      const OutputTile output = {p.epilogue, item.expert, item.first_row, item.rows};
      const SharedAddress staging = staging_of(0);
      if constexpr (kShape.finish == Finish::gated) {
        apply_gate<kTokens / 2>(p.epilogue, halves[0], halves[1]);
        // Only a layer gathers, and its intermediate is aligned. The general epilogue would triple the time to compile.
        constexpr bool kAlwaysLines = kShape.gathers && !kOperands.scales_token_blocks();
        if (kAlwaysLines || (p.stores_lines && p.epilogue.out.type != DType::e4m3))
          return Lines{output, staging_of(warpgroup)}.template write<kTokens>(halves[0],
                                                                              (2 * tile + warpgroup) * kSlabRows);
        write_rows<kTokens>(halves[0], RowWriter<RowContent::activated>{output, 2 * tile * kSlabRows, 2 * kSlabRows},
                            staging);
      } else {
        MATMILL_UNROLL
        for (int half = 0; half < kHalves; ++half) {
          if constexpr (kShape.finish == Finish::direct) {
            Lines{output, staging_of(warpgroup)}.template write<kTokens>(halves[half], columns[half]);
          } else {
            write_rows<kTokens>(halves[half], pair_writer(output, kHalves * tile + half), staging);
          }
        }
      }
    }
  };
};

}  // namespace matmill::kernels
