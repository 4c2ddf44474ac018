// The tiled kernel's consumers: each warpgroup multiplies one slab by all of the tile's tokens.
#pragma once

#include "kernels/hopper/accumulator.cuh"
#include "kernels/hopper/rows.cuh"
#include "kernels/hopper/tiled_fetch.cuh"
#include "kernels/hopper/w4a8.cuh"

namespace matmill::kernels {

template <TiledShape kShape>
class TiledConsumer {
  using Tile = BlockTile<kShape>;

 public:
  MATMILL_DEVICE TiledConsumer(const TiledParams& params, int warpgroup)
      : p_(params), warpgroup_(warpgroup), stages_(Tile::ring(params)) {}

  MATMILL_DEVICE void multiply_all() {
    Tile::for_each(p_, [this](const Tile& tile) MATMILL_INLINED {
      switch (tile.piece.boxes) {
        case 1: multiply<kBoxTokens>(tile); break;
        case 2: multiply<2 * kBoxTokens>(tile); break;
        case 3: multiply<3 * kBoxTokens>(tile); break;
        default: multiply<4 * kBoxTokens>(tile);
      }
    });
    if (is_storing_thread()) wait_for_stores<0>();
    sync_warp();
  }

 private:
  static constexpr Operands kOperands = kShape.operands;
  static constexpr bool kFp8 = kOperands.main_loop() == MainLoop::fp8;

  const TiledParams& p_;
  int warpgroup_;
  Ring stages_;
  int staged_ = 0;

  static MATMILL_DEVICE bool is_storing_thread() { return thread_index() % kWarpgroupSize == 0; }

  template <int kTokens>
  MATMILL_DEVICE void multiply(const Tile& tile) {
    const int column = tile.row_block(warpgroup_) * kSlabRows;
    const int warp_column = column + warp_index() % 4 * 16;
    const int first_token = tile.piece.first_token;
    const ResultScales<kOperands, kTokens> scales(p_.epilogue, tile.x_batch(), tile.w_batch(), warp_column,
                                                  [&](int token) { return lesser(first_token + token, p_.m - 1); });
    float sums[kTokens / 2];
    accumulate_real<kTokens>(sums, p_.m - first_token);
    scales.apply(p_.epilogue, sums);
    if (p_.epilogue.bias.data) Bias(p_.epilogue, tile.piece.batch, warp_column).apply(sums);
    if constexpr (kShape.finish == Finish::direct) {
      MATMILL_UNROLL
      for (int token = 0; token < kTokens; token += kBoxTokens)
        store(sums + token / 2, {2 * column, first_token + token, tile.piece.batch});
      return;
    }
    const OutputTile output = {p_.epilogue, tile.piece.batch, first_token, lesser(kTokens, p_.m - first_token)};
    if constexpr (kShape.finish == Finish::gated) {
      store_gated(sums, output, tile.piece.pair * kSlabRows + warp_index() % 4 * 16);
    } else if constexpr (kShape.finish == Finish::rows) {
      static_assert(sizeof(StagedRows) <= 2 * kShape.staged_boxes * kBoxBytes);
      write_rows<kTokens>(sums, pair_writer(output, tile.piece.pair), Tile::at(0));
    }
  }

  /// Warp w has the gate of 16 columns, and warp w + 4 their up. Of each box, the first finishes the first 32 tokens
  /// and the second the rest. They pass each other the missing sums through two mailboxes in turn, so that one barrier
  /// also says that the other mailbox has been read.
  template <int kSums>
  MATMILL_DEVICE void store_gated(const float (&sums)[kSums], const OutputTile& output, int first_column) {
    constexpr int kShare = kBoxTokens / 4;
    constexpr int kMailboxBytes = kShare * kWarpSize * sizeof(float);
    static_assert(kShape.staged_boxes * kBoxBytes >= 8 * kMailboxBytes);
    const bool has_gate = warpgroup_ == 0;
    const auto mailbox = [this](int warp) {
      return &shared_at<FragmentSums>(Tile::at((staged_ * 8 + warp) * kMailboxBytes)) + lane_index();
    };
    MATMILL_ROLLED
    for (int token = 0; token < output.tokens; token += kBoxTokens, staged_ ^= 1) {
      float kept[kShare];
      MATMILL_UNROLL
      for (int box = 0; box < kSums; box += 2 * kShare) {
        if (2 * box != token) continue;
        MATMILL_UNROLL
        for (int first = 0; first < kShare; first += 4) {
          FragmentSums sent;
          MATMILL_UNROLL
          for (int i = 0; i < 4; ++i) {
            kept[first + i] = has_gate ? sums[box + first + i] : sums[box + kShare + first + i];
            sent.sums[i] = has_gate ? sums[box + kShare + first + i] : sums[box + first + i];
          }
          mailbox(warp_index() ^ 4)[first / 4 * kWarpSize] = sent;
        }
      }
      sync_threads(4 + warp_index() % 4, 2 * kWarpSize);
      float gate[kShare];
      float up[kShare];
      MATMILL_UNROLL
      for (int i = 0; i < kShare; ++i) {
        const FragmentSums received = mailbox(warp_index())[i / 4 * kWarpSize];
        gate[i] = has_gate ? kept[i] : received.sums[i % 4];
        up[i] = has_gate ? received.sums[i % 4] : kept[i];
      }
      apply_gate<kShare>(p_.epilogue, gate, up);
      MATMILL_UNROLL
      for (int i = 0; i < kShare; i += 4)
        output.store_fragment(gate + i, token + warpgroup_ * 32 + 2 * i, first_column);
    }
  }

