// The tiled kernel's geometry and producers: a warp for the operands, and two for block scales.
#pragma once

#include "kernels/hopper/accumulator.cuh"
#include "kernels/hopper/ring.cuh"
#include "kernels/hopper/tiled_scales.cuh"
#include "kernels/hopper/weights.cuh"

namespace matmill::kernels {

constexpr int kScaleThreads = 2 * kWarpSize;

/// A block's piece, and where the block keeps its operands.
template <TiledShape kShape>
struct BlockTile {
  static constexpr Operands kOperands = kShape.operands;

  const TiledParams& p;
  Piece piece;

  static MATMILL_DEVICE SharedAddress at(int offset) { return shared_address(shared_memory()) + offset; }
  static MATMILL_DEVICE Ring ring(const TiledParams& p) { return {at(p.layout.barriers), p.layout.stages}; }
  static MATMILL_DEVICE void release(const TiledParams& p, const Ring& stage) {
    stage.release_to_cluster(p.schedule.cluster());
  }

  static MATMILL_DEVICE Piece piece_of(const TiledParams& p, int number) {
    return p.schedule.piece(number, rank_in_cluster());
  }

  template <class Work>
  static MATMILL_DEVICE void for_each(const TiledParams& p, Work work) {
    MATMILL_ROLLED
    for (int number = cluster_index(); number < p.schedule.pieces; number += cluster_count()) {
      const BlockTile tile = {p, piece_of(p, number)};
      if (tile.piece.boxes > 0) work(tile);
    }
  }

  [[nodiscard]] MATMILL_DEVICE int x_batch() const { return p.x_batches > 1 ? piece.batch : 0; }
  [[nodiscard]] MATMILL_DEVICE int w_batch() const { return p.w_batches > 1 ? piece.batch : 0; }

  [[nodiscard]] MATMILL_DEVICE int row_block(int warpgroup) const {
    return paired_row_block<kShape.finish>(p.weights, piece.pair, warpgroup);
  }

  /// The slab's weights and weight scale come with the first panel of its block.
  static MATMILL_DEVICE Slab slab(const TiledParams& p, int slot, int warpgroup, int first_token = 0) {
    constexpr int kSlabBytes = kOperands.slab_bytes();
    constexpr int kFixedScaleBytes = scale_stage_bytes(kShape, 0);
    constexpr int kScaleBytesPerBox = scale_stage_bytes(kShape, 1) - kFixedScaleBytes;
    const SharedAddress scales = at(p.layout.scales + slot * (kFixedScaleBytes + p.layout.boxes * kScaleBytesPerBox));
    return {at(p.layout.weights + (2 * slot + warpgroup) * kSlabBytes),
            at(p.layout.tokens + slot * p.layout.boxes * kBoxBytes + first_token * kPanelBytes), scales + 4 * warpgroup,
            scales + 4 * first_token};
  }
};

template <TiledShape kShape>
class TiledFetch {
  using Tile = BlockTile<kShape>;
  static constexpr Operands kOperands = kShape.operands;
  static constexpr int kPanels = kOperands.panels();

 public:
  /// For one thread. Pulls the first weights into L2 while the block is set up and the previous kernel ends.
  static MATMILL_DEVICE void prefetch_weights(const TiledParams& p) {
    const Tile tile = {p, Tile::piece_of(p, cluster_index())};
    MATMILL_UNROLL
    for (int i = 0; i < 2; ++i) {
      if (p.schedule.sharing == Sharing::weights && i != rank_in_cluster()) continue;
      MATMILL_UNROLL
      for (int block = 0; block < 2; ++block) slab_row(tile, i).prefetch_to_l2(block);
    }
  }

  /// For one thread.
  static MATMILL_DEVICE void fetch_operands(const TiledParams& p) {
    Ring stages = Tile::ring(p);
    wait_for_previous_kernel();
    Tile::for_each(p, [&](const Tile& tile) {
      switch (p.schedule.sharing) {
        case Sharing::nothing: return fetch_tile<Sharing::nothing>(tile, stages);
        case Sharing::tokens: return fetch_tile<Sharing::tokens>(tile, stages);
        case Sharing::weights: break;
      }
      fetch_tile<Sharing::weights>(tile, stages);
    });
    // The block must outlive the other block's last signals to its barriers. Flipped consumers wait for one stage more.
    MATMILL_ROLLED
    for (int slot = 0; slot < p.layout.stages; ++slot, stages.advance()) stages.acquire().arrive();
  }

