// The ranged kernel's producers. They alone follow the schedule and read the group index.
#pragma once

#include "kernels/hopper/accumulator.cuh"
#include "kernels/hopper/ranged_params.cuh"
#include "kernels/hopper/ring.cuh"
#include "kernels/hopper/weights.cuh"

namespace matmill::kernels {

/// One slot of the ring.
template <RangedShape kShape>
struct RangedStage {
  static constexpr RangedLayout kLayout = ranged_layout(kShape);

  int slot;

  static MATMILL_DEVICE SharedAddress at(int offset) { return shared_address(shared_memory()) + offset; }
  static MATMILL_DEVICE Ring ring() { return {at(kLayout.barriers), kShape.stages}; }

  [[nodiscard]] MATMILL_DEVICE SharedAddress x() const { return at(slot * RangedLayout::kStageBytes); }
  [[nodiscard]] MATMILL_DEVICE SharedAddress w() const { return x() + kBoxesOfX * kBoxBytes; }
  [[nodiscard]] MATMILL_DEVICE SharedAddress x_scales() const {
    return at(kLayout.scales + slot * RangedLayout::kScaleBytes);
  }
  /// In the order of premultiplied_place().
  [[nodiscard]] MATMILL_DEVICE SharedAddress w_scales() const { return x_scales() + 4 * kRangedRows; }
  [[nodiscard]] MATMILL_DEVICE TileNote& note() const { return (&shared_at<TileNote>(at(kLayout.notes)))[slot]; }
};

/// A warp's share of gathering one operand of a tile. Eight lanes copy a token's part of one box, each its 16 bytes to
/// their place in the swizzle.
template <RangedShape kShape>
class RangedGather {
 public:
  MATMILL_DEVICE RangedGather(const PickedTokens& picked, const RangedTile& tile, int warp)
      : picked_(picked), tile_(tile), warp_(warp) {
    if constexpr (!kShape.divides_k) find(tile.note.row + lesser(warp * kTokens + lane_index(), tile.note.rows - 1));
  }

  /// Reads where a block's tokens lie, which can overlap the wait for its stage.
  MATMILL_DEVICE void look_up(int done, int missing) {
    if constexpr (kShape.divides_k)
      find(tile_.segment.first_row + done + greater(warp_ * kTokens + lane_index() % kTokens - missing, 0));
  }

  MATMILL_DEVICE void fetch(RangedStage<kShape> stage, int done, int missing) const {
    const int chunk = lane_index() % kLanes;
    const int column = (!kShape.divides_k ? done : kIsW ? tile_.note.column : tile_.note.row) + 8 * chunk;
    const bool is_inside = column < picked_.columns;
    const uint8_t* const from = picked_.data + (is_inside ? 2 * column : 0);
    const int first_real = is_inside ? missing - warp_ * kTokens : kTokens;
    const SharedAddress to = (kIsW ? stage.w() : stage.x()) + chunk / 8 * kBoxBytes + warp_ * kTokens * kPanelBytes;
    MATMILL_UNROLL
    for (int first = 0; first < kTokens; first += kWarpSize / kLanes) {
      const int token = first + lane_index() / kLanes;
      copy_chunk(to + token * kPanelBytes + 16 * (chunk % 8 ^ token % 8),
                 stepped(from, shuffle_bits(chunks_, token), 16), token >= first_real);
    }
  }

 private:
  static constexpr bool kIsW = kShape.gathered == Gathered::w;
  static constexpr int kTokens = (kShape.divides_k ? kShape.block_depth() : kRangedRows) / 4;  ///< of a warp
  static constexpr int kLanes = 8 * (!kShape.divides_k ? 1 : kIsW ? kBoxesOfW : kBoxesOfX);    ///< of a token

  const PickedTokens& picked_;
  const RangedTile& tile_;
  int warp_;
  uint32_t chunks_ = 0;  ///< before the token with this lane's number

  MATMILL_DEVICE void find(int token) { chunks_ = picked_.row_of_token[token] * picked_.row_chunks; }
};

/// The same for FP8's scales. A thread copies one of x's and two of w's; rows past the end read as the last.
template <RangedShape kShape>
class RangedScales {
 public:
  MATMILL_DEVICE RangedScales(const RangedParams& p, const RangedTile& tile)
      : first_(tile.segment.first_row),
        of_x_(p.x.scales, 0, lesser(tile.note.row + thread(), p.schedule.rows - 1)),
        of_w_{w_row(p, tile.note.column), w_row(p, tile.note.column + kWarpgroupSize)} {}

  MATMILL_DEVICE void look_up(int /*done*/, int /*missing*/) {}

  MATMILL_DEVICE void fetch(RangedStage<kShape> stage, int done, int /*missing*/) const {
    const int block = (first_ + done) / kShape.block_depth();
    of_x_.fetch(stage.x_scales() + 4 * thread(), block);
    MATMILL_UNROLL
    for (int i = 0; i < 2; ++i)
      of_w_[i].fetch(stage.w_scales() + 4 * (i * kWarpgroupSize + premultiplied_place(thread())), block);
  }