  /// Runs the main loop whose wgmma is just tall enough for the tile's real tokens. The further sums are zeros.
  template <int kHeight, int kSums>
  MATMILL_DEVICE void accumulate_real(float (&result)[kSums], int tokens) {
    if constexpr (kHeight > kShape.height_for(2 * kSums / kBoxTokens, 1)) {
      if (tokens <= kHeight - 16) return accumulate_real<kHeight - 16>(result, tokens);
    }
    accumulate<kHeight>(result);
    MATMILL_UNROLL
    for (int i = kHeight / 2; i < kSums; ++i) result[i] = 0;
  }

  template <int kTokens>
  MATMILL_DEVICE void accumulate(float* result) requires(kOperands.w4a8()) {
    W4a8Accumulator<kOperands, kTokens, 1, 128, /*kStaggered=*/(kTokens > 128)> sums;
    sums.template add_stages<1>(
        stages_, p_.weights.blocks, 1, [this](int slot, int /*slab*/) { return Tile::slab(p_, slot, warpgroup_); },
        [](const Ring& stage) { stage.wait_until_full(); }, [this](const Ring& stage) { Tile::release(p_, stage); });
    MATMILL_UNROLL
    for (int i = 0; i < kTokens / 2; ++i) result[i] = sums.parts[0][i];
  }

  template <int kTokens>
  MATMILL_DEVICE void accumulate(float* result) requires(!kOperands.w4a8()) {
    // Promoted FP8 sums need their registers twice, so a tall tile is multiplied in two parts.
    constexpr int kParts = kFp8 && kTokens > 128 ? 2 : 1;
    constexpr int kPartTokens = kTokens / kParts;
    Accumulator<kOperands, kPartTokens, kParts,
                Budget{.early_fragments = kShape.finish == Finish::direct ? 16 : 8, .premultiplied = true}>
        sums;
    const auto slab = [&](int first_token = 0) { return Tile::slab(p_, stages_.slot(), warpgroup_, first_token); };
    Ring previous = stages_;
    MATMILL_ROLLED
    for (int block = 0; block < p_.weights.blocks; ++block, stages_.advance()) {
      stages_.wait_until_full();
      if constexpr (kOperands.weight_only()) {
        const auto decoder = decoder_for<kOperands, kTokens>(slab());
        sums.add_decoded(decoder, 0, panel_descriptor(slab().tokens));
        previous = stages_;
        stages_.advance();
        stages_.wait_until_full();
        sums.add_decoded(decoder, 1, panel_descriptor(slab().tokens));
        Tile::release(p_, previous);
        sums.settle();
        Tile::release(p_, stages_);
      } else if constexpr (kFp8) {
        MATMILL_UNROLL
        for (int part = 0; part < kParts; ++part) {
          sums.add(slab(part * kPartTokens), part);
        }
        Tile::release(p_, stages_);
      } else {  // the tensor cores stay one stage ahead
        sums.add(slab());
        wgmma_wait<1>();
        if (block > 0) Tile::release(p_, previous);
        previous = stages_;
      }
    }
    if constexpr (kOperands.main_loop() == MainLoop::halves) {
      sums.settle();
      Tile::release(p_, previous);
    }
    MATMILL_UNROLL
    for (int i = 0; i < kTokens / 2; ++i) result[i] = sums.parts[i / (kPartTokens / 2)][i % (kPartTokens / 2)];
  }

  /// Transposes 64 tokens into a swizzled box in shared memory, which the copy engine then writes out.
  MATMILL_DEVICE void store(const float* sums, BoxOrigin origin) {
    const int lane = lane_index();
    const SharedAddress box = Tile::at((warpgroup_ * kShape.staged_boxes + staged_) * kBoxBytes);
    staged_ = (staged_ + 1) % kShape.staged_boxes;
    if (is_storing_thread()) wait_for_stores<kShape.staged_boxes - 1>();
    sync_threads(1 + warpgroup_, kWarpgroupSize);
    const SharedAddress row =
        box + (lane / 16 * 8 + lane % 8) * kPanelBytes + ((warp_index() % 4 * 2 + lane / 8 % 2) ^ lane % 8) * 16;
    MATMILL_UNROLL
    for (int token = 0; token < kBoxTokens; token += 16) {
      store_transposed(row + token * kPanelBytes, round_two_fragments(p_.epilogue.out.type, sums + token / 2));
    }
    fence_for_async_reads();
    sync_threads(1 + warpgroup_, kWarpgroupSize);
    if (is_storing_thread()) store_box(p_.out, origin, box);
  }
};

}  // namespace matmill::kernels
