// The C++ examples of the manual, word for word, on the CPU.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstring>
#include <deque>
#include <filesystem>
#include <matmill/checkpoint.hpp>
#include <matmill/matmill.hpp>
#include <matmill/quantize.hpp>
#include <sstream>
#include <utility>

#include "checkpoint/write/safetensors_writer.hpp"
#include "core/file.hpp"
#include "support/scratch_folder.hpp"
#include "support/shared_data.hpp"

namespace {

using testing::Each;

class Manual : public testing::Test {
 protected:
  static constexpr std::int64_t m = 2;
  static constexpr std::int64_t n = 256;
  static constexpr std::int64_t k = 128;

  void* allocate(std::size_t bytes) { return allocations.emplace_back(bytes).data(); }
  void* upload(const void* data, std::size_t bytes) { return std::memcpy(allocate(bytes), data, bytes); }

  std::vector<float> decoded(const matmill::Tensor& tensor) const {
    std::vector<float> values(tensor.rows * tensor.cols);
    dequantize(device, tensor, matmill::matrix(values.data(), matmill::DType::f32, tensor.rows, tensor.cols));
    return values;
  }

  std::vector<float> product_of(matmill::Problem problem) {
    problem.device = device;
    problem.x = matmill::matrix(threes.data(), matmill::DType::bf16, m, k);
    problem.out = matmill::matrix(allocate(4 * m * n), matmill::DType::f32, m, n);
    matmul(problem, matmill::Workspace(device).context(workspace_bytes(problem)));
    return decoded(problem.out);
  }

  const matmill::Device device = matmill::Device::cpu();
  const std::vector<std::uint16_t> threes = std::vector<std::uint16_t>(n * k, 0x4040);
  std::deque<std::vector<std::byte>> allocations;
};

TEST_F(Manual, AProductItsExplanationAndAnEpilogue) {
  const void* x = threes.data();
  const void* w = threes.data();
  void* out = allocate(2 * m * n);
  void* memory = allocate(2 * m * n);
  void* stream = nullptr;

  matmill::Problem problem;
  problem.device = device;  // matmill::Device::cuda(0), or cpu()
  problem.x = matmill::matrix(x, matmill::DType::bf16, m, k);
  problem.w = matmill::matrix(w, matmill::DType::bf16, n, k);
  problem.out = matmill::matrix(out, matmill::DType::bf16, m, n);

  matmill::Workspace workspace(device);  // one for each stream
  matmill::matmul(problem, workspace.context(matmill::workspace_bytes(problem), stream));
  EXPECT_THAT(decoded(problem.out), Each(9 * k));

  const matmill::Explanation why = matmill::explain(problem);
  EXPECT_EQ(why.backend, matmill::Backend::cpu);

  problem.epilogue.activation = matmill::Activation::swiglu;
  problem.out = matmill::place(matmill::describe({.encoding = matmill::Encoding::fp8_group}, 1, m, n / 2), memory);
  matmul(problem, workspace.context(workspace_bytes(problem)));
  EXPECT_THAT(decoded(problem.out), Each(testing::FloatEq(81 * k * k)));

  const matmill::Tensor plain_w =
      std::exchange(problem.w, describe_quantized({matmill::Encoding::fp8_block}, problem.w));
  problem.w = place(problem.w, allocate(storage_bytes(problem.w)));
  quantize(device, plain_w, problem.w);
  problem.quantize_x.encoding = matmill::Encoding::fp8_group;  // for an fp8_block w
  matmul(problem, workspace.context(workspace_bytes(problem)));
  EXPECT_THAT(decoded(problem.out), Each(testing::FloatNear(81 * k * k, 1)));
}

TEST_F(Manual, QuantizingAndPacking) {
  const void* weights = threes.data();

  using namespace matmill;
  const Tensor source = matrix(weights, DType::bf16, n, k);

  Tensor canonical = describe_quantized({.encoding = Encoding::nvfp4}, source);
  canonical = place(canonical, allocate(storage_bytes(canonical)));  // allocate: your own device allocator
  Workspace workspace(device);
  quantize(device, source, canonical, {}, workspace.context(quantize_workspace_bytes(device, source, canonical)));

  Tensor weight = describe_packed(canonical);
  weight = place(weight, allocate(storage_bytes(weight)));
  pack(device, canonical, weight);

  Problem problem;
  problem.w = weight;
  EXPECT_THAT(product_of(problem), Each(testing::FloatEq(9 * k)));
}

TEST_F(Manual, LoadingAWeight) {
  const matmill::ScratchFolder folder;
  const std::string path = folder / "model.safetensors";
  const matmill::checkpoint::PlannedArray array = {"model.layers.0.mlp.down_proj.weight", "BF16", {n, k}};
  matmill::checkpoint::SafetensorsWriter writer(path, {array});
  writer.write(array, threes.data());
  writer.finish();
  matmill::Problem problem;

  const matmill::Checkpoint checkpoint(path);
  const matmill::LoadedWeight w = checkpoint.load("model.layers.0.mlp.down_proj.weight");
  void* on_device = upload(w.storage.get(), matmill::storage_bytes(w.tensor));  // your own copy, such as cudaMemcpy
  problem.w = matmill::place(w.tensor, on_device);
  EXPECT_THAT(product_of(problem), Each(9 * k));
}

TEST_F(Manual, EveryLineOfItsExamplesIsInThisFile) {
  const std::string here = matmill::read_whole_file(matmill::source_path("tests/api/manual_test.cpp")).value_or("");
  int lines = 0;
  for (const auto& page : std::filesystem::recursive_directory_iterator(matmill::source_path("docs"))) {
    if (page.path().extension() != ".md") continue;
    std::istringstream text(matmill::read_whole_file(page.path()).value_or(""));
    bool in_example = false;
    for (std::string line; std::getline(text, line);) {
      if (line.starts_with("```")) {
        in_example = line == "```cpp";
      } else if (in_example && !line.starts_with("//")) {
        ++lines;
        EXPECT_NE(here.find(line + "\n"), std::string::npos) << page.path() << ": " << line;
      }
    }
  }
  EXPECT_GT(lines, 20);
}

}  // namespace
