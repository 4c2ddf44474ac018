// The padding of a grouped product enters no amax, and can be zeroed: on the CPU, emulated and on a GPU.
#include "quantize/any_device.hpp"
#include "quantize/mirrors.hpp"
#include "quantize/plans.hpp"

namespace matmill {
namespace {

constexpr int kRows = 140;

struct Grouped {
  IndexKind kind;
  int32_t experts;
  std::vector<int32_t> index;
  std::function<bool(int64_t, int64_t)> owns;  ///< a batch's row

  [[nodiscard]] int64_t batches() const { return kind == IndexKind::masked ? experts : 1; }
};

std::vector<Grouped> groupings() {
  std::vector<int32_t> aligned(kRows, -1);
  std::fill_n(aligned.begin(), 5, 1);
  std::fill_n(aligned.begin() + 128, 3, 0);
  std::vector<int32_t> many(41, 0);
  many.back() = 9;
  return {{IndexKind::offsets,
           3,
           {50, 80, 2, 30},
           [](int64_t, int64_t row) { return (row >= 2 && row < 30) || (row >= 50 && row < 80); }},
          {IndexKind::offsets, 40, many, [](int64_t, int64_t row) { return row < 9; }},
          {IndexKind::starts, 2, {7, 60}, [](int64_t, int64_t row) { return row >= 7; }},
          {IndexKind::ends, 2, {7, 60}, [](int64_t, int64_t row) { return row < 60; }},
          {IndexKind::aligned, 2, aligned, [](int64_t, int64_t row) { return row < 5 || (row >= 128 && row < 131); }},
          {IndexKind::masked, 2, {0, 33}, [](int64_t batch, int64_t row) { return batch == 1 && row < 33; }}};
}

using OwnedRows = OnEachProcessor;

TEST_P(OwnedRows, AloneGiveTheAmax) {
  for (Grouped& grouped : groupings()) {
    for (const int cols : {1040, 37}) {
      const HostTensor source = normal_values(plain(DType::bf16, grouped.batches(), kRows, cols));
      float amax = 0;
      source.for_each([&](int64_t batch, int64_t row, int64_t col) {
        if (!grouped.owns(batch, row)) return source.set(batch, row, col, row % 2 == 0 ? 1e9F : std::nanf(""));
        amax = std::max(amax, std::abs(source.at(batch, row, col)));
      });
      const HostTensor target(describe_quantized({.encoding = Encoding::fp8_tensor}, source));
      std::vector<float> workspace(512, 1e9F);
      const DeviceScope scope(device());
      Mirrors mirrors(device());
      const GroupIndex owners = {grouped.kind, mirrors.of(std::span(grouped.index)), grouped.experts, kRows};
      if (is_emulated()) {
        Emulation launch;
        quantizing::QuantizePlan(launch, source, target, {}, workspace.data(), owners).run();
      } else {
        const Context context = {nullptr, mirrors.of(std::span(workspace)), workspace.size() * sizeof(float)};
        quantizing::quantize(device(), mirrors.of(source), mirrors.of(target), {}, context, owners);
      }
      mirrors.finish();
      EXPECT_EQ(outer_scale(target, grouped.batches() - 1, 0), 1 / (448 / amax)) << static_cast<int>(grouped.kind);
    }
  }
}

TEST_P(OwnedRows, AloneSurviveClearing) {
  for (Grouped& grouped : groupings()) {
    const int64_t batches = grouped.batches();
    for (const Tensor& shape :
         {plain(DType::bf16, batches, kRows, 300), column_major(plain(DType::f32, batches, kRows, 5)),
          describe({.encoding = Encoding::fp8_group}, batches, kRows, 144)}) {
      const HostTensor out(shape);
      const HostTensor expected(shape);
      expected.for_each([&](int64_t batch, int64_t row, int64_t col) {
        if (grouped.owns(batch, row)) return;
        expected.set(batch, row, col, 0);
        if (shape.encoding != Encoding::plain) store_float(expected->scales, batch, row, col / 128, 0);
      });
      const DeviceScope scope(device());
      Mirrors mirrors(device());
      const GroupIndex owners = {grouped.kind, mirrors.of(std::span(grouped.index)), grouped.experts, kRows};
      if (is_emulated()) {
        Emulation launch;
        quantizing::plan_clear_unowned_rows(launch, out, owners);
      } else {
        quantizing::clear_unowned_rows(device(), mirrors.of(out), owners, nullptr);
      }
      mirrors.finish();
      EXPECT_TRUE(same_bytes(out.bytes(), expected.bytes())) << static_cast<int>(grouped.kind);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Cpu, OwnedRows, testing::Values(Processor::cpu));
INSTANTIATE_TEST_SUITE_P(Emulated, OwnedRows, testing::Values(Processor::emulator));
INSTANTIATE_TEST_SUITE_P(GpuConversions, OwnedRows, testing::Values(Processor::gpu));

}  // namespace
}  // namespace matmill
