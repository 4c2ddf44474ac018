#include "measure/tune/from_signature.hpp"

#include <algorithm>
#include <map>

#include "core/layer_pass.hpp"
#include "core/parse.hpp"
#include "core/text.hpp"
#include "core/text_file.hpp"
#include "measure/cases/cost.hpp"
#include "measure/cases/routing.hpp"
#include "measure/cases/routing_file.hpp"
#include "measure/tune/tuner.hpp"

namespace matmill::measure {
namespace {

/// The words of a signature: "name=value", or a bare name.
class Words {
 public:
  explicit Words(const std::vector<std::string>& words) {
    for (const std::string& word : words) {
      const std::size_t equals = std::min(word.find('='), word.size());
      values_[word.substr(0, equals)] = word.substr(std::min(equals + 1, word.size()));
    }
  }

  [[nodiscard]] bool has(const std::string& key) const { return values_.contains(key); }

  [[nodiscard]] const std::string& at(const std::string& key) const {
    require(has(key), "the problem lacks {}=", key);
    return values_.at(key);
  }

  [[nodiscard]] int32_t size_or(const std::string& key, int32_t fallback) const {
    return has(key) ? parse_size(key, at(key), 0) : fallback;
  }

  /// The enumeration's first value if the word is missing.
  template <class Enum>
  [[nodiscard]] Enum named(const std::string& key) const {
    return has(key) ? parse_name<Enum>(key, at(key)) : Enum{};
  }

  [[nodiscard]] Layout layout(const std::string& role) const {
    return {.transposed = has(role + ".transposed"),
            .padding = size_or(role + ".padding", 0),
            .offset = int64_t{size_or(role + ".alignment", 0)} % 16 * 8 / bits_of(named<DType>(role)),
            .column_major_scales = has(role + ".scales"),
            .tensor_scale_per_row = has(role + ".tensor-scale-per-row")};
  }

