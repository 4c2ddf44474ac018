// Reading the tiled kernel's fp8-block scales. Those of four blocks are read at once, as they usually share a sector.
#pragma once

#include "kernels/hopper/tiled_params.cuh"
#include "kernels/hopper/weights.cuh"

namespace matmill::kernels {

/// Both slabs of a piece have the same, unless it is gated: every other four lanes then take up's. Rows past the end
/// read as the last, here and below.
template <Finish kFinish>
MATMILL_DEVICE ScaleRow weight_scales(const TiledParams& p, const Piece& piece) {
  const int slab = kFinish == Finish::gated ? lane_index() / 4 % 2 : 0;
  return slab_scales(p.weights, piece.batch, paired_row_block<kFinish>(p.weights, piece.pair, slab));
}

MATMILL_DEVICE ScaleRow token_scales(const TiledParams& p, const Piece& piece, int token) {
  return {p.token_scales, piece.batch, lesser(token, p.m - 1)};
}

/// Reads the first four scales of a row that has `blocks` left.
MATMILL_DEVICE Words<4> read_four_scales(const TiledParams& p, const ScaleRow& tokens, int blocks) {
  if (p.scales_in_fours) return *reinterpret_cast<const Words<4>*>(tokens.at(0));
  Words<4> scales;
  MATMILL_UNROLL
  for (int i = 0; i < 4; ++i) scales.word[i] = i < blocks ? float_bits(*tokens.at(i)) : 0;
  return scales;
}

}  // namespace matmill::kernels
