// Which kernels a conversion runs, and on what grids.
//
// A plan calls launch(K{}, blocks, params) for each kernel K in turn. The same plan thus launches on a GPU, lists what
// it would load, and runs in the tests' emulator.
#pragma once

#include <cstdint>
#include <utility>

#include "core/parts.hpp"
#include "core/problem.hpp"
#include "core/text.hpp"
#include "kernels/quantize/all.cuh"
#include "quantize/cpu/recipe.hpp"

namespace matmill::quantizing {

/// Whether every row is contiguous and starts at a multiple of `elements`.
inline bool has_dense_rows(const View& view, const Tensor& shape, int elements) {
  return view.col_stride == 1 && shape.cols % elements == 0 &&
         is_aligned(view.data, elements * bits_of(view.type) / 8) &&
         (shape.rows == 1 || view.row_stride % elements == 0) &&
         (shape.batches == 1 || view.batch_stride % elements == 0);
}

/// Gives each tile a block, up to `most_blocks` per batch.
inline kernels::Walk walk_over(const Tensor& shape, int64_t units, int band_rows, int tile_threads,
                               int64_t most_blocks = INT64_MAX) {
  const int64_t tiles = ceil_div(ceil_div(shape.rows, band_rows) * units, tile_threads);
  const int64_t blocks = lesser(tiles, most_blocks);
  if (blocks > INT32_MAX / shape.batches) {
    fail(ErrorCode::unsupported, "a tensor of shape [{}, {}, {}] needs over 2^31 thread blocks; convert it in parts",
         shape.batches, shape.rows, shape.cols);
  }
  return {units, tiles, band_rows, static_cast<uint32_t>(blocks)};
}

template <class Launch, class Job>
void launch_job(Launch& launch, const Job& job) {
  using K = kernels::JobKernel<Job>;
  constexpr int64_t kMostBlocks = 1 << 20;
  launch(K{}, lesser(ceil_div(job.size().items(), K::kThreads), kMostBlocks), job);
}

/// The most blocks that a pass over one batch may use. Many batches fill the card between them.
inline int64_t amax_parts(const Tensor& target) {
  constexpr int64_t kEnoughBlocks = 4096;
  return lesser<int64_t>(kernels::kMaxAmaxParts, ceil_div(kEnoughBlocks, greater<int64_t>(target.batches, 1)));
}

template <class Launch>
class QuantizePlan {
 public:
  QuantizePlan(Launch& launch, const Tensor& source, const Tensor& target, const QuantizeOptions& options,
               void* workspace, const GroupIndex& owners = {})
      : launch_(launch),
        params_{
            quantizing::cpu::recipe_for(source, target, options), {}, quantizing::cpu::delayed_state(options.delayed)},
        workspace_(static_cast<float*>(workspace)),
        owners_(owners) {}

  void run() {
    const View& source = recipe().source;
    if (std::exchange(recipe().target.packed, false))
      return source.type == DType::bf16 ? run_interleaving<DType::bf16>() : run_interleaving<DType::f16>();
    const bool dense = has_dense_rows(source, target(), kChunk) && has_dense_rows(target().values, target(), kChunk);
    if (dense && source.type == DType::bf16) {
      run_with<DenseChunk<DType::bf16>>();
    } else if (dense && source.type == DType::f16) {
      run_with<DenseChunk<DType::f16>>();
    } else {
      run_with<AnyChunk>();
    }
  }

  void run_both_ways(const Tensor& transposed_target) {
    const View& source = recipe().source;
    Tensor whole_chunks = transposed_target;
    whole_chunks.cols = round_up(whole_chunks.cols, kChunk);
    if (!has_dense_rows(source, target(), kChunk) || !has_dense_rows(target().values, target(), kChunk) ||
        !has_dense_rows(whole_chunks.values, whole_chunks, kChunk)) {
      both_ways<AnyChunk>(transposed_target);
    } else if (source.type == DType::bf16) {
      both_ways<DenseChunk<DType::bf16>>(transposed_target);
    } else if (source.type == DType::f16) {
      both_ways<DenseChunk<DType::f16>>(transposed_target);
    } else {
      both_ways<kernels::DenseFloats>(transposed_target);
    }
  }

