// A block's few tokens in shared memory: quantized on the way if the product is in FP8, and in the order in which
// the lanes take them.
#pragma once

#include "kernels/mma/strip_params.cuh"
#include "kernels/pairs.cuh"

namespace matmill::kernels {

/// What a block knows about its rows.
struct RowTable {
  int32_t members[kMostStripTokens];  ///< by_expert: their pairs
  uint32_t amax[kMostStripWarps];     ///< starts as 0
  float scales[kMostStripWarps];
};

/// Sixteen lanes take a group of 128 columns, each a chunk of 8. Columns past k become zeros.
template <StripShape kShape>
class StagedTokens {
  static constexpr Operands kOperands = kShape.operands;
  static constexpr StripRole kRole = kShape.role;

 public:
  /// For by_expert the table lists the rows. Otherwise they follow `first_row`. Starts to load them.
  MATMILL_DEVICE StagedTokens(const StripParams& params, RowTable& table, int first_row, int rows)
      : p_(params), source_(params.tokens), table_(table), first_row_(first_row), rows_(rows) {
    if (kLoadsAhead && (bits_of(kOperands.x) == 16 || bits_of(source_.type) == 16))
      head_ = load<16>(true, 2 * warp_index());
  }

  /// For the whole block, which must then meet at a barrier.
  MATMILL_DEVICE void fill() const {
    if constexpr (bits_of(kOperands.x) == 16) {
      copy<kOperands.x>();
    } else if (kRole == StripRole::dense && source_.type == kOperands.x) {
      copy_codes();
    } else if (kRole != StripRole::dense && kOperands.scales_token_blocks() && source_.type == DType::f32) {
      quantize<DType::f32>();
    } else if constexpr (kRole != StripRole::by_token || !kOperands.scales_token_blocks()) {
      source_.type == DType::bf16 ? quantize<DType::bf16>() : quantize<DType::f16>();
    }
  }

  /// Of each step, a lane reads 16 bytes in every 64.
  [[nodiscard]] MATMILL_DEVICE const uint8_t* of_lane(int row) const {
    return shared_memory() + row * p_.layout.token_stride + lane_index() % 4 * 16;
  }

  [[nodiscard]] MATMILL_DEVICE float* group_scales(int row) const {
    return reinterpret_cast<float*>(shared_memory() + p_.layout.group_scales) + row * source_.groups;
  }

 private:
  static constexpr int kGroupLanes = kFp8GroupCols / kChunk;

  static constexpr bool kLoadsAhead = kRole != StripRole::by_token || !kOperands.scales_token_blocks();

  /// The chunks that a thread has in flight.
  template <int kBits>
  struct Chunks {
    static constexpr int kCount =
        (kShape.warps_per_sm > 16 ? 2 : 4) / (kBits == 32 && kRole != StripRole::by_token ? 2 : 1) /
        (kBits == 32 && kRole == StripRole::by_token && kShape.strips * kShape.depth > 2 ? 2 : 1);
    static constexpr int kWords = kBits / 4;

    uint32_t words[kCount][kWords];
    int rows[kCount];  ///< negative past the end
    int groups[kCount];
    int count;  ///< for which any lane of the warp has a row
  };

  template <DType kType>
  struct Batch : Chunks<bits_of(kType)> {
    using Chunks<bits_of(kType)>::kCount;
    using Chunks<bits_of(kType)>::words;
    using Chunks<bits_of(kType)>::count;

    [[nodiscard]] MATMILL_DEVICE float value(int chunk, int i) const {
      if constexpr (kType == DType::f32) {
        return bits_float(words[chunk][i]);
      } else {
        return decode_half<kType>(words[chunk][i / 2], i % 2);
      }
    }

    /// Of the whole group.
    [[nodiscard]] MATMILL_DEVICE uint32_t amax(int chunk) const {
      uint32_t most = 0;
      MATMILL_UNROLL
      for (const uint32_t word : words[chunk])
        most = kType == DType::f32 ? greater(most, word & ~kSignBit) : greater_halves(most, word & 0x7FFF7FFFU);
      if constexpr (kType != DType::f32)
        most = magnitude_bits(decode_half<kType>(greater(most & 0xFFFFU, most >> 16), 0));
      const bool second = lane_index() >= kGroupLanes;
      const uint32_t of_first = warp_max(second ? 0 : most);
      const uint32_t of_second = warp_max(second ? most : 0);
      return second ? of_second : of_first;
    }

