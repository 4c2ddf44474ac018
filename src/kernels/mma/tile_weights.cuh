// The format policies of the tile kernel: how a warp copies one run of its strips into the ring, and makes the tensor
// cores' A operand of it. open() reads a stage that has arrived, and decode() gives one step of its run.
#pragma once

#include "kernels/decoders.cuh"
#include "kernels/mma/instructions.cuh"
#include "kernels/mma/tile_order.cuh"

namespace matmill::kernels {

/// A lane's share of a warp's strips for one step.
struct WeightFragments {
  uint32_t words[kWarpStrips][1][4];  ///< as decode_steps() takes them
  float scales[kWarpStrips][2];       ///< of rows r and r + 8, where the sums take them
};

/// A run is half a slab. A lane copies the very codes that it decodes, so neither step has a bank conflict.
template <TileShape kShape>
class PackedWeights {
 public:
  MATMILL_DEVICE PackedWeights(const TileParams& p, const Tile& tile, int stage)
      : slab_(p.weights.row(tile.segment.expert, tile.first_column / packed::kSlabRows) +
              int64_t{Warp::run_of(stage) / 2} * kSlab.bytes()),
        own_codes_(settled(first_place() + kShape.codes_at(warp_index()) + lane_index() * kChunkBytes)),
        scales_to_(settled(first_place() + kShape.scales_at(warp_index()) + lane_index() / 16 * kStripScaleBytes +
                           own_scale_byte())) {
    const auto offset_of = [&](int strip, int first_byte, int strip_bytes) {
      const auto row = static_cast<uint32_t>(Warp::first_weight_row(p.epilogue, tile, strip));
      return (row / packed::kSlabRows - tile.first_column / packed::kSlabRows) * p.weights.row_bytes + first_byte +
             row % packed::kSlabRows / kStripRows * strip_bytes;
    };
    const int first_code = (kShape.teams() == 1 ? 0 : half_of_slab(stage)) * kSlab.code_bytes / 2;
    MATMILL_UNROLL
    for (int strip = 0; strip < kWarpStrips; ++strip)
      codes_[strip] = settled(offset_of(strip, first_code + lane_index() * kChunkBytes, kPieceBytes));
    const bool has_zero_points = own_scale_byte() >= kScaleBytes;
    const int first_scale = has_zero_points ? kSlab.zero_points_start() - kScaleBytes : kSlab.code_bytes;
    scales_ = settled(offset_of(lane_index() / 16, first_scale + own_scale_byte(),
                                has_zero_points ? kStripScaleBytes - kScaleBytes : kScaleBytes));
    scales_from_ = settled(first_place() + kShape.scales_at(warp_index()) +
                           first_group(kShape.teams() == 1 ? 0 : stage) * kGroupBytes);
  }

  template <bool kPadded>
  MATMILL_DEVICE void fetch(const TileParams& p, uint32_t slot, int stage, bool wanted) {
    const int real = Warp::run_of(stage) * kShape.run_depth() < p.k ? kChunkBytes : 0;
    const int half = kShape.teams() == 1 ? half_of_slab(stage) : 0;
    MATMILL_UNROLL
    for (int i = 0; i < kWarpStrips * kPieces; ++i) {
      start_copy<kChunkBytes, kPadded>(
          slot + own_codes_ + i * kPieceBytes,
          slab_ + half * (kSlab.code_bytes / 2) + codes_[i / kPieces] + i % kPieces * Share::kRunBytes, wanted, real);
    }
    start_copy<kChunkBytes, kPadded>(slot + scales_to_, slab_ + scales_, wanted && own_scale_byte() < kStripScaleBytes,
                                     real);
    slab_ -= (kShape.teams() == 1 ? 1 - half : kShape.teams() / 2) * kSlab.bytes();
  }

  MATMILL_DEVICE void prefetch(int stages_ahead) const {
    const uint8_t* const slab = slab_ - stages_ahead * kShape.teams() / 2 * kSlab.bytes();
    MATMILL_UNROLL
    for (int i = 0; i < kWarpStrips * kPieces; ++i)
      prefetch_line(slab + codes_[i / kPieces] + i % kPieces * Share::kRunBytes);
    if (own_scale_byte() < kStripScaleBytes) prefetch_line(slab + scales_);
  }

  /// The run becomes the first half of a slab's share, so that the decoders' steps are constants.
  MATMILL_DEVICE void open(uint32_t slot, int stage) {
    constexpr int kGroups = greater(Share::kScalesPerRow / 2, 1);
    constexpr int kWords = greater(Share::kScaleWords / 2, 1);
    const uint32_t scales =
        slot + scales_from_ + (kShape.teams() == 1 ? stage & 1 : 0) * (Share::kScalesPerRow / 2) * kGroupBytes;
    MATMILL_UNROLL
    for (int strip = 0; strip < kWarpStrips; ++strip) {
      Share& share = shares_[strip] = {};
      MATMILL_UNROLL
      for (int i = 0; i < kPieces; ++i)
        share.codes[i] = load_shared<4>(slot + own_codes_ + (strip * kPieces + i) * kPieceBytes);
      const auto words = load_shared<kWords>(scales + strip * kStripScaleBytes);
      MATMILL_UNROLL
      for (int i = 0; i < kWords; ++i) share.scales.word[i] = words.word[i];
      if constexpr (kOperands.asymmetric) {
        MATMILL_UNROLL
        for (int i = 0; i < kGroups; ++i)
          share.zero_points[i] =
              in_shared<uint16_t>(slot + first_place() + kShape.scales_at(warp_index()) + strip * kStripScaleBytes +
                                  kScaleBytes + 2 * (first_group(stage) + i));
      }
    }
  }