 private:
  int first_;
  ScaleRow of_x_;
  ScaleRow of_w_[2];

  static MATMILL_DEVICE int thread() { return thread_index() % kWarpgroupSize; }

  static MATMILL_DEVICE ScaleRow w_row(const RangedParams& p, int first) {
    return {p.w.scales, 0, lesser(first + thread(), p.schedule.columns - 1)};
  }
};

/// For the first warp of a warpgroup or, if RangedShape::threads_copy(), for all four.
template <RangedShape kShape>
class RangedFetch {
  using Stage = RangedStage<kShape>;

 public:
  static constexpr int kArrivals = kShape.threads_copy() ? 1 + kWarpgroupSize : 1;

  MATMILL_DEVICE RangedFetch(const RangedParams& params, int warp) : p_(params), warp_(warp), stages_(Stage::ring()) {}

  MATMILL_DEVICE void fetch_all() {
    p_.schedule.for_each_turn(cluster_index(), cluster_count(), [this](Segment segment, int turn) MATMILL_INLINED {
      const RangedTile tile = p_.schedule.tile(segment, turn, rank_in_cluster(), p_.k);
      if (tile.note.depth > 0) {
        fetch_tile(tile, copies_for(tile));
      } else if (!p_.accumulate) {
        send_note(tile.note);
      }
    });
    // The whole lap makes the block outlive the other block's last signals to its barriers.
    MATMILL_ROLLED
    for (int slot = 0; slot < kShape.stages; ++slot) send_note({.depth = TileNote::kNoMore});
    if constexpr (kShape.threads_copy()) wait_for_copies();
  }

 private:
  static constexpr int kDepth = kShape.block_depth();

  const RangedParams& p_;
  int warp_;
  Ring stages_;

  [[nodiscard]] MATMILL_DEVICE bool leads() const { return warp_ == 0 && elect_one(); }

  [[nodiscard]] MATMILL_DEVICE auto copies_for(const RangedTile& tile) const {
    if constexpr (kShape.is_fp8()) {
      return RangedScales<kShape>(p_, tile);
    } else if constexpr (kShape.threads_copy()) {
      return RangedGather<kShape>(p_.picked, tile, warp_);
    } else {
      return nullptr;
    }
  }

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

  /// The tokens that a last block is `missing` come first, as zeros.
  template <class Copies>
  MATMILL_DEVICE void fetch_tile(const RangedTile& tile, Copies copies) {
    MATMILL_ROLLED
    for (int done = 0; done < tile.note.depth; done += kDepth, stages_.advance()) {
      const int missing = kShape.x_transposed() ? greater(kDepth - (tile.note.depth - done), 0) : 0;
      const Stage stage = {stages_.slot()};
      if constexpr (kShape.threads_copy()) copies.look_up(done, missing);
      const Barrier full = stages_.acquire();
      if (leads()) {
        if (done == 0) stage.note() = tile.note;
        fetch_boxes(stage, tile, done, missing, full);
      }
      sync_warp();
      if constexpr (kShape.threads_copy()) {
        copies.fetch(stage, done, missing);
        full.arrive_after_copies();
      }
    }
  }

  /// Of what a pair shares, each block fetches every other box for both. A box of x may take in rows of the next
  /// expert, whose sums are never stored.
  MATMILL_DEVICE void fetch_boxes(Stage stage, const RangedTile& tile, int done, int missing, Barrier full) const {
    const TileNote& note = tile.note;
    const int of_x = kShape.gathered == Gathered::x ? 0 : ceil_div(note.rows, kSlabRows);
    const int of_w = kShape.gathered == Gathered::w ? 0 : ceil_div(note.columns, kSlabRows);
    full.arrive_expecting((of_x + of_w) * kBoxBytes);
    const auto origin = [&](int row, int batch, bool transposed) -> BoxOrigin {
      const int token = tile.segment.first_row + done;
      if constexpr (kShape.divides_k)
        return transposed ? BoxOrigin{2 * row, -missing, token} : BoxOrigin{token, row, 0};
      return transposed ? BoxOrigin{2 * row, done, batch} : BoxOrigin{2 * done, row, batch};
    };
    const auto fetch = [&](SharedAddress boxes, int box, const TensorMap& map, BoxOrigin at, bool is_shared) {
      if (!is_shared) {
        copy_box(boxes + box * kBoxBytes, map, at, full, Eviction::normal);
      } else if (box % 2 == rank_in_cluster()) {
        copy_box_to_pair(boxes + box * kBoxBytes, map, at, full, Eviction::normal);
      }
    };
    MATMILL_UNROLL
    for (int box = 0; box < kBoxesOfW; ++box) {
      const int rows = box * kSlabRows;
      if (box < kBoxesOfX && box < of_x)
        fetch(stage.x(), box, p_.x.map, origin(note.row + rows, note.batch, kShape.x_transposed()), tile.shares_x);
      if (box < of_w) {
        fetch(stage.w(), box, p_.w.map, origin(note.column + rows, tile.segment.expert, kShape.w_transposed),
              tile.shares_w);
      }
    }
  }
};

}  // namespace matmill::kernels
