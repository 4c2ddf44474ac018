// The hard cases of `matmill check`. Each kind stands for a fault that some GEMM library has shipped.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "measure/cases/case.hpp"

namespace matmill::measure {

struct HazardKind {
  std::string_view name;
  /// `small` asks for shapes that a CPU takes in moments.
  std::vector<Case> (*cases)(bool small);
};

/// Its cases have offsets past 2^31 elements, and take up to 50 GB.
constexpr std::string_view kLargeOffsetsKind = "large-offsets";

/// gpt-oss's form, with a limit that sums of about 1 reach.
constexpr SwigluParameters kTightSwiglu = {kGptOssSwiglu.slope, 0.8F, kGptOssSwiglu.up_offset};

std::span<const HazardKind> dense_hazards();
std::span<const HazardKind> grouped_hazards();
std::span<const HazardKind> epilogue_hazards();
std::span<const HazardKind> variant_hazards();
std::span<const HazardKind> few_token_hazards();
std::span<const HazardKind> gradient_hazards();
std::span<const HazardKind> w4a8_hazards();
/// Those lists, and `kernel-families`.
std::vector<HazardKind> all_hazards();

/// Dense, batched and grouped problems, weight gradients and layers in any of `formats`, with random shapes, layouts,
/// types and epilogues.
std::vector<Case> random_cases(std::span<const Format> formats, int count, uint64_t seed);

template <class Change>
Case with(Case spec, Change change) {
  change(spec);
  return spec;
}

inline Case varied(Case spec) {
  spec.data = Data::varied;
  return spec;
}

}  // namespace matmill::measure
