// What the parameters of all our tensor-core kernels have in common. The host includes this too.
#pragma once

#include "kernels/activations.cuh"
#include "kernels/packed_layout.cuh"

namespace matmill::kernels {

/// How a kernel adds up a product: what the tensor cores multiply, whether the weights reach them as they are stored
/// or decoded in registers, and when the sums are scaled.
enum class MainLoop : int32_t {
  none,         ///< no kernel has one for these operands
  halves,       ///< 16 bits; as stored; at the end
  fp8,          ///< FP8; as stored; after every block, when they are promoted to float32
  weight_only,  ///< 16 bits; decoded with their block scales; at the end, but see scales_slab_sums()
  w4a8,         ///< FP8; decoded without rounding; after every block or group of int4, when they are promoted
};

/// What a kernel needs to know about a format at compile time.
struct Operands {
  DType x = DType::bf16;
  DType w = DType::bf16;
  Encoding encoding = Encoding::plain;  ///< w's; fp8_row also serves fp8_tensor, through a stride of 0
  DType scale = DType::f32;             ///< int4
  int group_size = 0;                   ///< int4
  bool asymmetric = false;              ///< int4
  bool x_transposed = false;            ///< 16-bit products in the tiled kernel: m is the contiguous axis, not k
  bool w_transposed = false;
  bool invariant = false;  ///< int4: short tiles must round as tall ones do, for batch_invariant
  bool exact = false;      ///< int4 in the mma kernels: x is widened FP8, so no weight may be rounded to 16 bits

  [[nodiscard]] MATMILL_HD constexpr bool packed() const { return traits(encoding).packs; }
  [[nodiscard]] MATMILL_HD constexpr bool transposed() const { return x_transposed || w_transposed; }
  [[nodiscard]] MATMILL_HD constexpr MainLoop main_loop() const {
    if (contains(kHalfTypes, x)) return w == x ? MainLoop::halves : MainLoop::weight_only;
    if (!multiplies_fp8()) return MainLoop::none;
    if (encoding == Encoding::int4 || encoding == Encoding::mxfp4) return MainLoop::w4a8;
    return contains(kFp8Types, w) && !packed() ? MainLoop::fp8 : MainLoop::none;
  }
  [[nodiscard]] MATMILL_HD constexpr bool multiplies_fp8() const { return contains(kFp8Types, x); }
  [[nodiscard]] MATMILL_HD constexpr bool decodes_weights() const { return weight_only() || w4a8(); }
  [[nodiscard]] MATMILL_HD constexpr bool weight_only() const { return main_loop() == MainLoop::weight_only; }
  [[nodiscard]] MATMILL_HD constexpr bool w4a8() const { return main_loop() == MainLoop::w4a8; }
  /// What that loop makes of the weights.
  [[nodiscard]] MATMILL_HD constexpr DType decoded_fp8() const {
    return is_integer(encoding) ? DType::e4m3 : DType::e5m2;
  }
  [[nodiscard]] MATMILL_HD constexpr int block_depth() const { return main_loop() == MainLoop::halves ? 64 : 128; }
  /// How many panels a block of tokens takes.
  [[nodiscard]] MATMILL_HD constexpr int panels() const { return weight_only() ? 2 : 1; }
  [[nodiscard]] MATMILL_HD constexpr packed::SlabLayout slab_layout() const {
    return packed::slab_layout(encoding, group_size, asymmetric);
  }
  [[nodiscard]] MATMILL_HD constexpr int slab_bytes() const {
    return packed() ? slab_layout().bytes() : packed::kSlabRows * 128;
  }
  [[nodiscard]] MATMILL_HD constexpr bool scales_slabs() const { return encoding == Encoding::fp8_block; }
  [[nodiscard]] MATMILL_HD constexpr bool scales_token_blocks() const { return scales_slabs() && !weight_only(); }
  [[nodiscard]] MATMILL_HD constexpr bool scales_result() const { return has_outer_scale(encoding); }
  /// Whether a slab's sums take its int4 scales, rather than its weights. In a short tile they are fewer.
  [[nodiscard]] MATMILL_HD constexpr bool scales_slab_sums(int tokens) const {
    return exact ||
           (weight_only() && is_integer(encoding) && slab_layout().scales_per_row == 1 && tokens <= 16 && !invariant);
  }
  /// For a kernel that multiplies the FP8 codes of a w4a8 product as bf16, which holds them.
  [[nodiscard]] MATMILL_HD constexpr Operands with_widened_x() const {
    Operands widened = *this;
    widened.x = DType::bf16;
    widened.exact = is_integer(encoding);
    return widened;
  }
  /// NVFP4 weights are decoded too small by this power of two, which saves a multiplication per pair.
  [[nodiscard]] MATMILL_HD constexpr float decode_deficit() const {
    if (encoding != Encoding::nvfp4) return 1;
    return x == DType::bf16 ? 256 : 128;
  }
};

/// L2's policies, as loads and the copy engine take them.
enum class Eviction : uint64_t { normal = 0x1000000000000000, first = 0x12F0000000000000 };

/// out = activation(sum * column_scale * factor * token_scale + bias) (+ out). The scales are f32 and step by
/// row_stride.
struct Epilogue {
  View out;
  View bias;          ///< optional
  View token_scale;   ///< optional
  View column_scale;  ///< present if Operands::scales_result()
  float factor;
  int32_t columns;  ///< of sums
  int32_t out_columns;
  // Finish::direct uses none of the rest.
  Activator activator;
  bool accumulate;
  bool aligned_fours;  ///< every four columns of out are contiguous, and aligned to their size
  View out_scales;     ///< if out is e4m3
};

}  // namespace matmill::kernels
