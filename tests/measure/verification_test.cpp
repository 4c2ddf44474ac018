// Plants faults in right results and sees each caught, on the CPU and on a GPU.
#include <gmock/gmock.h>

#include <cmath>

#include "matmill/matmill.hpp"
#include "measure/bench.hpp"
#include "measure/cases/cost.hpp"
#include "measure/cases/dice.hpp"
#include "measure/cases/hazards.hpp"
#include "measure/cases/routing.hpp"
#include "measure/verify/check.hpp"
#include "measure/verify/layer_workload.hpp"
#include "measure/verify/lineup.hpp"
#include "measure/verify/product_workload.hpp"
#include "support/gpu.hpp"

namespace matmill::measure {
namespace {

using testing::HasSubstr;

template <class W>
struct Rig {
  explicit Rig(Case given, Device device = Device::cpu())
      : spec(std::move(given)), scope(device), memory(device), workload(spec, memory), workspace(device) {
    workload.prepare();
  }

  template <class P>
  void run(const P& problem) {
    call_api(problem, workspace.context(workspace_bytes(problem)));
    synchronize(memory.device());
  }
  void run() { run(workload.problem()); }

  Verdict verdict() {
    run();
    return workload.verify();
  }

  template <class T, class Change>
  void edit(void* data, std::size_t count, Change change) {
    std::vector<T> values(count);
    copy_and_wait(memory.device(), values.data(), data, count * sizeof(T));
    change(values);
    copy_and_wait(memory.device(), data, values.data(), count * sizeof(T));
  }

  /// Sets an element of a 16-bit output, counted from the first.
  void overwrite(int64_t element, uint16_t bits) {
    auto* out = static_cast<uint16_t*>(workload.problem().out.values.data);
    copy_and_wait(memory.device(), out + element, &bits, sizeof(bits));
  }

