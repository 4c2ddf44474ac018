// How the streaming kernel quantizes its own few tokens, while their weights are on the way.
#pragma once

#include "kernels/hopper/decoders.cuh"
#include "kernels/hopper/stream_params.cuh"
#include "kernels/pairs.cuh"
#include "kernels/quantize/interleave.cuh"

namespace matmill::kernels {

/// A lane's share of 16-bit values, in chunks of 8. Those past the end of x are zeros.
template <int kChunks>
class PlainChunks {
 public:
  /// `col_of(i)` is the first column of chunk i.
  template <class ColOf>
  MATMILL_DEVICE PlainChunks(const PlainTokens& x, int row, bool is_real, ColOf col_of) : type_(x.type) {
    const uint16_t* const start = x.data + row * x.row_stride;
    MATMILL_UNROLL
    for (int i = 0; i < kChunks; ++i)
      chunks_[i] = is_real && col_of(i) < x.cols ? load_words<4>(start + col_of(i)) : Words<4>{};
  }

  /// As magnitude_bits().
  [[nodiscard]] MATMILL_DEVICE uint32_t amax() const {
    uint32_t pair = 0;
    MATMILL_UNROLL
    for (int i = 0; i < 4 * kChunks; ++i) pair = greater_halves(pair, chunks_[i / 4].word[i % 4] & 0x7FFF7FFFU);
    const uint32_t most = greater(pair & 0xFFFFU, pair >> 16);
    return magnitude_bits(type_ == DType::bf16 ? decode_half<DType::bf16>(most, 0) : decode_half<DType::f16>(most, 0));
  }

  MATMILL_DEVICE void encode(Words<4> (&codes)[kChunks / 2], float multiplier) const {
    type_ == DType::bf16 ? encode_as<DType::bf16>(codes, multiplier) : encode_as<DType::f16>(codes, multiplier);
  }

 private:
  template <DType kType>
  MATMILL_DEVICE void encode_as(Words<4> (&codes)[kChunks / 2], float multiplier) const {
    const auto two_codes = [&](int i) -> uint32_t {
      const uint32_t pair = chunks_[i / 4].word[i % 4];
      return encode_pair<DType::e4m3>(exact_mul(decode_half<kType>(pair, 0), multiplier),
                                      exact_mul(decode_half<kType>(pair, 1), multiplier));
    };
    MATMILL_UNROLL
    for (int i = 0; i < 2 * kChunks; ++i) codes[i / 4].word[i % 4] = two_codes(2 * i) | two_codes(2 * i + 1) << 16;
  }

  DType type_;
  Words<4> chunks_[kChunks];
};

/// The amax of each whole row, which the consumers and the quantizing warps gather together.
template <StreamShape kShape>
class RowAmaxes {
 public:
  MATMILL_DEVICE RowAmaxes(const StreamParams& params, SharedAddress shared)
      : p_(params), found_(&shared_at<uint32_t>(shared + StreamLayout::kAmaxes)) {}

  /// Before the block's first barrier.
  MATMILL_DEVICE void clear() const {
    if (thread_index() < kShape.tokens) found_[thread_index()] = 0;
  }

  MATMILL_DEVICE void gather(int worker) const {
    constexpr int kWorkers = kShape.consumer_warps() + kShape.quantizing_warps();
    constexpr int kChunks = 8;
    constexpr int kSpan = kChunks * kWarpSize * kChunk;
    const PlainTokens& x = p_.plain_tokens;
    if (x.scaling.amax_of == AmaxOf::given) return;
    const int spans = ceil_div(x.cols, kSpan);
    MATMILL_ROLLED
    for (int item = worker; item < p_.m * spans; item += kWorkers) {
      const int row = item / spans;
      const int first = (item - row * spans) * kSpan + lane_index() * kChunk;
      const PlainChunks<kChunks> values(x, row, true, [first](int i) { return first + i * kWarpSize * kChunk; });
      const uint32_t most = warp_max(values.amax());
      if (lane_index() == 0) atomic_max(found_ + x.scaling.place_of(row), most);
    }
    sync_threads(5, kWorkers * kWarpSize);
  }

  [[nodiscard]] MATMILL_DEVICE Fp8Scaling scaling(int row) const {
    return p_.plain_tokens.scaling.of_row(found_, row % kShape.tokens);
  }

 private:
  const StreamParams& p_;
  uint32_t* found_;
};

/// A warp's turn at a stage: eight groups of 128 columns, with four lanes to each.
template <StreamShape kShape>
class GroupShare {
 public:
  using Values = PlainChunks<4>;

  /// How many warps have work in each stage. It is a power of two, so a warp always takes the same tokens.
  static MATMILL_DEVICE int per_stage(int tokens) {
    const int groups = tokens * kShape.depth;
    return groups <= 8 ? 1 : groups <= 16 ? 2 : 4;
  }

  MATMILL_DEVICE GroupShare(const StreamParams& params, int index) : p_(params), group_(8 * index + lane_index() / 4) {}

  [[nodiscard]] MATMILL_DEVICE int token() const { return group_ / kShape.depth; }
  [[nodiscard]] MATMILL_DEVICE int level() const { return group_ % kShape.depth; }

  [[nodiscard]] MATMILL_DEVICE Values load(int first_block, bool is_wanted) const {
    const int first = (first_block + level()) * kFp8GroupCols + lane_index() % 4 * 2 * kChunk;
    return {p_.plain_tokens, token(), is_wanted && token() < p_.m,
            [first](int i) { return first + i / 2 * 8 * kChunk + i % 2 * kChunk; }};
  }

  /// `scaling` is the row's, unless each group has its own.
  MATMILL_DEVICE void quantize(const Values& values, Fp8Scaling scaling) {
    if constexpr (kShape.operands.scales_token_blocks()) {
      uint32_t amax = values.amax();
      amax = greater(amax, shuffle_xor_bits(amax, 1));
      scaling = default_fp8_scaling(greater(amax, shuffle_xor_bits(amax, 2)));
    }
    scale_ = scaling.scale;
    values.encode(codes_, scaling.multiplier);
  }

  MATMILL_DEVICE void store(const Slab& to) const {
    if (token() >= p_.m) return;
    MATMILL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int swizzled = (4 * half + lane_index() % 4) ^ token() % 8;
      shared_at<Words<4>>(to.tokens + token() * kPanelBytes + 16 * swizzled) =
          kShape.operands.w4a8() ? interleaved(codes_[half]) : codes_[half];
    }
    if constexpr (kShape.operands.scales_token_blocks()) shared_at<float>(to.token_scales + 4 * token()) = scale_;
    fence_for_async_reads();
  }

 private:
  const StreamParams& p_;
  int group_;
  Words<4> codes_[2] = {};
  float scale_ = 0;
};

}  // namespace matmill::kernels
