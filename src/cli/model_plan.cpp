#include "cli/model_plan.hpp"

#include <algorithm>
#include <numeric>

#include "cli/parse.hpp"
#include "cli/selection.hpp"
#include "core/text.hpp"
#include "measure/cases/routing.hpp"

namespace matmill::cli {
namespace {

constexpr int64_t kMostTokens = 1 << 20;
constexpr int64_t kMostChoices = 1 << 26;

Format unquantized(Format format) { return is_plain(format) ? format : Format::bf16; }

Format format_for(const measure::ModelGemm& gemm, Format format) {
  return gemm.quantized ? format : unquantized(format);
}

std::string label_of(const measure::ModelGemm& gemm, int64_t tokens) {
  return text("{} x{}, {} token{}", gemm.name, gemm.count, tokens, tokens == 1 ? "" : "s");
}

double stored_bytes(Format format, int64_t batches, int64_t rows, int64_t cols) {
  const Storage storage = measure::w_storage(measure::dense_case(format, 1, rows, cols));
  return static_cast<double>(storage_bytes(describe(storage, batches, rows, cols)));
}

void add_time(std::optional<double>& total, const std::optional<double>& time, int64_t count) {
  total = total && time ? std::optional(*total + *time * static_cast<double>(count)) : std::nullopt;
}

}  // namespace

ModelPlan::ModelPlan(const Selection& selection)
    : path_(selection.model), parallelism_{selection.tp.value_or(1), selection.ep.value_or(1)}, seed_(selection.seed) {
  if (path_.empty()) {
    require(!selection.tp && !selection.ep && selection.tokens.empty(),
            "--tp, --ep and --tokens describe how a model runs; name its config.json with --model");
    return;
  }
  for (const std::string& word : selection.tokens) {
    const auto count = static_cast<int64_t>(parse_number("--tokens", word, 1, kMostTokens, true));
    if (std::ranges::count(tokens_, count) == 0) tokens_.push_back(count);
  }
  if (tokens_.empty()) tokens_ = {1, 16, 256};
  formats_ = selected_formats(selection);
  if (formats_.empty()) formats_ = {Format::bf16, Format::fp8_block, Format::int4};
  model_ = measure::read_model_config(path_, parallelism_);
  if (model_.gemms.empty()) {
    fail(ErrorCode::invalid_argument, "nothing can be derived from {} ({}); give its shapes with --shape", path_,
         model_.not_derived.front());
  }
}

/// A step waits for its slowest GPU, so these are the rows of the one that has the most.
std::vector<int32_t> ModelPlan::expert_rows(int64_t tokens) const {
  const int64_t routed = tokens * std::max<int64_t>(parallelism_.ep / parallelism_.tp, 1);
  require(routed * model_.top_k <= kMostChoices, "{} tokens would each pick {} experts; lower --tokens to {} picks",
          routed, model_.top_k, kMostChoices);
  const int64_t local = model_.experts / parallelism_.ep;
  std::vector<std::vector<int32_t>> gpus(parallelism_.ep, std::vector<int32_t>(local));
  const measure::LayerRouting routing = measure::random_routing(routed, model_.top_k, model_.experts, seed_);
  for (const int32_t expert : routing.ids) ++gpus[expert / local][expert % local];
  return *std::ranges::max_element(gpus, {},
                                   [](const auto& rows) { return std::accumulate(rows.begin(), rows.end(), 0); });
}

std::vector<measure::Case> ModelPlan::cases() const {
  std::vector<measure::Case> cases;
  for (const Format selected : formats_) {
    for (const measure::ModelGemm& gemm : model_.gemms) {
      const Format format = format_for(gemm, selected);
      for (const int64_t tokens : tokens_) {
        const std::string label = label_of(gemm, tokens);
        const auto is_same = [&](const measure::Case& other) { return other.format == format && other.label == label; };
        if (std::ranges::any_of(cases, is_same)) continue;
        cases.push_back(gemm.experts == 0
                            ? measure::dense_case(format, tokens, gemm.n, gemm.k)
                            : measure::grouped_case(format, Grouping::offsets, expert_rows(tokens), gemm.n, gemm.k));
        cases.back().suite = "model";
        cases.back().label = label;
        cases.back().calls = gemm.count;
      }
    }
  }
  return cases;
}

std::vector<std::string> ModelPlan::description() const {
  if (path_.empty()) return {};
  std::vector<std::string> lines = {
      "", text("{} on each GPU, at TP {} and EP {}:", path_, parallelism_.tp, parallelism_.ep),
      text("  {:<16} {:>5}  {}", "product", "count", "NxK/experts")};
  for (const measure::ModelGemm& gemm : model_.gemms) {
    lines.push_back(text("  {:<16} {:>5}  {}x{}{}{}", gemm.name, gemm.count, gemm.n, gemm.k,
                         gemm.experts == 0 ? "" : text("/{}", gemm.experts), gemm.quantized ? "" : ", not quantized"));
  }
  for (const std::string& part : model_.not_derived) lines.push_back("  Not derived: " + part);
  return lines;
}

double ModelPlan::weight_bytes(Format format) const {
  double bytes = stored_bytes(unquantized(format), 1, 1, model_.embedding_elements);
  for (const measure::ModelGemm& gemm : model_.gemms) {
    bytes += static_cast<double>(gemm.count) *
             stored_bytes(format_for(gemm, format), std::max(gemm.experts, 1), gemm.n, gemm.k);
  }
  return bytes;
}

report::ModelStep ModelPlan::step(const std::vector<report::ResultRow>& rows, Format format, int64_t tokens,
                                  bool constant_weights) const {
  report::ModelStep step{std::string(name(format)), tokens, constant_weights, 0.0, 0.0, weight_bytes(format), {}};
  const auto lacks = [&](std::string_view part) { step.lacks += text("{}{}", step.lacks.empty() ? "" : ", ", part); };
  for (const measure::ModelGemm& gemm : model_.gemms) {
    const std::string label = label_of(gemm, tokens);
    std::optional<double> chosen;
    std::optional<double> baseline;
    for (const report::ResultRow& row : rows) {
      if (row.suite != "model" || row.label != label || row.format != name(format_for(gemm, format))) continue;
      if ((row.mode.find("constant-weights") != std::string::npos) != constant_weights) continue;
      if (row.chosen) chosen = row.time_us;
      if (row.baseline) baseline = row.time_us;
    }
    add_time(step.time_us, chosen, gemm.count);
    add_time(step.baseline_us, baseline, gemm.count);
    if (!chosen) lacks("a time for " + gemm.name);
  }
  for (const std::string& part : model_.not_derived) lacks(part.substr(0, part.find(':')));
  return step;
}

std::vector<report::ModelStep> ModelPlan::steps(const std::vector<report::ResultRow>& rows) const {
  const bool has_both = std::ranges::any_of(
      rows, [](const report::ResultRow& row) { return row.mode.find("constant-weights") != std::string::npos; });
  std::vector<report::ModelStep> steps;
  for (const int64_t tokens : tokens_) {
    for (const Format format : formats_) {
      steps.push_back(step(rows, format, tokens, false));
      if (has_both) steps.push_back(step(rows, format, tokens, true));
    }
  }
  return steps;
}

std::vector<std::string> step_summary(const std::vector<report::ModelStep>& steps) {
  if (steps.empty()) return {};
  const auto milliseconds = [](const std::optional<double>& us) { return us ? text("{:.3f}", *us / 1e3) : "-"; };
  std::vector<std::string> lines = {
      "", "The model on each GPU: GEMM time per step (no attention or communication), and weight memory:",
      text("  {:>7}  {:<12} {:>10} {:>12} {:>11}", "tokens", "format", "ms", "cuBLASLt ms", "weights GB")};
  for (const report::ModelStep& step : steps) {
    lines.push_back(text("  {:>7}  {:<12} {:>10} {:>12} {:>11.3f}{}{}", step.tokens, step.format,
                         milliseconds(step.time_us), milliseconds(step.baseline_us), step.weight_bytes / 1e9,
                         step.constant_weights ? "  constant-weights" : "",
                         step.lacks.empty() ? "" : "  # lacks " + step.lacks));
  }
  return lines;
}

}  // namespace matmill::cli
