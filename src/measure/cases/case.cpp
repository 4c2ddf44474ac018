#include "measure/cases/case.hpp"

#include <algorithm>
#include <limits>
#include <numeric>

#include "core/text.hpp"
#include "kernels/activations.cuh"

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

constexpr int32_t kFp8Tokens = traits(Encoding::fp8_group).block.cols;

std::string departures(std::string_view role, const Layout& layout) {
  const auto& [transposed, padding, offset, column_major_scales, scale_offset, tensor_scale_per_row] = layout;
  std::string words;
  if (transposed) words += text(" {}.transposed", role);
  if (padding != 0) words += text(" {}.padding={}", role, padding);
  if (offset != 0) words += text(" {}.offset={}", role, offset);
  if (column_major_scales) words += text(" {}.scales=column-major", role);
  if (scale_offset != 0) words += text(" {}.scale_offset={}", role, scale_offset);
  if (tensor_scale_per_row) words += text(" {}.tensor-scale-per-row", role);
  return words;
}

std::string type_departures(const Case& spec) {
  const Storage x = x_storage(spec);
  const Storage w = w_storage(spec);
  std::string words;
  if (spec.activation_type != DType::bf16) words += text(" activations={}", name(spec.activation_type));
  if (is_fp8(x.encoding) && x.fp8_type != DType::e4m3) words += " x=e5m2";
  if (is_fp8(w.encoding) && w.fp8_type != DType::e4m3) words += " w=e5m2";
  if (spec.format == Format::fp8_a16 || w.encoding != traits(spec.format).w) words += text(" w={}", name(w.encoding));
  if (is_integer(w.encoding)) words += text(" group={}{}", spec.group_size, spec.asymmetric ? " asymmetric" : "");
  if (traits(w.encoding).packs && !spec.packed) words += " unpacked";
  if (spec.variant.down_group_size) words += text(" down.group={}", *spec.variant.down_group_size);
  if (spec.out_type) words += text(" out={}", name(*spec.out_type));
  if (spec.bias_type) words += text(" bias={}", name(*spec.bias_type));
  return words;
}

}  // namespace

bool has_layers(Format format) { return traits(format).arithmetic == Precision::half || is_fp8(traits(format).x); }

bool has_weight_gradients(Format format) { return traits(format).w == Encoding::plain || format == Format::fp8_block; }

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

Case weight_gradient_case(Format format, Grouping grouping, std::span<const int32_t> rows, int64_t n, int64_t k,
                          int64_t spare_rows, bool casts) {
  const bool is_plain = format != Format::fp8_block || casts;
  std::vector<int32_t> padded(rows.begin(), rows.end());
  for (int32_t& count : padded) count = round_up(count, is_plain ? 1 : kFp8Tokens);
  Case spec = grouped_case(format, grouping, padded, n, k, spare_rows);
  spec.task = Task::weight_gradient;
  spec.quantizes_x = casts;
  spec.x.transposed = spec.w.transposed = is_plain;
  if (!is_plain) spec.w_encoding = Encoding::fp8_group;
  return spec;
}

Case layer_case(Format format, int32_t experts, int64_t hidden, int64_t intermediate, LayerRouting routing,
                Activation activation) {
  const int64_t n = kernels::is_gated(activation) ? 2 * intermediate : intermediate;
  Case spec = dense_case(format, std::ssize(routing.ids) / routing.top_k, n, hidden);
  spec.epilogue.activation = activation;
  spec.task = Task::layer;
  spec.experts = experts;
  spec.routing = std::move(routing);
  return spec;
}

Case pass_case(Case layer, Pass pass) {
  layer.pass = pass;
  if (pass == Pass::forward) return layer;
  layer.out_type.reset();
  const bool in_fp8 = layer.format == Format::fp8_block;
  if (in_fp8) layer.w.transposed = layer.w.column_major_scales = true;
  const DType type = x_storage(layer).type;
  const auto of_weights = in_fp8 || w_storage(layer).encoding == Encoding::plain ? std::optional(type) : std::nullopt;
  layer.gradients = {type, layer.routing.weight_type, of_weights, of_weights, layer.bias_type, layer.bias_type};
  return layer;
}

std::vector<Case> links_of(const Case& chain) {
  std::vector<Case> links;
  const auto add = [&](int64_t n, int64_t k) -> Case& {
    Case& link = links.emplace_back(chain);
    link.task = Task::product;
    link.n = n;
    link.k = k;
    link.seed += links.size();
    return link;
  };
  add(chain.qkv_width, chain.k);
  add(chain.k, chain.attention_width).x.padding = chain.qkv_width - chain.attention_width;
  add(chain.n, chain.k).epilogue.activation = Activation::swiglu;
  add(chain.k, chain.n / 2);
  return links;
}