 private:
  Recipe& recipe() { return params_.recipe; }
  const Tensor& target() { return params_.recipe.target; }

  template <class K>
  void launch(const kernels::Walk& walk) {
    constexpr int64_t kFewRows = 64;  // they leave most SMs idle, and take less time than a product's set-up
    params_.walk = walk;
    params_.releases_early = target().batches * target().rows <= kFewRows;
    launch_(K{}, target().batches * walk.blocks, params_);
  }

  template <class Chunk>
  void run_with() {
    measure<Chunk>();
    switch (target().encoding) {
      case Encoding::fp8_tensor: return cast<Chunk>();
      case Encoding::fp8_row: return rows<Fp8Codec, Chunk>();
      case Encoding::fp8_group: return groups<Fp8Codec, Chunk>();
      case Encoding::fp8_block: return squares<Chunk>();
      case Encoding::int4:
        if (recipe().rule == Rule::search) return launch_job(launch_, kernels::SearchInt4{recipe()});
        return target().group_size == 0 ? rows<Int4Codec, Chunk>() : groups<Int4Codec, Chunk>();
      case Encoding::nvfp4:
      case Encoding::mxfp4: return fp4(Chunk{});
      case Encoding::mxfp8: return groups<Mxfp8Codec, Chunk>();
      case Encoding::plain: return;
    }
  }

  template <DType kType>
  void run_interleaving() {
    using Chunk = InterleavedChunk<kType>;
    has_batch_scale(target().encoding) ? cast<Chunk>() : rows<Fp8Codec, Chunk>();
  }

  template <class K>
  kernels::Walk sweep() {
    return walk_over(target(), ceil_div(target().cols, K::kUnitCols), K::kBandRows, K::kThreads, amax_parts(target()));
  }

  template <class Chunk>
  void measure() {
    if (!has_batch_scale(target().encoding) || recipe().amax.data != nullptr) return;
    if (recipe().hadamard) return measure_all<kernels::MeasureAmax<RotatedChunk>>();
    if (owners_.kind == IndexKind::none) return measure_all<kernels::MeasureAmax<Chunk>>();
    using K = kernels::MeasureOwnedAmax<Chunk>;
    const auto walk = walk_over(target(), ceil_div(target().cols, K::kUnitCols), 1, K::kWarps, amax_parts(target()));
    recipe().amax = {workspace_, static_cast<int32_t>(walk.blocks)};
    launch_(K{}, target().batches * walk.blocks, {recipe(), walk, owners_});
  }

  template <class K>
  void measure_all() {
    const kernels::Walk walk = sweep<K>();
    recipe().amax = {workspace_, static_cast<int32_t>(walk.blocks)};
    launch<K>(walk);
  }

  void update_delayed_scale(const View& transposed_scales = {}) {
    if (params_.delayed.scale == nullptr) return;
    launch_(kernels::UpdateDelayedScale{}, target().batches,
            {params_.delayed, recipe().amax, target().values.type, {target().scales, transposed_scales}});
  }

  template <class Chunk>
  void cast() {
    using K = kernels::CastToFp8<Chunk>;
    launch<K>(sweep<K>());
    update_delayed_scale();
  }

  template <class Chunk>
  void both_ways(const Tensor& transposed_target) {
    const auto cast = [&]<class K>(K kernel) {
      params_.walk = walk_over(target(), ceil_div(target().cols, K::kSide), K::kSide, 1);
      launch_(kernel, target().batches * params_.walk.blocks,
              {params_, quantizing::cpu::transposed_recipe(recipe(), transposed_target)});
    };
    if (target().encoding == Encoding::fp8_group) return cast(kernels::CastBothWays<Encoding::fp8_group, Chunk>{});
    if (target().encoding == Encoding::fp8_block) return cast(kernels::CastBothWays<Encoding::fp8_block, Chunk>{});
    measure<Chunk>();
    cast(kernels::CastBothWays<Encoding::fp8_tensor, Chunk>{});
    update_delayed_scale(transposed_target.scales);
  }

