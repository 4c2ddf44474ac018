// Quantizes a weight to NVFP4, packs it and multiplies by it, on the CPU. On a GPU, the calls are the same with
// Device::cuda(), device pointers, and your stream as the second argument of Workspace::context().
#include <cstdint>
#include <iostream>
#include <matmill/matmill.hpp>
#include <matmill/quantize.hpp>
#include <vector>

using namespace matmill;

int main() {
  constexpr std::int64_t m = 4;
  constexpr std::int64_t n = 64;
  constexpr std::int64_t k = 256;
  constexpr std::uint16_t kOneInBf16 = 0x3F80;
  const std::vector<std::uint16_t> x(m * k, kOneInBf16);
  const std::vector<float> w(n * k, 3.0F);
  std::vector<float> out(m * n);

  try {
    const Device device = Device::cpu();
    Workspace workspace(device);

    const Tensor source = matrix(w.data(), DType::f32, n, k);
    const Tensor layout = describe_quantized({.encoding = Encoding::nvfp4}, source);
    std::vector<std::byte> quantized_memory(storage_bytes(layout));
    const Tensor quantized = place(layout, quantized_memory.data());
    quantize(device, source, quantized, {}, workspace.context(quantize_workspace_bytes(device, source, quantized)));

    std::vector<std::byte> packed_memory(storage_bytes(describe_packed(quantized)));
    const Tensor packed = place(describe_packed(quantized), packed_memory.data());
    pack(device, quantized, packed);

    Problem problem;
    problem.device = device;
    problem.x = matrix(x.data(), DType::bf16, m, k);
    problem.w = packed;
    problem.out = matrix(out.data(), DType::f32, m, n);
    matmul(problem, workspace.context(workspace_bytes(problem)));
    std::cout << name(format_of(problem)) << " on " << name(explain(problem).backend) << ": out[0, 0] = " << out[0]
              << '\n';
  } catch (const Error& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