Storage x_storage(const Case& spec) {
  const FormatTraits format = traits(spec.format);
  if (format.x == Encoding::plain || spec.task == Task::layer || spec.quantizes_x) {
    return {.type = type_from(format.plain_types, spec.activation_type)};
  }
  return {.encoding = format.x, .fp8_type = spec.x_fp8_type};
}

Encoding x_quantization(const Case& spec) {
  return spec.quantizes_x && spec.task != Task::layer ? traits(spec.format).x : Encoding::plain;
}

Storage w_storage(const Case& spec) {
  if (spec.task == Task::weight_gradient && spec.quantizes_x) return x_storage(spec);
  const FormatTraits format = traits(spec.format);
  return {.encoding = contains(format.other_weights, spec.w_encoding) ? spec.w_encoding : format.w,
          .type = type_from(format.plain_types, spec.activation_type),
          .fp8_type = spec.w_fp8_type,
          .group_size = spec.group_size,
          .asymmetric = spec.asymmetric && is_integer(format.w)};
}

DType out_type(const Case& spec) { return spec.out_type.value_or(x_storage(spec).type); }

Storage out_storage(const Case& spec) {
  return {.encoding = spec.quantized_out ? Encoding::fp8_group : Encoding::plain, .type = out_type(spec)};
}

int64_t out_cols(const Case& spec) { return kernels::activated_cols(spec.epilogue.activation, spec.n); }

std::vector<std::string> mode_words(const Case& spec) {
  const auto& [activation, accumulate, swiglu] = spec.epilogue;
  const auto& [backend, allow_tf32, fast_accumulation, constant_weights, batch_invariant, max_sms] = spec.options;
  std::vector<std::string> words;
  const Activation usual = spec.task == Task::layer ? Activation::swiglu : Activation::none;
  const auto [slope, limit, up_offset] = swiglu;
  if (spec.task == Task::weight_gradient) words.emplace_back("weight-gradient");
  if (spec.pass) words.emplace_back(spec.pass == Pass::forward ? "forward-pass" : "backward-pass");
  if (x_quantization(spec) != Encoding::plain) words.emplace_back("quantize-x");
  if (spec.static_scales) words.emplace_back("static-scales");
  if (spec.variant.weights_on_input) words.emplace_back("weights-on-input");
  if (spec.variant.gate_up_order) words.emplace_back("gate-up-order");
  if (spec.variant.down_order) words.emplace_back("down-order");
  if (kernels::departs_from_default(swiglu)) {
    words.push_back(text("swiglu({},{},{})", slope, limit, up_offset));
  } else if (activation != usual) {
    words.emplace_back(name(activation));
  }
  if (accumulate) words.emplace_back("accumulate");
  if (spec.quantized_out) words.emplace_back("out=fp8-group");
  if (batch_invariant) words.emplace_back("batch-invariant");
  if (constant_weights) words.emplace_back("constant-weights");
  if (fast_accumulation) words.emplace_back("fast-accumulation");
  if (max_sms != 0) words.push_back(text("max-sms={}", max_sms));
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
    const KRanges ranges{groups, x_storage(spec).encoding == Encoding::plain ? 1 : kFp8Tokens};
    for (int32_t i = 0; i < groups.segments(); ++i) {
      segments.push_back(spec.task == Task::weight_gradient ? ranges.range(i) : groups.segment(i));
    }
  }
  std::erase_if(segments, [](Segment segment) { return segment.rows == 0; });
  return segments;
}

int64_t longest_segment(const Case& spec) {
  int32_t most = 0;
  for (const Segment segment : segments_of(spec)) most = std::max(most, segment.rows);
  return most;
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
                 out_cols(spec), spec.experts, spec.routing.top_k);
  }
  if (spec.task == Task::chain) words += text(" chain qkv={} attention={}", spec.qkv_width, spec.attention_width);
  if (spec.grouping != Grouping::none) words += text(" {} experts={}", name(spec.grouping), spec.experts);
  if (spec.batches != 1) words += text(" batches={}", spec.batches);
  if (spec.broadcast_x) words += " x.broadcast";
  if (spec.broadcast_w) words += " w.broadcast";
  words += type_departures(spec) + departures("x", spec.x) + departures("w", spec.w) + departures("out", spec.out);
  for (const std::string& word : mode_words(spec)) words += " " + word;
  return spec.label.empty() ? words : text("{} ({})", words, spec.label);
}

}  // namespace matmill::measure
