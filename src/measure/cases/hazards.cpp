// The list of all kinds, and the sample that memory checkers and long replays can afford.
#include "measure/cases/hazards.hpp"

#include "measure/cases/quantizers.hpp"
#include "measure/cases/routing.hpp"

namespace matmill::measure {
namespace {

using enum Format;

/// On few SMs, a persistent kernel's blocks take several tiles each even of a small problem.
Case crowded(Case spec) {
  spec.options.max_sms = 4;
  return spec;
}

/// Small cases that between them launch every kind of kernel, with k long enough for each ring of stages to wrap.
std::vector<Case> kernel_families(bool small) {
  const int64_t k = small ? 256 : 2048;
  const std::vector<int32_t> rows = {3, 0, 140, 17, 100};
  std::vector<Case> cases;
  for (const Format format : {bf16, fp8_row, fp8_block, fp8_a16, int4, nvfp4, mxfp4_a16}) {
    cases.push_back(dense_case(format, 5, 128, 4 * k));
  }
  for (const Format format : {bf16, fp8_block, int4}) {
    cases.push_back(crowded(dense_case(format, 300, 384, k)));
    cases.push_back(crowded(grouped_case(format, Grouping::offsets, rows, 384, k)));
  }
  cases.push_back(dense_case(fp8_block, 128, 128, k / 2));
  cases.push_back(
      with(crowded(dense_case(bf16, 304, 384, k)), [](Case& c) { c.x.transposed = c.w.transposed = true; }));
  for (const Case& base : {dense_case(bf16, 5, 256, k), crowded(dense_case(bf16, 300, 256, k))}) {
    cases.push_back(with(base, [](Case& c) { c.epilogue = {Activation::swiglu, true}; }));
    cases.push_back(with(base, [](Case& c) { c.quantized_out = true; }));
  }
  for (const Format format : {bf16, fp8_row, fp8_block}) {
    cases.push_back(layer_case(format, 4, 512, 128, random_routing(40, 2, 4, 1)));
  }
  cases.push_back(with(cases.back(), [](Case& c) { c.variant.gate_up_order = true; }));
  cases.push_back(with(cases.back(), [](Case& c) { c.format = bf16, c.variant = {}, c.x.offset = 1; }));
  cases.push_back(dense_case(bf16, 5, 128, k - 1));
  for (const Format format : {int4_a8, mxfp4_a8}) {
    cases.push_back(dense_case(format, 5, 128, k));
    cases.push_back(crowded(dense_case(format, 300, 128, k)));
  }
  const std::vector<int32_t> tokens = {static_cast<int32_t>(k / 2 + 3), 0, 17};
  for (const Format format : {bf16, fp8_block}) {
    cases.push_back(crowded(weight_gradient_case(format, Grouping::offsets, tokens, 264, 264)));
    Case layer = layer_case(format, 4, 128, 128, random_routing(40, 2, 4, 1));
    layer.bias_type = DType::f32;
    for (const Pass pass : {Pass::forward, Pass::backward}) cases.push_back(pass_case(layer, pass));
  }
  cases.push_back(
      with(crowded(grouped_case(bf16, Grouping::offsets, tokens, 264, k / 4)), [](Case& c) { c.w.transposed = true; }));
  for (const Quantizer& quantizer : quantizers()) {
    cases.push_back(dense_case(quantizer.format, 200, 0, 384));
    cases.back().task = Task::quantize;
    cases.back().quantizer = quantizer.name;
  }
  for (Case& spec : cases) spec.data = Data::varied;
  return cases;
}

}  // namespace

std::vector<HazardKind> all_hazards() {
  std::vector<HazardKind> kinds;
  for (const auto more : {dense_hazards(), grouped_hazards(), epilogue_hazards(), variant_hazards(),
                          few_token_hazards(), gradient_hazards(), w4a8_hazards()}) {
    kinds.insert(kinds.end(), more.begin(), more.end());
  }
  kinds.push_back({"kernel-families", kernel_families});
  return kinds;
}

}  // namespace matmill::measure
