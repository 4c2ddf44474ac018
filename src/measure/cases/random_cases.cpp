#include "core/text.hpp"
#include "kernels/activations.cuh"
#include "measure/cases/dice.hpp"
#include "measure/cases/hazards.hpp"
#include "measure/cases/routing.hpp"

namespace matmill::measure {
namespace {

/// Mostly with the 16-byte rows that the fast kernels take.
int64_t random_width(Dice& dice, int64_t most) {
  const auto unit = dice.pick<int64_t>({1, 16, 16, 16, 64, 128, 128});
  return unit * dice.between(1, most / unit);
}

DType random_plain_type(Dice& dice) { return dice.pick({DType::bf16, DType::f16, DType::f32}); }

Layout random_layout(Dice& dice, bool may_transpose) {
  Layout layout;
  layout.transposed = dice.one_in(12) && may_transpose;
  if (dice.one_in(5)) layout.padding = dice.pick({2, 32, 32, 128});
  if (dice.one_in(8)) layout.offset = dice.pick({2, 32, 64});
  if (dice.one_in(10)) layout.scale_offset = 1;
  return layout;
}

Epilogue random_activation(Dice& dice) {
  using enum Activation;
  const Activation other = dice.pick({silu, gelu, gelu_tanh, relu2, geglu, geglu_tanh, reglu2});
  if (dice.one_in(2)) return {other};
  return {.activation = swiglu, .swiglu = dice.one_in(3) ? kTightSwiglu : SwigluParameters{}};
}

Case random_shape(Dice& dice, Format format) {
  const int64_t n = random_width(dice, 640);
  const int64_t k = random_width(dice, dice.one_in(4) ? 3072 : 768);
  const int64_t kind = dice.between(0, 9);
  const auto experts = static_cast<int32_t>(dice.between(1, 12));
  const auto seed = static_cast<uint64_t>(dice.between(0, 1 << 30));
  if (kind == 0 && has_layers(format)) {
    const auto top_k = static_cast<int32_t>(dice.between(1, experts));
    const int64_t intermediate = random_width(dice, 256);
    const Epilogue epilogue = random_activation(dice);
    const LayerRouting routing = random_routing(dice.between(1, 40), top_k, experts, seed);
    return with(layer_case(format, experts, n, intermediate, routing, epilogue.activation),
                [&](Case& c) { c.epilogue = epilogue; });
  }
  if (kind <= 3) {
    const Grouping grouping =
        dice.pick({Grouping::offsets, Grouping::starts, Grouping::ends, Grouping::aligned, Grouping::masked});
    const std::vector<int32_t> rows = draw_rows("random", experts, dice.pick({2, 10, 50}), seed);
    return grouped_case(format, grouping, rows, n, k, dice.pick({0, 0, 3, 64}));
  }
  Case spec = dense_case(format, dice.between(1, dice.pick({16, 64, 300})), n, k);
  if (kind == 4) {
    spec.batches = dice.between(2, 3);
    spec.broadcast_w = dice.one_in(3);
    spec.broadcast_x = !spec.broadcast_w && dice.one_in(3);
  }
  return spec;
}

void add_random_epilogue(Dice& dice, Case& spec) {
  if (!dice.one_in(5)) spec.epilogue = random_activation(dice);
  spec.epilogue.accumulate = dice.one_in(3);
  spec.quantized_out = !spec.epilogue.accumulate && dice.one_in(2);
  if (kernels::is_gated(spec.epilogue.activation)) spec.n *= 2;
}

/// For a call that quantizes its input.
void draw_static_scales(Dice& dice, Case& spec) {
  const bool scales_whole = has_batch_scale(traits(spec.format).x);
  const bool needed = scales_whole && spec.options.batch_invariant;
  spec.static_scales = needed || ((scales_whole || spec.format == Format::fp8_row) && dice.one_in(3));
}

Case random_weight_gradient(Dice& dice, Format format) {
  const auto experts = static_cast<int32_t>(dice.between(1, 8));
  const std::vector<int32_t> rows = draw_rows("random", experts, dice.pick({2, 30, 150}), dice.between(0, 1 << 30));
  const Grouping grouping = dice.pick({Grouping::offsets, Grouping::starts, Grouping::ends});
  const int64_t n = random_width(dice, 384);
  const int64_t k = random_width(dice, 384);
  const int64_t spare_rows = dice.pick({0, 0, 3, 64});
  const bool casts = format == Format::fp8_block && dice.one_in(2);
  Case spec = varied(weight_gradient_case(format, grouping, rows, n, k, spare_rows, casts));
  if (dice.one_in(2)) spec.out_type = random_plain_type(dice);
  if (dice.one_in(8)) spec.options.max_sms = static_cast<int32_t>(dice.between(1, 140));
  spec.epilogue.accumulate = dice.one_in(3);
  spec.x.padding = dice.pick({0, 0, 0, 2, 32});
  spec.w.padding = dice.pick({0, 0, 0, 2, 32});
  spec.out = random_layout(dice, true);
  spec.x.column_major_scales = spec.w.column_major_scales = format == Format::fp8_block && !casts && dice.one_in(2);
  return spec;
}

Case random_case(Dice& dice, Format format) {
  if (has_weight_gradients(format) && dice.one_in(8)) return random_weight_gradient(dice, format);
  Case spec = varied(random_shape(dice, format));
  if (is_weight_only(format) && dice.one_in(3)) spec.activation_type = DType::f16;
  if (dice.one_in(3)) spec.out_type = random_plain_type(dice);
  spec.w_encoding = dice.pick({Encoding::fp8_tensor, Encoding::fp8_row, Encoding::fp8_block});
  spec.group_size = dice.pick({32, 64, 128, 0});
  spec.asymmetric = dice.one_in(2);
  spec.packed = !dice.one_in(6);
  if (dice.one_in(8)) spec.options.max_sms = static_cast<int32_t>(dice.between(1, 140));
  spec.options.constant_weights = dice.one_in(8);
  spec.options.batch_invariant = dice.one_in(12);
  spec.options.fast_accumulation = dice.one_in(8) && multiplies_in_fp8(format);
  if (dice.one_in(3)) spec.bias_type = random_plain_type(dice);
  if (spec.task == Task::layer) {
    spec.routing.id_type = dice.pick({DType::i32, DType::i64});
    spec.routing.weight_type = random_plain_type(dice);
    spec.x.padding = dice.pick({0, 0, 0, 2, 64});
    spec.out.padding = dice.pick({0, 0, 0, 2, 64});
    spec.variant = {dice.one_in(6), dice.one_in(6), dice.one_in(6), {}};
    draw_static_scales(dice, spec);
    if (spec.variant.gate_up_order || spec.variant.down_order || !dice.one_in(2)) return spec;
    return pass_case(spec, dice.pick({Pass::forward, Pass::backward}));
  }
  if (dice.one_in(3)) add_random_epilogue(dice, spec);
  spec.quantizes_x = dice.one_in(3);
  if (x_quantization(spec) != Encoding::plain) draw_static_scales(dice, spec);
  if (dice.one_in(10)) spec.x_fp8_type = DType::e5m2;
  if (dice.one_in(20)) spec.w_fp8_type = DType::e5m2;
  const bool may_transpose = w_storage(spec).encoding == Encoding::plain || format == Format::fp8_tensor;
  spec.x = random_layout(dice, may_transpose);
  spec.w = random_layout(dice, may_transpose);
  spec.out = random_layout(dice, true);
  spec.w.tensor_scale_per_row = has_tensor_scale(w_storage(spec).encoding) && dice.one_in(3);
  spec.x.column_major_scales = format == Format::fp8_block && !spec.quantizes_x && dice.one_in(2);
  spec.w.column_major_scales = format == Format::fp8_block && dice.one_in(6);
  spec.out.column_major_scales = spec.quantized_out && dice.one_in(3);
  return spec;
}

}  // namespace

std::vector<Case> random_cases(std::span<const Format> formats, int count, uint64_t seed) {
  Dice dice(seed);
  std::vector<Case> cases;
  for (int i = 0; i < count; ++i) {
    cases.push_back(random_case(dice, formats[dice.between(0, std::ssize(formats) - 1)]));
    cases.back().suite = "random";
    cases.back().label = text("seed {}, number {}", seed, i + 1);
  }
  return cases;
}

}  // namespace matmill::measure
