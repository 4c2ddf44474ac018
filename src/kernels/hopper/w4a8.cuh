// The main loop for 4-bit weights and FP8 tokens, which all three kernels share.
//
// A slab is multiplied in two halves. The second is decoded while the tensor cores work on the first, and the next
// slab's first while they work on the second, in the registers that the first has just left. Only the promotion of the
// sums has nothing of its own warpgroup's beside it, and the other warpgroups' products fill that time.
#pragma once

#include "kernels/fp8_decoders.cuh"
#include "kernels/hopper/decoders.cuh"
#include "kernels/hopper/ring.cuh"
#include "kernels/mma/instructions.cuh"
#include "kernels/wgmma.cuh"

namespace matmill::kernels {

/// Its sums are arranged as an Accumulator's. Promotion needs their registers twice, so a tile of over kMostAtOnce
/// tokens is multiplied in two turns, by the same decoded weights.
template <Operands kOperands, int kTokens, int kParts, int kMostAtOnce>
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
    open(slab_of(stages.slot(), 0));
    decode_half_slab(0, first_codes_);
    MATMILL_ROLLED
    for (int left = count; left > 0; --left) {
      const Ring current = stages;
      stages.advance(step);
      MATMILL_UNROLL
      for (int i = 0; i < kSlabs; ++i) {
        const bool ends_stage = i + 1 == kSlabs;
        add(parts[i % kParts], !ends_stage || left > 1, [&]() MATMILL_INLINED {
          if (ends_stage) await(stages);
          open(ends_stage ? slab_of(stages.slot(), 0) : slab_of(current.slot(), i + 1));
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

  // The addresses are worked out beside the decoding, where the tensor cores do not wait for them.
  Slab opened_;
  uint64_t tokens_;
  Words<4> first_codes_;
  Fp8Step weights_[kStepsPerPanel];
  float block_[kFirstTurn / 2] = {};
  Mxfp4AsFp8 mxfp4_;
  bool is_too_wide_ = false;  ///< for a whole warp, which then drops what wgmma makes of the slab

  static MATMILL_DEVICE int thread() { return thread_index() % kWarpgroupSize; }

  /// Of the thread's two rows.
  static MATMILL_DEVICE SharedAddress scales_of(const Slab& slab) {
    return slab.weights + kLayout.code_bytes + thread() / 4 * (2 * kLayout.scales_per_row * kLayout.scale_size);
  }

  static MATMILL_DEVICE SharedAddress codes_of(const Slab& slab, int step) {
    return slab.weights + (step / 2 * kWarpgroupSize + thread()) * sizeof(Words<4>) + step % 2 * sizeof(Words<2>);
  }

  MATMILL_DEVICE void open(const Slab& slab) {
    if constexpr (!kInteger) mxfp4_ = Mxfp4AsFp8(shared_at<Words<2>>(scales_of(slab)));
    opened_ = slab;
    tokens_ = held_panel_descriptor(slab.tokens);
    first_codes_ = shared_at<Words<4>>(codes_of(slab, 0));
    if constexpr (!kInteger) {
      is_too_wide_ = false;
      if (__builtin_expect(ballot(mxfp4_.may_be_too_wide()) == 0, true)) return;
      bool found = false;
      MATMILL_ROLLED
      for (int step = 0; step < kStepsPerPanel; ++step)
        found |= mxfp4_.is_too_wide(shared_at<Words<2>>(codes_of(slab, step)), step);
      is_too_wide_ = ballot(found) != 0;
    }
  }

  MATMILL_DEVICE void decode_half_slab(int half, Words<4> codes) {
    MATMILL_UNROLL
    for (int step = 2 * half; step < 2 * half + 2; ++step) {
      const Words<2> words = {{codes.word[step % 2 * 2], codes.word[step % 2 * 2 + 1]}};
      if constexpr (kInteger) {
        const int pair = thread() / 4 * kGroups + step * kGroups / kStepsPerPanel;
        const uint32_t zero_points =
            kOperands.asymmetric ? shared_at<uint16_t>(opened_.weights + kLayout.zero_points_start() + 2 * pair) : 0;
        Int4AsFp8::decode<kOperands.asymmetric>(weights_[step], words, zero_points);
      } else {
        mxfp4_.decode(weights_[step], words, step);
      }
      MATMILL_UNROLL
      for (uint32_t& four : weights_[step]) asm volatile("" : "+r"(four)::"memory");
    }
  }

  /// Starts the product of `count` steps by one turn's tokens.
  MATMILL_DEVICE void start(int turn, int first_step, int count, bool keep) {
    const auto multiply = [&]<int kHeight>() {
      MATMILL_UNROLL
      for (int step = first_step; step < first_step + count; ++step) {
        Wgmma<kHeight, kOperands.decoded_fp8(), kOperands.x>::from_registers(
            reinterpret_cast<float(&)[kHeight / 2]>(block_), weights_[step],
            moved(tokens_, turn * kFirstTurn * kPanelBytes + step * kStepBytes), keep || step > first_step);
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

  MATMILL_DEVICE void promote(Sums& sums, int turn, const float (&scales)[2], bool wanted) {
    wgmma_wait<0>();
    pin(block_);
    MATMILL_UNROLL
    for (int i = 0; i < (turn == 0 ? kFirstTurn : kTokens - kFirstTurn) / 2; ++i)
      add_product_if(wanted, sums[turn * kFirstTurn / 2 + i], block_[i], scales[i / 2 % 2]);
    pin(sums);
  }

  [[nodiscard]] MATMILL_DEVICE float scale(const Slab& slab, int group, int row) const {
    if constexpr (kInteger) return decode_half<kOperands.scale>(shared_at<uint32_t>(scales_of(slab) + 4 * group), row);
    return mxfp4_.scale(row);
  }

  /// Adds the slab that was opened last.
  template <class OpenNext>
  MATMILL_DEVICE void add(Sums& sums, bool has_next, OpenNext open_next) {
    constexpr int kSteps = kStepsPerPanel / kGroups;
    const Slab slab = opened_;
    const bool is_too_wide = is_too_wide_;
    MATMILL_UNROLL
    for (int group = 0; group < kGroups; ++group) {
      float scales[2];
      MATMILL_UNROLL
      for (int turn = 0; turn < kTurns; ++turn) {
        start(turn, group * kSteps, lesser(kSteps, 2), never(slab));
        if (group + turn == 0) decode_half_slab(1, shared_at<Words<4>>(codes_of(slab, 2)));
        if constexpr (kGroups == 1) start(turn, 2, 2, true);
        if (turn == 0) scales[0] = scale(slab, group, 0), scales[1] = scale(slab, group, 1);
        if (group + 1 == kGroups && turn + 1 == kTurns) {
          if (has_next) open_next();
          if constexpr (kGroups == 1) wgmma_wait<1>();  // within a branch, the assembler would never free the registers
          if (has_next) decode_half_slab(0, first_codes_);
        }
        promote(sums, turn, scales, !is_too_wide);
      }
    }
    if constexpr (!kInteger) {
      if (__builtin_expect(is_too_wide, false)) add_group_by_group(sums, slab);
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
