// The hard cases of quantizing x inside the call, and of every family's mixture-of-experts layer.
#include <array>

#include "backends/steps/chunked_layer.hpp"
#include "measure/cases/hazards.hpp"
#include "measure/cases/routing.hpp"

namespace matmill::measure {
namespace {

using enum Format;
using Cases = std::vector<Case>;

Cases quantized_inputs(bool small) {
  const std::vector<int32_t> rows = {5, 0, small ? 9 : 140, 1};
  Cases cases;
  for (const Format format : all_formats()) {
    if (traits(format).x == Encoding::plain) continue;
    Cases own = {dense_case(format, 1, 256, 512),
                 with(dense_case(format, 13, 200, 328), [](Case& c) { c.bias_type = DType::f32, c.x.offset = 1; }),
                 with(dense_case(format, 8, 256, 256), [](Case& c) { c.epilogue.activation = Activation::swiglu; }),
                 with(dense_case(format, 12, 64, 384), [](Case& c) { c.batches = 3, c.activation_type = DType::f16; }),
                 with(dense_case(format, 9, 64, 128), [](Case& c) { c.x.transposed = true, c.nan_row = 4; }),
                 with(dense_case(format, 4, 64, 0), [](Case& c) { c.bias_type = DType::bf16; })};
    if (!small) own.insert(own.end(), {dense_case(format, 48, 1024, 4096), dense_case(format, 1100, 1024, 1024)});
    if (!small && is_fp8(traits(format).x)) {
      // The streaming kernel's quantizing warps: every way to share a stage, and rings that wrap.
      for (const int64_t m : {2, 5, 9, 16}) {
        own.push_back(with(dense_case(format, m, 200, 1936), [](Case& c) { c.activation_type = DType::f16; }));
        own.push_back(with(dense_case(format, m, 9000, 7056), [](Case& c) { c.nan_row = 1; }));
        own.push_back(
            with(dense_case(format, m, 2048, 2048), [](Case& c) { c.epilogue.activation = Activation::swiglu; }));
        own.push_back(with(dense_case(format, m, 512, 1024), [](Case& c) { c.epilogue.accumulate = true; }));
      }
    }
    for (const Grouping grouping : {Grouping::offsets, Grouping::aligned, Grouping::masked}) {
      own.push_back(grouped_case(format, grouping, rows, 128, 256, 7));
    }
    for (Case& spec : own) {
      spec.quantizes_x = true;
      cases.push_back(varied(spec));
      spec.static_scales = true;
      if (has_outer_scale(traits(format).x)) cases.push_back(varied(spec));
    }
  }
  return cases;
}

Case layer(Format format, Activation activation, int64_t tokens, int64_t intermediate = 128) {
  return varied(layer_case(format, 5, 256, intermediate, random_routing(tokens, 2, 5, tokens), activation));
}

Cases layer_activations(bool small) {
  using enum Activation;
  Cases cases;
  for (const Format format : {bf16, fp8_block, mxfp4_a16}) {
    for (const int64_t tokens : {2, small ? 9 : 300}) {
      for (const Activation activation : {silu, gelu, gelu_tanh, relu2, geglu, geglu_tanh, reglu2}) {
        cases.push_back(layer(format, activation, tokens));
      }
      cases.push_back(
          with(layer(format, swiglu, tokens), [](Case& c) { c.epilogue.swiglu.limit = kTightSwiglu.limit; }));
      cases.push_back(with(layer(format, swiglu, tokens), [](Case& c) {
        c.epilogue.swiglu = kTightSwiglu;
        c.bias_type = DType::bf16;
      }));
    }
  }
  return cases;
}

void add_layer_variants(const Case& given, Cases& cases) {
  const Case base = with(given, [](Case& c) { c.routing.ids.front() = -1; });
  const auto add = [&](auto change) { cases.push_back(with(base, change)); };
  add([](Case& c) { c.bias_type = DType::f32; });
  add([](Case& c) { c.variant.weights_on_input = true, c.bias_type = DType::bf16; });
  add([](Case& c) { c.variant.gate_up_order = c.variant.down_order = true; });
  add([](Case& c) { c.x.offset = 1, c.x.padding = 3; });
  if (base.format == fp8_tensor || base.format == fp8_row) add([](Case& c) { c.static_scales = true; });
  if (base.format == int4) add([](Case& c) { c.variant.down_group_size = 32; });
  if (base.format == nvfp4_a16) add([](Case& c) { c.w.tensor_scale_per_row = true; });
  for (const int64_t intermediate : {48, 96, 144}) add([&](Case& c) { c.n = 2 * intermediate; });
}

Cases layer_variants(bool small) {
  Cases cases;
  for (const Format format : {bf16, fp8_tensor, fp8_row, fp8_block, int4, nvfp4_a16}) {
    for (const int64_t tokens : {2, small ? 9 : 300})
      add_layer_variants(layer(format, Activation::swiglu, tokens), cases);
    cases.push_back(layer(format, Activation::relu2, 7, 80));
    cases.push_back(varied(layer_case(format, 3, 100, 20, random_routing(6, 2, 3, 1))));
  }
  // Up's rows start a quarter, a half and three quarters into a slab, in each layout of one.
  const std::vector<int32_t> rows = {3, 0, small ? 5 : 140, 40};
  for (const int64_t width : {208, 32, 112}) {
    for (const Format format : {bf16, fp8_row, fp8_a16, int4, mxfp4_a16, mxfp8_a16, int4_a8, mxfp4_a8}) {
      cases.push_back(with(varied(grouped_case(format, Grouping::offsets, rows, 2 * width, 384)), [](Case& c) {
        c.epilogue.activation = Activation::swiglu;
        c.bias_type = DType::f32;
        c.asymmetric = true;
      }));
    }
  }
  for (const Format format : {nvfp4_a16, nvfp4}) {
    for (const int64_t m : {3, small ? 20 : 700}) {
      cases.push_back(with(varied(dense_case(format, m, 384, 256)), [](Case& c) { c.w.tensor_scale_per_row = true; }));
      cases.push_back(with(cases.back(), [](Case& c) { c.epilogue.activation = Activation::swiglu; }));
    }
  }
  return cases;
}

/// Three chunks, of which the last repeats tokens of the second.
Cases long_batches(bool small) {
  constexpr int32_t kTopK = 8;
  const LayerRouting routing = random_routing(2 * chunked_layer::kMostSlots / kTopK + 3, kTopK, 8, 1);
  const int64_t width = small ? 4 : 128;
  Cases cases = {layer_case(bf16, 8, width, width, routing)};
  if (!small) cases.push_back(layer_case(fp8_block, 8, width, width, routing));
  for (Case& spec : cases) spec.defaults_only = true;
  return cases;
}

}  // namespace

std::span<const HazardKind> variant_hazards() {
  static constexpr auto kKinds = std::to_array<HazardKind>({{"quantized-inputs", quantized_inputs},
                                                            {"layer-activations", layer_activations},
                                                            {"layer-variants", layer_variants},
                                                            {"long-batches", long_batches}});
  return kKinds;
}

}  // namespace matmill::measure
