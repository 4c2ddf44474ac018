// The tile kernel: any number of tokens, dense or grouped, on cp.async and mma.sync. All warps fetch and all multiply.
// Weights are the A operand, so each is decoded once for all of a tile's tokens.
#pragma once

#include "kernels/mma/tile_output.cuh"
#include "kernels/mma/tile_transposed.cuh"

namespace matmill::kernels {

template <TileShape kShape>
MATMILL_DEVICE auto tile_tokens(const TileParams& p, const Tile& tile, int stage) {
  if constexpr (kShape.operands.x_transposed) {
    return TransposedTokens<kShape>(p, tile, stage);
  } else {
    return TileTokens<kShape>(p, tile, stage);
  }
}

template <TileShape kShape>
MATMILL_DEVICE auto tile_weights(const TileParams& p, const Tile& tile, int stage) {
  if constexpr (kShape.operands.packed()) {
    return PackedWeights<kShape>(p, tile, stage);
  } else if constexpr (kShape.operands.w_transposed) {
    return TransposedWeights<kShape>(p, tile, stage);
  } else {
    return PlainWeights<kShape>(p, tile, stage);
  }
}

template <TileShape kShape>
class Tiles {
 public:
  using Params = TileParams;
  static constexpr int kThreads = kShape.threads();
  static constexpr int kMinBlocks = kShape.blocks_per_sm();

  static MATMILL_DEVICE void run(const Params& params) {
    const bool prefetches = kMayPrefetch && params.groups.kind == IndexKind::none;  // whose tiles need no index
    if (!prefetches) wait_for_previous_kernel();
    auto number = static_cast<uint32_t>(block_index());
    for (bool has_more = true; has_more;) {
      const auto [tile, count] = TileOrder<kShape>::find(params, number);
      number += static_cast<uint32_t>(block_count());
      has_more = number < count;
      if (tile.segment.rows <= 0) continue;
      Tiles product(params, tile);
      if (prefetches) {
        product.prefetch_weights();
        wait_for_previous_kernel();
      }
      product.fill_ring();
      // Asking for the scales and the bias first hides their loads, but the tallest tiles have no registers to spare.
      constexpr bool kAsksFirst = kShape.tokens <= 64;
      TileOutput<kShape> output;
      if (kAsksFirst) output.read_columns(params, tile);
      Sums sums = {};
      product.multiply(sums);
      if (params.releases_next) release_next_kernel();
      if (!kAsksFirst) output.read_columns(params, tile);
      output.write(params, tile, sums);
      sync_block();
    }
  }

 private:
  using Sums = typename TileOutput<kShape>::Sums;
  using Fragments = TokenFragments<kShape>;
  static constexpr Operands kOperands = kShape.operands;
  /// Where a kernel starts before the previous one has ended, and the weights take longer than the product.
  static constexpr bool kMayPrefetch = MATMILL_ARCH >= 900 && kShape.teams() > 1 && kShape.tokens <= 64;
  static constexpr uint32_t kRingBytes = kShape.stages * kShape.stage_bytes();
  // A stage is multiplied in passes over the tokens, and a pass in turns of a few fragments.
  static constexpr int kPasses = kRunSteps / kShape.pass_steps();
  static constexpr int kPassTurns = kShape.tokens / kFragmentTokens / Fragments::kCount;
  static constexpr int kTurns = kPasses * kPassTurns;

  const Params& p_;
  // k is walked backwards, so that its ragged end is the first fetch and the main loop never meets it.
  int lowest_stage_;
  int highest_stage_;
  decltype(tile_tokens<kShape>(p_, Tile{}, 0)) tokens_;
  decltype(tile_weights<kShape>(p_, Tile{}, 0)) weights_;

  MATMILL_DEVICE Tiles(const Params& params, const Tile& tile)
      : p_(params),
        lowest_stage_(block_row() * params.stages_per_split),
        highest_stage_(lesser(lowest_stage_ + params.stages_per_split, ceil_div(tile.k, kShape.stage_depth())) - 1),
        tokens_(tile_tokens<kShape>(params, tile, highest_stage_)),
        weights_(tile_weights<kShape>(params, tile, highest_stage_)) {}

  /// Makes a group of copies even where there is no such stage, so that the waits can count them.
  template <bool kPadded>
  MATMILL_DEVICE void fetch(uint32_t slot, int stage) {
    weights_.template fetch<kPadded>(p_, slot, stage, stage >= lowest_stage_);
    tokens_.template fetch<kPadded>(p_, slot, stage, stage >= lowest_stage_);
    commit_copies();
  }

