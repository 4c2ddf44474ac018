// The hard cases of the kernels that take a few tokens and route for themselves, and of the product that also makes a
// layer's weighted sum.
#include <algorithm>
#include <array>
#include <limits>

#include "measure/cases/hazards.hpp"
#include "measure/cases/routing.hpp"

namespace matmill::measure {
namespace {

using enum Format;
using Cases = std::vector<Case>;

constexpr std::array kActivations = {Activation::swiglu, Activation::gelu,       Activation::geglu,
                                     Activation::relu2,  Activation::geglu_tanh, Activation::silu,
                                     Activation::reglu2, Activation::gelu_tanh};

/// Those kernels multiply 16-bit activations, or FP8 ones with float32 scales.
bool serves_few_tokens(Format format) { return has_layers(format) && !is_microscaled(traits(format).x); }

/// Sets of 8 tokens that are whole, ragged and single; widths of an odd number of strips; and a k that ends within a
/// step, or has fewer steps than a block has warps.
Cases few_rows(bool /*small*/) {
  Cases cases;
  for (std::size_t turn = 0; const Format format : all_formats()) {
    if (!serves_few_tokens(format)) continue;
    const auto add = [&](int64_t m, int64_t n, int64_t k, auto change) {
      cases.push_back(with(varied(dense_case(format, m, n, k)), change));
    };
    const bool quantizes = multiplies_in_fp8(format);
    add(1, 48, 1168, [](Case& c) { c.bias_type = DType::f16, c.options.constant_weights = true; });
    add(8, 16, 16, [](Case& c) { c.epilogue.accumulate = true, c.out_type = DType::f32; });
    add(9, 80, 400, [](Case& c) { c.nan_row = 8, c.x.padding = c.w.padding = 32, c.out.transposed = true; });
    add(32, 144, 272, [&](Case& c) { c.quantizes_x = quantizes, c.activation_type = DType::f16; });
    for (const int64_t m : {3, 27}) {
      add(m, 2 * 144, 336, [&](Case& c) {
        c.epilogue.activation = kActivations[turn++ % kActivations.size()];
        c.bias_type = DType::f32;
        c.quantizes_x = quantizes;
        c.static_scales = m == 3 && has_outer_scale(traits(format).x);
      });
    }
  }
  return cases;
}

/// Some choices are skipped, in each way that there is, and the first token names one expert in all of the others.
LayerRouting untidy_routing(int64_t tokens, int32_t top_k, int32_t experts) {
  LayerRouting routing = random_routing(tokens, top_k, experts, tokens);
  std::fill_n(routing.ids.begin(), top_k, experts - 1);
  const std::array skipped = {-1, experts, std::numeric_limits<int32_t>::min()};
  for (std::size_t pair = 1; pair < routing.ids.size(); pair += 4) routing.ids[pair] = skipped[pair % skipped.size()];
  return routing;
}

Case layer(Format format, int32_t experts, LayerRouting routing, int64_t hidden, int64_t intermediate,
           Activation activation = Activation::swiglu) {
  return varied(layer_case(format, experts, hidden, intermediate, std::move(routing), activation));
}

void add_awkward_routings(Format format, Cases& cases) {
  for (const auto& [tokens, top_k] : {std::pair{1, 1}, {1, 10}, {2, 16}, {3, 17}, {11, 3}, {32, 8}}) {
    cases.push_back(layer(format, 17, untidy_routing(tokens, top_k, 17), 48, 32));
  }
  LayerRouting routing = random_routing(43, 3, 4, 1);
  std::ranges::fill(routing.ids, 2);
  cases.push_back(with(layer(format, 4, routing, 64, 48), [](Case& c) { c.label = "one expert takes all"; }));
  std::ranges::fill(routing.ids, -1);
  cases.push_back(with(layer(format, 4, routing, 64, 48), [](Case& c) { c.label = "every choice is skipped"; }));
  routing = untidy_routing(5, 3, 7);
  routing.expert_map = {2, -1, 0, 2, -1, 1, 0};
  routing.id_type = DType::i64;
  cases.push_back(with(layer(format, 3, routing, 64, 48), [](Case& c) { c.label = "two ids share an expert"; }));
}

Cases few_token_layers(bool /*small*/) {
  Cases cases;
  for (std::size_t turn = 0; const Format format : all_formats()) {
    if (!serves_few_tokens(format)) continue;
    for (const int64_t tokens : {1, 6}) {
      const Activation activation = kActivations[turn++ % kActivations.size()];
      Case spec = layer(format, 4, untidy_routing(tokens, 3, 4), 272, 144, activation);
      spec.bias_type = tokens == 1 ? DType::bf16 : DType::f32;
      spec.routing.id_type = tokens == 1 ? DType::i64 : DType::i32;
      spec.static_scales = tokens == 1 && has_outer_scale(traits(format).x);
      cases.push_back(spec);
    }
    if (has_batch_scale(traits(format).x)) continue;  // which joins the rows
    cases.push_back(with(layer(format, 3, random_routing(5, 2, 3, 1), 144, 48), [](Case& c) { c.nan_row = 2; }));
  }
  for (const Format format : {bf16, fp8_tensor, fp8_block, int4}) add_awkward_routings(format, cases);
  return cases;
}

/// Hidden sizes that end within a tile of 256 columns, more choices than a warp reads at once, and one block, which
/// must finish every product before it waits for any.
Cases weighted_sums(bool small) {
  const int64_t tokens = small ? 35 : 333;
  Cases cases;
  for (const Format format : {bf16, fp8_block, mxfp4_a16}) {
    const auto add = [&](int32_t top_k, int64_t hidden, auto change) {
      cases.push_back(with(layer(format, 11, untidy_routing(tokens, top_k, 11), hidden, small ? 16 : 128), change));
    };
    add(1, 64, [](Case& c) { c.activation_type = DType::f16; });
    add(9, 320, [](Case& c) { c.bias_type = DType::bf16, c.routing.weight_type = DType::bf16; });
    add(2, 704, [](Case& c) { c.options.max_sms = 1, c.out.padding = 8; });
    add(3, 192, [](Case& c) { c.nan_row = 33, c.options.max_sms = 3; });
    add(2, 128, [](Case& c) { std::ranges::fill(c.routing.ids, -1); });
  }
  if (!small) {
    cases.push_back(with(layer(bf16, 12, untidy_routing(2051, 10, 12), 1600, 64),
                         [](Case& c) { c.label = "the experts' rows outgrow L2, so they come in slices"; }));
  }
  return cases;
}

}  // namespace

std::span<const HazardKind> few_token_hazards() {
  static constexpr auto kKinds = std::to_array<HazardKind>(
      {{"few-rows", few_rows}, {"few-token-layers", few_token_layers}, {"weighted-sums", weighted_sums}});
  return kKinds;
}

}  // namespace matmill::measure
