// What runs before and after a grouped product of cuBLASLt's, which reads each group's sizes and addresses from arrays
// on the device. Like the kernels of staging.cuh, neither releases its successor early.
#pragma once

#include "kernels/stage_blocks.cuh"

namespace matmill::kernels {

/// Those arrays, one after the other and each aligned to 16 bytes.
struct GroupTable {
  enum class Addresses { x, w, out, x_scales, w_scales, alpha, beta };
  enum class Sizes { m, n, k, x_leading, w_leading, out_leading };

  uint64_t address = 0;
  int32_t count = 0;  ///< of groups; 0 for a product that has none

  [[nodiscard]] MATMILL_HD uint64_t* operator[](Addresses which) const {
    return array<uint64_t>(static_cast<int>(which));
  }
  [[nodiscard]] MATMILL_HD int32_t* operator[](Sizes which) const {
    return array<int32_t>(7 + static_cast<int>(which));
  }
  /// Each group's alpha and beta.
  [[nodiscard]] MATMILL_HD float* factors() const { return array<float>(kArrays - 1); }
  [[nodiscard]] MATMILL_HD int64_t bytes() const { return kArrays * array_bytes(); }

 private:
  static constexpr int kArrays = 14;

  [[nodiscard]] MATMILL_HD int64_t array_bytes() const { return round_up(int64_t{count} * 8, 16); }

  template <class T>
  [[nodiscard]] MATMILL_HD T* array(int index) const {
    return reinterpret_cast<T*>(address + index * array_bytes());  // NOLINT(performance-no-int-to-ptr)
  }
};

/// Where each group has its part of one matrix.
struct GroupParts {
  uint64_t address;  ///< for expert 0 and row 0
  int64_t expert_bytes;
  int64_t row_bytes;  ///< for each row of the index, which is a column where groups divide k
  int32_t leading;

  [[nodiscard]] MATMILL_HD uint64_t of(const Segment& segment) const {
    return address + segment.expert * expert_bytes + segment.first_row * row_bytes;
  }
};

/// Fills the table for one call of the library, with a thread for each group.
struct WriteGroups {
  static constexpr int kThreads = 128;
  static constexpr int kMinBlocks = 1;

  struct Params {
    GroupTable table;
    SegmentTiles grid;
    int32_t first_segment;
    int32_t first_expert;  ///< segments of other experts than these get no rows
    int32_t experts;
    GroupParts x;
    GroupParts w;
    GroupParts out;
    GroupParts w_scales;
    uint64_t x_scales;
    int64_t x_tile_bytes;
    int32_t m;  ///< counts only if groups divide k, and k only if they do not
    int32_t n;
    int32_t k;
    Tensor x_factor;  ///< their outer scales make alpha
    Tensor w_factor;
    float beta;
    /// Set if groups divide k. An empty range then multiplies one column of these, as k = 0 is not documented.
    uint16_t* zeros;
    int32_t zero_count;
  };

  static MATMILL_HD int64_t blocks(const Params& p) { return ceil_div(greater(p.table.count, p.zero_count), kThreads); }

  static MATMILL_DEVICE void run(const Params& p) {
    using enum GroupTable::Addresses;
    using enum GroupTable::Sizes;
    const auto group = static_cast<int32_t>(block_index() * kThreads + thread_index());
    wait_for_previous_kernel();
    if (group < p.zero_count) p.zeros[group] = 0;
    if (group >= p.table.count) return;

    const int32_t index = lesser(p.first_segment + group, p.grid.groups.segments() - 1);
    Segment segment = p.grid.groups.segment(index);
    if (index != p.first_segment + group || segment.expert < p.first_expert ||
        segment.expert >= p.first_expert + p.experts) {
      segment = {p.first_expert, 0, 0};
    }
    if (segment.rows == 0) segment.first_row = 0;  // it might lie just past the end
    const bool divides_k = p.zeros != nullptr;
    const bool reads_zeros = divides_k && segment.rows == 0;
    const auto address_of = [](const void* pointer) { return reinterpret_cast<uint64_t>(pointer); };

    p.table[x][group] = reads_zeros ? address_of(p.zeros) : p.x.of(segment);
    p.table[w][group] = reads_zeros ? address_of(p.zeros) : p.w.of(segment);
    p.table[out][group] = p.out.of(segment);
    p.table[x_scales][group] = p.x_scales + p.grid.first_tile(index, segment.first_row) * p.x_tile_bytes;
    p.table[w_scales][group] = p.w_scales.of(segment);
    p.table[m][group] = divides_k ? p.m : segment.rows;
    p.table[n][group] = p.n;
    p.table[k][group] = divides_k ? greater(segment.rows, 1) : p.k;
    p.table[x_leading][group] = reads_zeros ? p.zero_count : p.x.leading;
    p.table[w_leading][group] = reads_zeros ? p.zero_count : p.w.leading;
    p.table[out_leading][group] = p.out.leading;

    float* factors = p.table.factors() + 2 * group;
    factors[0] =
        outer_scale(p.x_factor, p.grid.groups.batch_of(segment), 0) * outer_scale(p.w_factor, segment.expert, 0);
    factors[1] = p.beta;
    p.table[alpha][group] = address_of(factors);
    p.table[beta][group] = address_of(factors + 1);
  }
};

/// For the rows of experts, out = sums * the outer scales of x and w + bias, rounded once. `sums` may be out's values.
struct FinishGroups {
  static constexpr int kThreads = SegmentTiles::kCols;
  static constexpr int kMinBlocks = 4;
  static constexpr int kRows = 8;  ///< that a thread has under way

  struct Params {
    SegmentTiles grid;
    Tensor x;
    Tensor w;
    View sums;  ///< f32
    View bias;
    Tensor out;
  };

  static MATMILL_DEVICE void run(const Params& p) {
    wait_for_previous_kernel();
    const SegmentTiles::Share share = p.grid.share(block_index());
    const Segment& segment = share.segment;
    const int64_t col = share.col + thread_index();
    if (col >= p.out.cols || segment.rows == 0) return;
    const float scale = outer_scale(p.w, segment.expert, col);
    const float bias = p.bias.data != nullptr ? load_float(p.bias, segment.expert, 0, col) : 0.0F;
    const int64_t end = int64_t{segment.first_row} + segment.rows;

    for (int64_t row = segment.first_row + share.way * kRows; row < end; row += p.grid.ways * kRows) {
      float scaled[kRows];
      MATMILL_UNROLL
      for (int i = 0; i < kRows; ++i) {
        const int64_t own = lesser(row + i, end - 1);
        scaled[i] = load_float(p.sums.data, DType::f32, element_offset(p.sums, share.batch, own, col)) *
                    outer_scale(p.x, share.batch, own);
      }
      MATMILL_UNROLL
      for (int i = 0; i < kRows; ++i) {
        if (row + i < end) store_float(p.out.values, share.batch, row + i, col, exact_fma(scaled[i], scale, bias));
      }
    }
  }
};

}  // namespace matmill::kernels
