// The one reading of a group index, shared by every back end.
#pragma once

#include "kernels/portable.cuh"

namespace matmill {

/// matmill::Grouping, which device code cannot include, with the same values.
enum class IndexKind : int32_t { none, offsets, starts, ends, aligned, masked };

constexpr int kAlignedRows = 128;

/// Consecutive rows that one expert multiplies. They lie in batch `expert` of a masked buffer, else in batch 0.
struct Segment {
  int32_t expert;
  int32_t first_row;
  int32_t rows;
};

/// Splits a grouped problem into segments that stay inside the buffer and the stack, whatever the index holds.
struct GroupIndex {
  IndexKind kind;
  const int32_t* index;
  int32_t experts;
  int32_t rows;  ///< of x, per batch

  [[nodiscard]] MATMILL_HD int32_t segments() const {
    return kind == IndexKind::aligned ? static_cast<int32_t>(ceil_div(int64_t{rows}, kAlignedRows)) : experts;
  }

  [[nodiscard]] MATMILL_HD Segment segment(int32_t i) const {
    switch (kind) {
      case IndexKind::none: return {i, 0, rows};  // each batch is a group
      case IndexKind::offsets: return clamped(i, index[i], index[i + 1]);
      case IndexKind::starts: return clamped(i, index[i], i + 1 < experts ? index[i + 1] : rows);
      case IndexKind::ends: return clamped(i, i > 0 ? index[i - 1] : 0, index[i]);
      case IndexKind::masked: return clamped(i, 0, index[i]);
      case IndexKind::aligned: break;
    }
    return aligned_block(i * kAlignedRows);
  }

  [[nodiscard]] MATMILL_HD int32_t batch_of(Segment segment) const {
    return kind == IndexKind::masked ? segment.expert : 0;
  }

  /// Whether an expert has this row, as far as one of `workers` can tell; any one's yes counts.
  [[nodiscard]] MATMILL_HD bool has_row(int64_t batch, int64_t row, int worker = 0, int workers = 1) const {
    const auto holds = [&](int64_t i) {
      const Segment found = segment(static_cast<int32_t>(i));
      return row >= found.first_row && row - found.first_row < found.rows;
    };
    if (kind == IndexKind::none) return true;
    if (kind == IndexKind::masked) return holds(batch);
    if (kind == IndexKind::aligned) return holds(row / kAlignedRows);
    bool found = false;
    for (int64_t i = worker; i < experts && !found; i += workers) found = holds(i);
    return found;
  }

 private:
  [[nodiscard]] MATMILL_HD Segment clamped(int32_t expert, int32_t begin, int32_t end) const {
    const int32_t first = lesser(greater(begin, 0), rows);
    return {expert, first, lesser(greater(end, first), rows) - first};
  }

  [[nodiscard]] MATMILL_HD Segment aligned_block(int32_t first) const {
    const int32_t expert = index[first];
    if (expert < 0 || expert >= experts) return {0, first, 0};
    int32_t real = 1;
    int32_t limit = lesser(kAlignedRows, rows - first);
    if (index[first + limit - 1] == expert) real = limit;
    while (real < limit) {
      const int32_t middle = (real + limit) / 2;
      if (index[first + middle] == expert) {
        real = middle + 1;
      } else {
        limit = middle;
      }
    }
    return {expert, first, real};
  }
};

/// The same for groups that divide k. A Segment's rows are then columns of x and w.
struct KRanges {
  GroupIndex groups;  ///< its `rows` is k
  int32_t multiple;   ///< each bound is rounded up to it: 1, or the columns that share a scale

  [[nodiscard]] MATMILL_HD Segment range(int32_t expert) const {
    const Segment exact = groups.segment(expert);
    const int32_t first = rounded(exact.first_row);
    return {expert, first, rounded(exact.first_row + exact.rows) - first};
  }

 private:
  [[nodiscard]] MATMILL_HD int32_t rounded(int64_t bound) const {
    return static_cast<int32_t>(lesser<int64_t>(round_up(bound, multiple), groups.rows));
  }
};

}  // namespace matmill
