#include <algorithm>

#include "core/text.hpp"
#include "runtime/compiler.hpp"

namespace matmill {
namespace {

constexpr EmbeddedHeader kCstdint = {"cstdint", R"(#pragma once
namespace std {
using int8_t = signed char;
using int16_t = short;
using int32_t = int;
using int64_t = long;
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned int;
using uint64_t = unsigned long;
using uintptr_t = unsigned long;
using size_t = unsigned long;
}
using std::int8_t, std::int16_t, std::int32_t, std::int64_t, std::uintptr_t;
using std::uint8_t, std::uint16_t, std::uint32_t, std::uint64_t;
)"};

/// Null for a header that only the host side of a file includes.
const EmbeddedHeader* find_header(std::string_view name) {
  if (name == kCstdint.name) return &kCstdint;
  const auto headers = embedded_headers();
  const auto found = std::ranges::find(headers, name, &EmbeddedHeader::name);
  return found != headers.end() ? &*found : nullptr;
}

// NVRTC is given these headers and no others, so an include that the scan missed could not escape the cache key.
void add_includes(std::string_view source, std::vector<EmbeddedHeader>& headers) {
  constexpr std::string_view kDirective = "#include ";
  for (auto at = source.find(kDirective); at != std::string_view::npos; at = source.find(kDirective, at + 1)) {
    const std::string_view rest = source.substr(std::min(at + kDirective.size() + 1, source.size()));
    const std::string_view name = rest.substr(0, rest.find_first_of("\">"));
    const EmbeddedHeader* header = find_header(name);
    if (header == nullptr || std::ranges::count(headers, name, &EmbeddedHeader::name) != 0) continue;
    headers.push_back(*header);
    add_includes(header->text, headers);
  }
}

/// Code for a target such as sm_120a runs on no other card, not even 12.1. So beyond Hopper only kernels get one that
/// test for its features, as Blackwell's block-scaled instructions must.
bool needs_specific_target(const std::vector<EmbeddedHeader>& headers, int compute_capability) {
  const auto tests_feature = [](const EmbeddedHeader& header) {
    return std::string_view(header.text).find("__CUDA_ARCH_FEAT_SM1") != std::string_view::npos;
  };
  return compute_capability == kHopper || (compute_capability > kHopper && std::ranges::any_of(headers, tests_feature));
}

}  // namespace

std::string entry_name(const KernelSpec& spec) {
  const std::string qualified = spec.type.substr(0, spec.type.find('<'));
  return (spec.header.starts_with("kernels/measure/") ? "measuring_" : "matmill_") +
         qualified.substr(qualified.rfind(':') + 1);
}

std::string kernel_source(const KernelSpec& spec) {
  return text(R"(#include "{}"

namespace matmill::kernels {{

using Launched = {};

extern "C" __global__ void __launch_bounds__(Launched::kThreads, Launched::kMinBlocks)
    {}(const __grid_constant__ Launched::Params params) {{
  Launched::run(params);
}}

}}
)",
              spec.header, spec.type, entry_name(spec));
}

CompilerInput compiler_input(const KernelSpec& spec, int compute_capability, Code code) {
  CompilerInput input;
  input.title = spec.type;
  input.source = kernel_source(spec);
  add_includes(input.source, input.headers);
  input.stops_at_ptx = code == Code::ptx;
  input.options = {"--std=c++20", "--device-as-default-execution-space", "--ptxas-options=-v",
                   text("--gpu-architecture={}_{}{}", input.stops_at_ptx ? "compute" : "sm", compute_capability,
                        needs_specific_target(input.headers, compute_capability) ? "a" : "")};
  return input;
}

}  // namespace matmill
