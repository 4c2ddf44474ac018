// The INT4 layouts: compressed-tensors, GPTQ and AWQ. Each packs eight codes in a word, along its own axis.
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

uint32_t word_at(const StoredArray& array, int64_t row, int64_t col) {
  return element<uint32_t>(array, row * array.shape[1] + col);
}

/// The stored group of each of a weight's columns.
std::vector<int32_t> column_groups(const Layer& layer, const std::string& index_name, int64_t cols, int64_t groups,
                                   const std::vector<Json>& sizes) {
  require(cols <= INT32_MAX, "{}weight has {} columns; the limit is 2^31 - 1", layer.prefix, cols);
  std::vector<int32_t> result(cols);
  if (layer.has(index_name)) {
    const StoredArray& index = layer.at(index_name, "I32", {cols});
    for (int64_t col = 0; col < cols; ++col) {
      result[col] = element<int32_t>(index, col);
      require(result[col] >= 0 && result[col] < groups, "{}{} names group {}, but there are {}", layer.prefix,
              index_name, result[col], groups);
    }
    return result;
  }
  int64_t found = groups == 1 ? cols : 0;
  for (const Json& value : sizes) {
    const int64_t size = value.is_null() ? -1 : value.integer(-1, INT32_MAX);
    if (groups == 1 || size <= 0 || ceil_div(cols, size) != groups) continue;
    require(found == 0 || found == size, "{}weight fits groups of both {} and {}", layer.prefix, found, size);
    found = size;
  }
  require(found > 0, "{}weight has {} groups for {} columns, which fits no group_size in the configuration",
          layer.prefix, groups, cols);
  for (int64_t col = 0; col < cols; ++col) result[col] = static_cast<int32_t>(col / found);
  return result;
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

DType scale_type_for(const Layer& layer, const StoredArray& scales) {
  for (const DType type : {DType::bf16, DType::f16}) {
    bool exact = scales.dtype == "F32";
    for (int64_t i = 0; exact && i < std::ssize(scales.bytes) / 4; ++i) {
      exact = round_to(type, float_element(scales, i)) == float_element(scales, i);
    }
    if (exact || float_type(scales.dtype) == type) return type;
  }
  layer.refuse(text("its scales are {}, and only those that fit 16 bits exactly are", scales.dtype));
}

/// `code` takes a row and a stored column; `zero` and `scale_index` a row and a stored group.
template <class Code, class Zero, class ScaleIndex>
LoadedWeight assemble(const Layer& layer, int64_t rows, std::vector<int32_t> groups, const StoredArray& scales,
                      Code code, Zero zero, ScaleIndex scale_index) {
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
        store_float(tensor.scales.data, storage.type, at, float_element(scales, scale_index(row, groups[col])));
        if (storage.asymmetric) static_cast<uint8_t*>(tensor.zero_points.data)[at] = zero(row, groups[col]);
      }
    }
  });
  if (is_reordered) weight.column_order = std::move(order);
  return weight;
}

/// The first of two spellings that is present.
Json setting(const Layer& layer, const std::string& key, const std::string& older_key) {
  const Json& config = layer.files.quantization;
  return config[config[key].is_null() && !config[older_key].is_null() ? older_key : key];
}

void require_four_bits(const Layer& layer) {
  const int64_t bits = setting(layer, "bits", "w_bit").integer();
  if (bits != 4) layer.refuse(text("it has {} bits, and only 4 are", bits));
}

}  // namespace

