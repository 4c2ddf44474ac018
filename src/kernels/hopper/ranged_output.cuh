// How the ranged kernel's sums leave. With a short k the output is most of the traffic, so no warp waits for another.
#pragma once

#include "kernels/elements.cuh"
#include "kernels/hopper/ranged_fetch.cuh"

namespace matmill::kernels {

/// A warp's 16 rows of a tile. Sums 4f to 4f + 3 belong to columns 8f + lane % 4 * 2 + {0, 1, 0, 1} and to rows
/// lane / 4 + {0, 0, 8, 8}.
template <RangedShape kShape>
class RangedOutput {
 public:
  static constexpr int kSumsPerBox = kSlabRows / 2;

  /// 64 columns in 16 bits.
  struct Rounded {
    Words<4> pairs[4];
  };

  MATMILL_DEVICE RangedOutput(const RangedParams& params, int warp) : p_(params), warp_(warp) {}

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
  static constexpr RangedLayout kLayout = ranged_layout(kShape);

  const RangedParams& p_;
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
    const int rows = tile_.rows - warp_ * kOutBoxRows;
    if (column >= tile_.columns || rows <= 0) return;
    const SharedAddress staging = RangedStage<kShape>::at(
        kLayout.staging + (warp_ * kLayout.out_boxes + sent_ % kLayout.out_boxes) * kOutBoxBytes);
    if (lane_index() == 0) wait_for_stores<kLayout.out_boxes - 1>();
    sync_warp();
    fill(staging);
    fence_for_async_reads();
    sync_warp();
    if (!kShape.divides_k && rows < kOutBoxRows) {
      write_rows(staging, rows, column);
    } else {
      constexpr int kUnitsPerColumn = kShape.out == DType::f32 ? 1 : 2;
      const BoxOrigin origin = {kUnitsPerColumn * (tile_.column + column), first_row(), tile_.batch};
      const bool adds = kShape.out == DType::f32 && p_.accumulate;
      if (lane_index() == 0) adds ? add_box(p_.out_map, origin, staging) : store_box(p_.out_map, origin, staging);
      ++sent_;
    }
    sync_warp();
  }

  [[nodiscard]] MATMILL_DEVICE int first_row() const { return tile_.row + warp_ * kOutBoxRows; }

  /// The copy engine cannot stop at an expert's last row.
  MATMILL_DEVICE void write_rows(SharedAddress staging, int rows, int first_column) const {
    const int chunk = lane_index() % 8;
    const int column = first_column + 8 * chunk;
    MATMILL_ROLLED
    for (int row = lane_index() / 8; row < rows && column < tile_.columns; row += kWarpSize / 8) {
      store_words(static_cast<uint16_t*>(p_.out.data) + element_offset(p_.out, tile_.batch, first_row() + row, 0) +
                      tile_.column + column,
                  shared_at<Words<4>>(staging + row * kPanelBytes + (chunk ^ row % 8) * 16));
    }
  }
};

}  // namespace matmill::kernels
