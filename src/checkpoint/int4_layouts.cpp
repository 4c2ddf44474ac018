// The INT4 layouts: compressed-tensors, GPTQ and AWQ. Each packs eight codes in a word, along its own axis.
// Beside FP8 activations, compressed-tensors may keep a signed byte for each code instead.
#include <algorithm>
#include <numeric>

#include "checkpoint/layer.hpp"
#include "core/text.hpp"
#include "kernels/elements.cuh"
#include "quantize/cpu/for_each.hpp"

namespace matmill::checkpoint {
namespace {

constexpr int kSymmetricZero = 8;
constexpr int64_t kBandRows = 32;  // of a transposed layout, these share their cache lines

int nibble(uint32_t word, int64_t position) { return static_cast<int>(word >> 4 * position & 15U); }

uint32_t word_at(const Array& array, int64_t row, int64_t col) {
  return array.element<uint32_t>(row * array.shape[1] + col);
}

bool is_int4(const Scheme& scheme) { return scheme.bits == 4 && !scheme.is_float; }

/// Refuses other widths, which a layer may have beside the 4 bits of the rest. `words` hold `count` codes.
void require_four_bits(const Layer& layer, int64_t count, int64_t words) {
  const std::vector<Scheme>& schemes = layer.quantization().schemes;
  const bool can_be_four = words == ceil_div(count, 8) && std::ranges::any_of(schemes, is_int4);
  for (const Scheme& scheme : schemes) {
    if (can_be_four || is_int4(scheme) || scheme.is_float || scheme.bits > 32) continue;
    if (std::ranges::none_of(schemes, is_int4) || words == ceil_div(count * scheme.bits, 32)) {
      layer.refuse(text("it has {} bits, and only 4 are", scheme.bits));
    }
  }
  if (std::ranges::none_of(schemes, is_int4)) layer.refuse("its config has no 4-bit integer scheme, and no other is");
}

/// A layer's groups of columns, and the config's schemes that it may follow.
class Groups {
 public:
  Groups(const Layer& layer, int64_t cols, int64_t count) : cols_(cols), count_(count) {
    require(cols <= INT32_MAX, "{}weight has {} columns; the limit is 2^31 - 1", layer.prefix(), cols);
    std::ranges::copy_if(layer.quantization().schemes, std::back_inserter(schemes_), is_int4);
    const auto misfits = [&](const Scheme& scheme) { return ceil_div(cols, size_in(scheme)) != count; };
    if (!std::ranges::all_of(schemes_, misfits)) std::erase_if(schemes_, misfits);
  }

  /// A scheme that says nothing allows both.
  [[nodiscard]] bool must_have_symmetry(bool symmetric) const {
    return std::ranges::all_of(schemes_, [&](const Scheme& scheme) { return scheme.symmetric == symmetric; });
  }

  /// The stored group of each column.
  [[nodiscard]] std::vector<int32_t> of_columns(Layer& layer, const std::string& index_name) const {
    if (layer.has(index_name)) return from_index(layer, index_name);
    require(!std::ranges::all_of(schemes_, &Scheme::act_order), "{}{} is missing, though the config says act-order",
            layer.prefix(), index_name);
    const int64_t size = count_ == 1 ? cols_ : size_in(schemes_[0]);
    require(ceil_div(cols_, size) == count_,
            "{}weight has {} groups for {} columns, which fits no group_size in the config", layer.prefix(), count_,
            cols_);
    for (const Scheme& scheme : schemes_) {
      require(count_ == 1 || size_in(scheme) == size, "{}weight fits groups of both {} and {}", layer.prefix(), size,
              size_in(scheme));
    }
    std::vector<int32_t> groups(cols_);
    for (int64_t col = 0; col < cols_; ++col) groups[col] = static_cast<int32_t>(col / size);
    return groups;
  }

 private:
  [[nodiscard]] int64_t size_in(const Scheme& scheme) const { return scheme.block.empty() ? cols_ : scheme.block[1]; }

