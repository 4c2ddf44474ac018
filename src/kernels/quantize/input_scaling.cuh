// The scale of a row of x, for products that quantize it themselves. The host includes this too.
#pragma once

#include "kernels/quantize/block_codecs.cuh"

namespace matmill::kernels {

/// Whose amax scales a row.
enum class AmaxOf : int32_t { own_row, all_rows, given };

struct InputScaling {
  AmaxOf amax_of = AmaxOf::own_row;
  const float* given = nullptr;

  /// Where a block gathers the amax that `row` contributes to, among one for each row.
  [[nodiscard]] MATMILL_HD int place_of(int row) const { return amax_of == AmaxOf::own_row ? row : 0; }

  /// `gathered` holds magnitude_bits(). The result is that of the quantizer.
  [[nodiscard]] MATMILL_HD Fp8Scaling of_row(const uint32_t* gathered, int row) const {
    if (amax_of == AmaxOf::own_row) return default_fp8_scaling(gathered[row]);
    return Fp8Codec::current_scaling(DType::e4m3, amax_of == AmaxOf::given ? magnitude_bits(*given) : gathered[0]);
  }
};

}  // namespace matmill::kernels
