// From a tile's sums to the output. They pass through shared memory, where the teams' shares meet, the gate meets up,
// and a warp finds whole rows.
#pragma once

#include "kernels/mma/tile_order.cuh"
#include "kernels/row_writer.cuh"

namespace matmill::kernels {

constexpr int kWriterColumns = 4 * kWarpSize;

/// Applies any activation. `read(values, is_up)` gives a lane's four sums in each of some rows.
template <int kRows, class Read>
MATMILL_DEVICE void read_activated(float (&rows)[kRows][4], const Activator& activator, Read read) {
  float ups[kRows][4];
  MATMILL_UNROLL
  for (int i = 0; i < 4 * kRows; ++i) ups[i / 4][i % 4] = 1;
  read(rows, false);
  if (activator.gated()) read(ups, true);
  activator.with_gated_function([&](auto function) {
    MATMILL_UNROLL
    for (int i = 0; i < 4 * kRows; ++i) rows[i / 4][i % 4] = function(rows[i / 4][i % 4], ups[i / 4][i % 4]);
  });
}

template <TileShape kShape>
class TileOutput {
 public:
  using Sums = float[kShape.tokens / kFragmentTokens][kWarpStrips][4];

  MATMILL_DEVICE void read_columns(const TileParams& p, const Tile& tile) {
    const Epilogue& epilogue = p.epilogue;
    const auto row_of = [&](int i) {
      return lesser(Warp::first_weight_row(epilogue, tile, i / 2) + i % 2 * 8 + lane_index() / 4, epilogue.columns - 1);
    };
    if constexpr (kShape.operands.scales_result()) {
      MATMILL_UNROLL
      for (int i = 0; i < kOwnColumns; ++i)
        scales_[i] = read_row_scale(epilogue.column_scale, tile.segment.expert, row_of(i));
    }
    if (epilogue.bias.data != nullptr && Warp::team() + block_row() == 0)
      read_bias(biases_, epilogue, tile.segment.expert, row_of);
  }

  MATMILL_DEVICE void write(const TileParams& p, const Tile& tile, Sums& sums) const {
    const auto [expert, first_row, rows] = tile.segment;
    if constexpr (kScalesTokens) {
      if (p.epilogue.token_scale.data != nullptr) scale_tokens(p, tile.segment, sums);
    }
    MATMILL_ROLLED
    for (int first = 0; first < rows; first += kStaged) {
      sync_block();
      MATMILL_UNROLL
      for (int start = 0; start < kShape.tokens; start += kStaged) {
        if (start == first) stage(p.epilogue, sums, start / kFragmentTokens);
      }
      sync_block();
      const OutputRows output = {p.epilogue, expert, block_row() * p.groups.rows + first_row + first,
                                 lesser(rows - first, int{kStaged})};
      const int width = tile_width(kShape.columns, p.epilogue);
      MATMILL_ROLLED
      for (int column = 0; column < width; column += kWriterColumns)
        write_staged({output, tile.first_column + column, width - column}, column + 4 * lane_index());
    }
  }

 private:
  using Warp = TileWarp<kShape>;
  using Writer = RowWriter<RowContent::activated>;
  /// An x that was decoded first may have an outer scale. FP8 tokens take theirs in the main loop.
  static constexpr bool kScalesTokens = is_e2m1(kShape.operands.encoding) || kShape.operands.exact;
  static constexpr int kOwnColumns = 2 * kWarpStrips;
  static constexpr int kStaged = kShape.staged_tokens();
  static constexpr DType kUsualType = kShape.in_fp8() ? DType::bf16 : kShape.operands.x;

  struct alignas(16) Four {
    float sums[4];
  };

  static MATMILL_DEVICE uint32_t place_of(int team, int token, int column) {
    return first_place() + (team * kStaged + token) * kShape.staged_row_bytes() + 4 * column;
  }

  static MATMILL_DEVICE void scale_tokens(const TileParams& p, const Segment& segment, Sums& sums) {
    MATMILL_UNROLL
    for (int first = 0; first < kShape.tokens; first += kWarpSize) {
      const float own = read_row_scale(p.epilogue.token_scale, segment.expert, p.row_of(segment, first + lane_index()));
      MATMILL_UNROLL
      for (int i = 0; i < lesser(int{kShape.tokens}, kWarpSize) / 4; ++i) {
        const float scale = shuffle(own, i / 2 * kFragmentTokens + lane_index() % 4 * 2 + i % 2);
        MATMILL_UNROLL
        for (int j = 0; j < kOwnColumns; ++j) sums[first / kFragmentTokens + i / 2][j / 2][j % 2 * 2 + i % 2] *= scale;
      }
    }
  }