  Case spec;
  DeviceScope scope;
  Memory memory;
  W workload;
  Workspace workspace;
};

using Product = Rig<ProductWorkload>;
using Layer = Rig<LayerWorkload>;

void expect_dropped_block_caught(Device device, Format format) {
  Product rig(dense_case(format, 4, 128, 8192), device);
  EXPECT_EQ(rig.verdict().fault, "") << name(format);
  Problem shorter = rig.workload.problem();
  shorter.w = rig.workload.reference_operands().w;
  shorter.x.cols = shorter.w.cols = 8192 - 128;
  rig.run(shorter);
  EXPECT_THAT(rig.workload.verify().fault, HasSubstr("elements are wrong")) << name(format);
}

void expect_swapped_scale_caught(Device device) {
  Product rig(dense_case(Format::fp8_block, 16, 128, 4096), device);
  EXPECT_EQ(rig.verdict().fault, "");
  rig.edit<float>(rig.workload.problem().x.scales.data, 32, [](auto& scales) {
    const auto [least, most] = std::ranges::minmax_element(scales);
    std::swap(*least, *most);
  });
  EXPECT_THAT(rig.verdict().fault, HasSubstr("first [0, 0, "));
}

void expect_unwritten_element_caught(Device device) {
  Product rig(dense_case(Format::bf16, 300, 1000, 64), device);
  rig.run();
  rig.overwrite(299 * 1000 + 998, 0xFFFF);
  EXPECT_THAT(rig.workload.verify().fault, HasSubstr("1 of 300000 elements are wrong, first [0, 299, 998]"));
  EXPECT_THAT(rig.workload.verify().fault, HasSubstr("300000 of 300000")) << "a result must not count twice";
}

void expect_stray_writes_caught(Device device) {
  const std::vector<int32_t> rows = {2, 3};
  Product rig(with(grouped_case(Format::bf16, Grouping::offsets, rows, 64, 64, 1), [](Case& c) { c.out.padding = 8; }),
              device);
  for (const int64_t element : {-1, 64, 5 * 72, 6 * 72}) {  // guard, padding, spare row, guard
    rig.run();
    rig.overwrite(element, 0);
    EXPECT_THAT(rig.workload.verify().fault, HasSubstr("outside the result")) << element;
  }
  EXPECT_EQ(rig.verdict().fault, "");
}

void expect_layer_faults_caught(Device device, Format format) {
  Layer rig(layer_case(format, 12, 256, 128, random_routing(3, 8, 11, 1)), device);
  const MoeProblem& problem = rig.workload.problem();
  const auto set_id = [&](int32_t id) {
    rig.edit<int32_t>(problem.topk_ids.data, 10, [id](auto& ids) { ids[9] = id; });
  };
  EXPECT_EQ(rig.verdict().fault, "") << name(format);
  set_id(11);
  EXPECT_THAT(rig.verdict().fault, HasSubstr("first [0, 1, ")) << "a wrong expert in " << name(format);
  set_id(-1);
  EXPECT_THAT(rig.verdict().fault, HasSubstr("first [0, 1, ")) << "a dropped choice in " << name(format);
  set_id(rig.spec.routing.ids[9]);

  const auto swap_halves = [](auto& bytes) {
    std::rotate(bytes.begin(), bytes.begin() + std::ssize(bytes) / 2, bytes.end());
  };
  const int32_t expert = rig.spec.routing.ids[0];
  for_each_part(problem.w_gate_up, [&](const View& view, Extents /*extents*/, std::string_view part) {
    const int64_t bytes = problem.w_gate_up.packed ? packed::slab_offset(problem.w_gate_up, 1, 0, 0)
                                                   : view.batch_stride * bits_of(view.type) / 8;
    if (part != "tensor scale")
      rig.edit<uint8_t>(static_cast<uint8_t*>(view.data) + expert * bytes, bytes, swap_halves);
  });
  EXPECT_THAT(rig.verdict().fault, HasSubstr("first [0, 0, ")) << "swapped gate and up in " << name(format);
}

TEST(PlantedFault, AnErrorOfFivePercentInALayerIsCaught) {
  for (const Format format : {Format::fp8_tensor, Format::fp8_row, Format::fp8_block, Format::mxfp8}) {
    Case spec = layer_case(format, 3, 256, 128, random_routing(6, 2, 3, 1));
    spec.data = Data::exact_gates;
    Layer rig(spec);
    const MoeProblem& problem = rig.workload.problem();
    const auto expect_caught = [&](const View& floats, int64_t count, std::string_view where) {
      EXPECT_EQ(rig.verdict().fault, "") << name(format);
      const std::span values(static_cast<float*>(floats.data), count);
      for (float& value : values) value *= 1.05F;
      EXPECT_THAT(rig.verdict().fault, HasSubstr("first [")) << where << " of " << name(format);
      for (float& value : values) value /= 1.05F;
    };
    expect_caught(problem.topk_weights, spec.routing.top_k, "one token's weights");
    if (format == Format::mxfp8) continue;  // whose scales cannot be that little off
    expect_caught(problem.w_down.scales, problem.w_down.scales.batch_stride, "an expert's down product");
    expect_caught(problem.w_gate_up.scales, ceil_div(problem.w_gate_up.scales.batch_stride, 2), "an expert's gate");
  }
}

TEST(PlantedFault, ADroppedBlockOfKIsCaughtInEveryFormat) {
  for (const Format format : all_formats()) expect_dropped_block_caught(Device::cpu(), format);
}

TEST(PlantedFault, ASwappedScaleIsCaught) { expect_swapped_scale_caught(Device::cpu()); }

TEST(PlantedFault, OneUnwrittenElementIsCaught) { expect_unwritten_element_caught(Device::cpu()); }

TEST(PlantedFault, AWriteOutsideTheResultIsCaught) { expect_stray_writes_caught(Device::cpu()); }

TEST(PlantedFault, AWrongExpertADroppedChoiceAndSwappedGateAndUpAreCaught) {
  for (const Format format : all_formats()) {
    if (has_layers(format)) expect_layer_faults_caught(Device::cpu(), format);
  }
}

TEST(PlantedFault, AllOnesMustBeExact) {
  Product rig(with(dense_case(Format::fp8_block, 2, 64, 8192), [](Case& c) { c.data = Data::ones; }));
  EXPECT_EQ(rig.verdict().fault, "");
  rig.run();
  rig.overwrite(5, encode_bf16(8192) - 1);
  EXPECT_THAT(rig.workload.verify().fault, HasSubstr("got 8160, expected 8192 within 0"));
}

TEST(PlantedFault, ANanMustStayInItsRowAndAppearThere) {
  Product rig(with(dense_case(Format::bf16, 3, 64, 64), [](Case& c) { c.nan_row = 1; }));
  EXPECT_EQ(rig.verdict().fault, "");
  rig.run();
  rig.overwrite(64, 0);
  rig.overwrite(128, 0x7FC0);
  EXPECT_THAT(rig.workload.verify().fault, HasSubstr("2 of 192"));
}

Contender contender_that(std::function<void()> work) {
  return {Backend::cpu, "planted", false, false, 0, {}, [work = std::move(work)](int, const Context&) { work(); }};
}

TEST(PlantedFault, BitsThatChangeBetweenRunsAreCaught) {
  Product rig(with(dense_case(Format::bf16, 2, 64, 256), [](Case& c) { c.out_type = DType::f32; }));
  uint32_t runs = 0;
  const Contender wobbly = contender_that([&] {
    rig.run();
    rig.edit<uint32_t>(rig.workload.problem().out.values.data, 1, [&](auto& bits) { bits[0] ^= runs++ % 2; });
  });
  EXPECT_EQ(Checker(Device::cpu(), {}).examine(rig.workload, wobbly).fault, "two runs gave different bits");
}

TEST(PlantedFault, BitsThatChangeInOneReplayOfManyAreCaught) {
  Product rig(with(dense_case(Format::bf16, 2, 64, 256), [](Case& c) { c.out_type = DType::f32; }));
  int runs = 0;
  const Contender rarely_wobbly = contender_that([&] {
    rig.run();
    rig.edit<uint32_t>(rig.workload.problem().out.values.data, 1, [&](auto& bits) { bits[0] ^= ++runs == 2 + 37; });
  });
  Checker checker(Device::cpu(), {}, 50);
  EXPECT_THAT(checker.examine(rig.workload, rarely_wobbly).fault, HasSubstr("in replay 37 of 50"));
  EXPECT_EQ(checker.examine(rig.workload, rarely_wobbly).fault, "");
}

TEST(PlantedFault, AWrongResultGetsNoTimeAndTheRestGoOn) {
  Product rig(dense_case(Format::bf16, 2, 64, 64));
  Method method;
  method.rest_ms = method.window_ms = 0;
  std::vector<report::ResultRow> rows;
  const auto right = [&] { rig.run(); };
  const auto lazy = [] {};
  const auto refusing = [] { throw Error(ErrorCode::unsupported, "not today"); };
  Bench(Device::cpu(), {}, method)
      .run(rig.spec, rig.workload, {contender_that(right), contender_that(lazy), contender_that(refusing)}, 1,
           [&](const report::ResultRow& row) { rows.push_back(row); });
  ASSERT_EQ(rows.size(), 3);
  EXPECT_EQ(rows[0].status, report::Status::ok);
  EXPECT_GT(rows[0].time_us, 0);
  EXPECT_EQ(rows[1].status, report::Status::wrong);
  EXPECT_FALSE(rows[1].time_us);
  EXPECT_EQ(rows[2].status, report::Status::unsupported);
  EXPECT_EQ(rows[2].reason, "not today");
}

/// The share of the bound that a sum uses when an adder keeps 14 bits and is emptied into float32 every `interval`.
double share_used_by_fp8_sums(int64_t k, int64_t interval, bool fast_accumulation) {
  const Bound bound = sum_bound(Format::fp8_tensor, k, DType::bf16, fast_accumulation);
  Dice dice(1);
  const auto draw = [&] { return decode_e4m3(encode_e4m3(static_cast<float>(dice.between(-400, 400)))); };
  double worst = 0;
  for (int element = 0; element < 100; ++element) {
    double exact = 0;
    double squares = 0;
    double step = 0;
    float narrow = 0;
    float promoted = 0;
    for (int64_t i = 1; i <= k; ++i) {
      const double term = double{draw()} * draw();
      exact += term;
      squares += term * term;
      step += term;
      if (i % 32 == 0) narrow = bits_float(float_bits(narrow + static_cast<float>(std::exchange(step, 0))) & ~0x3FFU);
      if (i % interval == 0) promoted += std::exchange(narrow, 0);
    }
    worst = std::max(worst, std::abs(promoted - exact) / bound.tolerance(exact, std::sqrt(squares)));
  }
  return worst;
}

TEST(Bound, AdmitsPromotedFp8SumsAndUnpromotedOnesOnlyOnRequest) {
  EXPECT_LT(share_used_by_fp8_sums(32768, 128, false), 0.25);
  EXPECT_GT(share_used_by_fp8_sums(32768, 32768, false), 1);
  EXPECT_LT(share_used_by_fp8_sums(32768, 32768, true), 0.5);
}

TEST(Bound, IsTheDocumentedOne) {
  const auto terms = [](Format format, DType activations = DType::bf16) {
    const Bound bound = sum_bound(format, 4096, activations, false);
    return std::pair(bound.radial - 1056 * 0x1p-23, bound.relative - 1056 * 0x1p-23);
  };
  for (const Format exact : {Format::fp32, Format::bf16, Format::nvfp4, Format::mxfp4_a16}) {
    EXPECT_EQ(terms(exact), std::pair(0.0, 0.0));
  }
  EXPECT_EQ(terms(Format::fp8_row), std::pair(0x1p-8, 0x1p-8));
  EXPECT_EQ(terms(Format::tf32), std::pair(0x1p-7, 0x1p-9));
  EXPECT_EQ(terms(Format::int4), std::pair(0x1p-5, 0.0));
  EXPECT_EQ(terms(Format::fp8_a16, DType::f16), std::pair(0x1p-8, 0.0));
}

TEST(Bound, AdmitsALayerWhoseIntermediateCodesFlip) {
  for (const int64_t intermediate : {1, 4, 16, 128}) {
    Layer rig(varied(layer_case(Format::fp8_row, 4, 128, intermediate, random_routing(500, 1, 4, 2))));
    const double unperturbed = rig.verdict().relative_error;
    Dice dice(3);
    rig.edit<float>(rig.workload.problem().w_gate_up.scales.data, 8 * intermediate, [&](auto& scales) {
      for (float& scale : scales) scale *= 1 + static_cast<float>(dice.between(-100, 100)) * 2e-5F;
    });
    const Verdict verdict = rig.verdict();
    EXPECT_EQ(verdict.fault, "") << intermediate;
    EXPECT_GT(verdict.relative_error, unperturbed) << intermediate;
  }
}

TEST(Chain, EachProductReadsTheLastAndIsJudged) {
  for (const Format format : {Format::bf16, Format::fp8_block, Format::int4}) {
    Case spec = dense_case(format, 3, 512, 128);
    spec.task = Task::chain;
    spec.quantizes_x = true;
    spec.qkv_width = 384;
    spec.attention_width = 256;
    EXPECT_EQ(flops(spec), 2 * 3 * 128 * (384 + 256 + 512 + 256));
    Memory memory(Device::cpu());
    const std::unique_ptr<Workload> workload = make_workload(spec, memory);
    workload->prepare();
    const Contender whole = workload->lineup(Backend::cpu, Breadth::default_only).contenders.at(0);
    EXPECT_TRUE(whole.chosen);
    const Verdict verdict = Checker(Device::cpu(), {}).examine(*workload, whole);
    EXPECT_EQ(verdict.fault, "");
    EXPECT_GT(verdict.relative_error, 0);
    EXPECT_THAT(workload->verify().fault, testing::HasSubstr("in 3x384x128, 1152 of 1152 elements are wrong"));
  }
}

TEST(GpuPlantedFault, EachIsCaught) {
  MATMILL_SKIP_WITHOUT_GPU();
  expect_dropped_block_caught(Device::cuda(), Format::bf16);
  expect_dropped_block_caught(Device::cuda(), Format::fp8_block);
  expect_swapped_scale_caught(Device::cuda());
  expect_unwritten_element_caught(Device::cuda());
  expect_stray_writes_caught(Device::cuda());
  expect_layer_faults_caught(Device::cuda(), Format::fp8_block);
}

}  // namespace
}  // namespace matmill::measure
