// How the gradient kernel's sums leave. With a short k the output is most of the traffic, so no warp waits for another.
#pragma once

#include "kernels/elements.cuh"
#include "kernels/hopper/gradient_fetch.cuh"

namespace matmill::kernels {

/// A warp's 16 rows of a tile. Sums 4f to 4f + 3 belong to columns 8f + lane % 4 * 2 + {0, 1, 0, 1} and to rows
/// lane / 4 + {0, 0, 8, 8}.
template <GradientShape kShape>
class GradientOutput {
 public:
  static constexpr int kSumsPerBox = kSlabRows / 2;

  /// 64 columns in 16 bits.
  struct Rounded {
    Words<4> pairs[4];
  };

  MATMILL_DEVICE GradientOutput(const GradientParams& params, int warp) : p_(params), warp_(warp) {}

  MATMILL_DEVICE void aim_at(const TileNote& tile) { tile_ = tile; }

  static MATMILL_DEVICE Rounded round(const float* sums) {
    Rounded rounded;
    MATMILL_UNROLL
    for (int i = 0; i < kSumsPerBox / 2; ++i)
      rounded.pairs[i / 4].word[i % 4] = encode_pair<kShape.out>(sums[2 * i], sums[2 * i + 1]);
    return rounded;
  }

  MATMILL_DEVICE void store(const Rounded& rounded, int box) {
    const int lane = lane_index();
    send(box * kSlabRows, [&](SharedAddress staging) {
      MATMILL_UNROLL
      for (int i = 0; i < 4; ++i)
        store_matrices(staging + lane % 16 * kPanelBytes + ((2 * i + lane / 16) ^ lane % 8) * 16, rounded.pairs[i]);
    });
  }

  MATMILL_DEVICE void store(const float* sums, int box) {
    if constexpr (kShape.out == DType::f32) {
      store_floats(sums, box * kSlabRows);
      store_floats(sums + kSumsPerBox / 2, box * kSlabRows + kSlabRows / 2);
    } else {
      store(round(sums), box);
    }
  }

  MATMILL_DEVICE void wait_until_read() const {
    if (lane_index() == 0) wait_for_stores<0>();
    sync_warp();
  }

 private:
  static constexpr GradientLayout kLayout = gradient_layout(kShape);

  const GradientParams& p_;
  int warp_;
  TileNote tile_ = {};
  uint32_t sent_ = 0;

  MATMILL_DEVICE void store_floats(const float* sums, int column) {
    const int lane = lane_index();
    send(column, [&](SharedAddress staging) {
      MATMILL_UNROLL
      for (int i = 0; i < kSumsPerBox / 2; i += 2) {
        const int row = lane / 4 + i / 2 % 2 * 8;
        const int chunk = i / 4 * 2 + lane / 2 % 2;
        store_two_floats(staging + row * kPanelBytes + (chunk ^ lane / 4) * 16 + lane % 2 * 8, sums[i], sums[i + 1]);
      }
    });
  }

  /// `fill` writes 128 swizzled bytes of each row.
  template <class Fill>
  MATMILL_DEVICE void send(int column, Fill fill) {
    if (column >= tile_.columns) return;
    const SharedAddress staging = GradientStage<kShape>::at(
        kLayout.staging + (warp_ * kLayout.out_boxes + sent_++ % kLayout.out_boxes) * kOutBoxBytes);
    if (lane_index() == 0) wait_for_stores<kLayout.out_boxes - 1>();
    sync_warp();
    fill(staging);
    fence_for_async_reads();
    sync_warp();
    if (lane_index() == 0) {
      constexpr int kUnitsPerColumn = kShape.out == DType::f32 ? 1 : 2;
      const BoxOrigin origin = {kUnitsPerColumn * (tile_.column + column), tile_.row + warp_ * kWarpTokens,
                                tile_.expert};
      kShape.out == DType::f32&& p_.accumulate ? add_box(p_.out, origin, staging) : store_box(p_.out, origin, staging);
    }
    sync_warp();
  }
};

}  // namespace matmill::kernels