  MATMILL_DEVICE void decode(WeightFragments& fragments, uint32_t /*slot*/, int step) const {
    MATMILL_UNROLL
    for (int strip = 0; strip < kWarpStrips; ++strip) {
      const auto decoder = packed_decoder<kOperands, kDecodedAs>(shares_[strip]);
      decode_steps<false>(fragments.words[strip], decoder, step);
      if constexpr (kOperands.exact) {
        MATMILL_UNROLL
        for (int row = 0; row < 2; ++row) fragments.scales[strip][row] = decoder.scale(row, step);
      }
    }
  }

 private:
  static constexpr Operands kOperands = kShape.operands;
  static constexpr packed::SlabLayout kSlab = kOperands.slab_layout();
  using Share = PackedShare<kOperands>;
  using Warp = TileWarp<kShape>;

  /// A height at which int4's decoder scales the weights, and MXFP4's has no branch to keep it from the products.
  static constexpr int kDecodedAs = 192;
  static constexpr int kPieceBytes = kWarpSize * kChunkBytes;
  static constexpr int kPieces = kStripRows * kShape.run_bytes() / kPieceBytes;
  static constexpr int kGroupBytes = 2 * kSlab.scale_size;
  static constexpr int kScaleBytes = 8 * sizeof(typename Share::Scales);
  static constexpr int kStripScaleBytes = kShape.warp_scale_bytes() / kWarpStrips;  ///< with the zero points

  static MATMILL_DEVICE int half_of_slab(int stage) { return (kShape.teams() == 1 ? stage : Warp::team()) & 1; }
  static MATMILL_DEVICE int own_scale_byte() { return lane_index() % 16 * kChunkBytes; }
  /// Among the groups of the strip's pairs of rows.
  static MATMILL_DEVICE int first_group(int stage) {
    return lane_index() / 4 * Share::kScalesPerRow + half_of_slab(stage) * (Share::kScalesPerRow / 2);
  }

  const uint8_t* slab_;          ///< the next, of the first rows
  uint32_t codes_[kWarpStrips];  ///< in bytes from there
  uint32_t scales_;              ///< each half of the warp copies those of one strip
  uint32_t own_codes_;           ///< in the first slot, like the next two
  uint32_t scales_to_;
  uint32_t scales_from_;
  Share shares_[kWarpStrips];
};

/// 16-bit and FP8 weights, in their canonical layout. A line holds a run of one row or, if the tokens are wider, of
/// rows r and r + 8.
template <TileShape kShape>
class PlainWeights {
 public:
  MATMILL_DEVICE PlainWeights(const TileParams& p, const Tile& tile, int stage)
      : next_(p.weights.row(tile.segment.expert, tile.first_column) + own_byte(stage)) {
    const int lane = lane_index();
    const int last_row = p.epilogue.columns - 1;
    MATMILL_UNROLL
    for (int i = 0; i < kCopies; ++i) {
      const int row = Warp::first_weight_row(p.epilogue, tile, i * kAtOnce / kStripLines) +
                      (i * kAtOnce + lane / 8) % kStripLines + lane % 8 / kRowChunks * 8;
      rows_[i] = settled((lesser(row, last_row) - tile.first_column) * p.weights.row_bytes);
    }
    const uint32_t first = first_place() + kShape.codes_at(warp_index());
    to_ = settled(first + swizzled(lane / 8, lane % 8));
    from_ = settled(first + (kShape.widens_rows() ? swizzled(lane % 8, lane / 8 % 2 * kRowChunks + lane / 16)
                                                  : swizzled(lane % kStripRows, lane / kStripRows)));
    if constexpr (kShape.scales_runs()) {
      const int row =
          lesser(Warp::first_weight_row(p.epilogue, tile, lane / 2 % 2) + lane % 2 * 8 + lane / 4, last_row);
      scales_ = static_cast<const float*>(p.weights.scales.data) +
                element_offset(p.weights.scales, tile.segment.expert, kShape.scales_groups() ? row : row / kScaleBlock,
                               Warp::run_of(stage) / kBlockRuns);
      own_scale_ = settled(first_place() + kShape.scales_at(warp_index()) + 4 * lane);
    }
  }