  /// Leaves out a ragged stage, which reaches past the weight's end.
  MATMILL_DEVICE void prefetch_weights() const {
    if constexpr (kMayPrefetch) {
      const int first = (highest_stage_ + 1) * kShape.stage_depth() > p_.ranges.rows ? 1 : 0;
      MATMILL_ROLLED
      for (int i = first; i <= lesser(kShape.stages - 1, highest_stage_ - lowest_stage_); ++i) weights_.prefetch(i);
    }
  }

  MATMILL_DEVICE void fill_ring() {
    fetch<true>(0, highest_stage_);
    MATMILL_ROLLED
    for (int i = 1; i < kShape.stages; ++i) fetch<false>(i * kShape.stage_bytes(), highest_stage_ - i);
  }

  /// Each turn's operands are loaded and decoded during the one before. So a stage's last turn is already in registers
  /// at the one barrier, which both hands its slot back and shows the next. After the last stage that reads leftovers.
  MATMILL_DEVICE void multiply(Sums& sums) {
    WeightFragments<kShape> weights[2];
    Fragments tokens[2];
    uint32_t slot = 0;
    wait_for_copies<kShape.stages - 1>();
    sync_block();
    weights_.open(slot, highest_stage_);
    tokens_.load(tokens[0], slot, 0, 0);
    weights_.decode(weights[0], slot, 0);
    MATMILL_ROLLED
    for (int stage = highest_stage_; stage >= lowest_stage_; --stage) {
      const uint32_t next_slot = slot + kShape.stage_bytes() == kRingBytes ? 0 : slot + kShape.stage_bytes();
      MATMILL_UNROLL
      for (int turn = 0; turn < kTurns; ++turn) {
        const int pass = turn / kPassTurns;
        const int next = (turn + 1) % kTurns;
        // Decoding has a whole pass to hide in. A warp has copied its own weights, so it needs no other for that.
        if (turn % kPassTurns == (kOperands.weight_only() ? 0 : kPassTurns - 1)) {
          if (pass == kPasses - 1) {
            wait_for_copies<kShape.stages - 2>();
            sync_warp();
            weights_.open(next_slot, stage - 1);
          }
          weights_.decode(weights[(pass + 1) % 2], pass == kPasses - 1 ? next_slot : slot, (pass + 1) % kPasses);
        }
        if (next == 0) sync_block();
        tokens_.load(tokens[next % 2], next == 0 ? next_slot : slot, next / kPassTurns,
                     next % kPassTurns * Fragments::kCount);
        if (next == 0) fetch<false>(slot, stage - kShape.stages);
        add_turn(sums + turn % kPassTurns * Fragments::kCount, weights[pass % 2], tokens[turn % 2]);
      }
      slot = next_slot;
    }
  }

  /// The FP8 instruction keeps fewer bits than float32 has, so its sums are promoted at once, and scaled on the way.
  /// Those of int4 that must stay exact are scaled alike.
  static MATMILL_DEVICE void add_turn(float (*sums)[kWarpStrips][4], const WeightFragments<kShape>& weights,
                                      const Fragments& tokens) {
    float fresh[Fragments::kCount][kWarpStrips][4] = {};
    MATMILL_UNROLL
    for (int i = 0; i < kShape.pass_steps() * Fragments::kCount * kWarpStrips; ++i) {
      const int strip = i % kWarpStrips;
      const int fragment = i / kWarpStrips % Fragments::kCount;
      const int step = i / (kWarpStrips * Fragments::kCount);
      const uint32_t* const words = tokens.of(fragment, step);
      if constexpr (kShape.in_fp8()) {
        add_fp8_product<kOperands.w, kOperands.x>(fresh[fragment][strip], weights.words[strip][step], words[0],
                                                  words[1]);
      } else {
        add_product<kOperands.x, true>((kOperands.exact ? fresh : sums)[fragment][strip], weights.words[strip][step],
                                       words[0], words[1]);
      }
    }
    if constexpr (kShape.in_fp8() || kOperands.exact) {
      MATMILL_UNROLL
      for (int i = 0; i < 4 * Fragments::kCount * kWarpStrips; ++i) {
        const int strip = i / 4 % kWarpStrips;
        const int fragment = i / (4 * kWarpStrips);
        float scale =
            kOperands.exact ? weights.row_scales[strip][i / 2 % 2] : bits_float(tokens.scales[fragment].word[i % 2]);
        if constexpr (kOperands.scales_slabs()) scale = exact_mul(scale, weights.scales[strip]);
        sums[fragment][strip][i % 4] = exact_fma(fresh[fragment][strip][i % 4], scale, sums[fragment][strip][i % 4]);
      }
    }
  }
};

}  // namespace matmill::kernels
