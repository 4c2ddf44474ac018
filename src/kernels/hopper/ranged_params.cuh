// The ranged kernel's configuration, shared-memory layout and parameters. The host includes this too.
#pragma once

#include "kernels/hopper/ranged_schedule.cuh"

namespace matmill::kernels {

/// The operand whose tokens are rows picked from a matrix, which the copy engine cannot fetch.
enum class Gathered : int32_t { neither, x, w };

/// What is compiled in. A box is 64 rows of an operand by one block of k.
struct RangedShape {
  DType x = DType::bf16;
  DType w = DType::bf16;
  DType out = DType::bf16;
  bool divides_k = false;  ///< otherwise the groups divide the rows, and all types have 16 bits
  bool w_transposed = false;
  Gathered gathered = Gathered::neither;
  int stages = 4;

  [[nodiscard]] MATMILL_HD constexpr bool is_fp8() const { return bits_of(x) == 8; }
  /// Whether k counts tokens, and each is a row in the memory of both operands.
  [[nodiscard]] MATMILL_HD constexpr bool x_transposed() const { return divides_k && !is_fp8(); }
  [[nodiscard]] MATMILL_HD constexpr int block_depth() const { return is_fp8() ? 128 : 64; }
  /// Whether all of the producers' threads copy something: scales, or gathered tokens.
  [[nodiscard]] MATMILL_HD constexpr bool threads_copy() const { return is_fp8() || gathered != Gathered::neither; }
};

constexpr int kRangedThreads = 3 * kWarpgroupSize;
constexpr int kRangedConsumerWarps = 8;
constexpr int kOutBoxRows = 16;  ///< each warp stores its rows by itself
constexpr int kOutBoxBytes = kOutBoxRows * kPanelBytes;

/// Offsets into shared memory, which starts with the stages: x's boxes, then w's.
struct RangedLayout {
  static constexpr int kStageBytes = (kBoxesOfX + kBoxesOfW) * kBoxBytes;
  static constexpr int kScaleBytes = (kRangedRows + kRangedColumns) * sizeof(float);

  int out_boxes;  ///< that each warp can have on their way out
  int staging;
  int scales;
  int notes;
  int barriers;
  int bytes;
};

MATMILL_HD constexpr RangedLayout ranged_layout(const RangedShape& shape) {
  constexpr int kBarrierBytes = 16;
  const int staging = shape.stages * RangedLayout::kStageBytes;
  const int scale_bytes = shape.is_fp8() ? shape.stages * RangedLayout::kScaleBytes : 0;
  const int note_bytes = shape.stages * static_cast<int>(sizeof(TileNote));
  const int spare = kSharedLimit - staging - scale_bytes - note_bytes - shape.stages * kBarrierBytes;
  const int out_boxes = lesser(spare / (kRangedConsumerWarps * kOutBoxBytes), kBoxesOfW);
  const int scales = staging + out_boxes * kRangedConsumerWarps * kOutBoxBytes;
  const int barriers = scales + scale_bytes + note_bytes;
  return {out_boxes, staging, scales, scales + scale_bytes, barriers, barriers + shape.stages * kBarrierBytes};
}

struct RangedOperand {
  /// Under RangedShape::x_transposed(), the 64 tokens from each token on are a batch of their own. A box that starts
  /// before its batch gets zeros, so a range can end anywhere.
  TensorMap map;
  View scales;  ///< FP8
};

/// A 16-bit matrix with a row for each token. Rows are whole chunks of 16 bytes, and span less than 64 GiB.
struct PickedTokens {
  const uint8_t* data;
  uint32_t row_chunks;  ///< the stride, in units of 16 bytes
  int32_t columns;
  const int32_t* row_of_token;
};

struct RangedParams {
  RangedOperand x;
  RangedOperand w;
  TensorMap out_map;  ///< in boxes of kOutBoxRows
  View out;
  PickedTokens picked;
  RangedSchedule schedule;
  int32_t k;
  bool accumulate;
  bool releases_next;
};

}  // namespace matmill::kernels
