// The main loop for 4-bit weights and FP8 tokens, which all three kernels share.
//
// A warp is held up while it starts its products, so little can hide beside them: the other warpgroup's products cover
// all that lies between. That is kept short by decoding the next slab amid the promotion of this one's sums, since the
// two use different units.
#pragma once

#include "kernels/fp8_decoders.cuh"
#include "kernels/hopper/decoders.cuh"
#include "kernels/hopper/ring.cuh"
#include "kernels/mma/instructions.cuh"
#include "kernels/wgmma.cuh"

namespace matmill::kernels {

/// Its sums are arranged as an Accumulator's. Promotion needs their registers twice, so a tile of over kMostAtOnce
/// tokens is multiplied in two turns, by the same decoded weights.
template <Operands kOperands, int kTokens, int kParts, int kMostAtOnce, bool kStaggered = false>
class W4a8Accumulator {
 public:
  using Sums = float[kTokens / 2];
  Sums parts[kParts] = {};

  /// Adds `count` stages, `step` slots apart, of kSlabs slabs each: `slab_of(slot, i)` goes to part i % kParts. It
  /// holds one stage while it waits for the next.
  template <int kSlabs, class SlabOf, class Await, class Release>
  MATMILL_DEVICE void add_stages(Ring& stages, int count, int step, SlabOf slab_of, Await await, Release release) {
    if (count <= 0) return;
    await(stages);
    find(slab_of(stages.slot(), 0));
    decode();
    pin_weights();
    MATMILL_ROLLED
    for (int left = count; left > 0; --left) {
      const Ring current = stages;
      MATMILL_UNROLL
      for (int i = 0; i < kSlabs; ++i) {
        add(parts[i % kParts], [&]() MATMILL_INLINED {
          if (i + 1 < kSlabs) return find(slab_of(current.slot(), i + 1));
          stages.advance(step);
          // After the last slab, its stage's first is decoded again, in vain, which spares a branch.
          find(slab_of(left > 1 ? stages.slot() : current.slot(), 0));
          if (left > 1) await(stages);
        });
      }
      release(current);
    }
  }

 private:
  static constexpr bool kInteger = is_integer(kOperands.encoding);
  static constexpr packed::SlabLayout kLayout = kOperands.slab_layout();
  /// How many times the sums are promoted for each slab.
  static constexpr int kGroups = kInteger ? kLayout.scales_per_row : 1;
  static constexpr int kFirstTurn = kTokens <= kMostAtOnce ? kTokens : round_up(kTokens / 2, 8);
  static constexpr int kTurns = kFirstTurn == kTokens ? 1 : 2;

  using Share = PackedShare<kOperands>;

  Stagger<kStaggered> stagger_;
  Slab slab_;
  uint64_t tokens_;
  Fp8Step weights_[kStepsPerPanel];
  typename Share::Scales scales_;
  float block_[kFirstTurn / 2] = {};

  static MATMILL_DEVICE int thread() { return thread_index() % kWarpgroupSize; }

  /// Of the thread's two rows.
  static MATMILL_DEVICE SharedAddress scales_of(const Slab& slab) {
    return slab.weights + kLayout.code_bytes + thread() / 4 * (2 * kLayout.scales_per_row * kLayout.scale_size);
  }

  static MATMILL_DEVICE SharedAddress codes_of(const Slab& slab, int step) {
    return slab.weights + (step / 2 * kWarpgroupSize + thread()) * sizeof(Words<4>) + step % 2 * sizeof(Words<2>);
  }

  MATMILL_DEVICE void pin_weights() {
    MATMILL_UNROLL
    for (int i = 0; i < 4 * kStepsPerPanel; ++i) asm volatile("" : "+r"(weights_[i / 4][i % 4])::"memory");
  }

  MATMILL_DEVICE void find(const Slab& slab) {
    slab_ = slab;
    tokens_ = held_panel_descriptor(slab.tokens);
  }

  MATMILL_DEVICE void decode() {
    Share share;
    share.read(thread(), [this]<class T>(T& part, int offset) { part = shared_at<T>(slab_.weights + offset); });
    scales_ = share.scales;
    MATMILL_UNROLL
    for (int step = 0; step < kStepsPerPanel; ++step) {
      const Words<2> words = {{share.code_word(2 * step), share.code_word(2 * step + 1)}};
      if constexpr (kInteger) {
        const uint32_t zero_points = kOperands.asymmetric ? share.zero_points[Share::group_of(2 * step)] : 0;
        Int4AsFp8::decode<kOperands.asymmetric>(weights_[step], words, zero_points);
      } else {
        Mxfp4AsFp8::usual(scales_).decode(weights_[step], words, step);
      }
    }
  }

  /// Reads one step at a time, as registers are short.
  static MATMILL_DEVICE bool is_too_wide(const Slab& slab, const Mxfp4AsFp8& decoder) {
    bool found = false;
    MATMILL_ROLLED
    for (int step = 0; step < kStepsPerPanel; ++step)
      found |= decoder.is_too_wide(shared_at<Words<2>>(codes_of(slab, step)), step);
    return ballot(found) != 0;
  }