    template <class Visit>
    MATMILL_DEVICE void for_each(Visit visit) const {
      MATMILL_UNROLL
      for (int chunk = 0; chunk < kCount; ++chunk) {
        if (chunk > 0 && chunk >= count) break;
        visit(chunk);
      }
    }
  };

  const StripParams& p_;
  const TokenSource& source_;
  RowTable& table_;
  int first_row_;
  int rows_;
  Chunks<16> head_ = {};  ///< the first batch of the block's own rows

  static MATMILL_DEVICE int chunk_index() { return lane_index() % kGroupLanes; }

  [[nodiscard]] MATMILL_DEVICE int source_row(int row) const {
    return kRole == StripRole::by_expert ? p_.routing.pairs_per_row.quotient(table_.members[row]) : first_row_ + row;
  }

  [[nodiscard]] MATMILL_DEVICE int stride() const { return 2 * p_.teams * p_.parts; }
  [[nodiscard]] MATMILL_DEVICE int items(bool own) const { return (own ? rows_ : source_.rows) * source_.groups; }

  /// Of the block's own rows, or else of all of the source's.
  template <int kBits>
  [[nodiscard]] MATMILL_DEVICE Chunks<kBits> load(bool own, int first) const {
    constexpr int kAtOnce = lesser(Chunks<kBits>::kWords, 4);
    Chunks<kBits> batch = {};
    MATMILL_UNROLL
    for (int chunk = 0; chunk < Chunks<kBits>::kCount; ++chunk) {
      if (first + chunk * stride() >= items(own)) break;
      const int item = first + chunk * stride() + lane_index() / kGroupLanes;
      const int row = source_.by_groups.quotient(item);
      batch.count = chunk + 1;
      batch.rows[chunk] = item < items(own) ? row : -1;
      batch.groups[chunk] = item - row * source_.groups;
      const int col = batch.groups[chunk] * kFp8GroupCols + chunk_index() * kChunk;
      if (item >= items(own) || col >= source_.cols) continue;
      const uint32_t offset = (own ? source_row(row) : row) * source_.row_bytes + col * (kBits / 8);
      MATMILL_UNROLL
      for (int at = 0; at < Chunks<kBits>::kWords; at += kAtOnce) {
        const Words<kAtOnce> loaded = load_words<kAtOnce>(source_.data + offset + 4 * at);
        MATMILL_UNROLL
        for (int i = 0; i < kAtOnce; ++i) batch.words[chunk][at + i] = loaded.word[i];
      }
    }
    return batch;
  }

  /// Calls `use(batch)` in whole warps.
  template <DType kType, class Use>
  MATMILL_DEVICE void for_each_batch(bool own, Use use) const {
    constexpr int kBits = bits_of(kType);
    Batch<kType> batch;
    if constexpr (kBits == 16) batch = {head_};
    MATMILL_ROLLED
    for (int first = 2 * warp_index(); first < items(own); first += Batch<kType>::kCount * stride()) {
      if (kBits != 16 || !own || first >= stride()) batch = {load<kBits>(own, first)};
      use(batch);
    }
  }

  /// Any order of k is right if the weights have the same. Lanes read unpacked weights 16 bytes at a time.
  template <int kWords>
  MATMILL_DEVICE void place(const uint32_t (&words)[kWords], int row, int group) const {
    if (row < 0) return;
    const int index = chunk_index();
    uint8_t* const to = shared_memory() + row * p_.layout.token_stride + group * kGroupLanes * 4 * kWords;
    if constexpr (kOperands.packed()) {
      MATMILL_UNROLL
      for (int i = 0; i < 4; ++i) reinterpret_cast<uint32_t*>(to)[index / 4 * 16 + i * 4 + index % 4] = words[i];
    } else {
      Words<kWords> whole;
      MATMILL_UNROLL
      for (int i = 0; i < kWords; ++i) whole.word[i] = words[i];
      reinterpret_cast<Words<kWords>*>(
          to)[kOperands.weight_only() ? index / 8 * 8 + index % 2 * 4 + index % 8 / 2 : index] = whole;
    }
  }

