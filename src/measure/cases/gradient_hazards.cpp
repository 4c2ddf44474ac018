#include <algorithm>
#include <array>
#include <limits>

#include "core/layer_pass.hpp"
#include "measure/cases/hazards.hpp"
#include "measure/cases/routing.hpp"

namespace matmill::measure {
namespace {

using enum Format;
using Cases = std::vector<Case>;
using Counts = std::vector<int32_t>;

constexpr std::array kRanges = {Grouping::offsets, Grouping::starts, Grouping::ends};

Case gradient(Format format, Grouping grouping, const Counts& rows, int64_t n, int64_t k, int64_t spare_rows = 0) {
  return varied(weight_gradient_case(format, grouping, rows, n, k, spare_rows));
}

/// Grouped products with w read along its other axis.
Cases input_gradients(bool /*small*/) {
  const Counts rows = {3, 0, 17, 130, 1, 64};
  Cases cases;
  for (const Grouping grouping : {Grouping::offsets, Grouping::ends, Grouping::aligned, Grouping::masked}) {
    cases.push_back(grouped_case(bf16, grouping, rows, 256, 192, 5));
  }
  cases.push_back(grouped_case(fp16, Grouping::starts, rows, 200, 72));
  cases.push_back(with(grouped_case(bf16, Grouping::offsets, Counts{300, 9}, 72, 712), [](Case& c) {
    c.out_type = DType::f32;
    c.w.padding = 8;
    c.options.max_sms = 2;
  }));
  cases.push_back(grouped_case(bf16, Grouping::offsets, rows, 37, 51));
  for (const int64_t n : {96, 128}) {
    cases.push_back(with(grouped_case(bf16, Grouping::offsets, rows, n, 72),
                         [](Case& c) { c.epilogue.activation = Activation::swiglu; }));
  }
  // Odd and even numbers of tall tiles, some with a last warp or warpgroup that has few rows or none.
  const Counts many = {650, 0, 129, 512, 200, 64, 777};
  for (const Grouping grouping : {Grouping::ends, Grouping::masked}) {
    cases.push_back(with(grouped_case(bf16, grouping, many, 584, 136, 5), [](Case& c) { c.options.max_sms = 6; }));
  }
  for (Case& spec : cases) spec.data = Data::varied, spec.w.transposed = true;
  cases.push_back(
      with(varied(grouped_case(fp16, Grouping::offsets, many, 264, 328)), [](Case& c) { c.nan_row = 650; }));
  return cases;
}

/// Tokens that belong to no expert are NaN in all of these.
Cases weight_gradients(bool /*small*/) {
  const Counts rows = {3, 0, 130, 64, 1};
  Cases cases;
  for (const Format format : {bf16, fp8_block}) {
    for (const Grouping grouping : kRanges) cases.push_back(gradient(format, grouping, rows, 128, 256, 16));
    const Case ragged = gradient(format, Grouping::offsets, rows, 200, 72);
    cases.push_back(with(ragged, [](Case& c) { c.out_type = DType::f32, c.epilogue.accumulate = true; }));
    cases.push_back(with(ragged, [](Case& c) { c.epilogue.accumulate = true, c.out.padding = 8; }));
    cases.push_back(with(ragged, [](Case& c) { c.out_type = DType::f16, c.nan_row = 131; }));
    cases.push_back(
        with(gradient(format, Grouping::ends, {700, 70}, 264, 136), [](Case& c) { c.options.max_sms = 2; }));
    // Several tiles each way and for each block, and a last block of every length.
    const Case tiled = with(gradient(format, Grouping::ends, {16, 0, 17, 300, 97, 48, 49}, 392, 584),
                            [](Case& c) { c.options.max_sms = 6; });
    cases.push_back(tiled);
    cases.push_back(with(tiled, [](Case& c) { c.out_type = DType::f32, c.epilogue.accumulate = true; }));
    cases.push_back(gradient(format, Grouping::offsets, {0, 0}, 64, 64, 32));
    cases.push_back(gradient(format, Grouping::offsets, {0, 0}, 64, 64));
  }
  cases.push_back(with(gradient(fp8_block, Grouping::offsets, rows, 136, 128), [](Case& c) {
    c.x.column_major_scales = c.w.column_major_scales = true;
    c.x_fp8_type = DType::e5m2;
  }));
  cases.push_back(with(gradient(fp16, Grouping::offsets, rows, 72, 128), [](Case& c) { c.x.padding = 8; }));
  for (const Grouping grouping : kRanges) {
    cases.push_back(varied(weight_gradient_case(fp8_block, grouping, rows, 136, 72, 16, /*casts=*/true)));
  }
  cases.push_back(
      with(cases.back(), [](Case& c) { c.activation_type = DType::f16, c.n = 37, c.w = {}, c.nan_row = 5; }));
  cases.push_back(gradient(fp32, Grouping::offsets, rows, 24, 40));
  cases.push_back(gradient(bf16, Grouping::offsets, rows, 37, 51));
  cases.push_back(with(gradient(bf16, Grouping::offsets, rows, 64, 64, 2), [](Case& c) { c.x = c.w = {}; }));
  cases.push_back(gradient(bf16, Grouping::offsets, draw_rows("random", 300, 2, 1), 16, 16));
  return cases;
}

/// FP8's bounds are rounded up, so these also have bounds that are no multiples of 128, and a last group that is short.
Cases bad_ranges(bool /*small*/) {
  constexpr int32_t kMost = std::numeric_limits<int32_t>::max();
  Cases cases;
  for (const Format format : {bf16, fp8_block}) {
    const auto add = [&](Grouping grouping, const Counts& index, const char* label) {
      cases.push_back(gradient(format, grouping, {128, 128, 128, 0}, 64, 128, 48));
      cases.back().index = index;
      cases.back().label = label;
    };
    add(Grouping::offsets, {5, 129, 130, 300, 400}, "bounds between groups");
    add(Grouping::offsets, {0, 260, 20, 380, 70}, "falling");
    add(Grouping::offsets, {-7, 30, 190, 4000, kMost}, "outside the buffer");
    add(Grouping::starts, {10, 160, -kMost - 1, 500}, "falling and outside");
    add(Grouping::ends, {140, 10, kMost, 5}, "falling and outside");
  }
  return cases;
}

Case layer(Format format, LayerRouting routing, int64_t hidden = 128, int64_t intermediate = 128,
           Activation activation = Activation::swiglu) {
  return varied(layer_case(format, 3, hidden, intermediate, std::move(routing), activation));
}

Cases in_both_passes(const Cases& layers) {
  Cases cases;
  for (const Case& spec : layers) {
    for (const Pass pass : {Pass::forward, Pass::backward}) cases.push_back(pass_case(spec, pass));
  }
  return cases;
}

Cases layer_passes(bool /*small*/) {
  using enum Activation;
  const LayerRouting few = random_routing(9, 2, 3, 1);
  Cases cases;
  for (const Format format : {bf16, fp8_block}) {
    cases.push_back(layer(format, routing_with_rows(Counts{140, 0, 17}, 2), 256));
    cases.push_back(with(layer(format, few, 72, 200), [](Case& c) {
      c.epilogue.swiglu = kTightSwiglu;
      c.bias_type = DType::f32;
      c.routing.id_type = DType::i64;
      c.routing.weight_type = DType::bf16;
    }));
    cases.push_back(with(layer(format, few, 64, 128, relu2), [](Case& c) {
      c.variant.weights_on_input = true;
      c.bias_type = DType::bf16;
      c.x.padding = c.out.padding = 8;
    }));
  }
  cases.push_back(
      with(layer(bf16, routing_with_rows(Counts{290, 33, 129}, 2), 520, 136), [](Case& c) { c.options.max_sms = 4; }));
  cases.push_back(layer(fp16, few, 37, 51));
  cases.push_back(with(layer(fp8_block, few, 37, 51, gelu), [](Case& c) { c.activation_type = DType::f16; }));
  for (const Activation activation : {silu, gelu_tanh, geglu, geglu_tanh, reglu2}) {
    cases.push_back(layer(bf16, few, 32, 32, activation));
  }
  for (const Format format : {int4, mxfp4_a16, fp8_a16, fp8_row}) cases.push_back(layer(format, few, 128, 64));
  return in_both_passes(cases);
}

Cases routed_passes(bool /*small*/) {
  Cases cases;
  for (const Format format : {bf16, fp8_block}) {
    const auto add = [&](const LayerRouting& routing, const char* label) {
      cases.push_back(
          with(layer(format, routing, 64, 32), [&](Case& c) { c.label = label, c.bias_type = DType::f32; }));
    };
    LayerRouting routing = random_routing(12, 3, 3, 7);
    std::fill_n(routing.ids.begin(), 3, 0);
    std::fill_n(routing.ids.begin() + 6, 5, -1);
    routing.ids.back() = 3;
    add(routing, "a token of all 0, one of all -1, an id past the stack");
    std::ranges::fill(routing.ids, -1);
    add(routing, "every id -1");
    routing.ids.clear();
    add(routing, "no tokens");
    routing = random_routing(20, 4, 8, 8);
    routing.expert_map = {-1, 2, -1, 0, -1, -1, 1};
    add(routing, "an expert map, and ids past its end");
  }
  return in_both_passes(cases);
}

/// Each gradient alone, in float32.
Cases single_gradients(bool /*small*/) {
  Cases cases;
  for (const Format format : {bf16, fp8_block}) {
    Case spec = pass_case(layer(format, random_routing(7, 2, 3, 2), 32, 32), Pass::backward);
    spec.bias_type = DType::bf16;
    spec.variant.weights_on_input = format == fp8_block;
    for (std::size_t i = 0; i < spec.gradients.size(); ++i) {
      spec.gradients = {};
      spec.gradients.at(i) = DType::f32;
      spec.label = gradient_parts({}).at(i).name;
      cases.push_back(spec);
    }
  }
  return cases;
}

}  // namespace

std::span<const HazardKind> gradient_hazards() {
  static constexpr auto kKinds = std::to_array<HazardKind>({{"input-gradients", input_gradients},
                                                            {"weight-gradients", weight_gradients},
                                                            {"bad-ranges", bad_ranges},
                                                            {"layer-passes", layer_passes},
                                                            {"routed-passes", routed_passes},
                                                            {"single-gradients", single_gradients}});
  return kKinds;
}

}  // namespace matmill::measure
