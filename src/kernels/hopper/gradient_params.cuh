// The gradient kernel's configuration, shared-memory layout and parameters. The host includes this too.
#pragma once

#include "kernels/groups.cuh"
#include "kernels/hopper/tiled_params.cuh"

namespace matmill::kernels {

/// The operand whose tokens are rows picked from a matrix, which the copy engine cannot fetch.
enum class Gathered : int32_t { neither, x, w };

/// What is compiled in. A tile is two boxes of x, one per warpgroup, by four boxes of w. A box is 64 rows of the
/// operand by one block of tokens: 64 in 16 bits, where each token is a row of memory, or 128 in FP8.
struct GradientShape {
  DType x = DType::bf16;
  DType w = DType::bf16;
  DType out = DType::bf16;
  Gathered gathered = Gathered::neither;
  int stages = 4;

  [[nodiscard]] MATMILL_HD constexpr bool is_fp8() const { return bits_of(x) == 8; }
  [[nodiscard]] MATMILL_HD constexpr int block_tokens() const { return is_fp8() ? 128 : 64; }
  /// Whether all of the producers' threads copy something: scales, or gathered tokens.
  [[nodiscard]] MATMILL_HD constexpr bool threads_copy() const { return is_fp8() || gathered != Gathered::neither; }
};

constexpr int kGradientConsumerWarps = 8;
constexpr int kTileBoxesOfX = 2;
constexpr int kOutBoxBytes = kWarpTokens * kPanelBytes;  ///< each warp stores its 16 rows by itself

/// What the producers tell the consumers with a tile's first stage.
struct alignas(16) TileNote {
  static constexpr int32_t kNoMore = -1;

  int32_t expert;
  int32_t row;
  int32_t column;
  int32_t columns;  ///< a multiple of 64
  int32_t tokens;   ///< or kNoMore. A tile without tokens has one stage, which holds only this note.
};

/// Offsets into shared memory, which starts with the stages: x's boxes, then w's.
struct GradientLayout {
  static constexpr int kStageBytes = (kTileBoxesOfX + kMostBoxes) * kBoxBytes;
  static constexpr int kScaleBytes = (kTileBoxesOfX + kMostBoxes) * kSlabRows * sizeof(float);

  int out_boxes;  ///< that each warp can have on their way out
  int staging;
  int scales;
  int notes;
  int barriers;
  int bytes;
};

MATMILL_HD constexpr GradientLayout gradient_layout(const GradientShape& shape) {
  constexpr int kBarrierBytes = 16;
  const int staging = shape.stages * GradientLayout::kStageBytes;
  const int scale_bytes = shape.is_fp8() ? shape.stages * GradientLayout::kScaleBytes : 0;
  const int note_bytes = shape.stages * static_cast<int>(sizeof(TileNote));
  const int spare = kSharedLimit - staging - scale_bytes - note_bytes - shape.stages * kBarrierBytes;
  const int out_boxes = lesser(spare / (kGradientConsumerWarps * kOutBoxBytes), kMostBoxes);
  const int scales = staging + out_boxes * kGradientConsumerWarps * kOutBoxBytes;
  const int barriers = scales + scale_bytes + note_bytes;
  return {out_boxes, staging, scales, scales + scale_bytes, barriers, barriers + shape.stages * kBarrierBytes};
}

struct GradientOperand {
  /// In FP8, [0, row, byte]. In 16 bits, [first token, token after it, byte]: the 64 tokens that follow each token are
  /// a batch of their own. A box that starts before its batch gets zeros, so a range can end anywhere.
  TensorMap map;
  View scales;  ///< FP8
  int32_t rows;
};

/// A 16-bit matrix with a row for each token. Rows are whole chunks of 16 bytes, and span less than 64 GiB.
struct PickedTokens {
  const uint8_t* data;
  uint32_t row_chunks;  ///< the stride, in units of 16 bytes
  const int32_t* row_of_token;
};

struct GradientParams {
  GradientOperand x;
  GradientOperand w;
  TensorMap out;  ///< in boxes of 16 rows; a float32 one counts columns, not bytes
  PickedTokens picked;
  KRanges ranges;
  TiledSchedule schedule;  ///< whose pairs of slabs are x's, and whose tokens are w's rows
  bool accumulate;
  bool releases_next;
};

}  // namespace matmill::kernels