  std::vector<int32_t> from_index(Layer& layer, const std::string& name) const {
    const Array& index = layer.at(name, "I32", {cols_});
    std::vector<int32_t> groups(cols_);
    std::vector<bool> is_named(count_);
    for (int64_t col = 0; col < cols_; ++col) {
      groups[col] = index.element<int32_t>(col);
      require(groups[col] >= 0 && groups[col] < count_, "{}{} names group {}, but there are {}", layer.prefix(), name,
              groups[col], count_);
      is_named[groups[col]] = true;
    }
    const int64_t named = std::count(is_named.begin(), is_named.end(), true);
    require(named == count_, "{}{} names only {} of the {} groups", layer.prefix(), name, named, count_);
    return groups;
  }

  int64_t cols_;
  int64_t count_;
  std::vector<Scheme> schemes_;
};

/// Loaders disagree on such a layer: some read its zero points, and some go by the config.
LoadedWeight unless_mislabelled(const Layer& layer, const Groups& groups, LoadedWeight weight) {
  require(!weight.tensor.asymmetric || !groups.must_have_symmetry(true),
          "{} has zero points other than 8, though the config says symmetric; correct the config", layer.name());
  return weight;
}

/// The largest of our group sizes within which the sorted stored groups never change.
int32_t group_size_for(const Layer& layer, const std::vector<int32_t>& sorted) {
  int64_t common = 0;
  for (int64_t col = 1; col < std::ssize(sorted); ++col) {
    if (sorted[col] != sorted[col - 1]) common = std::gcd(common, col);
  }
  if (common % 32 != 0) layer.refuse(text("its groups change every {} columns, and only multiples of 32 are", common));
  return common == 0 ? 0 : static_cast<int32_t>(std::gcd<int64_t>(common, 128));
}

DType scale_type_for(const Layer& layer, const Array& scales) {
  for (const DType type : {DType::bf16, DType::f16}) {
    bool exact = scales.dtype == "F32";
    for (int64_t i = 0; exact && i < std::ssize(scales.bytes) / 4; ++i) {
      exact = round_to(type, scales.float_element(i)) == scales.float_element(i);
    }
    if (exact || float_type(scales.dtype) == type) return type;
  }
  layer.refuse(text("its scales are {}, and only those that fit 16 bits exactly are", scales.dtype));
}

/// `code` takes a row and a stored column; `zero` and `scale_index` a row and a stored group.
template <class Code, class Zero, class ScaleIndex>
LoadedWeight assemble(const Layer& layer, int64_t rows, std::vector<int32_t> groups, const Array& scales, Code code,
                      Zero zero, ScaleIndex scale_index) {
  const int64_t cols = std::ssize(groups);
  std::vector<int32_t> order(cols);
  std::iota(order.begin(), order.end(), 0);
  const bool is_reordered = !std::is_sorted(groups.begin(), groups.end());
  const auto by_group = [&](int32_t a, int32_t b) { return std::pair(groups[a], a) < std::pair(groups[b], b); };
  std::sort(order.begin(), order.end(), by_group);
  std::sort(groups.begin(), groups.end());

  Storage storage{Encoding::int4, scale_type_for(layer, scales), DType::e4m3, group_size_for(layer, groups), false};
  const int64_t step = storage.group_size == 0 ? cols : storage.group_size;
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t col = 0; col < cols; col += step) storage.asymmetric |= zero(row, groups[col]) != kSymmetricZero;
  }
  LoadedWeight weight = allocate(storage, {rows, cols});
  const Tensor& tensor = weight.tensor;
  quantizing::cpu::for_each_row({1, ceil_div(rows, kBandRows), kBandRows * cols}, [&](int64_t /*batch*/, int64_t band) {
    const int64_t end = std::min(rows, (band + 1) * kBandRows);
    for (int64_t col = 0; col < cols; ++col) {
      for (int64_t row = band * kBandRows; row < end; ++row) {
        static_cast<uint8_t*>(tensor.values.data)[(row * tensor.values.row_stride + col) / 2] |=
            static_cast<uint8_t>(code(row, order[col]) << col % 2 * 4);
      }
      for (int64_t row = band * kBandRows; col % step == 0 && row < end; ++row) {
        const int64_t at = row * tensor.scales.row_stride + col / step;
        store_float(tensor.scales.data, storage.type, at, scales.float_element(scale_index(row, groups[col])));
        if (storage.asymmetric) static_cast<uint8_t*>(tensor.zero_points.data)[at] = zero(row, groups[col]);
      }
    }
  });
  if (is_reordered) weight.column_order = std::move(order);
  return weight;
}