  /// Thread t serves token t of each box. It reads the scales of four blocks at once, and stores them multiplied by
  /// the weights' scale, which both slabs share. Without FP8 tokens, thread t stores that of slab t.
  static MATMILL_DEVICE void fetch_scales(const TiledParams& p) {
    constexpr int kAtOnce = 4;
    const int thread = thread_index() % kScaleThreads;
    Ring stages = Tile::ring(p);
    wait_for_previous_kernel();
    Tile::for_each(p, [&](const Tile& tile) {
      MATMILL_ROLLED
      for (int first = 0; first < p.weights.blocks; first += kAtOnce) {
        const float weight =
            *weight_scales<kShape.finish>(p, tile.piece).at(lesser(first + thread % kAtOnce, p.weights.blocks - 1));
        Words<kAtOnce> tokens[kMostBoxes];
        if constexpr (kOperands.scales_token_blocks()) {
          MATMILL_UNROLL
          for (int box = 0; box < kMostBoxes; ++box) {
            const int token = tile.piece.first_token + box * kBoxTokens + thread;
            if (box < tile.piece.boxes)
              tokens[box] =
                  read_four_scales(p, token_scales(p, tile.piece, token).from(first), p.weights.blocks - first);
          }
        }
        MATMILL_UNROLL
        for (int i = 0; i < kAtOnce * kPanels; ++i) {
          if (first + i / kPanels >= p.weights.blocks) break;
          const float scale = shuffle(weight, i / kPanels + thread % 2 * kAtOnce);
          const Barrier full = stages.acquire();
          const Slab slab = Tile::slab(p, stages.slot(), 0);
          if constexpr (kOperands.scales_token_blocks()) {
            MATMILL_UNROLL
            for (int box = 0; box < kMostBoxes; ++box) {
              if (box >= tile.piece.boxes) break;
              shared_at<float>(slab.token_scales + 4 * (box * kBoxTokens + premultiplied_place(thread))) =
                  bits_float(tokens[box].word[i]) * scale;
            }
          } else if (thread < 2) {
            shared_at<float>(slab.weight_scale + 4 * thread) = scale;
          }
          full.arrive();
          stages.advance();
        }
      }
    });
  }

 private:
  static MATMILL_DEVICE SlabRow<kOperands> slab_row(const Tile& tile, int warpgroup) {
    return {tile.p.weights, tile.w_batch(), tile.row_block(warpgroup), tile.p.eviction};
  }

  /// Of what a pair shares, each block fetches every other slab or box for both.
  template <Sharing kSharing>
  static MATMILL_DEVICE void fetch_tile(const Tile& tile, Ring& stages) {
    const TiledParams& p = tile.p;
    const int own_slab = kSharing == Sharing::weights ? rank_in_cluster() : 0;
    const int own_box = kSharing == Sharing::tokens ? rank_in_cluster() : 0;
    const SlabRow<kOperands> rows[2] = {slab_row(tile, own_slab), slab_row(tile, 1)};
    // Transposed tokens have no rows that could be left out.
    const int tokens = kOperands.x_transposed
                           ? tile.piece.boxes * kBoxTokens
                           : greater(lesser(tile.piece.boxes * kBoxTokens, p.m - tile.piece.first_token), 0);
    MATMILL_ROLLED
    for (int block = 0; block < p.weights.blocks; ++block) {
      MATMILL_UNROLL
      for (int panel = 0; panel < kPanels; ++panel, stages.advance()) {
        const Slab to = Tile::slab(p, stages.slot(), own_slab, own_box * kBoxTokens);
        const Barrier full = stages.acquire();
        full.arrive_expecting(tokens * kPanelBytes + (panel == 0 ? 2 * kOperands.slab_bytes() : 0));
        if (panel == 0 && kSharing == Sharing::weights) {
          rows[0].fetch_for_pair(to.weights, block, full);
        } else if (panel == 0) {
          rows[0].fetch(to.weights, block, full);
          rows[1].fetch(to.weights + kOperands.slab_bytes(), block, full);
        }
        fetch_tokens<kSharing == Sharing::tokens>(tile, block * kPanels + panel, tokens, to.tokens, full);
      }
    }
    if constexpr (kShape.flipped()) {
      MATMILL_ROLLED
      for (; stages.slot() > 0; stages.advance()) stages.acquire().arrive();  // the rest of the lap stays empty
    }
  }

  template <bool kShared>
  static MATMILL_DEVICE void fetch_tokens(const Tile& tile, int panel, int tokens, SharedAddress to, Barrier full) {
    MATMILL_UNROLL
    for (int i = 0; i < kMostBoxes; i += kShared ? 2 : 1) {
      const int first = ((kShared ? rank_in_cluster() : 0) + i) * kBoxTokens;
      if (first >= tokens) break;
      const TensorMap& map = first + kBoxTokens <= tokens ? tile.p.tokens : tile.p.last_tokens;
      const int token = tile.piece.first_token + first;
      const BoxOrigin origin = kOperands.x_transposed ? BoxOrigin{2 * token, panel * kSlabRows, tile.x_batch()}
                                                      : BoxOrigin{panel * kPanelBytes, token, tile.x_batch()};
      if constexpr (kShared) {
        copy_box_to_pair(to + i * kBoxBytes, map, origin, full, Eviction::normal);
      } else {
        copy_box(to + i * kBoxBytes, map, origin, full, Eviction::normal);
      }
    }
  }
};

}  // namespace matmill::kernels
