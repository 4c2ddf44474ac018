// The hard cases of fused epilogues, of a limit on the SMs, and of a persistent kernel's last wave.
#include <array>

#include "kernels/activations.cuh"
#include "measure/cases/dice.hpp"
#include "measure/cases/hazards.hpp"
#include "measure/cases/routing.hpp"

namespace matmill::measure {
namespace {

using enum Format;
using Cases = std::vector<Case>;

struct Ending {
  Activation activation;
  bool accumulate;
  bool quantized;
};

constexpr auto kEndings = std::to_array<Ending>({{Activation::gelu, false, false},
                                                 {Activation::gelu_tanh, false, false},
                                                 {Activation::swiglu, false, false},
                                                 {Activation::none, true, false},
                                                 {Activation::gelu_tanh, true, false},
                                                 {Activation::swiglu, true, false},
                                                 {Activation::none, false, true},
                                                 {Activation::gelu, false, true},
                                                 {Activation::swiglu, false, true}});

/// The case's n becomes the output's width.
Case ending_in(const Ending& ending, Case spec) {
  spec.epilogue = {ending.activation, ending.accumulate};
  spec.quantized_out = ending.quantized;
  if (kernels::is_gated(ending.activation)) spec.n *= 2;
  return varied(spec);
}

/// Another output type or layout, and mostly a bias.
Case unusual(Dice& dice, Case spec) {
  if (!dice.one_in(4)) spec.bias_type = dice.pick({DType::bf16, DType::f16, DType::f32});
  if (!spec.quantized_out) spec.out_type = dice.pick({DType::bf16, DType::f16, DType::f32, DType::f32});
  spec.out.column_major_scales = spec.quantized_out && dice.one_in(2);
  spec.out.padding = dice.pick({0, 0, 0, 16, 3});
  return spec;
}

void add_epilogue_cases(Dice& dice, Format format, const Ending& ending, bool small, Cases& cases) {
  const auto add = [&](const Case& spec) { cases.push_back(ending_in(ending, spec)); };
  const auto add_unusual = [&](const Case& spec) { cases.push_back(unusual(dice, ending_in(ending, spec))); };
  const auto depth = [&] { return small ? 144 : dice.pick<int64_t>({128, 336, 1024, 4096}); };
  for (const int64_t m : small ? std::vector<int64_t>{3} : std::vector<int64_t>{1, 16, 50, 200, 700}) {
    add(dense_case(format, m, small ? 128 : dice.pick({128, 1024}), depth()));
    const int64_t n = dice.pick({200, 200, 320, 320, 256, 77});
    add_unusual(dense_case(format, m, n, depth()));
  }
  add_unusual(with(dense_case(format, 0, 320, 256), [&](Case& c) {
    c.m = small ? 2 : dice.pick({20, 300});
    c.batches = 3;
    c.broadcast_w = dice.one_in(2);
  }));
  const std::vector<int32_t> rows = {3, 0, small ? 5 : 300, small ? 1 : 40};
  if (!small) add(grouped_case(format, Grouping::offsets, rows, 256, depth(), 5));
  const Grouping grouping = dice.pick({Grouping::starts, Grouping::ends, Grouping::aligned, Grouping::masked});
  const int64_t n = dice.pick({128, 200, 320});
  add_unusual(grouped_case(format, grouping, rows, n, depth(), 5));
}

Cases epilogues(bool small) {
  Dice dice(1);
  Cases cases;
  for (const Ending& ending : kEndings) {
    for (const Format format : {bf16, fp8_block, fp8_row, int4}) add_epilogue_cases(dice, format, ending, small, cases);
    const Case base = ending_in(ending, dense_case(bf16, 13, 192, 64));
    cases.push_back(with(base, [](Case& c) { c.nan_row = 5; }));
    cases.push_back(with(base, [](Case& c) { c.k = 0; }));
    cases.push_back(with(base, [](Case& c) { c.out.transposed = true; }));
    cases.push_back(ending_in(ending, grouped_case(bf16, Grouping::offsets, std::array{9, 9, 9, 9}, 128, 64)));
    cases.back().index = {2, 20, 10, 30, 28};
    cases.back().label = "falling offsets";
  }
  for (std::size_t turn = 0; const Format format : all_formats()) {
    cases.push_back(ending_in(kEndings[turn++ % kEndings.size()], dense_case(format, 9, 256, 256)));
  }
  return cases;
}

/// Each in every kernel's epilogue.
Cases activations(bool small) {
  using enum Activation;
  const std::vector<int32_t> rows = {3, 0, small ? 5 : 140};
  Cases cases;
  for (const Case& base : {dense_case(bf16, 5, 128, 256), dense_case(int4, small ? 9 : 1100, 128, 256),
                           grouped_case(fp8_block, Grouping::offsets, rows, 128, 256)}) {
    for (const Activation activation : {silu, relu2, geglu, geglu_tanh, reglu2, swiglu}) {
      cases.push_back(ending_in({activation, false, false}, base));
      if (activation == swiglu) cases.back().epilogue.swiglu = kTightSwiglu;
      cases.push_back(with(cases.back(), [](Case& c) { c.bias_type = c.out_type = DType::f32, c.nan_row = 1; }));
    }
  }
  return cases;
}

Cases sm_limits(bool small) {
  const int64_t shrink = small ? 8 : 1;
  const std::vector<int32_t> rows = {3, 0, small ? 9 : 300, 40, 17};
  Cases cases;
  for (const int32_t limit : {1, 7, 100}) {
    for (const Format format : {bf16, fp8_block, int4}) {
      for (Case spec : {dense_case(format, 16, 256, 4096 / shrink), dense_case(format, 40, 16384 / shrink, 256),
                        dense_case(format, 1040 / shrink, 2944 / shrink, 1024 / shrink),
                        grouped_case(format, Grouping::offsets, rows, 1024 / shrink, 512),
                        layer_case(format, 6, 256, 128, random_routing(20, 2, 6, 1))}) {
        spec.options.max_sms = limit;
        cases.push_back(varied(spec));
      }
    }
  }
  cases.push_back(dense_case(Format::tf32, 16, 256, 4096));
  cases.back().options.max_sms = 1;  // which crashed cuBLASLt
  return cases;
}

/// In tiles of 256 by 128, these leave 4, 68, 108 and 24 over on 132 SMs, or have too few for one wave.
Cases last_waves(bool small) {
  using Shape = std::array<int64_t, 3>;
  const std::vector<Shape> shapes =
      small ? std::vector<Shape>{{72, 40, 136}}
            : std::vector<Shape>{
                  {1024, 4352, 2048}, {2048, 3200, 512}, {1304, 5008, 1040}, {2304, 4096, 4096}, {512, 1024, 8192}};
  Cases cases;
  for (std::size_t turn = 0; const auto& [m, n, k] : shapes) {
    for (const int which : {0, 1, 2, 3}) {
      Case spec = varied(dense_case(bf16, m, n, k));
      spec.x.transposed = (which & 1) != 0;
      spec.w.transposed = (which & 2) != 0;
      cases.push_back(spec);
      if (turn++ % 5 == 0) cases.push_back(with(spec, [](Case& c) { c.format = fp16, c.bias_type = DType::f16; }));
    }
    cases.push_back(with(ending_in({Activation::none, true, false}, dense_case(bf16, m, n, k)), [](Case& c) {
      c.label = "a weight gradient";
      c.x.transposed = c.w.transposed = true;
      c.out_type = DType::f32;
    }));
    for (const Format format : {fp8_row, fp8_block, fp8_a16, int4, nvfp4_a16, mxfp4_a16, nvfp4}) {
      cases.push_back(varied(dense_case(format, m, n, k)));
    }
    cases.push_back(ending_in({Activation::swiglu, false, false}, dense_case(bf16, m, n / 2, k)));
    cases.push_back(ending_in({Activation::swiglu, false, true}, dense_case(fp8_block, m, n / 2, k)));
    cases.push_back(ending_in({Activation::gelu, false, true}, dense_case(fp8_row, m, n, k)));
  }
  return cases;
}

}  // namespace

std::span<const HazardKind> epilogue_hazards() {
  static constexpr auto kKinds = std::to_array<HazardKind>(
      {{"epilogues", epilogues}, {"activations", activations}, {"sm-limits", sm_limits}, {"last-waves", last_waves}});
  return kKinds;
}

}  // namespace matmill::measure
