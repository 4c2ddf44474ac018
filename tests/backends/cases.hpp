// Cases that the back ends' tests share.
#pragma once

#include <vector>

#include "measure/cases/routing.hpp"
#include "measure/verify/layer_workload.hpp"
#include "measure/verify/product_workload.hpp"

namespace matmill::test {

/// A case with its inputs filled, its reference computed and its output poisoned.
template <class W>
struct Prepared {
  measure::Case spec;
  measure::Memory memory;
  W workload;

  Prepared(const measure::Case& given, Device device) : spec(given), memory(device), workload(spec, memory) {
    const DeviceScope scope(device);
    workload.prepare();
    synchronize(device);
  }

  /// Waits for the device, judges the output and poisons it again.
  measure::Verdict verify() {
    const DeviceScope scope(memory.device());
    synchronize(memory.device());
    measure::Verdict verdict = workload.verify();
    synchronize(memory.device());
    return verdict;
  }
};

using Product = Prepared<measure::ProductWorkload>;
using Layer = Prepared<measure::LayerWorkload>;

template <class Change>
measure::Case with(measure::Case spec, const Change& change) {
  change(spec);
  return spec;
}

/// One format at one shape, in the layouts, types and batchings that make back ends take different paths.
inline std::vector<measure::Case> variants(Format format, std::int64_t m, std::int64_t n, std::int64_t k) {
  using measure::Case;
  const Case base = with(measure::dense_case(format, m, n, k), [](Case& c) { c.data = measure::Data::varied; });
  const bool nibbles = is_four_bit(measure::w_storage(base).encoding);
  std::vector<Case> cases = {
      base,
      with(base, [](Case& c) { c.bias_type = measure::out_type(c), c.batches = 2; }),
      with(base, [](Case& c) { c.bias_type = DType::f32, c.out_type = DType::f16, c.packed = false; }),
      with(base, [](Case& c) { c.batches = 3, c.broadcast_w = true, c.out_type = DType::f32; }),
      with(base, [](Case& c) { c.batches = 2, c.broadcast_x = true, c.activation_type = DType::f16; }),
      with(base, [](Case& c) { c.out.transposed = true, c.x.padding = 2, c.x.offset = 2, c.asymmetric = true; }),
  };
  if (!nibbles) cases.push_back(with(base, [](Case& c) { c.x.transposed = c.w.transposed = true; }));
  if (multiplies_in_fp8(format)) {
    cases.push_back(with(base, [](Case& c) { c.x.column_major_scales = true, c.w.scale_offset = 1; }));
    cases.push_back(with(base, [](Case& c) { c.x_fp8_type = c.w_fp8_type = DType::e5m2; }));
  }
  for (const Encoding encoding : {Encoding::fp8_tensor, Encoding::fp8_block}) {
    if (format == Format::fp8_a16) cases.push_back(with(base, [&](Case& c) { c.w_encoding = encoding; }));
  }
  return cases;
}

}  // namespace matmill::test
