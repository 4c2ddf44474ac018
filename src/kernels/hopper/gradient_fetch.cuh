// The gradient kernel's producers. They alone follow the schedule and read the group index.
#pragma once

#include "kernels/hopper/accumulator.cuh"
#include "kernels/hopper/gradient_params.cuh"
#include "kernels/hopper/ring.cuh"
#include "kernels/hopper/weights.cuh"

namespace matmill::kernels {

/// One slot of the ring.
template <GradientShape kShape>
struct GradientStage {
  static constexpr GradientLayout kLayout = gradient_layout(kShape);

  int slot;

  static MATMILL_DEVICE SharedAddress at(int offset) { return shared_address(shared_memory()) + offset; }
  static MATMILL_DEVICE Ring ring() { return {at(kLayout.barriers), kShape.stages}; }

  [[nodiscard]] MATMILL_DEVICE SharedAddress x() const { return at(slot * GradientLayout::kStageBytes); }
  [[nodiscard]] MATMILL_DEVICE SharedAddress w() const { return x() + kTileBoxesOfX * kBoxBytes; }
  [[nodiscard]] MATMILL_DEVICE SharedAddress x_scales() const {
    return at(kLayout.scales + slot * GradientLayout::kScaleBytes);
  }
  /// In the order of premultiplied_place().
  [[nodiscard]] MATMILL_DEVICE SharedAddress w_scales() const { return x_scales() + 4 * kTileBoxesOfX * kSlabRows; }
  [[nodiscard]] MATMILL_DEVICE TileNote& note() const { return (&shared_at<TileNote>(at(kLayout.notes)))[slot]; }
};

/// For the first warp of a warpgroup or, if GradientShape::threads_copy(), for all four.
template <GradientShape kShape>
class GradientFetch {
  using Stage = GradientStage<kShape>;
  static constexpr int kBlockTokens = kShape.block_tokens();

 public:
  static constexpr int kArrivals = kShape.threads_copy() ? 1 + kWarpgroupSize : 1;

  MATMILL_DEVICE GradientFetch(const GradientParams& params, int warp)
      : p_(params), warp_(warp), stages_(Stage::ring()) {}

  MATMILL_DEVICE void fetch_all() {
    MATMILL_ROLLED
    for (int number = cluster_index(); number < p_.schedule.pieces; number += cluster_count()) {
      const Piece piece = p_.schedule.piece(number, rank_in_cluster());
      const Segment range = p_.ranges.range(piece.batch);
      if (piece.boxes == 0 || (range.rows == 0 && p_.accumulate)) continue;
      const TileNote note = {piece.batch, piece.pair * kTileBoxesOfX * kSlabRows, piece.first_token,
                             piece.boxes * kSlabRows, range.rows};
      range.rows == 0 ? send_note(note) : fetch_tile(note, range.first_row);
    }
    // The whole lap makes the block outlive the other block's last signals to its barriers.
    MATMILL_ROLLED
    for (int slot = 0; slot < kShape.stages; ++slot) send_note({.tokens = TileNote::kNoMore});
    if constexpr (kShape.threads_copy()) wait_for_copies();
  }

 private:
  const GradientParams& p_;
  int warp_;
  Ring stages_;

  [[nodiscard]] MATMILL_DEVICE bool leads() const { return warp_ == 0 && elect_one(); }

  MATMILL_DEVICE void send_note(const TileNote& note) {
    const Barrier full = stages_.acquire();
    if (leads()) {
      Stage{stages_.slot()}.note() = note;
      full.arrive();
    }
    if constexpr (kShape.threads_copy()) full.arrive();
    sync_warp();
    stages_.advance();
  }

