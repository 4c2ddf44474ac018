// The tile kernel's configuration, shared-memory layout and parameters. The host includes this too.
#pragma once

#include "kernels/groups.cuh"
#include "kernels/mma/shared.cuh"
#include "kernels/mma/strip_params.cuh"

namespace matmill::kernels {

constexpr int kWarpStrips = 2;
constexpr int kWarpRows = kWarpStrips * kStripRows;
constexpr int kMostTileWarps = 8;
constexpr int kFragmentTokens = 8;
constexpr uint32_t kMostTiles = 1U << 31;  ///< only segments that overlap can have more; those are dropped
constexpr int kRunSteps = 4;               ///< products of the tensor cores along k

/// What is compiled in. A warp multiplies two strips by all of the tile's tokens, one run of k in each stage: a run is
/// a line of each token. A team of warps covers the columns, and a tile may have several, which take neighbouring runs.
struct TileShape {
  Operands operands;
  int tokens = 16;
  int columns = 128;
  int stages = 2;  ///< of the ring

  /// Decoding needs the instructions of eight warps, however narrow the tile is.
  [[nodiscard]] MATMILL_HD constexpr int teams() const {
    return operands.weight_only() ? kMostTileWarps / team_warps() : 1;
  }
  [[nodiscard]] MATMILL_HD constexpr int team_warps() const { return columns / kWarpRows; }
  [[nodiscard]] MATMILL_HD constexpr int warps() const { return teams() * team_warps(); }
  [[nodiscard]] MATMILL_HD constexpr int threads() const { return warps() * kWarpSize; }
  /// That the register file holds.
  [[nodiscard]] MATMILL_HD constexpr int blocks_per_sm() const {
    return tokens <= 32 || warps() < kMostTileWarps ? 2 : 1;
  }
  [[nodiscard]] MATMILL_HD constexpr bool in_fp8() const { return bits_of(operands.x) == 8; }
  [[nodiscard]] MATMILL_HD constexpr int run_depth() const { return 8 * kLineBytes / bits_of(operands.x); }
  [[nodiscard]] MATMILL_HD constexpr int stage_depth() const { return teams() * run_depth(); }
  /// A lane has four neighbouring codes of an FP8 weight that it widens, and must take the same columns of the tokens.
  [[nodiscard]] MATMILL_HD constexpr bool widens_rows() const { return operands.weight_only() && !operands.packed(); }
  /// Whether each row of the weight has a scale for every 128 columns, as in the FP8 gradient of a weight.
  [[nodiscard]] MATMILL_HD constexpr bool scales_groups() const { return operands.encoding == Encoding::fp8_group; }
  [[nodiscard]] MATMILL_HD constexpr bool scales_runs() const { return operands.scales_slabs() || scales_groups(); }
  /// Whether groups may divide k.
  [[nodiscard]] MATMILL_HD constexpr bool takes_ranges() const { return operands.x_transposed || scales_groups(); }
  /// The codes of one run of one row of the weight.
  [[nodiscard]] MATMILL_HD constexpr int run_bytes() const { return run_depth() * bits_of(operands.w) / 8; }
  /// A warp's scales in a stage. Packed ones come with their zero points, and for a whole slab.
  [[nodiscard]] MATMILL_HD constexpr int warp_scale_bytes() const {
    const packed::SlabLayout slab = operands.slab_layout();
    if (operands.packed()) return (slab.bytes() - slab.code_bytes) * kWarpRows / packed::kSlabRows;
    return scales_runs() ? 4 * kWarpRows : 0;
  }

  // A stage holds tokens [team][token][line], codes [warp], their scales [warp], and for FP8 a float for each token.
  [[nodiscard]] MATMILL_HD constexpr int codes_at(int warp) const {
    return teams() * tokens * kLineBytes + warp * kWarpRows * run_bytes();
  }
  [[nodiscard]] MATMILL_HD constexpr int scales_at(int warp) const {
    return codes_at(warps()) + warp * warp_scale_bytes();
  }
  [[nodiscard]] MATMILL_HD constexpr int token_scales_at() const { return scales_at(warps()); }
  [[nodiscard]] MATMILL_HD constexpr int stage_bytes() const {
    return round_up(token_scales_at() + (in_fp8() ? 4 * tokens : 0), kLineBytes);
  }

  // At the end the sums take the ring's place, as [team][token][column]. The padding avoids bank conflicts.
  [[nodiscard]] MATMILL_HD constexpr int staged_tokens() const { return lesser(tokens, 64); }
  [[nodiscard]] MATMILL_HD constexpr int staged_row_bytes() const { return 4 * (columns + 4); }

  /// Where the search for a group's tile keeps its notes.
  [[nodiscard]] MATMILL_HD constexpr int notes_at() const {
    return greater(stages * stage_bytes(), teams() * staged_tokens() * staged_row_bytes());
  }
  [[nodiscard]] MATMILL_HD constexpr int shared_bytes() const { return notes_at() + 4 * kChunkBytes; }
};

/// x or w. The rows of a tile, which may be gathered, span less than 4 GiB.
struct TileOperand {
  const uint8_t* data;
  int64_t batch_bytes;
  uint32_t row_bytes;  ///< the stride; if packed, that of 64 rows; if transposed, that along k
  View scales;         ///< of FP8 tokens, with a col_stride of 0 unless they have groups; of w's blocks

  [[nodiscard]] MATMILL_HD const uint8_t* row(int batch, uint32_t index) const {
    return data + batch * batch_bytes + uint64_t{index} * row_bytes;
  }
};

/// The grid is [blocks, splits]. The blocks of a split take its tiles in turn.
struct TileParams {
  TileOperand tokens;
  TileOperand weights;
  const int32_t* gather;  ///< optional: the row of x for each row of the output
  /// With splits, that of a float32 output in which each has its own groups.rows rows.
  Epilogue epilogue;
  GroupIndex groups;  ///< of the output's rows; each batch of a dense product is a group
  KRanges ranges;
  int32_t k;
  int32_t stages_per_split;
  uint32_t column_tiles;
  uint32_t band;  ///< how many tiles along m are finished before the next ones start
  bool releases_next;

  /// The row of x for one of a segment's tokens. One past its last reads as the last.
  [[nodiscard]] MATMILL_HD int row_of(const Segment& segment, int token) const {
    const int row = segment.first_row + lesser(token, segment.rows - 1);
    return gather != nullptr ? gather[row] : row;
  }
};

/// Some rows of one expert or batch, times some columns.
struct Tile {
  Segment segment;
  int first_column;  ///< of the output
  int first_k;
  int k;
};

/// The output's columns that one tile makes.
MATMILL_HD int tile_width(int columns, const Epilogue& epilogue) {
  return epilogue.activator.gated() ? columns / 2 : columns;
}

}  // namespace matmill::kernels
