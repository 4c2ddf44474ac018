#pragma once

#include "kernels/hopper/flipped.cuh"
#include "kernels/hopper/rows.cuh"
#include "kernels/hopper/stream_params.cuh"

namespace matmill::kernels {

/// Adds up the partial sums of a tile whose k is shared by the blocks of a cluster and the k groups in each, and
/// stores the result. Shares are dealt to the blocks in turn: single fragments, a gate's and its up's, or for the
/// general epilogue whole rows of them. Every warp sends its parts to their owner's inbox, and the owner adds them in a
/// fixed order, so the result is deterministic and takes one trip across the cluster.
template <StreamShape kShape>
struct SplitSum {
  static constexpr int kRowWarps = 4 * kShape.row_groups;
  static constexpr int kFragmentsPerShare = kShape.fragments_per_share();
  static constexpr int kSharesPerRow = kRowWarps / kFragmentsPerShare;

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
    // Without a cluster a tall tile has many shares, and constant addresses for them.
    if (kShape.tokens >= 32 && kShape.finish != Finish::rows && split == 1)
      return SplitSum{inbox, arrived, 1, 0, tokens}.gather<lesser(kShape.tokens / 32, 4)>(sums, output, tile);
    gather<kShape.tokens == 128 ? 2 : 1>(sums, output, tile);
  }

 private:
  using Part = FragmentSums;

  template <int kAtOnce>
  MATMILL_DEVICE void gather(const float (&sums)[kShape.tokens / 2], const OutputTile& output, int tile) const {
    const int warp = uniform(warp_index());
    send(sums, warp % kRowWarps, rank * kShape.k_groups + warp / kRowWarps);
    sync_threads(1, kShape.consumer_warps() * kWarpSize);
    if (split > 1) arrived.wait(0);
    if constexpr (kShape.finish == Finish::rows) {
      store_rows(pair_writer(output, tile), warp);
    } else {
      store_fragments<greater(kAtOnce, 1)>(output, warp, tile * kSharesPerRow * 16);
    }
  }

  [[nodiscard]] MATMILL_DEVICE int shares() const { return ceil_div(tokens, 8) * kSharesPerRow; }

  /// A share is a long chain of instructions, so a warp works on several at once. One past the last is its first again.
  template <int kAtOnce>
  MATMILL_DEVICE void store_fragments(const OutputTile& output, int warp, int first_column) const {
    constexpr int kWarps = kShape.consumer_warps();
    MATMILL_ROLLED
    for (int first = warp; first * split + rank < shares(); first += kAtOnce * kWarps) {
      int rounds[kAtOnce];
      MATMILL_UNROLL
      for (int i = 0; i < kAtOnce; ++i)
        rounds[i] = i == 0 || (first + i * kWarps) * split + rank < shares() ? first + i * kWarps : first;
      float totals[kFragmentsPerShare][4 * kAtOnce];
      const auto add = [&](int part, bool is_first) {
        MATMILL_UNROLL
        for (int i = 0; i < kAtOnce * kFragmentsPerShare; ++i) {
          const Part next = shared_at<Part>(place(rounds[i % kAtOnce] * kFragmentsPerShare + i / kAtOnce, part));
          float* const total = totals[i / kAtOnce] + i % kAtOnce * 4;
          MATMILL_UNROLL
          for (int j = 0; j < 4; ++j) total[j] = is_first ? next.sums[j] : total[j] + next.sums[j];
        }
      };
      add(0, true);
#pragma unroll(kAtOnce == 1 ? 4 : 2)
      for (int part = 1; part < parts(); ++part) add(part, false);
      if constexpr (kShape.finish == Finish::gated) apply_gate<4 * kAtOnce>(output.epilogue, totals[0], totals[1]);
      MATMILL_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        const uint32_t share = (first + i * kWarps) * split + rank;
        output.store_fragment<kShape.flipped()>(totals[0] + 4 * i, share / kSharesPerRow * 8,
                                                first_column + share % kSharesPerRow * 16);
      }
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
      const int share = fragment.token / 8 * kSharesPerRow + (fragment.step & (kSharesPerRow - 1));
      const int round = split == 1 ? share : share * reciprocal >> 16;
      const int owner = share - round * split;
      const int slot = round * kFragmentsPerShare + (kFragmentsPerShare > 1 ? fragment.step / kSharesPerRow : 0);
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