 private:
  std::map<std::string, std::string> values_;
};

/// The case's task, sizes and groups.
Case shaped(const Words& words, Format format, int32_t m, const Popularity& popularity) {
  constexpr int64_t kMostRoutedRows = 1 << 24;
  constexpr int64_t kMostDrawingSteps = int64_t{1} << 34;  // each pick walks through the experts
  const int32_t n = parse_size("n", words.at("n"));
  const int32_t k = parse_size("k", words.at("k"));
  if (!words.has("experts")) return dense_case(format, m, n, k);
  const int32_t experts = parse_size("experts", words.at("experts"), 1, kMostExperts);
  const int32_t top_k = words.has("layer") ? parse_size("top-k", words.at("top-k"), 1, 1024) : 1;
  require(int64_t{m} * top_k <= kMostRoutedRows, "it routes more than {} rows", kMostRoutedRows);
  if (!words.has("layer")) {
    const auto grouping = words.named<Grouping>("grouping");
    Case spec = grouped_case(format, grouping, rows_filling(m, grouping, popularity(experts)), n, k);
    if (words.has("weight-gradient")) spec.task = Task::weight_gradient;
    return spec;
  }
  const bool mapped = words.has("global-experts");
  const int32_t global = mapped ? parse_size("global-experts", words.at("global-experts"), 1, kMostExperts) : experts;
  require(int64_t{m} * top_k * global <= kMostDrawingSteps, "it has too many tokens to route over {} experts", global);
  LayerRouting routing;
  routing.top_k = top_k;
  for (int32_t id = 0; mapped && id < global; ++id) routing.expert_map.push_back(id < experts ? id : -1);
  Case spec = layer_case(format, experts, k, n / 2, std::move(routing));
  spec.m = m;
  spec.n = n;
  spec.variant = {words.has("weights-on-input"), words.has("gate-up-order"), words.has("down-order"), {}};
  if (words.has("down.group")) spec.variant.down_group_size = words.size_or("down.group", 0);
  if (words.has("forward-pass")) spec.pass = Pass::forward;
  if (words.has("backward-pass")) spec.pass = Pass::backward;
  std::ranges::transform(gradient_parts({}), spec.gradients.begin(), [&](const GradientPart& part) {
    const std::string key = tuning::as_word(part.name);
    return words.has(key) ? std::optional(words.named<DType>(key)) : std::nullopt;
  });
  return spec;
}

void set_types(const Words& words, Case& spec) {
  const auto x = words.named<DType>("x");
  const auto w = words.named<DType>("w");
  spec.quantizes_x = words.has("quantize-x");
  spec.static_scales = words.has("static-scales");
  if (x == DType::f16 || spec.quantizes_x) spec.activation_type = x;
  if (x == DType::e5m2) spec.x_fp8_type = x;
  if (w == DType::e5m2) spec.w_fp8_type = w;
  spec.w_encoding = words.named<Encoding>("w.encoding");
  spec.group_size = words.size_or("group", spec.group_size);
  spec.asymmetric = words.has("asymmetric");
  spec.packed = words.has("w.packed");
  spec.quantized_out = words.has("out.encoding");
  const auto out = words.named<DType>("out");
  if (!spec.quantized_out && out != out_type(spec)) spec.out_type = out;
  if (words.has("bias")) spec.bias_type = words.named<DType>("bias");
}

}  // namespace

tuning::Signature checked_signature(const Case& spec) {
  const auto padded = [](int64_t size, int64_t padding) { return static_cast<double>(size + padding); };
  const int64_t padding = std::max({spec.x.padding, spec.w.padding, spec.out.padding});
  const double side = padded(std::max({spec.m, spec.n, spec.k}), padding);
  require(memory_bytes(spec, 1) < 1e15 && side * side * padded(spec.batches, spec.experts) < 1e18,
          "it is too large for any device");
  return signature_of(spec);
}

Case unrouted_case_of(const tuning::Signature& signature, const Popularity& popularity) {
  const std::vector<std::string> parts = split(signature.words, " ");
  require(!parts.empty(), "the problem is empty");
  const Words words(parts);
  Case spec = shaped(words, parse_format(parts[0]), parse_size("m", text("{}", signature.m)), popularity);
  set_types(words, spec);
  spec.x = words.layout("x");
  spec.w = words.layout("w");
  spec.out = words.layout("out");
  if (words.has("batches")) spec.batches = parse_size("batches", words.at("batches"));
  spec.broadcast_x = words.has("x.broadcast");
  spec.broadcast_w = words.has("w.broadcast");
  if (words.has("activation")) spec.epilogue.activation = words.named<Activation>("activation");
  if (words.has("swiglu-parameters")) spec.epilogue.swiglu = kGptOssSwiglu;
  spec.epilogue.accumulate = words.has("accumulate");
  spec.options.backend = words.named<Backend>("backend");
  spec.options.fast_accumulation = words.has("fast-accumulation");
  spec.options.constant_weights = words.has("constant-weights");
  spec.options.batch_invariant = words.has("batch-invariant");
  spec.options.max_sms = words.size_or("max-sms", 0);
  // An entry for anything else would never be found.
  const tuning::Signature rebuilt = checked_signature(spec);
  require(rebuilt == signature, "the tuner cannot build [{}]; the nearest is [{}]", signature.words, rebuilt.words);
  return spec;
}

void route(Case& spec, const Popularity& popularity) {
  LayerRouting& routing = spec.routing;
  if (spec.task != Task::layer || !routing.ids.empty()) return;
  const auto experts = routing.expert_map.empty() ? spec.experts : static_cast<int32_t>(routing.expert_map.size());
  routing.ids = skewed_routing(spec.m, routing.top_k, popularity(experts)).ids;
}

Case case_of(const tuning::Signature& signature, const Popularity& popularity) {
  Case spec = unrouted_case_of(signature, popularity);
  route(spec, popularity);
  return spec;
}

}  // namespace matmill::measure