  template <bool kPadded>
  MATMILL_DEVICE void fetch(const TileParams& p, uint32_t slot, int stage, bool wanted) {
    const int real = p.k * (bits_of(kOperands.w) / 8) - own_byte(stage);
    MATMILL_UNROLL
    for (int i = 0; i < kCopies; ++i) {
      start_copy<kChunkBytes, kPadded>(slot + lines_later(to_, i * kAtOnce), next_ + rows_[i], wanted, real);
    }
    next_ -= kShape.teams() * kShape.run_bytes();
    if constexpr (kShape.scales_runs()) {
      start_copy<4, kPadded>(slot + own_scale_, scales_, wanted,
                             Warp::run_of(stage) * kShape.run_depth() < p.k ? 4 : 0);
      const int blocks = kShape.teams() < kBlockRuns ? 1 - (stage & 1) : kShape.teams() / kBlockRuns;
      scales_ -= blocks * p.weights.scales.col_stride;
    }
  }

  MATMILL_DEVICE void prefetch(int stages_ahead) const {
    MATMILL_UNROLL
    for (const uint32_t row : rows_) prefetch_line(next_ + row - stages_ahead * kShape.teams() * kShape.run_bytes());
  }

  MATMILL_DEVICE void open(uint32_t slot, int /*stage*/) {
    if constexpr (kShape.scales_runs()) run_scales_ = load_shared<4>(slot + own_scale_ / kChunkBytes * kChunkBytes);
  }

  MATMILL_DEVICE void decode(WeightFragments& fragments, uint32_t slot, int step) {
    MATMILL_UNROLL
    for (int strip = 0; strip < kWarpStrips; ++strip) {
      auto& words = fragments.words[strip][0];
      MATMILL_UNROLL
      for (int row = 0; row < 2; ++row)  // a block's scale is the same for both, which saves multiplications
        fragments.scales[strip][row] = bits_float(run_scales_.word[2 * strip + (kShape.scales_groups() ? row : 0)]);
      if constexpr (kShape.widens_rows()) {
        if (step % 2 == 0) load_matrices(codes_[strip], slot + place_of(strip, step));
        MATMILL_UNROLL
        for (int row = 0; row < 2; ++row) {
          const Words<2> pairs = widened(codes_[strip][step % 2 * 2 + row], fragments.scales[strip][row]);
          words[row] = pairs.word[0];
          words[row + 2] = pairs.word[1];
        }
      } else {
        load_matrices(words, slot + place_of(strip, 2 * step));
      }
    }
  }

 private:
  static constexpr Operands kOperands = kShape.operands;
  using Warp = TileWarp<kShape>;

  static constexpr int kScaleBlock = 128;
  static constexpr int kBlockRuns = kScaleBlock / kShape.run_depth();
  static constexpr int kRowChunks = kShape.run_bytes() / kChunkBytes;
  static constexpr int kStripLines = kStripRows * kShape.run_bytes() / kLineBytes;
  static constexpr int kAtOnce = kWarpSize * kChunkBytes / kLineBytes;  ///< lines
  static constexpr int kCopies = kWarpStrips * kStripLines / kAtOnce;

  static MATMILL_DEVICE int own_byte(int stage) {
    return Warp::run_of(stage) * kShape.run_bytes() + lane_index() % kRowChunks * kChunkBytes;
  }

  [[nodiscard]] MATMILL_DEVICE uint32_t place_of(int strip, int first_chunk) const {
    return (from_ ^ first_chunk * kChunkBytes) + strip * kStripLines * kLineBytes;
  }

  /// Where the codes become bf16 without passing through float32, two bf16 that add up to the scale multiply them.
  static MATMILL_DEVICE Words<2> widened(uint32_t codes, float scale) {
    using P = Pair<kOperands.x>;
    constexpr bool kStaysNarrow = !kOperands.scales_slabs() || (!P::kHalf && MATMILL_ARCH < 890);
    constexpr DType kWide = kStaysNarrow ? kOperands.x : DType::f16;
    Words<2> pairs = widen_four<kOperands.w, kWide>(codes);
    MATMILL_UNROLL
    for (uint32_t& pair : pairs.word) {
      if constexpr (!kStaysNarrow) {
        pair = encode_pair<kOperands.x>(decode_half<DType::f16>(pair, 0) * scale,
                                        decode_half<DType::f16>(pair, 1) * scale);
      } else if constexpr (kOperands.scales_slabs()) {
        const float head = decode_half<DType::bf16>(float_bits(scale), 1);
        const uint32_t both = encode_pair<DType::bf16>(head, scale - head);
        pair = P::multiply_add(pair, P::spread(both, 0), P::multiply(pair, P::spread(both, 1)));
      }
    }
    return pairs;
  }

  const uint8_t* next_;
  uint32_t rows_[kCopies];  ///< in bytes from next_
  const float* scales_;     ///< the next; four neighbouring lanes copy those of their four rows
  uint32_t to_;             ///< in the first slot, like the next two
  uint32_t from_;
  uint32_t own_scale_;
  uint32_t codes_[kWarpStrips][4];  ///< of rows r and r + 8, for two steps
  Words<4> run_scales_ = {};
};

}  // namespace matmill::kernels