/// Engines fuse and divide layers without updating weight_shape, so they leave it out.
Shape compressed_shape(Layer& layer) {
  const Shape& words = layer.at("weight_packed", "I32", {-1, -1}).shape;
  if (!layer.has("weight_shape")) {
    for (const Scheme& scheme : layer.quantization().schemes) {
      require(scheme.is_float || scheme.bits == 4, "{}weight_shape is missing, so its codes may have {} bits",
              layer.prefix(), scheme.bits);
    }
    return {words[0], 8 * words[1]};
  }
  const Array& stored = layer.at("weight_shape", layer.at("weight_shape").dtype == "I32" ? "I32" : "I64", {2});
  Shape shape;
  for (const int i : {0, 1})
    shape.push_back(stored.dtype == "I32" ? stored.element<int32_t>(i) : stored.element<int64_t>(i));
  require(std::ranges::min(shape) > 0 && std::ranges::max(shape) <= INT32_MAX,
          "{}weight_shape is [{}, {}]; sizes run from 1 to 2^31 - 1", layer.prefix(), shape[0], shape[1]);
  return shape;
}

/// What to add to a word of GPTQ's zero points. Version 1 subtracted 1 from each of them at once, so that a 0 has
/// borrowed from its neighbour. Symmetric files often have the other version's label, but their zero point is always 8.
uint32_t gptq_offset(const Layer& layer, const Array& zeros, const Groups& groups) {
  constexpr uint32_t kOnes = 0x11111111U;
  const std::string version = layer.quantization().setting("checkpoint_format", "format").name_or("gptq");
  if (version != "gptq" && version != "gptq_v2") layer.refuse(text("its format is {}; gptq and gptq_v2 are", version));
  const auto all_are = [&](char pair) { return zeros.bytes.find_first_not_of(pair) == std::string::npos; };
  const bool may_be_symmetric = !groups.must_have_symmetry(false);
  if (may_be_symmetric && all_are('\x77')) return kOnes;
  if (may_be_symmetric && all_are('\x88')) return 0;
  return version == "gptq" ? kOnes : 0;
}

bool are_signed_nibbles(const Array& array) {
  return std::ranges::all_of(array.bytes, [](signed char value) { return value >= -8 && value < 8; });
}

template <class Code>
LoadedWeight assemble_compressed(Layer& layer, const Shape& shape, Code code) {
  const int64_t rows = shape[0];
  const Array& stored_scales = layer.at("weight_scale");
  const bool is_shared = stored_scales.count() == 1;
  const Shape scale_shape = is_shared                         ? stored_scales.shape
                            : stored_scales.shape.size() == 1 ? Shape{rows}
                                                              : Shape{rows, -1};
  const Array& scales = layer.at("weight_scale", "float", scale_shape);
  const int64_t count = is_shared ? 1 : scales.count() / rows;
  const auto index = [&](int64_t row, int64_t group) { return is_shared ? 0 : row * count + group; };
  const Groups groups(layer, shape[1], count);

  // Early writers left the zero points unpacked and signed.
  const Array* zeros = layer.has("weight_zero_point") ? &layer.at("weight_zero_point") : nullptr;
  const bool is_signed = zeros != nullptr && zeros->dtype == "I8";
  if (zeros != nullptr) {
    layer.at("weight_zero_point", is_signed ? "I8" : "I32", is_signed ? scales.shape : Shape{ceil_div(rows, 8), count});
  }
  require(zeros != nullptr || !groups.must_have_symmetry(false),
          "{}weight_zero_point is missing, though the config says asymmetric", layer.prefix());
  require(!is_signed || are_signed_nibbles(*zeros), "{}weight_zero_point has values outside -8 to 7", layer.prefix());
  const auto zero = [&](int64_t row, int64_t group) {
    if (zeros == nullptr) return kSymmetricZero;
    if (is_signed) return kSymmetricZero + zeros->element<int8_t>(index(row, group));
    return nibble(word_at(*zeros, row / 8, group), row % 8);
  };
  return unless_mislabelled(layer, groups,
                            assemble(layer, rows, groups.of_columns(layer, "weight_g_idx"), scales, code, zero, index));
}

}  // namespace

