// The decoders of slabs in shared memory.
#pragma once

#include "kernels/decoders.cuh"
#include "kernels/hopper/ptx.cuh"

namespace matmill::kernels {

/// The shared-memory addresses of one slab's operands.
struct Slab {
  SharedAddress weights;
  SharedAddress tokens;
  SharedAddress weight_scale;  ///< fp8_block: one float
  SharedAddress token_scales;  ///< fp8_block with FP8 tokens: a float per token
  int panel_bytes = 0;         ///< weight-only: from the tokens' first panel to their second
};

/// False, but the assembler cannot see that. If it could, it would start the next FP8 block in other registers
/// before this one has been added, and spill.
MATMILL_DEVICE bool never(const Slab& slab) { return slab.weights == 0; }

/// FP8 weights with float32 scales keep their canonical layout, so each pair of codes is picked out of the swizzled
/// rows.
template <Operands kOperands>
class Fp8Decoder {
 public:
  MATMILL_DEVICE explicit Fp8Decoder(const Slab& slab) {
    const int thread = thread_index() % kWarpgroupSize;
    const int row = thread / kWarpSize * 16 + lane_index() / 4;
    first_codes_ = slab.weights + row * kPanelBytes + row % 8 * 16 + thread % 4 * 2;
    if constexpr (kOperands.scales_slabs()) scale_ = shared_at<float>(slab.weight_scale);
  }

  [[nodiscard]] MATMILL_DEVICE uint32_t decode(int step, int reg) const {
    const SharedAddress address = (first_codes_ ^ step * 16) + reg % 2 * 8 * kPanelBytes + reg / 2 * 8;
    const uint32_t wide = widen_fp8<kOperands.w>(shared_at<uint16_t>(address));
    const float low = decode_half<DType::f16>(wide, 0);
    const float high = decode_half<DType::f16>(wide, 1);
    if constexpr (kOperands.scales_slabs()) return encode_pair<kOperands.x>(low * scale_, high * scale_);
    return kOperands.x == DType::f16 ? wide : __byte_perm(float_bits(low), float_bits(high), 0x7632);
  }

 private:
  SharedAddress first_codes_;
  float scale_ = 1;
};

/// The decoder for a tile of kTokens.
template <Operands kOperands, int kTokens>
MATMILL_DEVICE auto decoder_for(const Slab& slab) {
  if constexpr (kOperands.packed()) {
    PackedShare<kOperands> share;
    share.read(thread_index() % kWarpgroupSize,
               [&slab]<class T>(T& part, int offset) { part = shared_at<T>(slab.weights + offset); });
    return packed_decoder<kOperands, kTokens>(share);
  } else {
    static_assert(!kOperands.weight_only() || is_fp8(kOperands.encoding));
    return Fp8Decoder<kOperands>(slab);
  }
}

/// A slab whose first kSteps are decoded.
template <Operands kOperands, int kTokens, int kSteps>
struct OpenedSlab {
  decltype(decoder_for<kOperands, kTokens>(Slab{})) decoder;
  uint32_t weights[kSteps][4];

  MATMILL_DEVICE explicit OpenedSlab(const Slab& slab) : decoder(decoder_for<kOperands, kTokens>(slab)) {
    decode_steps(weights, decoder, 0);
  }
};

}  // namespace matmill::kernels