  MATMILL_DEVICE void place(const uint32_t (&codes)[2], int row, int group) const requires(kOperands.w4a8()) {
    uint32_t pairs[4];
    MATMILL_UNROLL
    for (int i = 0; i < 4; ++i)
      pairs[i] = Pair<DType::bf16>::from<DType::f16>(widen_fp8<kOperands.x>(half_of(codes[i / 2], i % 2)));
    place(pairs, row, group);
  }

  template <DType kType>
  MATMILL_DEVICE void copy() const {
    for_each_batch<kType>(true, [this](const Batch<kType>& batch) {
      batch.for_each([&](int chunk) { place(batch.words[chunk], batch.rows[chunk], batch.groups[chunk]); });
    });
  }

  MATMILL_DEVICE void copy_codes() const {
    constexpr bool kGroups = kOperands.scales_token_blocks();
    const int count = kGroups ? rows_ * source_.groups : rows_;
    const auto scale_at = [this](int i) {
      const int row = kGroups ? source_.by_groups.quotient(i) : i;
      const int64_t offset =
          element_offset(source_.scales, 0, first_row_ + row, kGroups ? i - row * source_.groups : 0);
      return static_cast<const float*>(source_.scales.data)[offset];
    };
    const float first = thread_index() < count ? scale_at(thread_index()) : 0;
    copy<kOperands.x>();
    float* const to = kGroups ? group_scales(0) : table_.scales;
    MATMILL_ROLLED
    for (int i = thread_index(); i < count; i += p_.teams * p_.parts * kWarpSize)
      to[i] = i == thread_index() ? first : scale_at(i);
  }

  template <DType kType>
  MATMILL_DEVICE void encode(const Batch<kType>& batch, int chunk, float multiplier) const {
    uint32_t codes[2] = {};
    MATMILL_UNROLL
    for (int i = 0; i < kChunk; i += 2) {
      const uint32_t pair = encode_pair<DType::e4m3>(exact_mul(batch.value(chunk, i), multiplier),
                                                     exact_mul(batch.value(chunk, i + 1), multiplier));
      codes[i / 4] |= pair << i % 4 * 8;
    }
    place(codes, batch.rows[chunk], batch.groups[chunk]);
  }

  template <DType kType>
  MATMILL_DEVICE void quantize() const {
    kOperands.scales_token_blocks() ? quantize_groups<kType>() : quantize_rows<kType>();
  }

  /// Lane i of a group works out the scaling of chunk i.
  template <DType kType>
  MATMILL_DEVICE void quantize_groups() const {
    for_each_batch<kType>(true, [this](const Batch<kType>& batch) {
      uint32_t own_amax = 0;
      batch.for_each([&](int chunk) {
        const uint32_t amax = batch.amax(chunk);
        if (chunk_index() == chunk) own_amax = amax;
      });
      const Fp8Scaling own = default_fp8_scaling(own_amax);
      batch.for_each([&](int chunk) {
        const int lane = lane_index() - chunk_index() + chunk;
        encode(batch, chunk, shuffle(own.multiplier, lane));
        const float scale = shuffle(own.scale, lane);
        if (chunk_index() == 0 && batch.rows[chunk] >= 0) group_scales(batch.rows[chunk])[batch.groups[chunk]] = scale;
      });
    });
  }

  /// Lane i works out the scaling of row i.
  template <DType kType>
  MATMILL_DEVICE void quantize_rows() const {
    const bool own = source_.scaling.amax_of == AmaxOf::own_row;
    if (source_.scaling.amax_of != AmaxOf::given) {
      for_each_batch<kType>(own, [&](const Batch<kType>& batch) {
        batch.for_each([&](int chunk) {
          const uint32_t amax = batch.amax(chunk);
          if (chunk_index() == 0 && batch.rows[chunk] >= 0) atomic_max(&table_.amax[own ? batch.rows[chunk] : 0], amax);
        });
      });
      sync_block();
    }
    const Fp8Scaling of_lane = source_.scaling.of_row(table_.amax, lane_index() % kMostStripWarps);
    if (thread_index() < rows_) table_.scales[thread_index()] = of_lane.scale;
    for_each_batch<kType>(true, [&](const Batch<kType>& batch) {
      batch.for_each([&](int chunk) { encode(batch, chunk, shuffle(of_lane.multiplier, batch.rows[chunk])); });
    });
  }
};

}  // namespace matmill::kernels
