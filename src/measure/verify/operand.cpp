#include "measure/verify/operand.hpp"

#include <algorithm>

#include "core/problem.hpp"
#include "core/text.hpp"
#include "measure/verify/steps.hpp"
#include "quantize/any_device.hpp"

namespace matmill::measure {
namespace {

constexpr std::size_t kCopyAlignment = 512;
constexpr int kE4m3ScaleCodes = 127;
/// The scales under which the squares of the reference stay normal float32 numbers.
constexpr int kLeastE8m0Code = 79;
constexpr int kE8m0Codes = 95;

Extents scale_extents(const Tensor& tensor) { return {tensor.batches, scale_rows(tensor), scale_cols(tensor)}; }

Tensor source_for(const Tensor& quantized) { return lay_out({.type = DType::bf16}, extents_of(quantized)); }

void make_column_major(View& view, Extents extents, int64_t padding) {
  view.row_stride = 1;
  view.col_stride = extents.rows + padding;
  view.batch_stride = extents.cols * view.col_stride;
}

void generate(Device device, const Tensor& target, const Contents& contents) {
  const int64_t count = element_count(target);
  if (contents.data == Data::exact_gates || contents.data == Data::one_hot) {
    return for_each(
        device, count,
        kernels::GenerateExact{target, kernels::random_bits(contents.seed, 0), contents.data == Data::one_hot});
  }
  const bool is_random = contents.data != Data::ones && contents.data != Data::single_one;
  for_each(device, count,
           kernels::Generate{target, kernels::random_bits(contents.seed, 0), contents.data == Data::ones ? 1.0F : 0.0F,
                             is_random ? contents.deviation : 0.0F, contents.data == Data::varied,
                             contents.data == Data::single_one ? count / 3 : -1});
}

/// A byte of codes that mean 1.
uint8_t byte_of_ones(DType type) {
  switch (type) {
    case DType::e4m3: return encode_e4m3(1);
    case DType::e5m2: return encode_e5m2(1);
    case DType::e8m0: return encode_e8m0(1);
    case DType::e2m1: return encode_e2m1(1) * 0x11;
    case DType::u4: return 0x99;
    case DType::u8: return 8;  // the zero point under which 9 means 1
    case DType::f32:
    case DType::f16:
    case DType::bf16:
    case DType::i32:
    case DType::i64: break;
  }
  fail(ErrorCode::internal, "{} codes take more than a byte", name(type));
}

QuantizeOptions options_with(const float* amax) {
  QuantizeOptions options;
  options.amax = amax;
  return options;
}

QuantizeOptions training_options() {
  QuantizeOptions options;
  options.scale_rule = ScaleRule::ue8m0;
  options.least_amax = 0x1p-60F;
  return options;
}

Tensor target_for(const Tensor& plain, const InputQuantization& how) {
  const bool has_one_scale = how.amax != nullptr && how.encoding == Encoding::fp8_row;
  return lay_out({.encoding = has_one_scale ? Encoding::fp8_tensor : how.encoding}, extents_of(plain));
}

/// With only the first of each batch's tensor scales, which is what the quantizer writes.
Tensor with_one_tensor_scale(Tensor tensor) {
  tensor.tensor_scale_per_row = false;
  return tensor;
}

bool is_packed(const Case& spec) { return spec.packed && traits(w_storage(spec).encoding).packs; }

}  // namespace

Tensor lay_out(const Storage& storage, Extents extents, const Layout& layout) {
  Tensor tensor = storage.encoding == Encoding::plain
                      ? describe(storage, extents.batches, extents.rows, extents.cols)
                      : describe_quantized(storage, describe({}, extents.batches, extents.rows, extents.cols));
  if (layout.transposed) {
    make_column_major(tensor.values, extents, layout.padding);
  } else if (layout.padding != 0) {
    tensor.values.row_stride += layout.padding;
    tensor.values.batch_stride = extents.rows * tensor.values.row_stride;
  }
  if (layout.column_major_scales) make_column_major(tensor.scales, scale_extents(tensor), 0);
  tensor.tensor_scale_per_row = layout.tensor_scale_per_row;
  if (layout.tensor_scale_per_row) tensor.tensor_scale.batch_stride = extents.rows;
  return tensor;
}

std::size_t span_bytes(const View& view, Extents extents) {
  if (extents.empty()) return 0;
  const int64_t last = element_offset(view, extents.batches - 1, extents.rows - 1, extents.cols - 1);
  return ceil_div((last + 1) * bits_of(view.type), 8);
}

Operand::Operand(Memory& memory, const Tensor& description, const Layout& layout, int copies)
    : device_(memory.device()), tensor_(description), copies_(copies) {
  for_each_part(tensor_, [&](View& view, Extents extents, std::string_view /*name*/) {
    const bool is_values = &view == &tensor_.values;
    const std::size_t span = is_values && tensor_.packed ? packed::total_bytes(tensor_) : span_bytes(view, extents);
    const int64_t offset = is_values ? layout.offset : &view == &tensor_.scales ? layout.scale_offset : 0;
    const std::size_t lead = span == 0 ? 0 : offset * bits_of(view.type) / 8;
    const std::size_t stride = round_up(lead + span, kCopyAlignment);
    parts_.push_back({view.type, memory.take((copies - 1) * stride + lead + span), lead + span, stride});
    view.data = parts_.back().allocation + lead;
  });
}

Tensor Operand::tensor(int copy) const {
  Tensor tensor = tensor_;
  auto part = parts_.begin();
  for_each_part(tensor, [&](View& view, Extents /*extents*/, std::string_view /*name*/) {
    view.data = static_cast<std::byte*>(view.data) + copy * part++->stride;
  });
  return tensor;
}

void Operand::poison() const {
  for (const Part& part : parts_) fill_bytes(device_, part.allocation, kernels::kPoisonByte, part.bytes);
}

void Operand::fill(const Contents& contents) const {
  poison();
  if (tensor_.encoding == Encoding::plain) return generate(device_, tensor_, contents);
  if (contents.data == Data::ones || is_empty(tensor_)) return fill_with_ones();
  Memory temporary(device_);
  const Tensor source = Operand(temporary, source_for(tensor_)).tensor();
  generate(device_, source, contents);
  quantize_from(source);
  if (contents.data == Data::every_scale) cycle_scale_codes();
  if (contents.data == Data::far_scales && tensor_.encoding == Encoding::mxfp4) raise_scales_of_zeros();
  if (tensor_.tensor_scale_per_row) spread_tensor_scales();
}

void Operand::quantize_from(const Tensor& source, const QuantizeOptions& options) const {
  Memory temporary(device_);
  const Tensor target = with_one_tensor_scale(tensor_);
  const std::size_t bytes = quantize_workspace_bytes(device_, source, target, options);
  quantize(device_, source, target, options, {nullptr, temporary.take(bytes), bytes});
  synchronize(device_);
}

void Operand::fill_with_ones() const {
  for (const Part& part : parts_) {
    if (bits_of(part.type) <= 8) {
      fill_bytes(device_, part.allocation, byte_of_ones(part.type), part.bytes);
      continue;
    }
    const Tensor all = matrix(part.allocation, part.type, 1, static_cast<int64_t>(part.bytes) * 8 / bits_of(part.type));
    const float one = has_tensor_scale(tensor_.encoding) ? tensor_.tensor_divisor : 1.0F;
    for_each(device_, all.cols, kernels::Generate{all, 0, one, 0, false, -1});
  }
}

void Operand::cycle_scale_codes() const {
  std::vector<uint8_t> codes(span_bytes(tensor_.scales, scale_extents(tensor_)));
  for (int64_t i = 0; i < std::ssize(codes); ++i) {
    const int64_t row = i / scale_cols(tensor_);
    codes[i] = static_cast<uint8_t>(is_microscaled(tensor_.encoding) ? kLeastE8m0Code + row % kE8m0Codes + i % 3
                                                                     : row % kE4m3ScaleCodes);
  }
  copy_and_wait(device_, tensor_.scales.data, codes.data(), codes.size());
}

void Operand::raise_scales_of_zeros() const {
  constexpr int kGroupBytes = 16;
  constexpr int kSlabGroups = 4;
  constexpr int kMostBinades = 48;
  std::vector<uint8_t> scales(span_bytes(tensor_.scales, scale_extents(tensor_)));
  std::vector<uint8_t> codes(span_bytes(tensor_.values, extents_of(tensor_)));
  copy_and_wait(device_, scales.data(), tensor_.scales.data, scales.size());
  copy_and_wait(device_, codes.data(), tensor_.values.data, codes.size());
  for (int64_t row = 0; row < tensor_.batches * tensor_.rows; ++row) {
    for (int64_t group = row % kSlabGroups; group < tensor_.cols / (2 * kGroupBytes); group += kSlabGroups) {
      // A step for every four rows and each slab, so that a warp's rows lie now within a limit and now across it.
      scales[row * tensor_.scales.row_stride + group] += (row / 4 + group / kSlabGroups) % kMostBinades;
      std::fill_n(&codes[row * tensor_.values.row_stride / 2 + group * kGroupBytes], kGroupBytes, 0);
    }
  }
  copy_and_wait(device_, tensor_.scales.data, scales.data(), scales.size());
  copy_and_wait(device_, tensor_.values.data, codes.data(), codes.size());
}

void Operand::spread_tensor_scales() const {
  constexpr int kSteps = 7;  // a prime, so that no tile or half of a weight repeats another's scales
  std::vector<float> scales(tensor_.batches * tensor_.rows);
  copy_and_wait(device_, scales.data(), tensor_.tensor_scale.data, scales.size() * sizeof(float));
  for (int64_t i = 0; i < std::ssize(scales); ++i) {
    const int64_t row = i % tensor_.rows;
    scales[i] = scales[i - row] * (1 - static_cast<float>(row % kSteps) / (kSteps + 2));
  }
  copy_and_wait(device_, tensor_.tensor_scale.data, scales.data(), scales.size() * sizeof(float));
}

void Operand::overwrite_rows(const std::vector<uint8_t>& marked, bool zeros) const {
  if (std::ranges::count(marked, 0) == std::ssize(marked)) return;
  Memory temporary(device_);
  for_each(device_, element_count(tensor_), kernels::PoisonRows{tensor_, temporary.upload(marked), zeros});
  synchronize(device_);
}

void Operand::poison_row(int64_t row) const {
  std::vector<uint8_t> marked(tensor_.batches * tensor_.rows);
  marked.at(row) = 1;
  poison_rows(marked);
}

void Operand::poison_cols(const std::vector<uint8_t>& marked) const {
  Memory temporary(device_);
  const auto poison_lines = [&](const View& view, const std::vector<uint8_t>& lines) {
    Tensor part = matrix(nullptr, DType::f32, tensor_.rows, std::ssize(lines));
    part.values = view;
    for_each(device_, element_count(part), kernels::PoisonRows{transposed(part), temporary.upload(lines), false});
  };
  poison_lines(tensor_.values, marked);
  if (tensor_.encoding != Encoding::plain) {
    std::vector<uint8_t> unused(scale_cols(tensor_), 1);
    for (int64_t col = 0; col < tensor_.cols; ++col) unused[col / scale_block(tensor_).cols] &= marked[col];
    poison_lines(tensor_.scales, unused);
  }
  synchronize(device_);
}

void Operand::replicate() const {
  for (const Part& part : parts_) {
    for (int done = 1; done < copies_; done *= 2) {
      const int more = std::min(done, copies_ - done);
      copy_and_wait(device_, part.allocation + done * part.stride, part.allocation,
                    (more - 1) * part.stride + part.bytes);
    }
  }
}

std::vector<KernelSpec> Operand::kernels() const {
  if (tensor_.encoding == Encoding::plain || is_empty(tensor_)) return {};
  return quantizing::quantize_kernels(source_for(tensor_), tensor_);
}

Tensor quantized_like_the_call(Memory& memory, const Tensor& plain, const InputQuantization& how) {
  if (how.encoding == Encoding::plain) return plain;
  const Operand quantized(memory, target_for(plain, how));
  quantized.quantize_from(plain, options_with(how.amax));
  return quantized.tensor();
}

std::vector<KernelSpec> kernels_to_quantize(const Tensor& plain, const InputQuantization& how) {
  if (how.encoding == Encoding::plain) return {};
  return quantizing::quantize_kernels(plain, target_for(plain, how), options_with(how.amax));
}

Tensor cast_for_training(Memory& memory, const Tensor& plain) {
  const Operand quantized(memory, target_for(plain, {Encoding::fp8_group}));
  quantized.quantize_from(plain, training_options());
  return quantized.tensor();
}

std::vector<KernelSpec> kernels_to_cast(const Tensor& plain) {
  return quantizing::quantize_kernels(plain, target_for(plain, {Encoding::fp8_group}), training_options());
}

Weights::Weights(Memory& memory, const Case& spec, Extents extents, int copies)
    : device_(memory.device()),
      canonical_(memory, lay_out(w_storage(spec), extents, spec.w), spec.w, is_packed(spec) ? 1 : copies) {
  if (is_packed(spec)) packed_.emplace(memory, describe_packed(canonical()), Layout{}, copies);
}

std::vector<KernelSpec> Weights::kernels() const {
  std::vector<KernelSpec> specs = canonical_.kernels();
  if (packed_) std::ranges::move(quantizing::pack_kernels(), std::back_inserter(specs));
  return specs;
}

void Weights::fill(const Contents& contents) const {
  canonical_.fill(contents);
  if (!packed_) return canonical_.replicate();
  packed_->poison();
  pack(device_, canonical(), packed_->tensor());
  packed_->replicate();
}

}  // namespace matmill::measure
