// The layouts whose codes are already in our order: FP8, MXFP8, NVFP4 and MXFP4.
#include <algorithm>
#include <cmath>

#include "checkpoint/layer.hpp"
#include "core/text.hpp"
#include "kernels/elements.cuh"

namespace matmill::checkpoint {
namespace {

void copy(const Array& array, const View& view) { std::ranges::copy(array.bytes, static_cast<char*>(view.data)); }

/// Writers that lack the type keep E8M0 in bytes.
bool holds_exponents(const Array& scales) { return is_among(scales.dtype, {"F8_E8M0", "U8"}); }

void require_finite(const Layer& layer, const std::string& name, const Array& scales) {
  const int64_t count = scales.count();
  for (int64_t i = 0; i < count; ++i) {
    const float scale = scales.float_element(i);
    require(std::isfinite(scale), "{}{} holds {} at element {}; scales must be finite", layer.prefix(), name, scale, i);
  }
}

/// Engines keep one for each layer that they have fused.
float tensor_scale(Layer& layer, const std::string& name) {
  const Array& array = layer.at(name, "float", Shape(layer.at(name).shape.size(), -1));
  require_finite(layer, name, array);
  for (int64_t i = 1; i < array.count(); ++i) {
    if (array.float_element(i) != array.float_element(0)) layer.refuse(text("its {} differ, and only one is", name));
  }
  return array.float_element(0);
}

/// The scales' shape as a matrix. ModelOpt gives blocks [rows, 1, columns, 1].
Shape grid_of(const Shape& shape) {
  if (shape.size() == 4 && shape[1] == 1 && shape[3] == 1) return {shape[0], shape[2]};
  return shape.size() == 1 ? Shape{shape[0], 1} : shape;
}

Encoding fp8_encoding(const Layer& layer, const Array& scales, const Shape& codes) {
  const Shape grid = grid_of(scales.shape);
  const auto fits = [&](const Shape& block) {
    return grid == Shape{ceil_div(codes[0], block[0]), ceil_div(codes[1], block[1])};
  };
  std::vector<Shape> declared;
  for (const Scheme& scheme : layer.quantization().schemes) {
    if (scheme.bits == 8 && !scheme.block.empty()) declared.push_back(scheme.block);
  }
  // Blocks of another size can give a grid of the same shape.
  const auto has_blocks = [&](const Shape& block) {
    const auto is_rival = [&](const Shape& other) { return other != block && fits(other); };
    const bool is_declared = std::ranges::count(declared, block) > 0 && std::ranges::none_of(declared, is_rival);
    return fits(block) && (is_declared || (declared.empty() && scales.count() > 1));
  };
  if (has_blocks({128, 128})) return Encoding::fp8_block;
  if (scales.count() == 1) return Encoding::fp8_tensor;
  if (holds_exponents(scales) && has_blocks({1, 32})) return Encoding::mxfp8;
  const bool is_declared_block = std::ranges::any_of(declared, fits);
  if (grid == Shape{codes[0], 1} || (grid == Shape{1, codes[0]} && !is_declared_block)) return Encoding::fp8_row;
  std::string blocks;
  for (const Shape& block : declared)
    blocks += text("{}{}", blocks.empty() ? ", and blocks of " : " or ", shown(block));
  layer.refuse(
      text("its {} FP8 codes have {} scales {}{}; one scale for all, for each row or for each [128, 128], and "
           "an E8M0 for each 32 are",
           shown(codes), scales.dtype, shown(scales.shape), blocks));
}

/// Of a stack, whose scales are stacked too.
Encoding stacked_fp8_encoding(const Layer& layer, const Array& scales, const Shape& codes) {
  if (scales.shape.empty() || scales.shape[0] != codes[0])
    layer.refuse(
        text("its {} FP8 codes have scales {}; only scales for each expert are", shown(codes), shown(scales.shape)));
  const Array first = {scales.dtype, Shape(scales.shape.begin() + 1, scales.shape.end()),
                       scales.bytes.substr(0, scales.bytes.size() / codes[0])};
  if (first.shape == Shape{1, codes[1]} && codes[1] == codes[2] && codes[1] > 1)
    layer.refuse("it has a scale for each column, which is not");
  return fp8_encoding(layer, first, {codes[1], codes[2]});
}

LoadedWeight load_fp8(Layer& layer, const Array& codes, const std::string& scale_name) {
  const Array& scales = layer.at(scale_name);
  if (!holds_exponents(scales) && !float_type(scales.dtype))
    layer.refuse(text("its scales are {}, which is not", scales.dtype));
  require_finite(layer, scale_name, scales);
  const Encoding encoding = (codes.shape.size() == 3 ? stacked_fp8_encoding : fp8_encoding)(layer, scales, codes.shape);
  const DType type = codes.dtype == "F8_E4M3" ? DType::e4m3 : DType::e5m2;
  LoadedWeight weight = allocate({.encoding = encoding, .fp8_type = type}, codes.shape);
  copy(codes, weight.tensor.values);
  if (is_microscaled(weight.tensor.encoding)) {
    copy(scales, weight.tensor.scales);
  } else {
    for (int64_t i = 0; i < scales.count(); ++i)
      static_cast<float*>(weight.tensor.scales.data)[i] = scales.float_element(i);
  }
  return weight;
}

/// Tensor cores and our Hopper kernels take an NVFP4 scale as unsigned, so its sign goes into its 16 codes.
void move_signs_into_codes(const Layer& layer, const std::string& scale_name, const Tensor& tensor) {
  auto* scales = static_cast<uint8_t*>(tensor.scales.data);
  const int64_t blocks = scale_cols(tensor);
  for (int64_t row = 0; row < tensor.rows; ++row) {
    uint8_t* codes = static_cast<uint8_t*>(tensor.values.data) + row * tensor.cols / 2;
    for (int64_t block = 0; block < blocks; ++block) {
      uint8_t& scale = scales[row * blocks + block];
      if (scale < 0x7F) continue;
      scale &= 0x7FU;
      require(scale != 0x7F, "{}{} holds NaN in row {}; scales must be finite", layer.prefix(), scale_name, row);
      for (int64_t byte = 8 * block; byte < std::min(8 * block + 8, tensor.cols / 2); ++byte) codes[byte] ^= 0x88U;
    }
  }
}

LoadedWeight load_fp4(Layer& layer, const Array& codes) {
  const Shape shape = {codes.shape[0], 2 * std::ssize(codes.bytes) / codes.shape[0]};
  const std::string scale_name = layer.scale_name();
  const Array& scales = layer.at(scale_name);
  const bool divides = layer.has("weight_global_scale");
  const bool is_nvfp4 = divides || layer.has("weight_scale_2") || scales.dtype == "F8_E4M3";
  LoadedWeight weight = allocate({.encoding = is_nvfp4 ? Encoding::nvfp4 : Encoding::mxfp4}, shape);
  Tensor& tensor = weight.tensor;
  const char* scale_type = scales.dtype == "U8" ? "U8" : is_nvfp4 ? "F8_E4M3" : "F8_E8M0";
  if (scales.dtype != scale_type || scales.shape != Shape{tensor.rows, scale_cols(tensor)}) {
    layer.refuse(text("its {} 4-bit codes have {} scales {}; NVFP4's E4M3 for each 16 and MXFP4's E8M0 for each 32 are",
                      shown(shape), scales.dtype, shown(scales.shape)));
  }
  copy(codes, tensor.values);
  copy(scales, tensor.scales);
  if (!is_nvfp4) {
    require_finite(layer, scale_name, scales);
    return weight;
  }
  move_signs_into_codes(layer, scale_name, tensor);
  const bool is_compressed = divides || layer.has("weight_packed");
  const float scale = tensor_scale(layer, is_compressed ? "weight_global_scale" : "weight_scale_2");
  require(!is_compressed || scale > 0, "{}weight_global_scale is {}; it must be positive", layer.prefix(), scale);
  *static_cast<float*>(tensor.tensor_scale.data) = is_compressed ? 1 : scale;
  tensor.tensor_divisor = is_compressed ? scale : 1;
  return weight;
}

}  // namespace

LoadedWeight load_float_codes(Layer& layer, const std::string& codes_name) {
  const std::string dtype = layer.at(codes_name).dtype;
  const bool is_fp8 = is_among(dtype, {"F8_E4M3", "F8_E5M2"});
  // Bytes hold E2M1 pairs only beside scales of one byte. Integer codes have wider ones.
  const bool has_byte_scales = layer.has(layer.scale_name()) && element_bits(layer.at(layer.scale_name()).dtype) == 8;
  if (dtype == "I8" && !has_byte_scales) layer.refuse("its weight is INT8, which is not");
  if (!is_fp8 && !is_among(dtype, {"U8", "I8", "F4"})) layer.refuse(text("its weight is {}, which is not", dtype));
  if (layer.at(codes_name).shape.size() > 2)
    layer.refuse(text("it stacks {} matrices in one tensor, which is not", dtype));
  const Array& codes = layer.at(codes_name, dtype, {-1, -1});
  require(dtype != "F4" || codes.shape[1] % 2 == 0, "{}{} has rows that end inside a byte", layer.prefix(), codes_name);
  if (layer.has("weight_zero_point") &&
      layer.at("weight_zero_point").bytes.find_first_not_of('\0') != std::string::npos) {
    layer.refuse("it has zero points, and only symmetric FP8 and FP4 are");
  }
  return is_fp8 ? load_fp8(layer, codes, layer.scale_name()) : load_fp4(layer, codes);
}

LoadedWeight load_fp8_stack(Layer& layer, const std::string& scale_name) {
  if (layer.has("_zero_point")) layer.refuse("it has zero points, and only symmetric FP8 is");
  return load_fp8(layer, layer.at("", layer.at("").dtype, {-1, -1, -1}), scale_name);
}

LoadedWeight load_mxfp4_blocks(Layer& layer) {
  const Array& codes = layer.at("blocks", "U8", {-1, -1, -1, 16});
  const Shape& shape = codes.shape;
  const Array& scales =
      layer.at("scales", layer.at("scales").dtype == "U8" ? "U8" : "F8_E8M0", {shape[0], shape[1], shape[2]});
  require_finite(layer, "scales", scales);
  LoadedWeight weight = allocate({.encoding = Encoding::mxfp4}, {shape[0], shape[1], 32 * shape[2]});
  copy(codes, weight.tensor.values);
  copy(scales, weight.tensor.scales);
  return weight;
}

}  // namespace matmill::checkpoint
