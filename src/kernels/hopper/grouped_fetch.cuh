// The grouped kernel's producers: a warp for the copy engine, and up to two for what it cannot copy.
#pragma once

#include "kernels/hopper/grouped_tile.cuh"

namespace matmill::kernels {

template <GroupedShape kShape>
class GroupedFetch {
  using Tile = GroupedTile<kShape>;
  static constexpr Operands kOperands = kShape.operands;

 public:
  /// A kernel that sums has other work for the second warp.
  static constexpr int kRowThreads = kShape.gathers || kOperands.scales_slabs() ? (kShape.sums ? 1 : 2) * kWarpSize : 0;

  /// For one thread. While the previous kernel and the plan end, pulls into L2 what the block would read in its
  /// `stage`th stage if every expert had one tall chunk. Some block soon wants that, unless the expert has no rows.
  static MATMILL_DEVICE void prefetch_weights(const GroupedParams& p, int stage) {
    const int number = static_cast<int>(blockIdx.x + gridDim.x * (stage / p.weights.blocks));
    const Tile geometry(p, number / p.order.tall.tiles, kMaxChunkRows);
    if (geometry.expert >= p.experts) return;
    MATMILL_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int row_block = geometry.row_block(number % p.order.tall.tiles, i % 2, i / 2);
      SlabRow<kOperands>(p.weights, geometry.expert, row_block, Eviction::normal)
          .prefetch_to_l2(stage % p.weights.blocks);
    }
  }

  static MATMILL_DEVICE void fetch_boxes(const GroupedParams& p) {
    constexpr int kLookahead = 2;  // stages before an item ends; a claim made earlier lengthens the tail
    Ring stages = Tile::stage_ring();
    Tile::for_each_item([&](const WorkItem item, const int32_t*) {
      const Tile geometry(p, item.expert, tile_height(item));
      const Eviction eviction = p.evict_first && (!item.tall || kShape.sums) ? Eviction::first : Eviction::normal;
      const int paired_stages = p.pairs_stages && !geometry.narrow ? geometry.stages() / 2 * 2 : 0;
      int until_next = greater(item.tiles * geometry.stages() - kLookahead, 0);
      const auto count_down = [&](int count) {
        if (until_next >= 0 && until_next < count && lane_index() == 0) Tile::item_wanted().arrive();
        until_next -= count;
      };
      for (int tile = item.first_tile; tile < item.first_tile + item.tiles; ++tile) {
        const auto row = [&](int i) {
          return SlabRow<kOperands>(p.weights, item.expert, geometry.row_block(tile, i / 2, i % 2), eviction,
                                    geometry.row_shift(i % 2));
        };
        const SlabRow<kOperands> rows[4] = {row(0), row(1), row(2), row(3)};
        int stage = 0;
        MATMILL_ROLLED
        for (; !kOperands.decodes_weights() && stage < paired_stages; stage += 2) {
          count_down(2);
          fetch_stages<2>(item, geometry, rows, stage, stages);
        }
        MATMILL_ROLLED
        for (; stage < geometry.stages(); ++stage) {
          count_down(1);
          fetch_stages<1>(item, geometry, rows, stage, stages);
        }
      }
    });
  }

  /// Block scales and gathered tokens. As in SlabRow, addresses are worked out once per item.
  static MATMILL_DEVICE void fetch_rows(const GroupedParams& p) {
    const int thread = thread_index() % kRowThreads;
    Ring stages = Tile::stage_ring();
    Tile::for_each_item([&](const WorkItem item, const int32_t* x_rows) {
      const Tile geometry(p, item.expert, tile_height(item));
      const Gather gather(p.token_rows, x_rows, item.rows);
      // The second half of a thread's scales are of further tokens or, in a narrow tile, of the next block.
      constexpr int kScales = kMaxChunkRows / kRowThreads;
      const auto token = [&](int i) { return thread + (geometry.narrow ? i % (kScales / 2) : i) * kRowThreads; };
      ScaleRow token_scales[kScales];
      MATMILL_UNROLL
      for (int i = 0; i < kScales; ++i) token_scales[i] = ScaleRow(p.token_scales, item.expert, x_rows[token(i)]);
      for (int tile = item.first_tile; tile < item.first_tile + item.tiles; ++tile) {
        const ScaleRow weight_scales =
            slab_scales(p.weights, item.expert, geometry.row_block(tile, thread % 2, thread / 2 % 2));
        MATMILL_ROLLED
        for (int stage = 0; stage < geometry.stages(); ++stage, stages.advance()) {
          const auto block = [&](int half) { return lesser(geometry.block(stage, half), p.weights.blocks - 1); };
          const auto slab = [&](int half) { return geometry.slab(stages.slot(), 0, half); };
          const Barrier full = stages.acquire();
          if constexpr (kShape.gathers) gather.fetch(slab(0).tokens, geometry.height, stage);
          if constexpr (kOperands.scales_token_blocks()) {
            MATMILL_UNROLL
            for (int i = 0; i < kScales; ++i) {
              const int half = 2 * i / kScales;
              if (token(i) < item.rows) token_scales[i].fetch(slab(half).token_scales + 4 * token(i), block(half));
            }
          }
          if (kOperands.scales_slabs() && thread < 4)
            weight_scales.fetch(slab(0).weight_scale + 4 * thread, block(thread / 2));
          full.arrive_after_copies();
        }
      }
    });
    wait_for_copies();
  }