  MATMILL_DEVICE void fetch_tile(const TileNote& note, int first_token) {
    const int thread = thread_index() % kWarpgroupSize;
    const ScaleRow scales[3] = {scales_of(p_.x, note.row + thread), scales_of(p_.w, note.column + thread),
                                scales_of(p_.w, note.column + kWarpgroupSize + thread)};
    MATMILL_ROLLED
    for (int done = 0; done < note.tokens; done += kBlockTokens, stages_.advance()) {
      const int token = first_token + done;
      const int missing = greater(kBlockTokens - (note.tokens - done), 0);
      const Stage stage = {stages_.slot()};
      const uint32_t picked = picked_offset(token, missing);
      const Barrier full = stages_.acquire();
      if (leads()) {
        if (done == 0) stage.note() = note;
        fetch_boxes(stage, note, token, missing, full);
      }
      sync_warp();
      if constexpr (kShape.is_fp8()) {
        const SharedAddress of_w = stage.w_scales() + 4 * premultiplied_place(thread);
        scales[0].fetch(stage.x_scales() + 4 * thread, token / kBlockTokens);
        scales[1].fetch(of_w, token / kBlockTokens);
        scales[2].fetch(of_w + 4 * kWarpgroupSize, token / kBlockTokens);
      } else if constexpr (kShape.gathered == Gathered::x) {
        gather<kTileBoxesOfX>(stage.x(), note.row, p_.x.rows, picked, missing);
      } else if constexpr (kShape.gathered == Gathered::w) {
        gather<kMostBoxes>(stage.w(), note.column, p_.w.rows, picked, missing);
      }
      if constexpr (kShape.threads_copy()) full.arrive_after_copies();
    }
  }

  /// Rows past the end read as the last.
  static MATMILL_DEVICE ScaleRow scales_of(const GradientOperand& operand, int row) {
    return {operand.scales, 0, lesser(row, operand.rows - 1)};
  }

  /// In 16 bits, a last block's `missing` tokens come first, as zeros.
  MATMILL_DEVICE void fetch_boxes(Stage stage, const TileNote& note, int token, int missing, Barrier full) const {
    const int of_x = kShape.gathered == Gathered::x ? 0 : kTileBoxesOfX;
    const int of_w = kShape.gathered == Gathered::w ? 0 : note.columns / kSlabRows;
    full.arrive_expecting((of_x + of_w) * kBoxBytes);
    const auto fetch = [&](SharedAddress to, const TensorMap& map, int first_row, int box, bool is_shared) {
      const int row = first_row + box * kSlabRows;
      const BoxOrigin origin = kShape.is_fp8() ? BoxOrigin{token, row, 0} : BoxOrigin{2 * row, -missing, token};
      if (!is_shared) {
        copy_box(to + box * kBoxBytes, map, origin, full, Eviction::normal);
      } else if (box % 2 == rank_in_cluster()) {
        copy_box_to_pair(to + box * kBoxBytes, map, origin, full, Eviction::normal);
      }
    };
    MATMILL_UNROLL
    for (int box = 0; box < kMostBoxes; ++box) {
      if (box < of_x) fetch(stage.x(), p_.x.map, note.row, box, p_.schedule.sharing == Sharing::weights);
      if (box < of_w) fetch(stage.w(), p_.w.map, note.column, box, p_.schedule.sharing == Sharing::tokens);
    }
  }

  /// Each warp gathers 16 of a block's tokens, and each half of its lanes keeps where those lie.
  [[nodiscard]] MATMILL_DEVICE uint32_t picked_offset(int token, int missing) const {
    if constexpr (kShape.gathered == Gathered::neither) return 0;
    const int place = greater(warp_ * 16 + lane_index() % 16 - missing, 0);
    return p_.picked.row_of_token[token + place] * p_.picked.row_chunks;
  }

  /// Eight lanes copy a token's part of one box, each its 16 bytes to their place in the swizzle.
  template <int kBoxes>
  MATMILL_DEVICE void gather(SharedAddress boxes, int first_row, int rows, uint32_t picked, int missing) const {
    constexpr int kLanes = 8 * kBoxes;
    const int chunk = lane_index() % kLanes;
    const bool is_inside = first_row + 8 * chunk < rows;
    const uint8_t* const from = p_.picked.data + (is_inside ? 2 * (first_row + 8 * chunk) : 0);
    const int first_real = is_inside ? missing - warp_ * 16 : 16;
    const SharedAddress to = boxes + chunk / 8 * kBoxBytes + warp_ * 16 * kPanelBytes;
    MATMILL_UNROLL
    for (int first = 0; first < 16; first += kWarpSize / kLanes) {
      const int token = first + lane_index() / kLanes;
      copy_chunk(to + token * kPanelBytes + 16 * (chunk % 8 ^ token % 8),
                 stepped(from, shuffle_bits(picked, token), 16), token >= first_real);
    }
  }
};

}  // namespace matmill::kernels
