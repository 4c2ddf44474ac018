#include "checkpoint/write/compressed_tensors.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "checkpoint/layer.hpp"
#include "core/text.hpp"
#include "kernels/elements.cuh"
#include "matmill/matmill.hpp"
#include "quantize/cpu/for_each.hpp"

namespace matmill::checkpoint {
namespace {

using checkpoint::StoredArray;

/// The library keeps FP8 scales in the model's type, so the codes must be those of the rounded scales.
void round_fp8_scales(const Tensor& source, const Tensor& target) {
  const DType type = source.values.type;
  const float least = type == DType::f16 ? 0x1p-24F : 0x1p-126F;
  auto* scales = static_cast<float*>(target.scales.data);
  for (int64_t i = 0; i < scale_rows(target) * scale_cols(target); ++i) {
    scales[i] = std::max(round_to(type, scales[i]), least);
  }
  quantizing::cpu::for_each_row({1, source.rows, source.cols}, [&](int64_t /*batch*/, int64_t row) {
    for (int64_t col = 0; col < source.cols; ++col) {
      const float scale = block_scale(target, 0, row, col) * outer_scale(target, 0, row);
      store_float(target.values, 0, row, col, load_float(source.values, 0, row, col) / scale);
    }
  });
}

/// A power of two. Decoders apply the global scale in different orders, and only then do they all round alike.
float nvfp4_global_scale(float rule_divisor, float amax) {
  return std::ldexp(1.0F, std::ilogb(std::min(rule_divisor / amax, 0x1p100F)));
}

double relative_error(const Tensor& source, const Tensor& quantized) {
  std::vector<double> errors(source.rows);
  std::vector<double> squares(source.rows);
  quantizing::cpu::for_each_row({1, source.rows, source.cols}, [&](int64_t /*batch*/, int64_t row) {
    double error = 0;
    double square = 0;
    for (int64_t col = 0; col < source.cols; ++col) {
      const double value = load_float(source.values, 0, row, col);
      const double difference = value - decode_element<float>(quantized, 0, row, col);
      error += difference * difference;
      square += value * value;
    }
    errors[row] = error;
    squares[row] = square;
  });
  const double total = std::accumulate(squares.begin(), squares.end(), 0.0);
  return total == 0 ? 0 : std::sqrt(std::accumulate(errors.begin(), errors.end(), 0.0) / total);
}

void write_scales(const Tensor& tensor, const PlannedArray& array, SafetensorsWriter& writer) {
  if (tensor.values.type == DType::e2m1) return writer.write(array, tensor.scales.data);
  const int64_t count = scale_rows(tensor) * scale_cols(tensor);
  const DType type = checkpoint::float_type(array.dtype).value_or(DType::f32);
  std::vector<std::byte> converted(array.bytes());
  for (int64_t i = 0; i < count; ++i) {
    store_float(converted.data(), type, i, load_float(tensor.scales.data, tensor.scales.type, i));
  }
  writer.write(array, converted.data());
}

/// Eight rows share a word.
std::vector<uint32_t> packed_zero_points(const Tensor& tensor) {
  const int64_t groups = scale_cols(tensor);
  const auto* zeros = static_cast<const uint8_t*>(tensor.zero_points.data);
  std::vector<uint32_t> words(ceil_div(tensor.rows, 8) * groups);
  for (int64_t row = 0; row < tensor.rows; ++row) {
    for (int64_t group = 0; group < groups; ++group) {
      words[row / 8 * groups + group] |= uint32_t{zeros[row * groups + group]} << row % 8 * 4;
    }
  }
  return words;
}

/// The format, and what the weights' and the activations' settings add to a dynamic or static quantization.
struct Settings {
  std::string format;
  std::string weights;
  std::string activations;
};

Settings settings_of(const Storage& storage) {
  const auto fp8 = [](const char* weights, const char* activations) {
    const std::string start = R"("num_bits": 8, "type": "float", "strategy": )";
    return Settings{"float-quantized", start + weights, start + activations};
  };
  const std::string fp4 = R"("num_bits": 4, "type": "float", "strategy": )";
  switch (storage.encoding) {
    case Encoding::fp8_tensor: return fp8(R"("tensor")", R"("tensor")");
    case Encoding::fp8_row: return fp8(R"("channel")", R"("token")");
    case Encoding::fp8_block: return fp8(R"("block", "block_structure": [128, 128])", R"("group", "group_size": 128)");
    case Encoding::nvfp4:
      return {"nvfp4-pack-quantized", fp4 + R"("tensor_group", "group_size": 16, "scale_dtype": "torch.float8_e4m3fn")",
              ""};
    case Encoding::mxfp4:
      return {"mxfp4-pack-quantized", fp4 + R"("group", "group_size": 32, "scale_dtype": "torch.uint8")", ""};
    case Encoding::int4:
      return {"pack-quantized",
              R"("num_bits": 4, "type": "int", "strategy": )" +
                  (storage.group_size == 0 ? R"("channel")" : text(R"("group", "group_size": {})", storage.group_size)),
              ""};
    case Encoding::plain:
    case Encoding::fp8_group:
    case Encoding::mxfp8: break;
  }
  fail(ErrorCode::internal, "compressed-tensors has no {} weights", name(storage.encoding));
}

}  // namespace

int64_t CompressedScheme::column_multiple() const {
  if (storage.encoding == Encoding::int4) return std::max(storage.group_size, 8);
  if (storage.encoding == Encoding::fp8_block) return 128;  // the activations' groups must be whole
  return storage.encoding == Encoding::nvfp4 ? 16 : storage.encoding == Encoding::mxfp4 ? 32 : 1;
}

std::vector<PlannedArray> CompressedScheme::arrays(const std::string& layer, const StoredArray& weight) const {
  const Tensor tensor = describe(storage, 1, weight.shape[0], weight.shape[1]);
  const std::string name = layer + ".weight";
  PlannedArray scales = {name + "_scale", weight.dtype, {scale_rows(tensor), scale_cols(tensor)}};
  if (storage.encoding == Encoding::fp8_tensor) scales.shape = {1};
  if (is_fp8(storage.encoding)) return {{name, "F8_E4M3", weight.shape}, scales};
  if (storage.encoding == Encoding::int4) {
    std::vector<PlannedArray> parts = {
        {name + "_packed", "I32", {tensor.rows, tensor.cols / 8}}, scales, {name + "_shape", "I64", {2}}};
    if (storage.asymmetric) parts.push_back({name + "_zero_point", "I32", {ceil_div(tensor.rows, 8), scales.shape[1]}});
    return parts;
  }
  scales.dtype = storage.encoding == Encoding::nvfp4 ? "F8_E4M3" : "U8";
  std::vector<PlannedArray> parts = {{name + "_packed", "U8", {tensor.rows, tensor.cols / 2}}, scales};
  if (storage.encoding == Encoding::nvfp4) parts.push_back({name + "_global_scale", "F32", {1}});
  return parts;
}

double CompressedScheme::write(const std::string& layer, const StoredArray& weight, float amax,
                               SafetensorsWriter& writer) const {
  const LoadedWeight source = checkpoint::load_plain(weight);
  Storage chosen = storage;
  chosen.type = weight.dtype == "F16" ? DType::f16 : DType::bf16;
  QuantizeOptions options;
  options.scale_rule = rule;
  LoadedWeight target = checkpoint::allocate(chosen, weight.shape);
  Tensor& tensor = target.tensor;
  tensor.tensor_divisor = describe_quantized(chosen, source.tensor, options).tensor_divisor;
  const bool is_nvfp4 = storage.encoding == Encoding::nvfp4;
  const float global_scale = is_nvfp4 ? nvfp4_global_scale(tensor.tensor_divisor, amax) : 1;
  const float padded_amax = tensor.tensor_divisor / global_scale;
  if (is_nvfp4) options.amax = &padded_amax;
  Workspace workspace(Device::cpu());
  quantize(Device::cpu(), source.tensor, tensor, options,
           workspace.context(quantize_workspace_bytes(Device::cpu(), source.tensor, tensor, options)));
  if (is_fp8(storage.encoding)) round_fp8_scales(source.tensor, tensor);

  for (const PlannedArray& array : arrays(layer, weight)) {
    const std::string_view part = std::string_view(array.name).substr(layer.size() + 1);
    if (part == "weight" || part == "weight_packed") writer.write(array, tensor.values.data);
    if (part == "weight_scale") write_scales(tensor, array, writer);
    if (part == "weight_shape") writer.write(array, weight.shape.data());
    if (part == "weight_zero_point") writer.write(array, packed_zero_points(tensor).data());
    if (part == "weight_global_scale") writer.write(array, &global_scale);
  }
  return relative_error(source.tensor, tensor);
}

Json CompressedScheme::quantization_config(const std::vector<std::string>& ignored_layers) const {
  const auto [format, weights, activations] = settings_of(storage);
  std::string ignored;
  for (const std::string& layer : ignored_layers) ignored += (ignored.empty() ? "" : ",") + json_string(layer);
  const std::string group =
      text(R"({{"format": "{}", "targets": ["Linear"], "weights": {{{}, "symmetric": {}, "dynamic": false}},
                "input_activations": {}}})",
           format, weights, !storage.asymmetric,
           activations.empty() ? "null" : text(R"({{{}, "symmetric": true, "dynamic": true}})", activations));
  return Json::parse(text(R"({{"quant_method": "compressed-tensors", "quantization_status": "compressed",
                               "format": "{}", "config_groups": {{"group_0": {}}}, "ignore": [{}]}})",
                          format, group, ignored),
                     "quantization_config");
}

float finite_amax(const std::string& layer, const StoredArray& weight) {
  const LoadedWeight source = checkpoint::load_plain(weight);
  const View& values = source.tensor.values;
  uint32_t bits = 0;
  for (int64_t i = 0; i < source.tensor.rows * source.tensor.cols; ++i) {
    bits = std::max(bits, magnitude_bits(load_float(values.data, values.type, i)));
  }
  require(is_finite(bits_float(bits)), "{}.weight holds NaN or infinity; repair it, or keep it with --ignore", layer);
  return bits_float(bits);
}

}  // namespace matmill::checkpoint