LoadedWeight load_compressed_int4(const Layer& layer) {
  std::vector<Json> sizes;
  for (const Json& scheme : layer.schemes()) {
    if (scheme["num_bits"].dump() == "4" && scheme["type"].name_or("int") == "int")
      sizes.push_back(scheme["group_size"]);
  }
  if (sizes.empty()) layer.refuse("config.json has no 4-bit integer scheme, and no other packed one is");
  const StoredArray& shape = layer.at("weight_shape", layer.at("weight_shape").dtype == "I32" ? "I32" : "I64", {2});
  const auto extent = [&](int i) {
    return shape.dtype == "I32" ? element<int32_t>(shape, i) : element<int64_t>(shape, i);
  };
  const int64_t rows = extent(0);
  const int64_t cols = extent(1);
  require(rows > 0 && cols > 0 && cols <= INT32_MAX, "{}weight_shape is [{}, {}]; sizes run from 1 to 2^31 - 1",
          layer.prefix, rows, cols);
  const StoredArray& codes = layer.at("weight_packed", "I32", {rows, ceil_div(cols, 8)});
  const StoredArray& scales = layer.at("weight_scale", "float", {rows, -1});
  const int64_t groups = scales.shape[1];
  const StoredArray* zeros =
      layer.has("weight_zero_point") ? &layer.at("weight_zero_point", "I32", {ceil_div(rows, 8), groups}) : nullptr;
  const auto all_schemes = [&](auto holds) { return std::ranges::all_of(layer.schemes(), holds); };
  require(zeros != nullptr || !all_schemes([](const Json& scheme) { return !scheme["symmetric"].flag_or(true); }),
          "{}weight_zero_point is missing, though config.json says asymmetric", layer.prefix);
  require(layer.has("weight_g_idx") ||
              !all_schemes([](const Json& scheme) { return scheme["actorder"].dump() == "\"group\""; }),
          "{}weight_g_idx is missing, though config.json says actorder", layer.prefix);
  return assemble(
      layer, rows, column_groups(layer, "weight_g_idx", cols, groups, sizes), scales,
      [&](int64_t row, int64_t col) { return nibble(word_at(codes, row, col / 8), col % 8); },
      [&](int64_t row, int64_t group) {
        return zeros ? nibble(word_at(*zeros, row / 8, group), row % 8) : kSymmetricZero;
      },
      [&](int64_t row, int64_t group) { return row * groups + group; });
}

LoadedWeight load_gptq(const Layer& layer) {
  require_four_bits(layer);
  const Json& config = layer.files.quantization;
  const std::string version = setting(layer, "checkpoint_format", "format").name_or("gptq");
  if (version != "gptq" && version != "gptq_v2") layer.refuse(text("its format is {}; gptq and gptq_v2 are", version));
  require(layer.has("g_idx") || !config["desc_act"].flag_or(false), "{}g_idx is missing, though desc_act is set",
          layer.prefix);
  const StoredArray& codes = layer.at("qweight", "I32", {-1, -1});
  const int64_t rows = codes.shape[1];
  const StoredArray& scales = layer.at("scales", "float", {-1, rows});
  const StoredArray& zeros = layer.at("qzeros", "I32", {scales.shape[0], ceil_div(rows, 8)});
  // Version 1 subtracted 1 from each zero point of a whole word at once, so a 0 has borrowed from its neighbour.
  const uint32_t offset = version == "gptq" ? 0x11111111U : 0;
  return assemble(
      layer, rows, column_groups(layer, "g_idx", 8 * codes.shape[0], scales.shape[0], {config["group_size"]}), scales,
      [&](int64_t row, int64_t col) { return nibble(word_at(codes, col / 8, row), col % 8); },
      [&](int64_t row, int64_t group) { return nibble(word_at(zeros, group, row / 8) + offset, row % 8); },
      [&](int64_t row, int64_t group) { return group * rows + row; });
}

LoadedWeight load_awq(const Layer& layer) {
  require_four_bits(layer);
  const std::string version = setting(layer, "version", "format").name_or("gemm");
  if (version != "gemm") layer.refuse(text("its AWQ version is {}, and only gemm is", version));
  const StoredArray& codes = layer.at("qweight", "I32", {-1, -1});
  const int64_t rows = 8 * codes.shape[1];
  const StoredArray& scales = layer.at("scales", "float", {-1, rows});
  const StoredArray& zeros = layer.at("qzeros", "I32", {scales.shape[0], codes.shape[1]});
  // A word holds its four even rows, and then the odd ones.
  const auto unpack = [](const StoredArray& array, int64_t line, int64_t row) {
    return nibble(word_at(array, line, row / 8), row % 8 / 2 + row % 2 * 4);
  };
  return assemble(
      layer, rows,
      column_groups(layer, "g_idx", codes.shape[0], scales.shape[0], {setting(layer, "group_size", "q_group_size")}),
      scales, [&](int64_t row, int64_t col) { return unpack(codes, col, row); },
      [&](int64_t row, int64_t group) { return unpack(zeros, group, row); },
      [&](int64_t row, int64_t group) { return group * rows + row; });
}

}  // namespace matmill::checkpoint