  /// For a warp that has found an unusual MXFP4 scale.
  MATMILL_DEVICE void decode_again(Sums& sums, const Slab& slab, float (&scales)[2]) {
    const Mxfp4AsFp8 decoder = Mxfp4AsFp8::fitted(scales_);
    if (is_too_wide(slab, decoder)) {
      add_group_by_group(sums, slab);
      MATMILL_UNROLL
      for (int i = 0; i < 4 * kStepsPerPanel; ++i) weights_[i / 4][i % 4] = 0;
    } else {
      MATMILL_UNROLL
      for (int step = 0; step < kStepsPerPanel; ++step)
        decoder.decode(weights_[step], shared_at<Words<2>>(codes_of(slab, step)), step);
      scales[0] = decoder.scale(0), scales[1] = decoder.scale(1);
    }
    pin_weights();
  }

  /// Starts the product of a group's steps by one turn's tokens.
  MATMILL_DEVICE void start(int turn, int group) {
    constexpr int kSteps = kStepsPerPanel / kGroups;
    const auto multiply = [&]<int kHeight>() {
      MATMILL_UNROLL
      for (int step = group * kSteps; step < (group + 1) * kSteps; ++step) {
        Wgmma<kHeight, kOperands.decoded_fp8(), kOperands.x>::from_registers(
            reinterpret_cast<float(&)[kHeight / 2]>(block_), weights_[step],
            moved(tokens_, turn * kFirstTurn * kPanelBytes + step * kStepBytes), step % kSteps > 0 || never(slab_));
      }
    };
    wgmma_begin();
    if (turn == 0) {
      multiply.template operator()<kFirstTurn>();
    } else if constexpr (kTurns > 1) {
      multiply.template operator()<kTokens - kFirstTurn>();
    }
    wgmma_commit();
  }

  /// Adds the slab that is decoded, and decodes the next.
  template <class FindNext>
  MATMILL_DEVICE void add(Sums& sums, FindNext find_next) {
    float scales[2];
    if constexpr (!kInteger) {
      const Mxfp4AsFp8 usual = Mxfp4AsFp8::usual(scales_);
      scales[0] = scales[1] = usual.scale(0);
      if (__builtin_expect(ballot(usual.misses_a_scale()) != 0, false)) decode_again(sums, slab_, scales);
    }
    MATMILL_UNROLL
    for (int round = 0; round < kGroups * kTurns; ++round) {
      const int turn = round % kTurns;
      const bool is_last = round + 1 == kGroups * kTurns;
      stagger_([&]() MATMILL_INLINED { start(turn, round / kTurns); });
      if constexpr (kInteger) {
        MATMILL_UNROLL
        for (int row = 0; row < 2; ++row) scales[row] = decode_half<kOperands.scale>(scales_.word[round / kTurns], row);
      }
      if (is_last) find_next();
      wgmma_wait<0>();
      pin(block_);
      MATMILL_UNROLL
      for (int i = 0; i < (turn == 0 ? kFirstTurn : kTokens - kFirstTurn) / 2; ++i) {
        float& sum = sums[turn * kFirstTurn / 2 + i];
        sum = exact_fma(block_[i], scales[i / 2 % 2], sum);
      }
      if (is_last) decode();
      pin(sums);
      if (is_last) pin_weights();
    }
  }

  /// For a warp whose MXFP4 scales lie too far apart. It cannot start a wgmma alone, so it multiplies in f16.
  static MATMILL_DEVICE void add_group_by_group(Sums& sums, const Slab& slab) {
    constexpr uint32_t kGaps[2] = {Mxfp4AsFp8::kNeutralGap, Mxfp4AsFp8::kNeutralGap};
    const int token = lane_index() / 4;
    MATMILL_ROLLED
    for (int fragment = 0; fragment < kTokens / 8; ++fragment) {
      const SharedAddress row = slab.tokens + (8 * fragment + token) * kPanelBytes + lane_index() % 4 * 4;
      float total[4] = {};
      MATMILL_ROLLED
      for (int run = 0; run < 2 * kStepsPerPanel; ++run) {
        Fp8Step codes;
        Mxfp4AsFp8::decode(codes, {{shared_at<uint32_t>(codes_of(slab, run / 2) + run % 2 * 4), 0}}, kGaps);
        uint32_t weights[4];
        MATMILL_UNROLL
        for (int i = 0; i < 4; ++i) weights[i] = widen_fp8<DType::e5m2>(half_of(codes[i % 2], i / 2));
        const uint32_t tokens = shared_at<uint32_t>(row + 16 * (run ^ token));
        float product[4] = {};
        add_product<DType::f16>(product, weights, widen_fp8<kOperands.x>(half_of(tokens, 0)),
                                widen_fp8<kOperands.x>(half_of(tokens, 1)));
        MATMILL_UNROLL
        for (int i = 0; i < 4; ++i) {
          const float scale = decode_e8m0(shared_at<uint8_t>(scales_of(slab) + run / 2 * 2 + i / 2));
          total[i] = exact_fma(product[i], scale, total[i]);
        }
      }
      MATMILL_UNROLL
      for (int i = 0; i < kTokens / 2; ++i) add_product_if(i / 4 == fragment, sums[i], total[i % 4], 1);
    }
  }
};

}  // namespace matmill::kernels