  MATMILL_DEVICE void stage(const Epilogue& epilogue, const Sums& sums, int first_fragment) const {
    const uint32_t own = place_of(Warp::team(), lane_index() % 4 * 2, Warp::first_column() + lane_index() / 4);
    MATMILL_UNROLL
    for (int fragment = 0; fragment < kStaged / kFragmentTokens; ++fragment) {
      MATMILL_UNROLL
      for (int i = 0; i < 2 * kOwnColumns; ++i) {
        const float sum = sums[first_fragment + fragment][i / 4][i % 4];
        const int column = i / 4 * Warp::kStripDistance + i / 2 % 2 * 8;
        in_shared<float>(own + (fragment * kFragmentTokens + i % 2) * kShape.staged_row_bytes() + 4 * column) =
            kShape.operands.scales_result() ? exact_fma(sum, exact_mul(scales_[i / 2], epilogue.factor), biases_[i / 2])
                                            : exact_add(sum, biases_[i / 2]);
      }
    }
  }

  /// Of every warps()th token. Adds the teams' shares in a fixed order.
  template <int kTeams, int kRows>
  static MATMILL_DEVICE void read_rows(float (&rows)[kRows][4], int first_token, int column) {
    MATMILL_UNROLL
    for (int i = 0; i < kRows * kTeams; ++i) {
      const Four share = in_shared<Four>(place_of(i / kRows, first_token + i % kRows * kShape.warps(), column));
      MATMILL_UNROLL
      for (int j = 0; j < 4; ++j)
        rows[i % kRows][j] = i < kRows ? share.sums[j] : exact_add(rows[i % kRows][j], share.sums[j]);
    }
  }

  /// Leaves the results in the place of the first team's sums. The lane that writes them reads them again.
  static MATMILL_DEVICE void activate(const Writer& writer, int column) {
    constexpr int kRows = 2;
    const Activator& activator = writer.tile.epilogue.activator;
    if ((kShape.teams() == 1 && activator.is_identity()) || 4 * lane_index() >= writer.width) return;
    MATMILL_ROLLED
    for (int first = warp_index(); first < writer.tile.tokens; first += kRows * kShape.warps()) {
      float rows[kRows][4];
      read_activated(rows, activator, [&](auto& values, bool is_up) {
        read_rows<kShape.teams()>(values, first, column + (is_up ? kShape.columns / 2 : 0));
      });
      MATMILL_UNROLL
      for (int row = 0; row < kRows; ++row) {
        in_shared<Four>(place_of(0, first + row * kShape.warps(), column)) = {
            {rows[row][0], rows[row][1], rows[row][2], rows[row][3]}};
      }
    }
  }

  template <int kRows>
  static MATMILL_DEVICE void write_rows(const Writer& writer, int column) {
    MATMILL_ROLLED
    for (int first = warp_index(); first < writer.tile.tokens; first += kRows * kShape.warps()) {
      float rows[kRows][4] = {};
      if (4 * lane_index() < writer.width) read_rows<1>(rows, first, column);
      writer.write<true>(rows, first, kShape.warps());
    }
  }

  /// No other warp is there to hide the writer's branches and loads. So each usual output has a loop of its own, in
  /// which the compiler knows the type, and which takes several rows at once.
  template <DType kType>
  static MATMILL_DEVICE void write_aligned(const Writer& writer, int column) {
    const auto& [given, batch, first_token, tokens] = writer.tile;
    Epilogue known = given;
    known.out.type = kType;
    known.aligned_fours = true;
    write_rows<lesser(4, kStaged / kShape.warps())>(
        {{known, batch, first_token, tokens}, writer.first_column, writer.width}, column);
  }

  static MATMILL_DEVICE void write_staged(const Writer& writer, int column) {
    const Epilogue& epilogue = writer.tile.epilogue;
    activate(writer, column);
    if (epilogue.aligned_fours && epilogue.out.type == kUsualType) return write_aligned<kUsualType>(writer, column);
    if (epilogue.aligned_fours && epilogue.out.type == DType::f32) return write_aligned<DType::f32>(writer, column);
    write_rows<1>(writer, column);
  }

  float scales_[kOwnColumns] = {};
  float biases_[kOwnColumns] = {};
};

}  // namespace matmill::kernels
