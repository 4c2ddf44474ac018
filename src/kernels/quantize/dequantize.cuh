// Decoding: a job for any tensor, and a kernel that keeps up with memory for dense 16-bit targets.
#pragma once

#include "kernels/quantize/chunks.cuh"
#include "kernels/quantize/walk.cuh"

namespace matmill::kernels {

struct Decoding {
  Tensor source;
  View target;
  bool outer_scales;  ///< whether to apply them

  [[nodiscard]] MATMILL_HD JobSize size() const { return {source.batches, source.rows, source.cols}; }

  MATMILL_HD void operator()(int64_t batch, int64_t row, int64_t col) const {
    const float value = outer_scales
                            ? decode_element<float>(source, batch, row, col)
                            : exact_mul(element_value(source, batch, row, col), block_scale(source, batch, row, col));
    store_float(target, batch, row, col, with_canonical_nan(value));
  }
};

/// value * scale / divisor, rounded as two IEEE operations but without a division for each value.
class TensorScale {
 public:
  MATMILL_DEVICE TensorScale(float scale, float divisor)
      : scale_(scale), divisor_(divisor), reciprocal_(exact_reciprocal(divisor)) {}

  /// For codes times E4M3 scales.
  MATMILL_DEVICE void apply(float (&values)[kChunk]) const {
    if (is_moderate(scale_) && is_moderate(divisor_)) {
      MATMILL_UNROLL
      for (float& value : values) {
        // The excess is exact, and one correction by it rounds the quotient correctly. These signs keep -0.
        const float product = exact_mul(value, scale_);
        const float estimate = exact_mul(product, reciprocal_);
        value = exact_fma(-exact_fma(estimate, divisor_, -product), reciprocal_, estimate);
      }
    } else {
      MATMILL_UNROLL
      for (float& value : values) value = exact_div(exact_mul(value, scale_), divisor_);
    }
  }

 private:
  static MATMILL_DEVICE bool is_moderate(float value) { return value > 0x1p-40F && value < 0x1p40F; }

  float scale_;
  float divisor_;
  float reciprocal_;
};

/// A thread decodes a chunk of four rows: r, r + 8, r + 1 and r + 9, since packed words mix rows that are 8 apart.
struct DecodeBand {
  static constexpr int kRows = 4;
  static constexpr int kSpan = 16;  ///< the rows that four bands cover

  int64_t batch;
  int64_t first_row;
  int64_t col;
  int rows_left;

  static MATMILL_DEVICE constexpr int step(int i) { return i % 2 * 8 + i / 2; }
  [[nodiscard]] MATMILL_DEVICE bool has_row(int i) const { return step(i) < rows_left; }

  /// The offset of row i, written so that the four share their multiplications.
  [[nodiscard]] MATMILL_DEVICE int64_t offset(const View& view, int i) const {
    return element_offset(view, batch, first_row, 0) + step(i) * view.row_stride;
  }
};

/// Readers load all that a band needs at once. decode(i, values) gives the values of row i times their block scales.
struct Fp8Band {
  static constexpr bool kHasTensorScale = false;
  Words<2> codes[DecodeBand::kRows];
  float scales[DecodeBand::kRows];
  bool e4m3;

  MATMILL_DEVICE explicit Fp8Band(const Tensor& source) : e4m3(source.values.type == DType::e4m3) {}

  MATMILL_DEVICE void load_codes(const View& view, DecodeBand band, int i) {
    const auto* first = static_cast<const uint8_t*>(view.data) + band.col + band.offset(view, i);
    codes[i] = band.has_row(i) ? load_words<2>(first) : Words<2>{};
  }

