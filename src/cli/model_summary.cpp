#include "cli/model_summary.hpp"

#include "cli/console.hpp"
#include "core/text.hpp"

namespace matmill::cli {

std::vector<std::string> model_summary(const report::ModelFacts& model) {
  if (model.name.empty()) return {};
  std::vector<std::string> lines = {
      "", text("{} on each GPU, at TP {} and EP {}:", printable(model.name), model.tp, model.ep),
      text("  {:<28} {:>5}  {}", "product", "count", "NxK/groups")};
  for (const auto& [name, count, n, k, groups] : model.products) {
    lines.push_back(text("  {:<28} {:>5}  {}x{}{}", name, count, n, k, groups == 1 ? "" : text("/{}", groups)));
  }
  for (const std::string& part : model.not_derived) lines.push_back("  Not derived: " + printable(part));
  return lines;
}

std::vector<std::string> step_summary(const std::vector<report::ModelStep>& steps) {
  if (steps.empty()) return {};
  const auto milliseconds = [](const std::optional<double>& us) { return us ? text("{:.3f}", *us / 1e3) : "-"; };
  constexpr const char* kColumns = "  {:>7}  {:<12} {:>10} {:>11} {:>12}  {}{}{}";
  std::vector<std::string> lines = {
      "", "The model on each GPU: GEMM time per step (no attention or communication), and weight memory:",
      text(kColumns, "tokens", "format", "ms", "weights GB", "baseline ms", "baseline", "", "")};
  for (const report::ModelStep& step : steps) {
    lines.push_back(text(kColumns, step.tokens, step.format, milliseconds(step.time_us),
                         text("{:.3f}", step.weight_bytes / 1e9), milliseconds(step.baseline_us), step.baseline_name,
                         step.constant_weights ? "  constant-weights" : "",
                         step.lacks.empty() ? "" : "  # lacks " + printable(step.lacks)));
  }
  return lines;
}

}  // namespace matmill::cli
