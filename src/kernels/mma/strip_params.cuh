// The strip kernel's configuration, shared-memory layout and parameters. The host includes this too.
#pragma once

#include "kernels/operands.cuh"
#include "kernels/quantize/input_scaling.cuh"

namespace matmill::kernels {

constexpr int kStripRows = 16;
constexpr int kMostStripTokens = 8;
constexpr int kMostStripWarps = 16;
constexpr int kMostStripPairs = 256;  ///< tokens times top_k

/// Which rows a block multiplies. Its warps form teams, each of which shares the k of one tile.
enum class StripRole : int32_t {
  /// `capacity` rows of x. The teams take neighbouring tiles.
  dense,
  /// The same for the (token, choice) pairs that name one expert. Every pair has blocks, but only those of an expert's
  /// first pair work, and of every `capacity`th after it.
  by_expert,
  /// The pairs of one token, a team for each. The output is their weighted sum.
  by_token,
};

/// The type in which a block keeps its tokens. FP8 codes that meet 4-bit weights are widened, which is exact.
MATMILL_HD constexpr DType staged_type(const Operands& operands) { return operands.w4a8() ? DType::bf16 : operands.x; }

/// What is compiled in. A step is one block of k: see Operands::block_depth().
struct StripShape {
  Operands operands;
  StripRole role = StripRole::dense;
  int strips = 2;         ///< per tile; a gated tile has as many rows of the gate as of up, even in one strip
  int depth = 1;          ///< steps whose weights a warp has in flight
  int warps_per_sm = 16;  ///< that must fit in the register file

  [[nodiscard]] MATMILL_HD constexpr int most_warps() const {
    return warps_per_sm % kMostStripWarps == 0 ? kMostStripWarps : 8;
  }
  [[nodiscard]] MATMILL_HD constexpr int tile_rows() const { return strips * kStripRows; }
  /// A warp's sums for one token; the padding avoids bank conflicts.
  [[nodiscard]] MATMILL_HD constexpr int partial_floats() const { return tile_rows() + 4; }
  [[nodiscard]] MATMILL_HD constexpr int token_step_bytes() const {
    return operands.block_depth() * bits_of(staged_type(operands)) / 8;
  }
};

/// Divides in two instructions, where the quotient is below 2^8 and the product of both operands below 2^24.
class SmallDivisor {
 public:
  MATMILL_HD explicit SmallDivisor(int value = 1) : inverse_(ceil_div(1U << 24, value)) {}
  [[nodiscard]] MATMILL_HD int quotient(int dividend) const { return static_cast<int>(dividend * inverse_ >> 24); }

 private:
  uint32_t inverse_;
};

/// The rows span less than 2 GiB.
struct TokenSource {
  const uint8_t* data;
  DType type;  ///< of FP8 codes, or of values that the kernel quantizes if it multiplies FP8
  int32_t row_bytes;
  int32_t rows;
  int32_t cols;
  int32_t groups;  ///< of 128 columns
  SmallDivisor by_groups;
  View scales;  ///< of codes: for each group, or else for each row
  InputScaling scaling;
};

/// A strip's rows, and a matrix of block scales, span less than 2 GiB.
struct StripWeights {
  const uint8_t* data;
  int64_t batch_bytes;
  int32_t row_bytes;  ///< the stride; if packed, that of 64 rows
  int32_t steps;
  View block_scales;
  Eviction policy;
};

struct StripRouting {
  const uint32_t* ids = nullptr;  ///< dense
  int32_t id_words = 1;           ///< 2 for 64 bits
  View weights{};
  const int32_t* expert_map = nullptr;
  uint32_t global_experts = 0;
  uint32_t experts = 0;
  int32_t pairs = 0;
  SmallDivisor pairs_per_row{};     ///< of the tokens
  int32_t* slot_of_pair = nullptr;  ///< optional: receives each pair's own number, or -1 if it is skipped
};

/// Offsets into shared memory, which starts with the tokens.
struct StripLayout {
  int32_t token_stride;
  int32_t group_scales;  ///< [row][group]
  int32_t partial_sums;  ///< [warp][token][column]; 0 if they take the tokens' place
  int32_t bytes;
};

MATMILL_HD constexpr StripLayout strip_layout(const StripShape& shape, int k, int rows, int tokens, int warps) {
  const int groups = ceil_div(k, 128);
  const int stride =
      groups * 16 * bits_of(staged_type(shape.operands)) + 64;  // two tokens are read at once, from other banks
  const int end = rows * stride + (shape.operands.scales_token_blocks() ? round_up(rows * groups * 4, 16) : 0);
  const int sum_bytes = warps * tokens * shape.partial_floats() * 4;
  const int partial_sums = sum_bytes > 4096 ? 0 : end;
  return {stride, rows * stride, partial_sums, greater(end, partial_sums + sum_bytes)};
}

/// The grid is [blocks along n, pairs] for by_expert. Otherwise it is [sets of tokens, blocks along n], so that blocks
/// that want the same weights read them at the same time, and all but one find them in L2.
struct StripParams {
  StripWeights weights;
  TokenSource tokens;
  Epilogue epilogue;
  StripLayout layout;
  int32_t capacity;  ///< the most tokens of a team; a power of two for by_expert
  int32_t teams;
  int32_t parts;  ///< warps in a team
  SmallDivisor by_teams;
  SmallDivisor by_parts;
  int32_t prefetch_steps;  ///< how many each warp pulls into L2 before the dependency wait
  bool reads_early;        ///< no kernel that may still run writes the weights or the routing
  StripRouting routing{};
};

}  // namespace matmill::kernels
