// The grouped kernel: one persistent launch over unpadded rows, in which each tile picks its own height.
#pragma once

#include "kernels/hopper/accumulator.cuh"
#include "kernels/hopper/grouped_fetch.cuh"
#include "kernels/hopper/rows.cuh"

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
    Tile::stage_ring().init(1 + Fetch::kRowThreads, kConsumerWarps);
    Tile::item_ring().init(kWarpSize, kConsumerWarps + 1 + Fetch::kRowThreads / kWarpSize);
    if (!kShape.gathers && warp_index() == 1 && lane_index() < kTileHeights) prefetch_map(params.tokens[lane_index()]);
    if (thread_index() == 0) {
      Tile::item_wanted().init(1);
      prefetch_weight_map<kOperands>(params.weights);
    }
    publish_barriers();
    sync_block();
    wait_for_previous_kernel();
    if (params.releases_next) release_next_kernel();

    const int warp = uniform(warp_index());
    if (warp >= kConsumerWarps) {
      shrink_registers<kShape.gathers ? 56 : 40>();
      if (warp == kConsumerWarps) {
        Fetch::schedule(params);
      } else if (warp == kConsumerWarps + 1) {
        Fetch::fetch_boxes(params);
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
  static constexpr Operands kOperands = kShape.operands;
  static constexpr int kConsumerWarps = 8;

  static MATMILL_DEVICE void multiply(const Params& p, int warpgroup) {
    Ring stages = Tile::stage_ring();
    Tile::for_each_item([&](const WorkItem& item, const int32_t* x_rows) {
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
          default: task.template run<128>(stages);
        }
      }
    });
  }

  /// One warpgroup's share of one tile.
  struct Task {
    const Params& p;
    const WorkItem& item;
    const int32_t* x_rows;
    int tile;
    int warpgroup;

    template <int kTokens>
    MATMILL_DEVICE void run(Ring& stages) const {
      constexpr int kHalves = kShape.narrow_short_tiles && kTokens <= kMaxShortRows ? 1 : 2;
      const Tile geometry(p, item.expert, kTokens);
      const int columns[2] = {geometry.row_block(tile, warpgroup, 0) * kSlabRows,
                              geometry.row_block(tile, warpgroup, 1) * kSlabRows};
      const int warp_offset = thread_index() % kWarpgroupSize / kWarpSize * 16;
      const auto scales_for = [&](int half) {
        return ResultScales<kOperands, kTokens>(p.epilogue, item.expert, item.expert, columns[half] + warp_offset,
                                                [this](int token) { return x_rows[token]; });
      };
      const ResultScales<kOperands, kTokens> scales[2] = {scales_for(0), scales_for(kHalves - 1)};

      constexpr int kEarlyFragments = kShape.gathers && kTokens == kMaxChunkRows ? 4 : 16;
      Accumulator<kOperands, kTokens, kHalves, Budget{.early_fragments = kEarlyFragments}> accumulator;
      auto& halves = accumulator.parts;
      MATMILL_ROLLED
      for (int stage = 0; stage < geometry.stages(); ++stage, stages.advance()) {
        stages.wait_until_full();
        if constexpr (kShape.gathers) fence_for_async_reads();
        MATMILL_UNROLL
        for (int half = 0; half < 2; ++half)
          accumulator.add(geometry.slab(stages.slot(), warpgroup, half), half % kHalves);
        accumulator.settle();
        stages.release();
      }
      MATMILL_UNROLL
      for (int half = 0; half < kHalves; ++half) {
        // Gathering leaves too few registers to hold the scales from the start.
        (kShape.gathers ? scales_for(half) : scales[half]).apply(p.epilogue, halves[half]);
        if (p.epilogue.bias.data) Bias(p.epilogue, item.expert, columns[half] + warp_offset).apply(halves[half]);
      }

      const OutputTile output = {p.epilogue, item.expert, item.first_row, item.rows};
      const SharedAddress staging = Tile::at(Tile::kLayout.staging);
      if constexpr (kShape.finish == Finish::swiglu) {
        MATMILL_UNROLL
        for (int i = 0; i < kTokens / 2; ++i) halves[0][i] = swiglu(halves[0][i], halves[1][i]);
        write_rows<kTokens>(halves[0], RowWriter<RowContent::activated>{output, 2 * tile * kSlabRows, 2 * kSlabRows},
                            staging);
      } else {
        MATMILL_UNROLL
        for (int half = 0; half < kHalves; ++half) {
          if constexpr (kShape.finish == Finish::direct) {
            store_lines<kTokens>(halves[half], output, columns[half], staging + warpgroup * kStagingBytes);
          } else {
            write_rows<kTokens>(halves[half], pair_writer<kShape.finish>(output, kHalves * tile + half), staging);
          }
        }
      }
    }

    /// Stores the warpgroup's 64 columns in whole 128-byte lines, transposing them in `staging`.
    template <int kTokens>
    MATMILL_DEVICE void store_lines(const float (&sums)[kTokens / 2], const OutputTile& output, int first_column,
                                    SharedAddress staging) const {
      const int thread = thread_index() % kWarpgroupSize;
      const int lane = lane_index();
      const SharedAddress written =
          staging + (lane / 16 * 8 + lane % 8) * kStagedRowBytes + thread / kWarpSize * 32 + lane / 8 % 2 * 16;
      const SharedAddress read = staging + thread / 8 * kStagedRowBytes + thread % 8 * sizeof(Words<4>);
      const int column = first_column + thread % 8 * 8;
      const int tokens_left = column < p.epilogue.columns ? output.tokens - thread / 8 : 0;
      uint16_t* const target = output.address(thread / 8, column);
      MATMILL_UNROLL
      for (int first = 0; first < kTokens; first += kStagedTokens) {
        const int end = lesser(first + kStagedTokens, kTokens);
        sync_threads(1 + warpgroup, kWarpgroupSize);
        MATMILL_UNROLL
        for (int token = first; token < end; token += 16) {
          store_transposed(written + (token - first) * kStagedRowBytes,
                           round_two_fragments(p.epilogue.out.type, sums + token / 2));
        }
        sync_threads(1 + warpgroup, kWarpgroupSize);
        MATMILL_UNROLL
        for (int token = first; token < end; token += 16) {
          const Words<4> line = shared_at<Words<4>>(read + (token - first) * kStagedRowBytes);
          if (token < tokens_left) *reinterpret_cast<Words<4>*>(target + token * p.epilogue.out.row_stride) = line;
        }
      }
    }
  };
};

}  // namespace matmill::kernels
