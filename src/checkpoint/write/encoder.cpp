#include "checkpoint/write/encoder.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "checkpoint/layer.hpp"
#include "core/text.hpp"
#include "kernels/elements.cuh"
#include "matmill/matmill.hpp"
#include "quantize/cpu/for_each.hpp"
#include "runtime/gpu.hpp"

namespace matmill::checkpoint {
namespace {

void quantize_in_place(Device device, const Tensor& source, const Tensor& target, const QuantizeOptions& options) {
  Workspace workspace(device);
  quantize(device, source, target, options,
           workspace.context(quantize_workspace_bytes(device, source, target, options)));
  synchronize(device);
}

/// The tensors and the amax lie in host memory.
void quantize_through(Device device, const Tensor& source, const LoadedWeight& target, QuantizeOptions options) {
  const Buffer values(device, storage_bytes(source));
  const Buffer codes(device, storage_bytes(target.tensor));
  const Buffer amax(device, sizeof(float));
  copy_and_wait(device, values.data(), source.values.data, source.rows * source.cols * bits_of(source.values.type) / 8);
  if (options.amax != nullptr) {
    copy_and_wait(device, amax.data(), options.amax, amax.size());
    options.amax = static_cast<const float*>(amax.data());
  }
  quantize_in_place(device, place(source, values.data()), place(target.tensor, codes.data()), options);
  copy_and_wait(device, target.storage.get(), codes.data(), codes.size());
}

void quantize_on(Device device, const Tensor& source, const LoadedWeight& target, const QuantizeOptions& options) {
  try {
    if (!device.is_cpu()) return quantize_through(device, source, target, options);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::out_of_memory) throw;
  }
  quantize_in_place(Device::cpu(), source, target.tensor, options);
}

/// The file keeps FP8's scales in the model's type, so the codes must be those of the rounded scales.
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

}  // namespace

std::string Recipe::name() const {
  const std::string_view encoding = matmill::name(storage.encoding);
  if (!traits(storage.encoding).grouped) return std::string(encoding);
  return text("{} ({}{})", encoding, storage.group_size == 0 ? "whole rows" : text("groups of {}", storage.group_size),
              storage.asymmetric ? ", asymmetric" : "");
}

int64_t Recipe::column_multiple() const {
  const EncodingTraits encoding = traits(storage.encoding);
  return encoding.grouped ? std::max(storage.group_size, 8) : std::max(encoding.block.cols, 1);
}

void Recipe::validate() const {
  QuantizeOptions options;
  options.scale_rule = rule;
  const Tensor source = describe({}, 1, 128, 128);
  quantize_workspace_bytes(Device::cpu(), source, describe_quantized(storage, source, options), options);
}

Encoded encode(Device device, const Recipe& recipe, const Tensor& source, float amax) {
  Storage storage = recipe.storage;
  storage.type = source.values.type == DType::f16 ? DType::f16 : DType::bf16;
  QuantizeOptions options;
  const bool searches = recipe.rule == ScaleRule::automatic && storage.encoding == Encoding::nvfp4;
  options.scale_rule = searches ? ScaleRule::search : recipe.rule;
  Encoded encoded = {allocate(storage, {source.rows, source.cols})};
  Tensor& target = encoded.weight.tensor;
  if (has_tensor_scale(storage.encoding)) {
    target.tensor_divisor = describe_quantized(storage, source, options).tensor_divisor;
    if (!recipe.unit_global_scale) encoded.global_scale = nvfp4_global_scale(target.tensor_divisor, amax);
    amax = target.tensor_divisor / encoded.global_scale;
  }
  if (has_batch_scale(storage.encoding)) options.amax = &amax;
  quantize_on(device, source, encoded.weight, options);
  if (target.scales.type == DType::f32) round_fp8_scales(source, target);
  encoded.error = relative_error(source, target);
  return encoded;
}

float amax_of(const Tensor& source) {
  uint32_t bits = 0;
  for (int64_t i = 0; i < source.rows * source.cols; ++i) {
    bits = std::max(bits, magnitude_bits(load_float(source.values.data, source.values.type, i)));
  }
  return bits_float(bits);
}

}  // namespace matmill::checkpoint
