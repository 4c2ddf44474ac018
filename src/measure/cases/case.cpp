#include "measure/cases/case.hpp"

#include <algorithm>
#include <array>
#include <limits>
#include <numeric>

#include "core/text.hpp"

namespace matmill::measure {
namespace {

std::vector<int32_t> aligned_index(std::span<const int32_t> rows, int64_t spare_rows) {
  std::vector<int32_t> index;
  for (int32_t expert = 0; const int32_t count : rows) {
    index.resize(round_up(index.size(), kAlignedRows), -1);
    index.insert(index.end(), count, expert++);
  }
  index.insert(index.end(), spare_rows, -1);
  return index;
}

std::string departures(std::string_view role, const Layout& layout) {
  std::string words;
  if (layout.transposed) words += text(" {}.transposed", role);
  if (layout.padding != 0) words += text(" {}.padding={}", role, layout.padding);
  if (layout.offset != 0) words += text(" {}.offset={}", role, layout.offset);
  if (layout.column_major_scales) words += text(" {}.scales=column-major", role);
  if (layout.scale_offset != 0) words += text(" {}.scale_offset={}", role, layout.scale_offset);
  return words;
}

std::string type_departures(const Case& spec) {
  const Storage x = x_storage(spec);
  const Storage w = w_storage(spec);
  std::string words;
  if (spec.activation_type != DType::bf16) words += text(" activations={}", name(spec.activation_type));
  if (is_fp8(x.encoding) && x.fp8_type != DType::e4m3) words += " x=e5m2";
  if (is_fp8(w.encoding) && w.fp8_type != DType::e4m3) words += " w=e5m2";
  if (spec.format == Format::fp8_a16) words += text(" w={}", name(w.encoding));
  if (spec.format == Format::int4) words += text(" group={}{}", spec.group_size, spec.asymmetric ? " asymmetric" : "");
  if (is_four_bit(w.encoding) && !spec.packed) words += " unpacked";
  if (spec.out_type) words += text(" out={}", name(*spec.out_type));
  if (spec.bias_type) words += text(" bias={}", name(*spec.bias_type));
  return words;
}

}  // namespace

std::span<const Format> all_formats() {
  using enum Format;
  static constexpr std::array kFormats = {fp32,  tf32,  fp16, bf16,    fp8_tensor, fp8_row,  fp8_block,
                                          nvfp4, mxfp4, int4, fp8_a16, nvfp4_a16,  mxfp4_a16};
  return kFormats;
}

bool is_weight_only(Format format) { return format >= Format::int4 && format <= Format::mxfp4_a16; }

bool multiplies_in_fp8(Format format) { return format >= Format::fp8_tensor && format <= Format::fp8_block; }

bool has_layers(Format format) {
  return format == Format::bf16 || format == Format::fp16 || multiplies_in_fp8(format) || is_weight_only(format);
}

Case dense_case(Format format, int64_t m, int64_t n, int64_t k) {
  Case spec;
  spec.format = format;
  spec.m = m;
  spec.n = n;
  spec.k = k;
  spec.options.allow_tf32 = format == Format::tf32;
  return spec;
}

Case grouped_case(Format format, Grouping grouping, std::span<const int32_t> rows, int64_t n, int64_t k,
                  int64_t spare_rows) {
  const int64_t total = std::accumulate(rows.begin(), rows.end(), int64_t{0});
  require(!rows.empty(), "a grouped problem needs at least one expert");
  require(total + spare_rows <= std::numeric_limits<int32_t>::max(),
          "the experts have {} rows in all; a group index holds at most 2147483647", total);
  Case spec = dense_case(format, total + (grouping == Grouping::starts ? 0 : spare_rows), n, k);
  spec.grouping = grouping;
  spec.experts = static_cast<int32_t>(rows.size());
  if (grouping == Grouping::aligned) {
    spec.index = aligned_index(rows, spare_rows);
    spec.m = std::ssize(spec.index);
  } else if (grouping == Grouping::masked) {
    spec.index.assign(rows.begin(), rows.end());
    spec.m = std::ranges::max(rows) + spare_rows;
  } else {
    if (grouping != Grouping::ends) spec.index.push_back(0);
    std::partial_sum(rows.begin(), rows.end(), std::back_inserter(spec.index));
    if (grouping == Grouping::starts) spec.index.pop_back();
  }
  return spec;
}

Case layer_case(Format format, int32_t experts, int64_t hidden, int64_t intermediate, LayerRouting routing) {
  Case spec = dense_case(format, std::ssize(routing.ids) / routing.top_k, 2 * intermediate, hidden);
  spec.task = Task::layer;
  spec.experts = experts;
  spec.routing = std::move(routing);
  return spec;
}

Storage x_storage(const Case& spec) {
  if (spec.format == Format::fp32 || spec.format == Format::tf32) return {.type = DType::f32};
  if (spec.format == Format::fp16) return {.type = DType::f16};
  if (spec.format == Format::bf16) return {.type = DType::bf16};
  if (is_weight_only(spec.format) || spec.task == Task::layer) return {.type = spec.activation_type};
  const Encoding encoding = spec.format == Format::fp8_block ? Encoding::fp8_group : w_storage(spec).encoding;
  return {.encoding = encoding, .fp8_type = spec.x_fp8_type};
}

Storage w_storage(const Case& spec) {
  Storage storage{Encoding::plain, spec.activation_type, spec.w_fp8_type, spec.group_size, false};
  switch (spec.format) {
    case Format::fp32:
    case Format::tf32: storage.type = DType::f32; break;
    case Format::fp16: storage.type = DType::f16; break;
    case Format::bf16: storage.type = DType::bf16; break;
    case Format::fp8_tensor: storage.encoding = Encoding::fp8_tensor; break;
    case Format::fp8_row: storage.encoding = Encoding::fp8_row; break;
    case Format::fp8_block: storage.encoding = Encoding::fp8_block; break;
    case Format::fp8_a16: storage.encoding = spec.fp8_a16_encoding; break;
    case Format::nvfp4:
    case Format::nvfp4_a16: storage.encoding = Encoding::nvfp4; break;
    case Format::mxfp4:
    case Format::mxfp4_a16: storage.encoding = Encoding::mxfp4; break;
    case Format::int4:
      storage.encoding = Encoding::int4;
      storage.asymmetric = spec.asymmetric;
      break;
  }
  return storage;
}

DType out_type(const Case& spec) { return spec.out_type.value_or(x_storage(spec).type); }

Storage out_storage(const Case& spec) {
  return {.encoding = spec.quantized_out ? Encoding::fp8_group : Encoding::plain, .type = out_type(spec)};
}

int64_t out_cols(const Case& spec) { return spec.epilogue.activation == Activation::swiglu ? spec.n / 2 : spec.n; }

std::vector<std::string> mode_words(const Case& spec) {
  std::vector<std::string> words;
  if (spec.epilogue.activation != Activation::none) words.emplace_back(name(spec.epilogue.activation));
  if (spec.epilogue.accumulate) words.emplace_back("accumulate");
  if (spec.quantized_out) words.emplace_back("out=fp8-group");
  if (spec.options.batch_invariant) words.emplace_back("batch-invariant");
  if (spec.options.constant_weights) words.emplace_back("constant-weights");
  if (spec.options.fast_accumulation) words.emplace_back("fast-accumulation");
  if (spec.options.max_sms != 0) words.push_back(text("max-sms={}", spec.options.max_sms));
  return words;
}

std::vector<int32_t> local_experts(const Case& spec) {
  const std::vector<int32_t>& map = spec.routing.expert_map;
  std::vector<int32_t> experts = spec.routing.ids;
  for (int32_t& id : experts) {
    if (!map.empty()) id = id >= 0 && id < std::ssize(map) ? map[id] : -1;
    if (id < 0 || id >= spec.experts) id = -1;
  }
  return experts;
}

std::vector<Segment> segments_of(const Case& spec) {
  std::vector<Segment> segments;
  if (spec.task == Task::layer) {
    std::vector<int32_t> rows(spec.experts);
    for (const int32_t expert : local_experts(spec)) {
      if (expert >= 0) ++rows[expert];
    }
    for (int32_t expert = 0, first = 0; expert < spec.experts; first += rows[expert++]) {
      segments.push_back({expert, first, rows[expert]});
    }
  } else if (spec.grouping != Grouping::none) {
    const GroupIndex groups{static_cast<IndexKind>(spec.grouping), spec.index.data(), spec.experts,
                            static_cast<int32_t>(spec.m)};
    for (int32_t i = 0; i < groups.segments(); ++i) segments.push_back(groups.segment(i));
  }
  std::erase_if(segments, [](Segment segment) { return segment.rows == 0; });
  return segments;
}

int64_t total_rows(const Case& spec) {
  if (spec.task != Task::layer && spec.grouping == Grouping::none) return spec.batches * spec.m;
  int64_t rows = 0;
  for (const Segment segment : segments_of(spec)) rows += segment.rows;
  return rows;
}

std::string summary(const Case& spec) {
  if (spec.task == Task::quantize) return text("{} {}x{}", spec.quantizer, spec.m, spec.k);
  std::string words = text("{} {}x{}x{}", name(spec.format), spec.m, spec.n, spec.k);
  if (spec.task == Task::layer) {
    words = text("{} layer tokens={} hidden={} intermediate={} experts={} top_k={}", name(spec.format), spec.m, spec.k,
                 spec.n / 2, spec.experts, spec.routing.top_k);
  }
  if (spec.grouping != Grouping::none) words += text(" {} experts={}", name(spec.grouping), spec.experts);
  if (spec.batches != 1) words += text(" batches={}", spec.batches);
  if (spec.broadcast_x) words += " x.broadcast";
  if (spec.broadcast_w) words += " w.broadcast";
  words += type_departures(spec) + departures("x", spec.x) + departures("w", spec.w) + departures("out", spec.out);
  for (const std::string& word : mode_words(spec)) words += " " + word;
  return spec.label.empty() ? words : text("{} ({})", words, spec.label);
}

}  // namespace matmill::measure
