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
      // Asking for the scales and the bias first hides their loads, but tall tiles have no registers to spare.
      constexpr bool kAsksFirst = kShape.tokens <= 32;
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
  using FragmentSums = float[kWarpStrips][4];
  using Fragments = TokenFragments<kShape>;
  static constexpr Operands kOperands = kShape.operands;
  /// Where a kernel starts before the previous one has ended, and the weights take longer than the product.
  static constexpr bool kMayPrefetch = MATMILL_ARCH >= 900 && kShape.teams() > 1 && kShape.tokens <= 64;
  /// The FP8 instruction keeps fewer bits than float32 has, so its sums last for one run. Those of int4 that must stay
  /// exact last for one group at most.
  static constexpr bool kScalesSums = kShape.in_fp8() || kOperands.exact;
  static constexpr int kUnscaledSteps = kOperands.exact ? lesser(kOperands.group_size / 16, kRunSteps) : kRunSteps;
  static constexpr uint32_t kRingBytes = kShape.stages * kShape.stage_bytes();
  // Each step of a run passes over all tokens, in turns of a few fragments. If a turn took two steps, the assembler
  // would hold all tokens in registers at once.
  static constexpr int kStepTurns = kShape.tokens / kFragmentTokens / Fragments::kCount;
  static constexpr int kTurns = kRunSteps * kStepTurns;

  const Params& p_;
  // k is walked backwards, so that its ragged end is the first fetch and the main loop never meets it.
  int lowest_stage_;
  int highest_stage_;
  decltype(tile_tokens<kShape>(p_, Tile{}, 0)) tokens_;
  decltype(tile_weights<kShape>(p_, Tile{}, 0)) weights_;

  MATMILL_DEVICE Tiles(const Params& params, const Tile& tile)
      : p_(params),
        lowest_stage_(first_stage(tile) + block_row() * params.stages_per_split),
        highest_stage_(lesser(lowest_stage_ + params.stages_per_split,
                              first_stage(tile) + ceil_div(tile.k, kShape.stage_depth())) -
                       1),
        tokens_(tile_tokens<kShape>(params, tile, highest_stage_)),
        weights_(tile_weights<kShape>(params, tile, highest_stage_)) {}

  /// A range of FP8 starts with a stage. Transposed operands count their stages from wherever theirs starts.
  static MATMILL_DEVICE int first_stage(const Tile& tile) {
    return kShape.scales_groups() ? tile.first_k / kShape.stage_depth() : 0;
  }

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
      const int first = (highest_stage_ + 1) * kShape.stage_depth() > p_.k ? 1 : 0;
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
    WeightFragments weights[2];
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
      Sums unscaled = {};
      MATMILL_UNROLL
      for (int turn = 0; turn < kTurns; ++turn) {
        const int step = turn / kStepTurns;
        const int next = (turn + 1) % kTurns;
        // Decoding has a whole step to hide in. A warp has copied its own weights, so it needs no other for that.
        if (turn % kStepTurns == (kOperands.weight_only() ? 0 : kStepTurns - 1)) {
          if (step == kRunSteps - 1) {
            wait_for_copies<kShape.stages - 2>();
            sync_warp();
            weights_.open(next_slot, stage - 1);
          }
          weights_.decode(weights[(step + 1) % 2], step == kRunSteps - 1 ? next_slot : slot, (step + 1) % kRunSteps);
        }
        if (next == 0) sync_block();
        tokens_.load(tokens[next % 2], next == 0 ? next_slot : slot, next / kStepTurns,
                     next % kStepTurns * Fragments::kCount);
        if (next == 0) fetch<false>(slot, stage - kShape.stages);
        const int first = turn % kStepTurns * Fragments::kCount;
        add_turn((kScalesSums ? unscaled : sums) + first, weights[step % 2], tokens[turn % 2]);
        if (kScalesSums && (step + 1) % kUnscaledSteps == 0)
          promote(sums + first, unscaled + first, weights[step % 2], tokens[turn % 2]);
      }
      slot = next_slot;
    }
  }

  static MATMILL_DEVICE void add_turn(FragmentSums* sums, const WeightFragments& weights, const Fragments& tokens) {
    MATMILL_UNROLL
    for (int i = 0; i < Fragments::kCount * kWarpStrips; ++i) {
      const int strip = i % kWarpStrips;
      const int fragment = i / kWarpStrips;
      const uint32_t* const words = tokens.words[fragment / 2] + fragment % 2 * 2;
      if constexpr (kShape.in_fp8()) {
        add_fp8_product<kOperands.w, kOperands.x>(sums[fragment][strip], weights.words[strip][0], words[0], words[1]);
      } else {
        add_product<kOperands.x, true>(sums[fragment][strip], weights.words[strip][0], words[0], words[1]);
      }
    }
  }

  /// Scales `unscaled`, and moves it into the sums.
  static MATMILL_DEVICE void promote(FragmentSums* sums, FragmentSums* unscaled, const WeightFragments& weights,
                                     const Fragments& tokens) {
    MATMILL_UNROLL
    for (int i = 0; i < 4 * Fragments::kCount * kWarpStrips; ++i) {
      const int strip = i / 4 % kWarpStrips;
      const int fragment = i / (4 * kWarpStrips);
      const float of_row = weights.scales[strip][i / 2 % 2];
      const float of_token = kShape.in_fp8() ? bits_float(tokens.scales[fragment].word[i % 2]) : 1;
      const float scale = kOperands.exact ? of_row : kShape.scales_runs() ? exact_mul(of_token, of_row) : of_token;
      float& share = unscaled[fragment][strip][i % 4];
      sums[fragment][strip][i % 4] = exact_fma(share, scale, sums[fragment][strip][i % 4]);
      share = 0;
    }
  }
};

}  // namespace matmill::kernels
