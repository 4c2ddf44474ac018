#include "measure/cases/model_plan.hpp"

#include <algorithm>
#include <numeric>
#include <set>

#include "core/text.hpp"
#include "kernels/packed_layout.cuh"
#include "measure/cases/routing.hpp"
#include "tuning/signature.hpp"

namespace matmill::measure {
namespace {

constexpr int64_t kMostChoices = 1 << 26;

/// The same weights with 16-bit activations.
ModelFormat weight_only(ModelFormat stored) {
  const Encoding w = traits(stored.format).w;
  const auto* found =
      std::ranges::find_if(kFormats, [&](Format one) { return is_weight_only(one) && takes_weights(one, w); });
  if (found == kFormats.end() || is_weight_only(stored.format)) return stored;
  stored.format = *found;
  stored.w_encoding = w;
  return stored;
}

/// A dense case of the gemm's shape, with the types that it has in this format.
Case typed_case(const Model& model, const ModelGemm& gemm, ModelFormat stored, int64_t tokens) {
  if (gemm.experts > 0 && stored.experts) stored.format = *stored.experts;
  const bool stays_plain = !gemm.quantized || (stored.is_own && gemm.stored_plain);
  if (is_plain(stored.format) ? stored.is_own : stays_plain)
    stored.format = model.type == DType::f16 ? Format::fp16 : Format::bf16;
  if (gemm.experts > 0 && !has_layers(stored.format)) stored = weight_only(stored);
  Case spec = dense_case(stored.format, tokens, gemm.n, gemm.k);
  spec.suite = "model";
  spec.label = text("{} x{}, {} token{}", gemm.name, gemm.count, tokens, tokens == 1 ? "" : "s");
  spec.calls = gemm.count;
  spec.batches = gemm.batches;
  spec.activation_type = model.type;
  spec.quantizes_x = true;
  spec.w_encoding = stored.w_encoding;
  spec.group_size = stored.group_size;
  spec.asymmetric = stored.asymmetric;
  spec.epilogue.activation = gemm.activation;
  if (gemm.bias) spec.bias_type = out_type(spec);
  return spec;
}

/// convert() gives each row of a joined weight its own scale, and joins none whose parts would share a block of rows.
std::vector<Case> joined_cases(Case spec, const std::vector<int64_t>& parts) {
  const EncodingTraits w = traits(w_storage(spec).encoding);
  const int64_t block = w.packs ? packed::kSlabRows : std::max(w.block.rows, 1);
  if (std::any_of(parts.begin(), parts.end() - 1, [&](int64_t rows) { return rows % block != 0; })) {
    spec.epilogue = {};
    std::vector<Case> apart(parts.size(), spec);
    for (std::size_t i = 0; i < parts.size(); ++i) apart[i].n = parts[i];
    return apart;
  }
  if (spec.format == Format::fp8_tensor) spec.format = Format::fp8_row;
  if (spec.w_encoding == Encoding::fp8_tensor) spec.w_encoding = Encoding::fp8_row;
  spec.w.tensor_scale_per_row = w.outer == OuterScale::tensor_scale;
  return {spec};
}

/// A step waits for its slowest GPU, so the experts are those of the one that gets the most rows.
LayerRouting busiest_routing(const ModelPlan& plan, const ModelGemm& layer, int64_t tokens) {
  const auto [tp, ep] = plan.parallelism;
  const int64_t routed = tokens * std::max<int64_t>(ep / tp, 1);
  require(routed * layer.top_k <= kMostChoices, "{} tokens would each pick {} experts; lower --tokens to {} picks",
          routed, layer.top_k, kMostChoices);
  const auto experts = static_cast<int32_t>(layer.experts * ep);
  LayerRouting routing = random_routing(routed, layer.top_k, experts + layer.empty_experts, plan.seed);
  std::ranges::replace_if(
      routing.ids, [&](int32_t expert) { return expert >= experts; }, -1);
  if (ep == 1) return routing;
  std::vector<int64_t> rows(ep);
  for (const int32_t expert : routing.ids) {
    if (expert >= 0) ++rows[expert / layer.experts];
  }
  routing.expert_map.assign(layer.experts * ep, -1);
  const auto first = routing.expert_map.begin() + (std::ranges::max_element(rows) - rows.begin()) * layer.experts;
  std::iota(first, first + layer.experts, 0);
  return routing;
}

/// One layer, or two grouped products where moe() lacks the format or the activation.
std::vector<Case> expert_cases(Case spec, const ModelGemm& layer, LayerRouting routing) {
  spec.task = Task::layer;
  spec.experts = layer.experts;
  spec.m = std::ssize(routing.ids) / routing.top_k;
  spec.routing = std::move(routing);
  if (has_layers(spec.format) && layer.activation != Activation::none) {
    if (layer.swiglu_parameters) spec.epilogue.swiglu = kGptOssSwiglu;
    spec.variant.weights_on_input = layer.weights_on_input;
    return {spec};
  }
  std::vector<int32_t> rows(layer.experts);
  for (const Segment segment : segments_of(spec)) rows[segment.expert] = segment.rows;
  const Case grouped = grouped_case(spec.format, Grouping::offsets, rows, spec.n, spec.k);
  spec.task = Task::product;
  spec.grouping = grouped.grouping;
  spec.index = grouped.index;
  spec.m = grouped.m;
  spec.routing = {};
  spec.epilogue = {};
  Case down = spec;
  down.n = spec.k;
  down.k = layer.down_k;
  return {spec, down};
}

std::vector<Case> cases_of(const ModelPlan& plan, const ModelGemm& call, const ModelFormat& format, int64_t tokens) {
  const Case spec = typed_case(plan.model, call, format, tokens);
  if (call.experts > 0) return expert_cases(spec, call, busiest_routing(plan, call, tokens));
  return call.parts.empty() ? std::vector{spec} : joined_cases(spec, call.parts);
}

/// What vLLM's plug-in calls for a weight, or for a call with an activation.
std::vector<Case> served_cases(const ModelPlan& plan, const ModelGemm& gemm, const ModelFormat& format,
                               int64_t tokens) {
  constexpr int64_t kVocabularyUnit = 64;
  Case spec = typed_case(plan.model, gemm, format, tokens);
  if (spec.format == Format::fp8_tensor) spec.format = Format::fp8_row;
  if (spec.w_encoding == Encoding::fp8_tensor) spec.w_encoding = Encoding::fp8_row;
  const bool has_fp8_x = spec.format == Format::fp8_row || spec.format == Format::fp8_block || is_w4a8(spec.format);
  if (!has_fp8_x && !is_plain(spec.format) && !is_weight_only(spec.format)) return {};
  spec.static_scales = spec.format == Format::fp8_row && plan.model.own_format && plan.model.own_format->static_scales;
  if (gemm.name == "head") spec.n = round_up(spec.n * plan.parallelism.tp, kVocabularyUnit) / plan.parallelism.tp;
  if (gemm.swiglu_parameters && traits(spec.format).w == Encoding::mxfp4)
    spec.n = round_up(spec.n, 2 * packed::kSlabRows);
  std::vector<Case> cases =
      gemm.experts > 0 ? expert_cases(spec, gemm, busiest_routing(plan, gemm, tokens)) : std::vector{spec};
  if (gemm.bias && gemm.experts == 0) {  // one rank adds it, or the engine does
    cases.push_back(spec);
    cases.back().bias_type.reset();
  }
  // A checkpoint's tensor scales are spread over the rows. Weights that are quantized as they load have one.
  for (std::size_t i = 0, count = cases.size(); spec.format == Format::nvfp4_a16 && i < count; ++i) {
    if (!format.is_own) cases.push_back(cases[i]);
    cases[i].w.tensor_scale_per_row = true;
  }
  return cases;
}

/// The cases that `cases_for` gives for each gemm, in the plan's formats and at its counts of tokens.
template <class CasesFor>
std::vector<Case> all_cases(const ModelPlan& plan, const std::vector<ModelGemm>& gemms, CasesFor cases_for) {
  std::vector<Case> all;
  for (const ModelFormat& format : plan.formats) {
    for (const ModelGemm& gemm : gemms) {
      for (const int64_t m : plan.tokens) std::ranges::move(cases_for(plan, gemm, format, m), std::back_inserter(all));
    }
  }
  return all;
}

std::vector<Case> distinct(std::vector<Case> cases) {
  std::set<std::string> seen;
  std::erase_if(cases, [&](const Case& spec) { return !seen.insert(summary(spec)).second; });
  return cases;
}

double weight_bytes(const Model& model, const ModelFormat& format) {
  const auto bytes = [&](const ModelGemm& gemm) {
    const Storage storage = w_storage(typed_case(model, gemm, format, 1));
    const Tensor tensor = describe(storage, std::max<int64_t>(gemm.experts, gemm.batches), gemm.n, gemm.k);
    return static_cast<double>(gemm.count) * static_cast<double>(storage_bytes(tensor));
  };
  double sum = bytes({.name = "embedding", .n = 1, .k = model.embedding_elements, .quantized = false});
  for (const ModelGemm& gemm : model.weights) sum += bytes(gemm);
  return sum;
}

bool is_with_constant_weights(const report::ResultRow& row) {
  return row.mode.find("constant-weights") != std::string::npos;
}

void add_time(std::optional<double>& total, const std::optional<double>& time, int64_t count) {
  total = total && time ? std::optional(*total + *time * static_cast<double>(count)) : std::nullopt;
}

report::ModelStep step_of(const ModelPlan& plan, const std::vector<report::ResultRow>& rows, const ModelFormat& format,
                          int64_t tokens, bool constant_weights) {
  const Format named = is_plain(format.format) ? format.experts.value_or(format.format) : format.format;
  report::ModelStep step{std::string(name(named)),         tokens, constant_weights, 0.0, 0.0,
                         weight_bytes(plan.model, format), {}};
  const auto lacks = [&](std::string_view part) { step.lacks += text("{}{}", step.lacks.empty() ? "" : ", ", part); };
  bool has_roofline = false;
  for (const ModelGemm& call : plan.model.calls) {
    for (const Case& spec : cases_of(plan, call, format, tokens)) {
      const auto found = std::ranges::find_if(rows, [&](const report::ResultRow& row) {
        return row.chosen && row.time_us && row.suite == spec.suite && row.label == spec.label &&
               row.format == name(spec.format) && row.n == spec.n && row.k == spec.k &&
               is_with_constant_weights(row) == constant_weights;
      });
      const report::ResultRow row = found == rows.end() ? report::ResultRow{} : *found;
      add_time(step.time_us, row.time_us, call.count);
      add_time(step.baseline_us, row.baseline_us, call.count);
      if (!row.time_us) lacks("a time for " + call.name);
      has_roofline |= has_experts(spec);
      if (!has_experts(spec) && (step.baseline_name.empty() || !is_plain(spec.format)))
        step.baseline_name = row.baseline_name;
    }
  }
  if (has_roofline) step.baseline_name += ", experts at their roofline";
  if (!step.baseline_us) step.baseline_name.clear();
  for (const std::string& part : plan.model.not_derived) lacks(part.substr(0, part.find(':')));
  return step;
}

}  // namespace

std::vector<Case> ModelPlan::cases() const { return distinct(all_cases(*this, model.calls, cases_of)); }

std::vector<Case> ModelPlan::cases_to_tune() const {
  if (tokens.empty()) return {};
  const auto bucket_of = [](int64_t m) { return tuning::Signature{{}, m}.bucket().m; };
  ModelPlan wider = *this;
  for (int64_t m = 1; m < std::ranges::max(tokens); m = bucket_of(m + 1)) {
    if (std::ranges::count(tokens, m, bucket_of) == 0) wider.tokens.push_back(m);
  }
  for (const ModelFormat& format : formats) wider.formats.push_back(weight_only(format));
  std::vector<ModelGemm> served;
  std::ranges::copy_if(model.weights, std::back_inserter(served), [](const auto& gemm) { return gemm.experts == 0; });
  std::ranges::copy_if(model.calls, std::back_inserter(served),
                       [](const auto& gemm) { return gemm.activation != Activation::none; });
  std::vector<Case> all = wider.cases();
  std::ranges::move(all_cases(wider, served, served_cases), std::back_inserter(all));
  return distinct(std::move(all));
}

report::ModelFacts ModelPlan::facts() const {
  report::ModelFacts facts{name, parallelism.tp, parallelism.ep, {}, model.not_derived};
  for (const ModelGemm& gemm : model.weights) {
    facts.products.push_back({gemm.name, gemm.count, gemm.n, gemm.k, std::max<int64_t>(gemm.experts, gemm.batches)});
  }
  return facts;
}

std::vector<report::ModelStep> ModelPlan::steps(const std::vector<report::ResultRow>& rows) const {
  const bool has_both = std::ranges::any_of(rows, is_with_constant_weights);
  std::vector<report::ModelStep> all;
  for (const int64_t m : tokens) {
    for (const ModelFormat& format : formats) {
      all.push_back(step_of(*this, rows, format, m, false));
      if (has_both) all.push_back(step_of(*this, rows, format, m, true));
    }
  }
  return all;
}

}  // namespace matmill::measure