  template <class Codec, class Chunk>
  void rows() {
    using K = kernels::QuantizeRows<Codec, Chunk>;
    int threads = kernels::kWarpSize;
    // With few rows the time is that of one thread's work, so each then takes a single chunk.
    constexpr int64_t kFewThreads = 32768;
    const auto held = [&] { return target().batches * target().rows * threads < kFewThreads ? 1 : K::kHeld; };
    while (threads < K::kThreads && int64_t{threads} * held() * kChunk < target().cols) threads *= 2;
    launch<K>(walk_over(target(), threads, 1, K::kThreads));
  }

  template <class Codec, class Chunk>
  void groups() {
    using K = kernels::QuantizeGroups<Codec, Chunk>;
    const int64_t units = round_up(target().cols, Codec::group_size(target())) / kChunk;
    launch<K>(walk_over(target(), units, K::kBandRows, K::kThreads));
  }

  template <class Chunk>
  void squares() {
    using K = kernels::QuantizeSquares<Chunk>;
    launch<K>(walk_over(target(), scale_cols(target()), K::kSide, 1));
  }

  void fp4(AnyChunk /*general*/) {
    if (has_tensor_scale(target().encoding)) launch_job(launch_, kernels::StoreTensorScales{recipe()});
    launch_job(launch_, kernels::QuantizeFp4Blocks{recipe()});
  }

  template <DType kType>
  void fp4(DenseChunk<kType> /*dense*/) {
    using kernels::FastNvfp4;
    if (recipe().stochastic || recipe().hadamard || recipe().square_blocks || recipe().importance.data != nullptr ||
        target().cols % scale_block(target()).cols != 0 || !has_dense_rows(target().values, target(), kRun)) {
      return fp4(AnyChunk{});
    }
    if (is_microscaled(target().encoding)) {
      return recipe().rule == Rule::search ? fp4(AnyChunk{}) : dense_fp4<kernels::FastMxfp4, kType>();
    }
    switch (recipe().rule) {
      case Rule::static_6: return dense_fp4<FastNvfp4<Rule::static_6>, kType>();
      case Rule::static_4: return dense_fp4<FastNvfp4<Rule::static_4>, kType>();
      case Rule::mae: return dense_fp4<FastNvfp4<Rule::mae>, kType>();
      case Rule::abs_max: return dense_fp4<FastNvfp4<Rule::abs_max>, kType>();
      case Rule::mse: return dense_fp4<FastNvfp4<Rule::mse>, kType>();
      case Rule::search: return dense_fp4<FastNvfp4<Rule::search>, kType>();
      case Rule::automatic:
      case Rule::ocp_floor:
      case Rule::ue8m0:
      case Rule::deepgemm_2025: return fp4(AnyChunk{});
    }
  }

  /// Longer bands spread a thread's set-up over more values, as long as several waves of blocks remain.
  template <class Scheme, DType kType>
  void dense_fp4() {
    using K = kernels::QuantizeFp4<Scheme, kType>;
    constexpr int64_t kEnoughThreads = 1 << 18;
    constexpr int kLongestBand = 8;
    const int64_t units = target().cols / kRun;
    const int64_t spare = target().batches * target().rows * units / kEnoughThreads;
    const auto band =
        static_cast<int>(greater<int64_t>(lesser(lesser<int64_t>(spare, kLongestBand), target().rows), 1));
    launch<K>(walk_over(target(), units, band, K::kThreads));
  }

