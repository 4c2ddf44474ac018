#include "dispatch/checkpoint_kernels.hpp"

#include <algorithm>
#include <array>
#include <set>

#include "backends/operands.hpp"
#include "core/formats.hpp"
#include "core/problem.hpp"
#include "dispatch/dispatch.hpp"
#include "kernels/activations.cuh"
#include "runtime/device.hpp"

namespace matmill {
namespace {

constexpr auto kTokenCounts = std::to_array<int64_t>({1, 4, 8, 16, 32, 64, 128, 192, 256, 512, 4096});
constexpr auto kWidths = std::to_array<int64_t>({512, 1280, 2560, 4096, 6144, 12800, 28672});
constexpr auto kDepths = std::to_array<int64_t>({1024, 4096, 14336});
constexpr auto kIntermediateSizes = std::to_array<int64_t>({256, 2048});

/// A model's weights, and its activations.
struct Model {
  Storage weights;
  DType x;
  Encoding quantized_x = Encoding::plain;
  Device card = kAbsentH100;

  [[nodiscard]] Tensor plain(int64_t rows, int64_t cols) const { return describe({.type = x}, 1, rows, cols); }

  [[nodiscard]] Tensor weight(int64_t experts, int64_t rows, int64_t cols) const {
    Tensor w = describe(weights, experts, rows, cols);
    w.packed = traits(w.encoding).packs;
    return w;
  }
};

void add_integer_models(DType x, std::vector<Model>& models) {
  for (const bool asymmetric : {false, true}) {
    const auto add = [&](DType scales, int32_t group_size) {
      models.push_back({{Encoding::int4, scales, DType::e4m3, group_size, asymmetric}, x});
    };
    for (const int32_t group_size : {32, 64, 128}) add(x, group_size);
    if (x != DType::f16) add(DType::f16, 128);  // GPTQ and AWQ store f16 scales, whatever type the model runs in
  }
}

std::vector<Model> ordinary_models() {
  std::vector<Model> models;
  for (const DType x : {DType::bf16, DType::f16}) {
    add_integer_models(x, models);
    for (const Encoding encoding : kEncodings) {
      if (encoding != Encoding::fp8_group && !is_integer(encoding)) models.push_back({{encoding, x}, x});
    }
    for (const Format format : kFormats) {
      const FormatTraits row = traits(format);
      if (is_fp8(row.x) && is_fp8(row.w)) models.push_back({{row.w}, x, row.x});
    }
  }
  models.push_back({{Encoding::int4, DType::bf16, DType::e4m3, 128}, DType::bf16, Encoding::fp8_row});
  models.push_back({{Encoding::mxfp4}, DType::bf16, Encoding::fp8_row});
  return models;
}

MoeProblem layer_of(const Model& model, int64_t tokens, int64_t intermediate, DType id_type) {
  constexpr int64_t kExperts = 64;
  constexpr int64_t kHidden = 4096;
  MoeProblem layer;
  layer.device = model.card;
  layer.x = layer.out = model.plain(tokens, kHidden);
  layer.w_gate_up = model.weight(kExperts, 2 * intermediate, kHidden);
  layer.w_down = model.weight(kExperts, kHidden, intermediate);
  layer.top_k = 8;
  layer.topk_ids = {.type = id_type, .row_stride = layer.top_k};
  layer.topk_weights.row_stride = layer.top_k;
  layer.quantize_activations = model.quantized_x != Encoding::plain;
  layer.fp8_activations = layer.quantize_activations && is_four_bit(model.weights.encoding);
  return layer;
}

Problem product_of(const Model& model, Activation activation, int64_t m, int64_t n, int64_t k) {
  Problem product;
  product.device = model.card;
  product.x = model.plain(m, k);
  product.w = model.weight(1, n, k);
  product.out = model.plain(m, kernels::activated_cols(activation, n));
  product.epilogue.activation = activation;
  product.quantize_x.encoding = model.quantized_x;
  return product;
}

/// An activation is a run-time parameter, so SwiGLU stands for all that are gated, and GELU for every other epilogue.
/// The kernels of the latter are the slowest to compile, and ship for the common operands alone.
std::vector<Activation> activations_of(const Model& model) {
  const kernels::Operands operands = operands_of(product_of(model, Activation::none, 1, 1, 1));
  const auto is_same = [&](const kernels::Operands& other) { return spelled(other) == spelled(operands); };
  if (std::ranges::none_of(common_operands(), is_same)) return {Activation::none, Activation::swiglu};
  return {Activation::none, Activation::swiglu, Activation::gelu};
}

void add_kernels(const Model& model, int64_t tokens, std::set<KernelSpec>& specs) {
  const auto add = [&](const auto& problem) {
    for (const KernelSpec& spec : choose(problem)->candidate->kernels()) specs.insert(spec);
  };
  for (const Activation activation : activations_of(model)) {
    for (const int64_t n : kWidths) {
      for (const int64_t k : kDepths) add(product_of(model, activation, tokens, n, k));
    }
  }
  for (const int64_t intermediate : kIntermediateSizes) {
    for (const DType id_type : {DType::i32, DType::i64}) add(layer_of(model, tokens, intermediate, id_type));
  }
}

}  // namespace

std::vector<KernelSpec> checkpoint_kernels() {
  std::set<KernelSpec> specs;
  for (const Model& model : ordinary_models()) {
    for (const int64_t tokens : kTokenCounts) add_kernels(model, tokens, specs);
  }
  return {specs.begin(), specs.end()};
}

std::vector<KernelSpec> default_kernels_by_need(int compute_capability) {
  std::vector<KernelSpec> specs = default_kernels(compute_capability);
  auto rest = specs.begin();
  for (const int64_t tokens : {1, 16, 64, 4096}) {
    std::set<KernelSpec> needed;
    for (Model model : ordinary_models()) {
      model.card = absent_card(compute_capability);
      if (model.x == DType::bf16) add_kernels(model, tokens, needed);
    }
    rest = std::stable_partition(rest, specs.end(), [&](const KernelSpec& spec) { return needed.contains(spec); });
  }
  return specs;
}

}  // namespace matmill
