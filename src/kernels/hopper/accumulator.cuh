// The format policies: how a warpgroup adds one slab's product to its sums.
#pragma once

#include "kernels/hopper/decoders.cuh"
#include "kernels/wgmma.cuh"

namespace matmill::kernels {

/// What the registers at hand allow.
struct Budget {
  int decoded_steps = 4;       ///< how many times 16 columns of quantized weights are decoded at once
  int early_fragments = 4;     ///< how many fragments' block scales are read while the tensor cores work
  bool premultiplied = false;  ///< the tokens' block scales already include the slab's
};

/// Where a token's premultiplied scale lies, so that a thread reads those of two fragments at once.
MATMILL_DEVICE int premultiplied_place(int token) {
  return token / 16 * 16 + token % 8 / 2 * 4 + token / 8 % 2 * 2 + token % 2;
}

/// Starts the product of two panels in shared memory, given by their descriptors, and adds it to `sums` if `keep`.
template <DType kA, DType kB, bool kTransposesA = false, bool kTransposesB = false, int kSums>
MATMILL_DEVICE void multiply_panels(float (&sums)[kSums], uint64_t a, uint64_t b, bool keep) {
  constexpr int kTransposedStepBytes = kBoxBytes / kStepsPerPanel;
  wgmma_begin();
  MATMILL_UNROLL
  for (int step = 0; step < kStepsPerPanel; ++step) {
    Wgmma<2 * kSums, kA, kB>::template from_shared<kTransposesA, kTransposesB>(
        sums, moved(a, step * (kTransposesA ? kTransposedStepBytes : kStepBytes)),
        moved(b, step * (kTransposesB ? kTransposedStepBytes : kStepBytes)), keep || step > 0);
  }
  wgmma_commit();
}

/// kParts sets of sums, each for 64 weight rows (columns of the output) by kTokens tokens. They come in fragments of 8
/// tokens: sums 4f to 4f + 3 belong to tokens 8f + lane % 4 * 2 + {0, 1, 0, 1} and to rows warp * 16 + lane / 4 + {0,
/// 0, 8, 8}.
template <Operands kOperands, int kTokens, int kParts = 1, Budget kBudget = Budget{}>
struct Accumulator {
  static_assert(kOperands.main_loop() != MainLoop::none && !kOperands.w4a8());
  static constexpr int kFragments = kTokens / 8;
  using Sums = float[4 * kFragments];
  using Opened = OpenedSlab<kOperands, kTokens, kBudget.decoded_steps>;
  Sums parts[kParts] = {};

  /// May leave the tensor cores at work: call settle() before releasing the slab or reading the sums. Calls take the
  /// parts in turn.
  MATMILL_DEVICE void add(const Slab& slab, int part = 0) {
    if constexpr (kOperands.weight_only()) {
      add(Opened(slab), slab, part);
    } else if constexpr (kPromotes) {
      add_promoted(parts[part], slab);
    } else {
      multiply(parts[part], slab, true);
    }
  }

  /// add() for a weight-only slab. Opening it beforehand hides the wait for the slab before.
  MATMILL_DEVICE void add(const Opened& opened, const Slab& slab, int part = 0) {
    add(opened, slab, part, [] {});
  }

  /// The same, which calls `after_earlier` as soon as all earlier slabs are done with.
  template <class Call>
  MATMILL_DEVICE void add(const Opened& opened, const Slab& slab, int part, Call after_earlier) {
    if constexpr (kScalesSums) scale_block(parts[(part + kParts - 1) % kParts]);
    Sums& target = kScalesSums ? block_ : parts[part];
    const uint64_t tokens = held_panel_descriptor(slab.tokens);
    multiply(target, opened.weights, tokens, !kScalesSums);
    after_earlier();
    MATMILL_UNROLL
    for (int first = kSteps; first < kStepsPerSlab; first += kSteps) {
      const int bytes = first / kStepsPerPanel * slab.panel_bytes + first % kStepsPerPanel * kStepBytes;
      add_steps(target, opened.decoder, first, moved(tokens, bytes));
    }
    if constexpr (kScalesSums) {
      row_scales_[0] = opened.decoder.scale(0);
      row_scales_[1] = opened.decoder.scale(1);
      block_waits_ = true;
    }
  }

