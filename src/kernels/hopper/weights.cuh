// Fetching slabs of weights.
#pragma once

#include "kernels/hopper/ptx.cuh"

namespace matmill::kernels {

/// Slab `which` of a pair: neighbours, or for a gated activation the gate and up rows of the same columns.
template <Finish kFinish>
MATMILL_DEVICE int paired_row_block(const WeightSource& source, int pair, int which) {
  return kFinish == Finish::gated ? pair + which * (source.row_blocks / 2) : 2 * pair + which;
}

/// A row of float32 block scales. Their stride along k is below 2^28.
class ScaleRow {
 public:
  ScaleRow() = default;
  MATMILL_DEVICE ScaleRow(const View& scales, int batch, int row)
      : first_(static_cast<const float*>(scales.data) + element_offset(scales, batch, row, 0)),
        stride_(static_cast<uint32_t>(scales.col_stride) * sizeof(float)) {}

  [[nodiscard]] MATMILL_DEVICE const float* at(int block) const {
    const void* const scale = stepped(first_, block, stride_);
    __builtin_assume(__isGlobal(scale));
    return static_cast<const float*>(scale);
  }

  [[nodiscard]] MATMILL_DEVICE ScaleRow from(int block) const {
    ScaleRow rest = *this;
    rest.first_ = at(block);
    return rest;
  }

  MATMILL_DEVICE void fetch(SharedAddress to, int block) const { copy_word(to, at(block)); }

 private:
  const float* first_;
  uint32_t stride_;
};

/// The fp8_block scales of a row of slabs.
MATMILL_DEVICE ScaleRow slab_scales(const WeightSource& source, int batch, int row_block) {
  return {source.block_scales, batch, lesser(row_block, source.row_blocks - 1) / 2};
}

template <Operands kOperands>
MATMILL_DEVICE void prefetch_weight_map(const WeightSource& source) {
  if constexpr (!kOperands.packed()) prefetch_map(source.map);
}

/// The slabs of 64 weight rows. A lone warp runs only about one instruction in five cycles, and would soon be slower
/// than memory, so all that does not depend on the block is worked out once.
///
/// A slab past n arrives as a copy of the last one, whose sums are never stored. One past k is zeros or, if packed, a
/// copy too; it meets tokens of zero.
template <Operands kOperands>
class SlabRow {
 public:
  /// fetch() takes the rows that start `shift` rows into the slab, a multiple of 16.
  MATMILL_DEVICE SlabRow(const WeightSource& source, int batch, int row_block, Eviction eviction, int shift = 0)
      : source_(source),
        batch_(batch),
        row_block_(lesser(row_block, source.row_blocks - 1)),
        shift_(shift),
        eviction_(eviction) {
    if constexpr (kOperands.packed())
      first_ = source.slabs + (int64_t{batch} * source.row_blocks + row_block_) * source.blocks * kSlabBytes;
  }

  MATMILL_DEVICE void fetch(SharedAddress to, int block, Barrier done) const {
    if constexpr (kOperands.packed()) {
      if (shift_ != 0) return fetch_shifted(to, block, done);
      copy_bulk(to, packed_slab(block), kSlabBytes, done, eviction_);
    } else {
      copy_box(to, source_.map, box(block), done, eviction_);
    }
  }

  MATMILL_DEVICE void fetch_for_pair(SharedAddress to, int block, Barrier done) const {
    if constexpr (kOperands.packed()) {
      copy_bulk_to_pair(to, packed_slab(block), kSlabBytes, done, eviction_);
    } else {
      copy_box_to_pair(to, source_.map, box(block), done, eviction_);
    }
  }

  MATMILL_DEVICE void prefetch_to_l2(int block) const {
    if constexpr (kOperands.packed()) {
      prefetch_bulk(packed_slab(block), kSlabBytes, eviction_);
    } else {
      prefetch_box(source_.map, box(block), eviction_);
    }
  }

 private:
  static constexpr int kSlabBytes = kOperands.slab_bytes();

  [[nodiscard]] MATMILL_DEVICE BoxOrigin box(int block) const {
    if constexpr (kOperands.w_transposed) return {row_block_ * kPanelBytes, block * kSlabRows, batch_};
    return {block * kPanelBytes, row_block_ * kSlabRows + shift_, batch_};
  }

  /// A packed slab consists of arrays in which each 16 rows have a contiguous quarter. Each array's later quarters
  /// come first, and the rest from the slab below.
  MATMILL_DEVICE void fetch_shifted(SharedAddress to, int block, Barrier done) const {
    constexpr packed::SlabLayout kLayout = kOperands.slab_layout();
    constexpr int kCodeArrayBytes = kWarpgroupSize * 16;
    const auto* own = static_cast<const uint8_t*>(packed_slab(block));
    const uint8_t* below = own + (row_block_ + 1 < source_.row_blocks ? int64_t{source_.blocks} * kSlabBytes : 0);
    MATMILL_ROLLED
    for (int start = 0, end; start < kSlabBytes; start = end) {
      end = start < kLayout.code_bytes    ? start + kCodeArrayBytes
            : start == kLayout.code_bytes ? kLayout.zero_points_start()
                                          : kSlabBytes;
      const int skipped = (end - start) / kSlabRows * shift_;
      copy_bulk(to + start, own + start + skipped, end - start - skipped, done, eviction_);
      copy_bulk(to + end - skipped, below + start, skipped, done, eviction_);
    }
  }

  [[nodiscard]] MATMILL_DEVICE const void* packed_slab(int block) const {
    return stepped(first_, lesser(block, source_.blocks - 1), kSlabBytes);
  }

  const WeightSource& source_;
  int batch_;
  int row_block_;
  int shift_;
  Eviction eviction_;
  const uint8_t* first_ = nullptr;
};

}  // namespace matmill::kernels
