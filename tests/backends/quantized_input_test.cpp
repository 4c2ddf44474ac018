// Products that quantize x themselves.
#include <gmock/gmock.h>

#include <array>

#include "backends/cases.hpp"
#include "core/problem.hpp"
#include "matmill/matmill.hpp"
#include "matmill/quantize.hpp"

namespace matmill {
namespace {

using measure::Case;
using test::with;
using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr Device kCpu = Device::cpu();

Case quantizing(Format format) {
  return with(measure::dense_case(format, 5, 24, 200), [](Case& c) { c.quantizes_x = true, c.out_type = DType::f32; });
}

TEST(QuantizedInput, GivesTheBitsOfQuantizingFirst) {
  for (const Format format : measure::all_formats()) {
    const Encoding encoding = traits(format).x;
    for (const bool is_static : {false, true}) {
      if (encoding == Encoding::plain || (is_static && !has_batch_scale(encoding))) continue;
      test::Product product(with(quantizing(format), [&](Case& c) { c.static_scales = is_static; }), kCpu);
      const Problem& whole = product.workload.problem();
      EXPECT_EQ(format_of(whole), format);
      matmul(whole);
      const measure::Verdict in_one_call = product.verify();

      QuantizeOptions options;
      options.amax = whole.quantize_x.amax;
      Problem bare = whole;
      bare.quantize_x = {};
      bare.x = measure::Operand(product.memory, describe_quantized({.encoding = encoding}, whole.x)).tensor();
      quantize(kCpu, whole.x, bare.x, options);
      matmul(bare);
      EXPECT_EQ(in_one_call.fault, "") << name(format);
      EXPECT_EQ(in_one_call.checksum, product.verify().checksum) << name(format);
    }
  }
}

TEST(QuantizedInput, AStaticScaleServesEveryRowAndSaturates) {
  std::array<float, 3> x = {1.0625F, 0.0009F, 900};
  std::array<uint8_t, 1> one = {0x38};
  std::array<float, 1> w_scale = {2};
  std::array<float, 3> out = {};
  const float amax = 448;
  Problem problem;
  problem.x = matrix(x.data(), DType::f32, 3, 1);
  problem.w = describe({.encoding = Encoding::fp8_row}, 1, 1, 1);
  problem.w.values.data = one.data();
  problem.w.scales.data = w_scale.data();
  problem.out = matrix(out.data(), DType::f32, 3, 1);
  problem.quantize_x = {Encoding::fp8_row, &amax};
  matmul(problem);
  EXPECT_THAT(out, testing::ElementsAre(2, 0, 896));
}

TEST(QuantizedInput, IsBatchInvariantOnlyWithoutAScaleFromTheWholeBatch) {
  const auto run = [](Case spec, bool is_static) {
    spec.options.batch_invariant = true;
    spec.static_scales = is_static;
    measure::Memory memory(kCpu, measure::Memory::Kind::pretend);
    if (spec.task == measure::Task::layer) return explain(measure::LayerWorkload(spec, memory).problem());
    return explain(measure::ProductWorkload(spec, memory).problem());
  };
  const auto layer = [](Format format) { return measure::layer_case(format, 2, 32, 16, {1, {0, 1}, {}}); };
  for (const Case& spec : {quantizing(Format::fp8_tensor), quantizing(Format::nvfp4), layer(Format::fp8_tensor)}) {
    EXPECT_THAT([&] { run(spec, false); }, ThrowsMessage<Error>(HasSubstr("scale comes from all its rows")));
    EXPECT_NO_THROW(run(spec, true));
  }
  for (const Case& spec : {quantizing(Format::fp8_row), quantizing(Format::mxfp4), layer(Format::fp8_block),
                           layer(Format::nvfp4_a16), measure::dense_case(Format::fp8_tensor, 2, 8, 8)}) {
    EXPECT_NO_THROW(run(spec, false)) << summary(spec);
  }
}

TEST(QuantizedInput, RefusesWhatMakesNoSense) {
  const test::Product product(quantizing(Format::fp8_block), kCpu);
  const auto refuses = [&](const char* message, auto change) {
    Problem problem = product.workload.problem();
    change(problem);
    EXPECT_THAT([&] { validate(problem); }, ThrowsMessage<Error>(HasSubstr(message)));
  };
  const float amax = 1;
  refuses("needs an x in fp8-group", [](Problem& p) { p.quantize_x.encoding = Encoding::fp8_block; });
  refuses("has encoding 99", [](Problem& p) { p.quantize_x.encoding = Encoding{99}; });
  refuses("a static scale needs", [&](Problem& p) { p.quantize_x.amax = &amax; });
  refuses("x is fp8-group already", [](Problem& p) { p.x = describe({.encoding = Encoding::fp8_group}, 1, 5, 200); });
}

}  // namespace
}  // namespace matmill
