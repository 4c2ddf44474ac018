#include "measure/cases/quantizers.hpp"

#include <algorithm>
#include <array>

#include "core/text.hpp"

namespace matmill::measure {

std::span<const Quantizer> quantizers() {
  static constexpr auto kQuantizers = std::to_array<Quantizer>({
      {"fp8-tensor", Format::fp8_tensor, Encoding::fp8_tensor},
      {"fp8-row", Format::fp8_row, Encoding::fp8_row},
      {"fp8-group", Format::fp8_block, Encoding::fp8_group},
      {"fp8-block", Format::fp8_block, Encoding::fp8_block},
      {"nvfp4", Format::nvfp4, Encoding::nvfp4, ScaleRule::static_6},
      {"nvfp4-static4", Format::nvfp4, Encoding::nvfp4, ScaleRule::static_4},
      {"nvfp4-4over6", Format::nvfp4, Encoding::nvfp4, ScaleRule::mse},
      {"nvfp4-4over6-mae", Format::nvfp4, Encoding::nvfp4, ScaleRule::mae},
      {"nvfp4-4over6-max", Format::nvfp4, Encoding::nvfp4, ScaleRule::abs_max},
      {"nvfp4-search", Format::nvfp4, Encoding::nvfp4, ScaleRule::search},
      {"mxfp4", Format::mxfp4, Encoding::mxfp4, ScaleRule::static_6},
      {"mxfp4-static4", Format::mxfp4, Encoding::mxfp4, ScaleRule::static_4},
      {"mxfp4-ocp", Format::mxfp4, Encoding::mxfp4, ScaleRule::ocp_floor},
      {"mxfp4-search-weighted", Format::mxfp4, Encoding::mxfp4, ScaleRule::search, true},
      {"mxfp8", Format::mxfp8, Encoding::mxfp8, ScaleRule::static_6},
      {"mxfp8-ocp", Format::mxfp8, Encoding::mxfp8, ScaleRule::ocp_floor},
      {"int4", Format::int4, Encoding::int4},
      {"int4-search", Format::int4, Encoding::int4, ScaleRule::search},
      {"int4-search-weighted", Format::int4, Encoding::int4, ScaleRule::search, true},
  });
  return kQuantizers;
}

const Quantizer& quantizer_of(const Case& spec) {
  const auto found = std::ranges::find(quantizers(), spec.quantizer, &Quantizer::name);
  require(found != quantizers().end(), "unknown quantizer '{}'", spec.quantizer);
  return *found;
}

}  // namespace matmill::measure