 private:
  /// Memory is some 5% faster if it is asked for 256 bytes of a row at a time, which in a wide tile takes two stages.
  /// A box of tokens may take in rows of the next expert, or padding. Their sums are never stored.
  template <int kCount>
  static MATMILL_DEVICE void fetch_stages(const WorkItem& item, const Tile& geometry,
                                          const SlabRow<kOperands> (&rows)[4], int first, Ring& stages) {
    constexpr int kWeightBytes = kShape.weight_bytes();
    const GroupedParams& p = geometry.params;
    const int panels = kShape.gathers ? 0 : (kCount == 1 && geometry.narrow ? 2 : 1) * Tile::kPanels;
    const int panel_bytes = geometry.height * kPanelBytes;
    int slots[kCount];
    Barrier full[kCount];
    MATMILL_UNROLL
    for (int i = 0; i < kCount; ++i, stages.advance()) {
      slots[i] = stages.slot();
      full[i] = stages.acquire();
    }
    if (!elect_one()) return;
    MATMILL_UNROLL
    for (const Barrier barrier : full) barrier.arrive_expecting(kWeightBytes + panels * panel_bytes);
    MATMILL_UNROLL
    for (int slab = 0; slab < 4; ++slab) {
      MATMILL_UNROLL
      for (int i = 0; i < kCount; ++i) {
        const int block = kCount == 1 ? geometry.block(first, slab % 2) : first + i;
        rows[slab].fetch(geometry.slab(slots[i], slab / 2, slab % 2).weights, block, full[i]);
      }
    }
    MATMILL_UNROLL
    for (int i = 0; i < kCount; ++i) {
      MATMILL_UNROLL
      for (int panel = 0; panel < 2 * Tile::kPanels; ++panel) {
        const BoxOrigin origin = {((first + i) * panels + panel) * kPanelBytes, item.first_row,
                                  p.x_per_expert ? item.expert : 0};
        const SharedAddress to = geometry.slab(slots[i], 0, 0).tokens + panel * panel_bytes;
        if (panel < panels) copy_box(to, p.tokens[tile_kind(item)], origin, full[i], Eviction::normal);
      }
    }
  }

  /// Eight threads copy one row of a panel, each its 16 bytes to their place in the swizzle.
  class Gather {
   public:
    MATMILL_DEVICE Gather(const TokenRows& x, const int32_t* x_rows, int rows) : x_(x), rows_(uniform(rows)) {
      MATMILL_UNROLL
      for (int i = 0; i < kRounds; ++i) chunks_[i] = x_rows[8 * i + first_row()] * x.row_chunks;
    }

    /// The whole height of the tile may be copied; x_rows repeats the last real one.
    MATMILL_DEVICE void fetch(SharedAddress tokens, int height, int block) const {
      const int chunk = thread_index() % 8;
      MATMILL_ROLLED
      for (int panel = 0; panel < Tile::kPanels; ++panel) {
        const int start = (block * Tile::kPanels + panel) * kPanelBytes + 16 * chunk;
        const SharedAddress to = tokens + (panel * height + first_row()) * kPanelBytes + 16 * (chunk ^ first_row());
        const bool real = start < x_.row_bytes;
        const uint8_t* const from = x_.data + (real ? start : 0);
        MATMILL_UNROLL
        for (int i = 0; i < kRounds; ++i) {
          if ((i == 2 || i % 4 == 0) && 8 * i >= rows_) break;
          copy_chunk(to + 8 * i * kPanelBytes, stepped(from, chunks_[i], 16), real);
        }
      }
    }

   private:
    static constexpr int kRounds = kMaxChunkRows / 8;

    static MATMILL_DEVICE int first_row() { return warp_index() % 2 * 4 + lane_index() / 8; }

    const TokenRows& x_;
    int rows_;
    uint32_t chunks_[kRounds];
  };
};

}  // namespace matmill::kernels
