// The reference and the other measuring kernels: by hand, in the emulator, through NVRTC and on a GPU.
#include <gmock/gmock.h>

#include <cmath>

#include "kernels/measure/read.cuh"
#include "measure/cases/hazards.hpp"
#include "measure/verify/product_workload.hpp"
#include "runtime/parallel.hpp"
#include "support/gpu.hpp"
#include "support/simt_emulator.hpp"

namespace matmill::measure {
namespace {

using kernels::ReferenceOperands;
using kernels::ReferenceProduct;
using kernels::Tally;

std::vector<Case> reference_cases() {
  std::vector<Case> cases;
  for (const Format format : all_formats()) cases.push_back(varied(dense_case(format, 67, 70, 141)));
  cases.push_back(with(dense_case(Format::int4, 3, 9, 70), [](Case& c) {
    c.asymmetric = true;
    c.group_size = 32;
  }));
  cases.push_back(with(dense_case(Format::fp8_tensor, 5, 9, 33), [](Case& c) {
    c.batches = 2;
    c.x.transposed = c.broadcast_w = true;
    c.x_fp8_type = DType::e5m2;
    c.bias_type = DType::f16;
  }));
  cases.push_back(grouped_case(Format::fp8_block, Grouping::ends, std::vector{2, 0, 65}, 130, 140));
  cases.push_back(dense_case(Format::bf16, 2, 3, 0));
  return cases;
}

struct HostResult {
  explicit HostResult(int64_t count) : values(count), radii(count) {}
  kernels::Expected view() { return {values.data(), radii.data()}; }

