#pragma once

#include "kernels/hopper/flipped.cuh"
#include "kernels/hopper/rows.cuh"
#include "kernels/hopper/stream_params.cuh"

namespace matmill::kernels {

/// Adds up the partial sums of a tile whose k is shared by the blocks of a cluster and the k groups in each, and
/// stores the result. Shares are dealt to the blocks in turn: single fragments, or for the general epilogue whole rows
/// of them. Every warp sends its parts to their owner's inbox, and the owner adds them in a fixed order, so the result
/// is deterministic and takes one trip across the cluster.
template <StreamShape kShape>
struct SplitSum {
  static constexpr int kRowWarps = 4 * kShape.row_groups;
  static constexpr bool kDirect = kShape.finish == Finish::direct;
  static constexpr int kFragmentsPerShare = kDirect ? 1 : kRowWarps;

  SharedAddress inbox;
  Barrier arrived;  ///< one arrival, and the bytes from the other blocks
  int split;
  int rank;
  int tokens;

  [[nodiscard]] MATMILL_DEVICE int parts() const { return split * kShape.k_groups; }

  /// For one thread, before the cluster's barrier.
  MATMILL_DEVICE void init() const {
    arrived.init(1);
    const int owned = ceil_div(shares() - rank, split) * kFragmentsPerShare;
    arrived.arrive_expecting(owned * (parts() - kShape.k_groups) * kFragmentBytes);
  }

  /// What a warp's i'th fragment is: the tile's `token`th to `token + 7`th tokens, by its `step`th 16 columns.
  struct Fragment {
    float sums[4];
    int token;
    int step;
  };

  static MATMILL_DEVICE Fragment fragment_of(const float (&sums)[kShape.tokens / 2], int row_warp, int i) {
    if constexpr (kShape.flipped()) {
      const float* const eight = sums + i / 2 * 8 + i % 2 * 2;
      return {{eight[0], eight[1], eight[4], eight[5]}, row_warp * 16 + i % 2 * 8, i / 2};
    } else {
      return {{sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]}, 8 * i, row_warp};
    }
  }

  /// For all consumer warps, after the cluster's barrier.
  MATMILL_DEVICE void finish(const float (&sums)[kShape.tokens / 2], const OutputTile& output, int tile) const {
    const int warp = uniform(warp_index());
    send(sums, warp % kRowWarps, rank * kShape.k_groups + warp / kRowWarps);
    sync_threads(1, kShape.consumer_warps() * kWarpSize);
    if (split > 1) arrived.wait(0);
    if constexpr (kDirect) {
      store_fragments(output, warp, tile * kShape.row_groups * kSlabRows);
    } else {
      store_rows(pair_writer<kShape.finish>(output, tile), warp);
    }
  }

 private:
  struct alignas(16) Part {
    float sums[4];
  };

  [[nodiscard]] MATMILL_DEVICE int shares() const { return ceil_div(tokens, 8) * kRowWarps / kFragmentsPerShare; }

  MATMILL_DEVICE void store_fragments(const OutputTile& output, int warp, int first_column) const {
    for (int slot = warp; slot * split + rank < shares(); slot += kShape.consumer_warps()) {
      Part total = shared_at<Part>(place(slot, 0));
#pragma unroll 4
      for (int part = 1; part < parts(); ++part) {
        const Part next = shared_at<Part>(place(slot, part));
        MATMILL_UNROLL
        for (int i = 0; i < 4; ++i) total.sums[i] += next.sums[i];
      }
      const int fragment = slot * split + rank;
      output.store_fragment<kShape.flipped()>(total.sums, fragment / kRowWarps * 8,
                                              first_column + fragment % kRowWarps * 16);
    }
  }

  /// Picks a lane's four columns of one token out of the fragments; see Accumulator for their order.
  template <class Writer>
  MATMILL_DEVICE void store_rows(const Writer& writer, int warp) const {
    const int lane = lane_index();
    MATMILL_ROLLED
    for (int row = warp; row / 8 * split + rank < shares(); row += kShape.consumer_warps()) {
      const int token = row % 8;
      float total[1][4];
      for (int part = 0; part < parts(); ++part) {
        const Part* const fragment = &shared_at<Part>(place(row / 8 * kRowWarps + lane / 4, part, 0));
        MATMILL_UNROLL
        for (int i = 0; i < 4; ++i) {
          const float sum = fragment[(lane % 2 * 4 + i) * 4 + token / 2].sums[lane / 2 % 2 * 2 + token % 2];
          total[0][i] = part == 0 ? sum : total[0][i] + sum;
        }
      }
      writer.write(total, (row / 8 * split + rank) * 8 + token, 0);
    }
  }

  [[nodiscard]] MATMILL_DEVICE SharedAddress place(int slot, int part, int lane = lane_index()) const {
    return inbox + (slot * parts() + part) * kFragmentBytes + lane * sizeof(Part);
  }

  MATMILL_DEVICE void send(const float (&sums)[kShape.tokens / 2], int row_warp, int part) const {
    const int reciprocal = static_cast<int>(__fdividef(65536, split)) + 2;  // divides exactly below 2^8
    MATMILL_UNROLL
    for (int i = 0; i < kShape.tokens / 8; ++i) {
      const Fragment fragment = fragment_of(sums, row_warp, i);
      if (fragment.token >= tokens) continue;
      const int share = kDirect ? fragment.token / 8 * kRowWarps + fragment.step : i;
      const int round = share * reciprocal >> 16;
      const int owner = share - round * split;
      const int slot = kDirect ? round : round * kRowWarps + row_warp;
      const Part mine = {{fragment.sums[0], fragment.sums[1], fragment.sums[2], fragment.sums[3]}};
      if (owner == rank) {
        shared_at<Part>(place(slot, part)) = mine;
      } else {
        send_to_block(owner, place(slot, part), mine.sums, arrived);
      }
    }
  }
};

}  // namespace matmill::kernels
