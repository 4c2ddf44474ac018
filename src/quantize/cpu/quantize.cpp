#include <algorithm>
#include <vector>

#include "kernels/quantize/block_codecs.cuh"
#include "kernels/quantize/fp4_blocks.cuh"
#include "kernels/quantize/quantize_tensor.cuh"
#include "kernels/quantize/search_int4.cuh"
#include "quantize/cpu/cpu.hpp"
#include "quantize/cpu/for_each.hpp"
#include "quantize/cpu/recipe.hpp"

namespace matmill::quantizing::cpu {
namespace {

kernels::JobSize size_of(const Tensor& tensor) { return {tensor.batches, tensor.rows, tensor.cols}; }

template <class Chunk>
std::vector<float> measure_amax(const Recipe& recipe, const GroupIndex& owners) {
  const Tensor& shape = recipe.target;
  std::vector<uint32_t> of_row(shape.batches * shape.rows);
  for_each_row(size_of(shape), [&](int64_t batch, int64_t row) {
    if (!owners.has_row(batch, row)) return;
    uint32_t amax = 0;
    for (int64_t col = 0; col < shape.cols; col += Chunk::kWidth) {
      amax = greater(amax, Chunk::load(recipe.source, Cursor::at(recipe, batch, row, col)).amax_bits());
    }
    of_row[batch * shape.rows + row] = amax;
  });
  std::vector<float> of_batch(shape.batches);
  for (int64_t batch = 0; batch < shape.batches; ++batch) {
    const auto rows = std::span(of_row).subspan(batch * shape.rows, shape.rows);
    of_batch[batch] = with_canonical_nan(bits_float(std::ranges::max(rows)));
  }
  return of_batch;
}

template <class Codec>
void quantize_blocks(const Recipe& recipe) {
  const Tensor& target = recipe.target;
  const int64_t height = scale_block(target).rows;
  const int64_t width = scale_block(target).cols == 0 ? target.cols : scale_block(target).cols;
  for_each_row({target.batches, scale_rows(target), height * target.cols}, [&](int64_t batch, int64_t block_row) {
    for (int64_t block_col = 0; block_col < scale_cols(target); ++block_col) {
      const auto for_each_chunk = [&](auto visit) {
        for (int64_t row = block_row * height; row < lesser((block_row + 1) * height, target.rows); ++row) {
          for (int64_t col = block_col * width; col < lesser((block_col + 1) * width, target.cols); col += kChunk) {
            const Cursor at = Cursor::at(recipe, batch, row, col);
            visit(at, AnyChunk::load(recipe.source, at));
          }
        }
      };
      Range range = {};
      for_each_chunk([&](Cursor, const AnyChunk& chunk) { range.include(Codec::measure(chunk)); });
      const auto scaling = Codec::scaling(recipe, range);
      Codec::store_scale(target, batch, block_row, block_col, scaling);
      for_each_chunk([&](Cursor at, const AnyChunk& chunk) { encode_chunk<Codec>(target, at, chunk, scaling); });
    }
  });
}

void update_delayed_scales(const kernels::DelayedUpdate& update, int64_t batches) {
  const DelayedState& state = update.state;
  for (int64_t batch = 0; batch < batches && state.scale != nullptr; ++batch) {
    const std::span history(state.history + batch * state.history_length, state.history_length);
    std::shift_right(history.begin(), history.end(), 1);
    history[0] = update.amax.data[batch];
    for (float& record : history) record = bits_float(kernels::DelayedUpdate::as_record(magnitude_bits(record)));
    const float greatest = state.most_recent ? history[0] : std::ranges::max(history);
    update.finish(batch, update.amax.bits(batch, 0), float_bits(greatest));
  }
}

void cast_to_fp8(const Recipe& recipe, const DelayedState& delayed) {
  const Tensor& target = recipe.target;
  for_each_row(size_of(target), [&](int64_t batch, int64_t row) {
    const auto scaling =
        Fp8Codec::batch_scaling(target.values.type, delayed, batch, [&] { return recipe.amax.bits(batch, 0); });
    if (row == 0) Fp8Codec::store_scale(target, batch, 0, 0, scaling);
    for (int64_t col = 0; col < target.cols; col += kChunk) {
      const Cursor at = Cursor::at(recipe, batch, row, col);
      encode_chunk<Fp8Codec>(target, at, AnyChunk::load(recipe.source, at), scaling);
    }
  });
}

/// Points the recipe at the amaxes that it needs and lacks, and gives their memory.
std::vector<float> measure(Recipe& recipe, const GroupIndex& owners) {
  if (!has_batch_scale(recipe.target.encoding) || recipe.amax.data != nullptr) return {};
  auto measured = recipe.hadamard ? measure_amax<RotatedChunk>(recipe, owners) : measure_amax<AnyChunk>(recipe, owners);
  recipe.amax.data = measured.data();
  return measured;
}

void encode(const Recipe& recipe, const DelayedState& delayed) {
  switch (recipe.target.encoding) {
    case Encoding::fp8_tensor: cast_to_fp8(recipe, delayed); break;
    case Encoding::int4:
      if (recipe.rule == Rule::search) return for_each(kernels::SearchInt4{recipe});
      return quantize_blocks<Int4Codec>(recipe);
    case Encoding::nvfp4: for_each(kernels::StoreTensorScales{recipe}); [[fallthrough]];
    case Encoding::mxfp4: for_each(kernels::QuantizeFp4Blocks{recipe}); break;
    case Encoding::fp8_row:
    case Encoding::fp8_group:
    case Encoding::fp8_block: quantize_blocks<Fp8Codec>(recipe); break;
    case Encoding::mxfp8: quantize_blocks<Mxfp8Codec>(recipe); break;
    case Encoding::plain: break;
  }
}

}  // namespace

void quantize(const Tensor& source, const Tensor& target, const QuantizeOptions& options, const GroupIndex& owners) {
  Recipe recipe = recipe_for(source, target, options);
  const DelayedState delayed = delayed_state(options.delayed);
  const std::vector<float> measured = measure(recipe, owners);
  encode(recipe, delayed);
  update_delayed_scales({delayed, recipe.amax, target.values.type, {target.scales}}, target.batches);
}

void quantize_both_ways(const Tensor& source, const Tensor& target, const Tensor& transposed_target,
                        const QuantizeOptions& options) {
  Recipe recipe = recipe_for(source, target, options);
  const DelayedState delayed = delayed_state(options.delayed);
  const std::vector<float> measured = measure(recipe, {});
  encode(recipe, delayed);
  encode(transposed_recipe(recipe, transposed_target), delayed);
  update_delayed_scales({delayed, recipe.amax, target.values.type, {target.scales, transposed_target.scales}},
                        target.batches);
}

}  // namespace matmill::quantizing::cpu