  std::vector<double> values;
  std::vector<float> radii;
};

void expect_same(const Case& spec, const HostResult& got, const kernels::Expected& expected) {
  for (std::size_t i = 0; i < got.values.size(); ++i) {
    ASSERT_NEAR(got.values[i], expected.values[i], 1e-13 * expected.radii[i]) << summary(spec) << ", element " << i;
    ASSERT_NEAR(got.radii[i], expected.radii[i], 1e-5 * expected.radii[i]) << summary(spec) << ", radius " << i;
  }
}

TEST(Reference, MatchesAProductWorkedByHand) {
  const std::vector<float> x = {9, 9, 1, 0x1p-30F, 3, -1};
  const std::vector<float> w = {1, 4};
  float bias = 12;
  const std::vector<int32_t> gather = {2, 1};
  HostResult result(2);
  ReferenceOperands operands{matrix(x.data(), DType::f32, 3, 2), matrix(w.data(), DType::f32, 1, 2), View{&bias},
                             gather.data(), result.view()};
  reference_product(Device::cpu(), operands, {{0, 0, 0, 0, 0, 2}});
  EXPECT_THAT(result.values, testing::ElementsAre(11, 13 + 0x1p-28));
  EXPECT_EQ(result.radii[0], 13);

  HostResult emulated(2);
  operands.out = emulated.view();
  const kernels::RowRun run{0, 0, 0, 0, 0, 2};
  emulate<ReferenceProduct>(1, {operands, &run});
  EXPECT_EQ(emulated.values, result.values);
}

TEST(Reference, KernelEqualsTheCpuInTheEmulator) {
  for (const Case& spec : reference_cases()) {
    Memory memory(Device::cpu());
    ProductWorkload workload(spec, memory);
    workload.prepare();
    HostResult result(element_count(workload.problem().out));
    ReferenceOperands operands = workload.reference_operands();
    const kernels::Expected on_cpu = std::exchange(operands.out, result.view());
    const std::vector<kernels::RowRun> tiles = tiles_of(workload.row_runs());
    emulate<ReferenceProduct>(std::ssize(tiles) * ceil_div(spec.n, ReferenceProduct::kTile), {operands, tiles.data()});
    expect_same(spec, result, on_cpu);
  }
}

TEST(Inputs, AreStandardNormalAndFollowTheSeed) {
  constexpr int64_t kCount = 200000;
  const auto draw = [](uint64_t seed) {
    Memory memory(Device::cpu());
    const Operand operand(memory, lay_out({.type = DType::f32}, {1, 1, kCount}));
    operand.fill({Data::normal, seed});
    const auto* values = static_cast<const float*>(operand.tensor().values.data);
    return std::vector<float>(values, values + kCount);
  };
  const std::vector<float> values = draw(1);
  const auto moment = [&](int power) {
    double sum = 0;
    for (const float value : values) sum += std::pow(value, power);
    return sum / kCount;
  };
  EXPECT_NEAR(moment(1), 0, 0.01);
  EXPECT_NEAR(moment(2), 1, 0.015);
  EXPECT_NEAR(moment(4), 3, 0.1);
  EXPECT_TRUE(values == draw(1));
  EXPECT_FALSE(values == draw(2));
}

TEST(Inputs, CopiesAreBitIdenticalAndApart) {
  Memory memory(Device::cpu());
  const Operand operand(memory, lay_out({.encoding = Encoding::nvfp4}, {2, 5, 48}), {}, 7);
  operand.fill({});
  operand.replicate();
  for (int copy = 1; copy < 7; ++copy) {
    EXPECT_GT(operand.tensor(copy).values.data, operand.tensor(copy - 1).values.data);
    for (int64_t i = 0; i < 480; ++i) {
      const auto [batch, row, col] = kernels::position_of(i, 5, 48);
      ASSERT_EQ(decode_element<float>(operand.tensor(copy), batch, row, col),
                decode_element<float>(operand.tensor(), batch, row, col));
    }
  }
}

TEST(MeasuringKernels, GenerateAndTallyInTheEmulator) {
  constexpr int64_t kCount = 1500;
  std::vector<float> out(kCount);
  const Tensor tensor = matrix(out.data(), DType::f32, 3, kCount / 3);
  emulate<kernels::ForEach<kernels::Generate>>(2, {{tensor, 0, 2, 0, false, 900}, kCount});
  EXPECT_EQ(std::ranges::count(out, 2), kCount - 1);
  out[1400] = 5;

  HostResult expected(kCount);
  std::ranges::fill(expected.values, 2);
  std::vector<Tally> tallies(2);
  emulate<kernels::TallyEach<kernels::Compare>>(2,
                                                {{tensor, expected.view(), nullptr, {}, {}}, kCount, tallies.data()});
  tallies[0].merge(tallies[1]);
  EXPECT_EQ(tallies[0].bad, 2);
  EXPECT_EQ(tallies[0].first_bad, 900);
  EXPECT_EQ(tallies[0].got, 1);
  EXPECT_EQ(tallies[0].squared_error, 1 + 9);
  EXPECT_EQ(tallies[0].squared_norm, 4 * kCount);
  EXPECT_TRUE(std::ranges::all_of(out, is_nan));
}

TEST(MeasuringKernels, TheRooflineReadsEveryPartOfItsBuffer) {
  constexpr int64_t kBytes = 2 * kernels::ReadMemory::kBlockBytes;
  const Buffer buffer(Device::cpu(), kBytes);
  auto* bytes = static_cast<uint8_t*>(buffer.data());
  const auto sees = [&] {
    uint32_t sink = 0;
    emulate<kernels::ReadMemory>(2, {bytes, &sink});
    return sink == 1;
  };
  std::fill_n(bytes, kBytes, 0);
  EXPECT_FALSE(sees());
  for (int64_t at = kBytes - 1; at >= 0; at -= 4099) {
    bytes[at] = 1;
    EXPECT_TRUE(sees()) << at;
    bytes[at] = 0;
  }
}

TEST(MeasuringKernels, CompileWithoutSpills) {
  const std::vector<KernelSpec> specs = measuring_kernels();
  run_jobs(specs.size(), [&](std::size_t i) {
    EXPECT_THAT(compile_kernel(specs[i], 90).log, testing::HasSubstr(" 0 bytes spill stores")) << specs[i].type;
  });
  EXPECT_THAT(compile_kernel(reference_kernel(), 80).log, testing::HasSubstr(" 0 bytes spill stores"));
}

View downloaded(Memory& host, View view, Extents extents) {
  const std::size_t bytes = view.data == nullptr ? 0 : span_bytes(view, extents);
  void* copy = host.take(bytes);
  copy_and_wait(Device::cuda(), copy, view.data, bytes);
  view.data = copy;
  return view;
}

TEST(GpuReference, EqualsTheCpu) {
  MATMILL_SKIP_WITHOUT_GPU();
  const DeviceScope scope(Device::cuda());
  for (const Case& spec : reference_cases()) {
    Memory memory(Device::cuda());
    ProductWorkload workload(spec, memory);
    workload.prepare();
    ReferenceOperands operands = workload.reference_operands();
    const int64_t count = element_count(workload.problem().out);
    HostResult on_gpu(count);
    copy_and_wait(Device::cuda(), on_gpu.values.data(), operands.out.values, count * sizeof(double));
    copy_and_wait(Device::cuda(), on_gpu.radii.data(), operands.out.radii, count * sizeof(float));

    Memory host(Device::cpu());
    for (Tensor* tensor : {&operands.x, &operands.w}) {
      for_each_part(*tensor,
                    [&](View& view, Extents extents, std::string_view) { view = downloaded(host, view, extents); });
    }
    operands.bias = downloaded(host, operands.bias, {spec.batches, 1, spec.n});
    operands.out = take_expected(host, count);
    reference_product(Device::cpu(), operands, workload.row_runs());
    expect_same(spec, on_gpu, operands.out);
  }
}

}  // namespace
}  // namespace matmill::measure