  Launch& launch_;
  kernels::QuantizeParams params_;
  float* workspace_;
  GroupIndex owners_;
};

template <class Reader, class Launch>
void launch_dense_decoding(Launch& launch, const kernels::Decoding& job) {
  using kernels::DecodeBand;
  using Bf16 = kernels::Dequantize<Reader, DType::bf16>;
  Tensor padded = job.source;
  padded.rows = round_up(padded.rows, DecodeBand::kSpan);
  const kernels::DequantizeParams params = {job,
                                            walk_over(padded, padded.cols / kChunk, DecodeBand::kRows, Bf16::kThreads)};
  const int64_t blocks = padded.batches * params.walk.blocks;
  if (job.target.type == DType::bf16) {
    launch(Bf16{}, blocks, params);
  } else {
    launch(kernels::Dequantize<Reader, DType::f16>{}, blocks, params);
  }
}

template <Encoding kEncoding, class Launch>
void launch_four_bit_decoding(Launch& launch, const kernels::Decoding& job) {
  if (job.source.packed) return launch_dense_decoding<kernels::FourBitReader<kEncoding, true>>(launch, job);
  launch_dense_decoding<kernels::FourBitReader<kEncoding, false>>(launch, job);
}

template <class Launch>
void plan_dequantize(Launch& launch, const Tensor& source, const Tensor& target, bool outer_scales) {
  const kernels::Decoding job = {source, target.values, outer_scales};
  const bool dense = is_half(target.values.type) && !(outer_scales && source.tensor_scale_per_row) &&
                     has_dense_rows(target.values, target, kChunk) &&
                     (source.packed || has_dense_rows(source.values, source, kChunk));
  if (!dense) return launch_job(launch, job);
  switch (source.encoding) {
    case Encoding::int4: return launch_four_bit_decoding<Encoding::int4>(launch, job);
    case Encoding::nvfp4: return launch_four_bit_decoding<Encoding::nvfp4>(launch, job);
    case Encoding::mxfp4: return launch_four_bit_decoding<Encoding::mxfp4>(launch, job);
    case Encoding::fp8_tensor:
    case Encoding::fp8_row:
    case Encoding::fp8_group:
    case Encoding::fp8_block: return launch_dense_decoding<kernels::Fp8Reader>(launch, job);
    case Encoding::mxfp8:
      return source.packed ? launch_dense_decoding<kernels::Mxfp8Reader<true>>(launch, job)
                           : launch_dense_decoding<kernels::Mxfp8Reader<false>>(launch, job);
    case Encoding::plain: return launch_job(launch, job);
  }
}

template <class Launch>
void plan_clear_unowned_rows(Launch& launch, const Tensor& out, const GroupIndex& owners) {
  using K = kernels::ClearUnownedRows;
  launch(K{}, ceil_div(out.batches * out.rows, K::kWarps), {out, owners});
}

/// Calls run(job) for each job.
template <class RunJob>
void plan_relayout(RunJob run, const Tensor& source, const Tensor& target) {
  const auto copy = [&](const View& from, const View& to, int64_t rows, int64_t cols) {
    const bool in_place = from.data == to.data && from.batch_stride == to.batch_stride &&
                          from.row_stride == to.row_stride && from.col_stride == to.col_stride;
    if (!in_place) run(kernels::CopyView{from, to, {source.batches, rows, cols}});
  };
  // First, since Pack may make it NaN.
  if (has_tensor_scale(source.encoding)) copy(source.tensor_scale, target.tensor_scale, outer_scale_rows(source), 1);
  if (!traits(source.encoding).packs) {
    copy(source.values, target.values, source.rows, source.cols);
    if (source.encoding != Encoding::plain) copy(source.scales, target.scales, scale_rows(source), scale_cols(source));
  } else if (is_fp8(source.encoding)) {
    run(kernels::MoveFp8{source, target});
  } else if (target.packed) {
    run(kernels::Pack{source, target});
  } else {
    run(kernels::Unpack{source, target});
  }
}

}  // namespace matmill::quantizing