  MATMILL_DEVICE void decode(int i, float (&values)[kChunk]) const {
    const auto code = [&](int j) { return static_cast<uint8_t>(codes[i].word[j / 4] >> j % 4 * 8); };
    if (e4m3) {
      MATMILL_UNROLL
      for (int j = 0; j < kChunk; ++j) values[j] = exact_mul(decode_e4m3(code(j)), scales[i]);
    } else {
      MATMILL_UNROLL
      for (int j = 0; j < kChunk; ++j) values[j] = exact_mul(decode_e5m2(code(j)), scales[i]);
    }
  }
};

/// For float32 scales.
struct Fp8Reader : Fp8Band {
  MATMILL_DEVICE Fp8Reader(const Decoding& job, DecodeBand band) : Fp8Band(job.source) {
    const Tensor& source = job.source;
    const ScaleBlock block = scale_block(source);
    const bool scaled = job.outer_scales || has_block_scales(source.encoding);
    const float* scale =
        static_cast<const float*>(source.scales.data) +
        element_offset(source.scales, band.batch, block_of(band.first_row, block.rows), block_of(band.col, block.cols));
    const int64_t stride = block.rows == 1 ? source.scales.row_stride : 0;  // a band lies within one 128x128 block
    MATMILL_UNROLL
    for (int i = 0; i < DecodeBand::kRows; ++i) {
      load_codes(source.values, band, i);
      scales[i] = scaled && band.has_row(i) ? scale[DecodeBand::step(i) * stride] : 1.0F;
    }
  }
};

template <bool kPacked>
struct Mxfp8Reader : Fp8Band {
  MATMILL_DEVICE Mxfp8Reader(const Decoding& job, DecodeBand band) : Fp8Band(job.source) {
    Tensor source = job.source;
    source.encoding = Encoding::mxfp8;
    source.packed = kPacked;
    const Place scale = scale_place(source, band.batch, band.first_row, band.col);
    MATMILL_UNROLL
    for (int i = 0; i < DecodeBand::kRows; ++i) {
      const int down = DecodeBand::step(i);
      const int64_t step = kPacked ? packed::slab_layout(source).scale_index(down, 0) : down * source.scales.row_stride;
      scales[i] = decode_e8m0(band.has_row(i) ? static_cast<const uint8_t*>(scale.data)[scale.offset + step] : 0);
      if constexpr (!kPacked) load_codes(source.values, band, i);
    }
    if constexpr (kPacked) load_packed(value_place(source, band.batch, band.first_row, band.col));
  }

 private:
  /// A word holds two columns of rows r and r + 8.
  MATMILL_DEVICE void load_packed(Place first) {
    const uint8_t* const bytes = static_cast<const uint8_t*>(first.data) + first.offset;
    MATMILL_UNROLL
    for (int i = 0; i < DecodeBand::kRows; ++i) {
      const int pair = i / 2;
      const int word = i % 2;
      const uint32_t left = load_words<1>(bytes + packed::fp8_place(pair, 4 * word)).word[0];
      const uint32_t right = load_words<1>(bytes + packed::fp8_place(pair, 4 * word + 2)).word[0];
      codes[2 * pair].word[word] = (left & 0xFFFFU) | right << 16;
      codes[2 * pair + 1].word[word] = left >> 16 | (right & 0xFFFF0000U);
    }
  }
};

template <Encoding kEncoding, bool kPacked>
struct FourBitReader {
  static constexpr bool kHasTensorScale = has_tensor_scale(kEncoding);
  static constexpr bool kInteger = is_integer(kEncoding);
  /// Canonical: one word per row. Packed: for each pair of rows, a word per two columns.
  uint32_t words[kPacked ? 2 * DecodeBand::kRows : DecodeBand::kRows] = {};
  uint32_t scales[DecodeBand::kRows] = {};
  uint32_t zero_points[DecodeBand::kRows] = {};
  bool upper_registers;
  bool bf16_scales;

  MATMILL_DEVICE FourBitReader(const Decoding& job, DecodeBand band)
      : upper_registers((band.col & kChunk) != 0), bf16_scales(job.source.scales.type == DType::bf16) {
    Tensor source = job.source;
    source.encoding = kEncoding;
    if constexpr (kPacked) {
      load_packed(source, band);
    } else {
      load_canonical(source, band);
    }
  }

  MATMILL_DEVICE void decode(int i, float (&values)[kChunk]) const {
    const float scale = decode_scale(scales[i]);
    MATMILL_UNROLL
    for (int j = 0; j < kChunk; ++j) values[j] = exact_mul(kInteger ? integer(i, j) : e2m1(i, j), scale);
  }

 private:
  MATMILL_DEVICE void load_scale(const Tensor& source, int i, Place scale, Place zero_point) {
    scales[i] = kInteger ? static_cast<const uint16_t*>(scale.data)[scale.offset]
                         : static_cast<const uint8_t*>(scale.data)[scale.offset];
    zero_points[i] =
        kInteger && source.asymmetric ? static_cast<const uint8_t*>(zero_point.data)[zero_point.offset] : 8;
  }

  MATMILL_DEVICE void load_canonical(const Tensor& source, DecodeBand band) {
    const int64_t block = block_of(band.col, scale_block(source).cols);
    MATMILL_UNROLL
    for (int i = 0; i < DecodeBand::kRows; ++i) {
      const int64_t offset = band.col + band.offset(source.values, i);
      const Place scale = {source.scales.data, block * source.scales.col_stride + band.offset(source.scales, i)};
      const View& zeros = source.zero_points;
      const Place zero_point = {zeros.data, block * zeros.col_stride + band.offset(zeros, i)};
      if (!band.has_row(i)) continue;
      words[i] = load_words<1>(static_cast<const uint8_t*>(source.values.data) + (offset >> 1)).word[0];
      load_scale(source, i, scale, zero_point);
    }
  }