  /// Adds one panel of a weight-only slab, decoding some steps while the tensor cores multiply the previous ones.
  /// All earlier panels are done with when it returns.
  template <class Decoder>
  MATMILL_DEVICE void add_decoded(const Decoder& decoder, int panel, uint64_t tokens) {
    static_assert(kParts == 1);
    MATMILL_UNROLL
    for (int first = 0; first < kStepsPerPanel; first += kSteps)
      add_steps(parts[0], decoder, panel * kStepsPerPanel + first, moved(tokens, first * kStepBytes));
  }

  MATMILL_DEVICE void settle() {
    if constexpr (kScalesSums) {
      scale_block(parts[kParts - 1]);
    } else if constexpr (!kPromotes) {
      wgmma_wait<0>();
      MATMILL_UNROLL
      for (Sums& sums : parts) pin(sums);
    }
  }

 private:
  static constexpr bool kPromotes = kOperands.multiplies_fp8();
  static constexpr bool kScalesSums = kOperands.scales_slab_sums(kTokens);
  static constexpr int kSteps = kBudget.decoded_steps;
  using Weights = uint32_t[kSteps][4];

  Sums block_ = {};  ///< one slab's product, if it is promoted or scaled
  float row_scales_[2] = {};
  bool block_waits_ = false;  ///< for those scales

  static MATMILL_DEVICE void multiply(Sums& target, const Slab& slab, bool keep) {
    multiply_panels<kOperands.w, kOperands.x, kOperands.w_transposed, kOperands.x_transposed>(
        target, panel_descriptor(slab.weights), panel_descriptor(slab.tokens), keep);
  }

  static MATMILL_DEVICE void multiply(Sums& target, const Weights& weights, uint64_t tokens, bool keep) {
    wgmma_begin();
    MATMILL_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      Wgmma<kTokens, kOperands.x, kOperands.x>::from_registers(target, weights[step], moved(tokens, step * kStepBytes),
                                                               keep || step > 0);
    }
    wgmma_commit();
    wgmma_wait<1>();
  }

  template <class Decoder>
  static MATMILL_DEVICE void add_steps(Sums& target, const Decoder& decoder, int first, uint64_t tokens) {
    Weights weights;
    decode_steps(weights, decoder, first);
    multiply(target, weights, tokens, true);
  }

  MATMILL_DEVICE void scale_block(Sums& sums) {
    if (!block_waits_) return;
    wgmma_wait<0>();
    pin(block_);
    MATMILL_UNROLL
    for (int i = 0; i < 4 * kFragments; ++i) sums[i] = __fmaf_rn(block_[i], row_scales_[i / 2 % 2], sums[i]);
    pin(sums);
    block_waits_ = false;
  }

  /// FP8 tensor cores keep only about 14 bits of a sum, so each block's is added in float32.
  MATMILL_DEVICE void add_promoted(Sums& sums, const Slab& slab) {
    struct alignas(8) ScalePair {
      float token[2];
    };
    const auto scales_of = [&slab](int fragment) {
      if constexpr (kOperands.scales_token_blocks() && kBudget.premultiplied) {
        const Words<4> four =
            (&shared_at<Words<4>>(slab.token_scales + lane_index() % 4 * sizeof(four)))[fragment / 2 * 4];
        return ScalePair{{bits_float(four.word[fragment % 2 * 2]), bits_float(four.word[fragment % 2 * 2 + 1])}};
      } else if constexpr (kOperands.scales_token_blocks()) {
        const float weight = shared_at<float>(slab.weight_scale);
        const ScalePair pair =
            (&shared_at<ScalePair>(slab.token_scales + lane_index() % 4 * sizeof(pair)))[4 * fragment];
        return ScalePair{{pair.token[0] * weight, pair.token[1] * weight}};
      } else {
        return ScalePair{{1, 1}};
      }
    };
    constexpr int kEarly = lesser(kFragments, kBudget.early_fragments);
    ScalePair early[kEarly];
    multiply(block_, slab, never(slab));
    MATMILL_UNROLL
    for (int fragment = 0; fragment < kEarly; ++fragment) early[fragment] = scales_of(fragment);
    wgmma_wait<0>();
    pin(block_);
    MATMILL_UNROLL
    for (int fragment = 0; fragment < kFragments; ++fragment) {
      const ScalePair scales = fragment < kEarly ? early[fragment % kEarly] : scales_of(fragment);
      MATMILL_UNROLL
      for (int i = 4 * fragment; i < 4 * fragment + 4; ++i)
        sums[i] = __fmaf_rn(block_[i], scales.token[i % 2], sums[i]);
    }
    pin(sums);
  }
};

}  // namespace matmill::kernels
