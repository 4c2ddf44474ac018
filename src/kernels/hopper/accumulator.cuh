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

/// kParts sets of sums, each for 64 weight rows (columns of the output) by kTokens tokens. They come in fragments of 8
/// tokens: sums 4f to 4f + 3 belong to tokens 8f + lane % 4 * 2 + {0, 1, 0, 1} and to rows warp * 16 + lane / 4 + {0,
/// 0, 8, 8}.
template <Operands kOperands, int kTokens, int kParts = 1, Budget kBudget = Budget{}>
struct Accumulator {
  static constexpr int kFragments = kTokens / 8;
  using Sums = float[4 * kFragments];
  Sums parts[kParts] = {};

  /// May leave the tensor cores at work: call settle() before releasing the slab or reading the sums.
  MATMILL_DEVICE void add(const Slab& slab, int part = 0) {
    if constexpr (kOperands.weight_only()) {
      const auto decoder = decoder_for<kOperands>(slab);
      add_decoded(decoder, 0, slab.tokens, part);
      add_decoded(decoder, 1, slab.tokens + kTokens * kPanelBytes, part);
    } else if constexpr (kPromotes) {
      add_promoted(parts[part], slab);
    } else {
      multiply(parts[part], slab, true);
    }
  }

  /// Adds one panel of a weight-only slab, decoding some steps while the tensor cores multiply the previous ones.
  /// All earlier panels are done with when it returns.
  template <class Decoder>
  MATMILL_DEVICE void add_decoded(const Decoder& decoder, int panel, SharedAddress panel_tokens, int part = 0) {
    constexpr int kSteps = kBudget.decoded_steps;
    const uint64_t tokens = panel_descriptor(panel_tokens);
    MATMILL_UNROLL
    for (int first = 0; first < kStepsPerPanel; first += kSteps) {
      uint32_t weights[kSteps][4];
      MATMILL_UNROLL
      for (int i = 0; i < 4 * kSteps; ++i) {
        weights[i / 4][i % 4] = decoder.decode(panel * kStepsPerPanel + first + i / 4, i % 4);
        asm volatile("" : "+r"(weights[i / 4][i % 4])::"memory");  // written before wgmma_begin()
      }
      wgmma_begin();
      MATMILL_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        Wgmma<kTokens, kOperands.x, kOperands.x>::from_registers(parts[part], weights[step],
                                                                 moved(tokens, (first + step) * kStepBytes));
      }
      wgmma_commit();
      wgmma_wait<1>();
    }
  }

  MATMILL_DEVICE void settle() {
    if constexpr (!kPromotes) {
      wgmma_wait<0>();
      MATMILL_UNROLL
      for (Sums& sums : parts) pin(sums);
    }
  }

 private:
  static constexpr bool kPromotes = bits_of(kOperands.x) == 8;
  static constexpr int kTransposedStepBytes = kBoxBytes / kStepsPerPanel;

  Sums block_ = {};  ///< FP8 only

  /// False, but the assembler cannot see that. If it could, it would start the next FP8 block in other registers
  /// before this one has been added, and spill.
  static MATMILL_DEVICE bool never(const Slab& slab) { return slab.weights == 0; }

  static MATMILL_DEVICE void multiply(Sums& target, const Slab& slab, bool keep) {
    const uint64_t weights = panel_descriptor(slab.weights);
    const uint64_t tokens = panel_descriptor(slab.tokens);
    wgmma_begin();
    MATMILL_UNROLL
    for (int step = 0; step < kStepsPerPanel; ++step) {
      Wgmma<kTokens, kOperands.w, kOperands.x>::template from_shared<kOperands.w_transposed, kOperands.x_transposed>(
          target, moved(weights, step * (kOperands.w_transposed ? kTransposedStepBytes : kStepBytes)),
          moved(tokens, step * (kOperands.x_transposed ? kTransposedStepBytes : kStepBytes)), keep || step > 0);
    }
    wgmma_commit();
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