  MATMILL_DEVICE void load_packed(const Tensor& source, DecodeBand band) {
    const packed::SlabLayout layout = packed::slab_layout(source);
    uint8_t* slab = slab_of(source, band.batch, band.first_row, band.col);
    const int row = row_in_slab(band.first_row);
    const int col = col_in_slab(band.col);
    // A band starts at an even row among the first 8 of 16, and there the layout is a sum of independent terms.
    const uint32_t* first_word = reinterpret_cast<const uint32_t*>(slab) + packed::code_place(row, col).word;
    const int first_scale = layout.scale_index(row, col);
    MATMILL_UNROLL
    for (int i = 0; i < 2 * DecodeBand::kRows; ++i) words[i] = first_word[packed::code_place(i / 4, i % 4 * 2).word];
    MATMILL_UNROLL
    for (int i = 0; i < DecodeBand::kRows; ++i) {
      const int index = first_scale + layout.scale_index(DecodeBand::step(i), 0);
      load_scale(source, i, {slab + packed::kCodeBytes, index}, {slab + layout.zero_points_start(), index});
    }
  }

  [[nodiscard]] MATMILL_DEVICE float decode_scale(uint32_t code) const {
    if constexpr (contains(traits(kEncoding).scale_types, DType::e4m3)) return decode_e4m3(static_cast<uint8_t>(code));
    if constexpr (is_microscaled(kEncoding)) return decode_e8m0(static_cast<uint8_t>(code));
    return bf16_scales ? decode_half<DType::bf16>(code, 0) : decode_half<DType::f16>(code, 0);
  }

  [[nodiscard]] MATMILL_DEVICE uint32_t packed_word(int i, int j) const { return words[i / 2 * 4 + j / 2]; }

  [[nodiscard]] MATMILL_DEVICE float integer(int i, int j) const {
    constexpr uint32_t kAnchor = 0x4B000000;  // 2^23, whose last bit is worth 1
    uint32_t code = words[i] >> 4 * j;
    if constexpr (kPacked) code = packed_word(i, j) >> (upper_registers ? 8 : 0) >> (i % 2 * 4 + j % 2 * 16);
    return exact_add(bits_float(kAnchor | (code & 0xFU)), -bits_float(kAnchor | zero_points[i]));
  }

  [[nodiscard]] MATMILL_DEVICE float e2m1(int i, int j) const {
    // The code's bits, in the places of a float's sign and of its lowest exponent and highest mantissa bits.
    float tiny;
    if constexpr (kPacked) {
      const uint32_t word = packed_word(i, j);
      const uint32_t pair = upper_registers ? packed::e2m1_pair(word, 2 + i % 2) : packed::e2m1_pair(word, i % 2);
      tiny = decode_half<DType::bf16>(pair, j % 2);
    } else {
      tiny = bits_float(static_cast<uint32_t>(static_cast<int32_t>(words[i] << (28 - 4 * j)) >> 6) & 0x81C00000U);
    }
    return exact_mul(tiny, 0x1p126F);
  }
};

struct DequantizeParams {
  Decoding job;
  Walk walk;
};

/// The walk's units are chunks. Needs whole chunks, column strides of 1, and rows aligned to a chunk.
template <class Reader, DType kType>
struct Dequantize {
  using Params = DequantizeParams;
  static constexpr int kThreads = 256;
  static constexpr int kMinBlocks = 5;

  static MATMILL_DEVICE void run(const Params& params) {
    const Decoding& job = params.job;
    const Walk& walk = params.walk;
    const Spot spot = walk.spot(walk.place_in_batch(block_index()), kThreads, thread_index());
    const int64_t row = (spot.band >> 2) * DecodeBand::kSpan + (spot.band & 3) * 2;
    const DecodeBand band = {walk.batch_of(block_index()), row, spot.unit * kChunk,
                             static_cast<int>(lesser<int64_t>(job.source.rows - row, DecodeBand::kSpan))};
    begin_streaming();
    if (!band.has_row(0)) return;

    const Reader reader(job, band);
    const View& stored = job.source.tensor_scale;
    const bool rescales = Reader::kHasTensorScale && job.outer_scales;
    const TensorScale tensor_scale(
        rescales ? static_cast<const float*>(stored.data)[band.batch * stored.batch_stride] : 1,
        job.source.tensor_divisor);
    auto* column = static_cast<uint16_t*>(job.target.data) + band.col;
    MATMILL_UNROLL
    for (int i = 0; i < DecodeBand::kRows; ++i) {
      float values[kChunk];
      reader.decode(i, values);
      if (rescales) tensor_scale.apply(values);
      Words<4> pairs;
      MATMILL_UNROLL
      for (int j = 0; j < 4; ++j) pairs.word[j] = encode_pair<kType>(values[2 * j], values[2 * j + 1]);
      if (band.has_row(i)) store_words(column + band.offset(job.target, i), pairs);
    }
  }
};

}  // namespace matmill::kernels