LoadedWeight load_compressed_int4(Layer& layer) {
  const Shape shape = compressed_shape(layer);
  require_four_bits(layer, shape[1], layer.at("weight_packed").shape[1]);
  const Array& codes = layer.at("weight_packed", "I32", {shape[0], ceil_div(shape[1], 8)});
  return assemble_compressed(layer, shape,
                             [&](int64_t row, int64_t col) { return nibble(word_at(codes, row, col / 8), col % 8); });
}

bool holds_int4_bytes(Layer& layer) {
  const Quantization& quantization = layer.quantization();
  return quantization.method == "compressed-tensors" && std::ranges::any_of(quantization.schemes, is_int4) &&
         layer.at("weight").dtype == "I8";
}

LoadedWeight load_int4_bytes(Layer& layer) {
  const Array& codes = layer.at("weight", "I8", {-1, -1});
  if (!are_signed_nibbles(codes)) layer.refuse("its codes lie outside -8 to 7, and only 4 bits are");
  return assemble_compressed(layer, codes.shape, [&](int64_t row, int64_t col) {
    return kSymmetricZero + codes.element<int8_t>(row * codes.shape[1] + col);
  });
}

LoadedWeight load_gptq(Layer& layer) {
  const Array& codes = layer.at("qweight", "I32", {-1, -1});
  const int64_t rows = codes.shape[1];
  const Array& scales = layer.at("scales", "float", {-1, rows});
  require_four_bits(layer, rows, layer.at("qzeros", "I32", {-1, -1}).shape[1]);
  const Array& zeros = layer.at("qzeros", "I32", {scales.shape[0], ceil_div(rows, 8)});
  const Groups groups(layer, 8 * codes.shape[0], scales.shape[0]);
  const uint32_t offset = gptq_offset(layer, zeros, groups);
  return unless_mislabelled(
      layer, groups,
      assemble(
          layer, rows, groups.of_columns(layer, "g_idx"), scales,
          [&](int64_t row, int64_t col) { return nibble(word_at(codes, col / 8, row), col % 8); },
          [&](int64_t row, int64_t group) { return nibble(word_at(zeros, group, row / 8) + offset, row % 8); },
          [&](int64_t row, int64_t group) { return group * rows + row; }));
}

LoadedWeight load_awq(Layer& layer) {
  const std::string version = layer.quantization().setting("version", "format").name_or("gemm");
  if (version != "gemm") layer.refuse(text("its AWQ version is {}, and only gemm is", version));
  const Array& codes = layer.at("qweight", "I32", {-1, -1});
  require_four_bits(layer, layer.at("scales", "float", {-1, -1}).shape[1], codes.shape[1]);
  const int64_t rows = 8 * codes.shape[1];
  const Array& scales = layer.at("scales", "float", {-1, rows});
  const Array& zeros = layer.at("qzeros", "I32", {scales.shape[0], codes.shape[1]});
  // A word holds its four even rows, and then the odd ones.
  const auto unpack = [](const Array& array, int64_t line, int64_t row) {
    return nibble(word_at(array, line, row / 8), row % 8 / 2 + row % 2 * 4);
  };
  return assemble(
      layer, rows, Groups(layer, codes.shape[0], scales.shape[0]).of_columns(layer, "g_idx"), scales,
      [&](int64_t row, int64_t col) { return unpack(codes, col, row); },
      [&](int64_t row, int64_t group) { return unpack(zeros, group, row); },
      [&](int64_t row, int64_t group) { return group * rows + row; });
}

}  // namespace matmill::checkpoint
