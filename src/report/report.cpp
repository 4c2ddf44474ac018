#include "report/report.hpp"

#include <nlohmann/json.hpp>

#include "core/text.hpp"
#include "core/version.hpp"
#include "report/comparison.hpp"
#include "report/page.hpp"

namespace matmill::report {
namespace {

using Json = nlohmann::ordered_json;

template <class T>
Json or_null(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

Json fields_of(const ResultRow& row) {
  Json fields;
  fields["suite"] = row.suite;
  fields["label"] = row.label;
  fields["format"] = row.format;
  fields["m"] = row.m;
  fields["n"] = row.n;
  fields["k"] = row.k;
  fields["groups"] = row.groups;
  fields["tokens"] = or_null(row.tokens);
  fields["backend"] = row.backend;
  fields["config"] = row.config;
  fields["chosen"] = row.chosen;
  fields["baseline"] = row.baseline;
  fields["mode"] = row.mode;
  fields["status"] = name(row.status);
  fields["reason"] = row.reason;
  fields["time_us"] = or_null(row.time_us);
  fields["ci95_us"] = or_null(row.ci95_us);
  fields["tflops"] = or_null(row.tflops);
  fields["gbps"] = or_null(row.gbps);
  fields["roofline_us"] = or_null(row.roofline_us);
  fields["speedup"] = or_null(row.speedup);
  fields["error"] = or_null(row.error);
  fields["bound_share"] = or_null(row.bound_share);
  fields["mse"] = or_null(row.mse);
  fields["weight_copies"] = or_null(row.weight_copies);
  fields["watts"] = or_null(row.watts);
  fields["clock_mhz"] = or_null(row.clock_mhz);
  fields["joules"] = or_null(row.joules);
  fields["tuned"] = row.tuned;
  fields["tuned_speedup"] = or_null(row.tuned_speedup);
  fields["baseline_name"] = row.baseline_name;
  fields["baseline_us"] = or_null(row.baseline_us);
  fields["baseline_ci95_us"] = or_null(row.baseline_ci95_us);
  return fields;
}

Json fields_of(const Method& method) {
  Json fields;
  fields["windows"] = method.windows;
  fields["window_ms"] = method.window_ms;
  fields["rest_ms"] = method.rest_ms;
  fields["warmup"] = method.warmup;
  fields["iterations"] = or_null(method.iterations);
  fields["eager"] = method.eager;
  fields["sustained"] = method.sustained;
  return fields;
}

Json fields_of(const ModelStep& step) {
  Json fields;
  fields["format"] = step.format;
  fields["tokens"] = step.tokens;
  fields["constant_weights"] = step.constant_weights;
  fields["time_us"] = or_null(step.time_us);
  fields["baseline_us"] = or_null(step.baseline_us);
  fields["baseline_name"] = step.baseline_name;
  fields["weight_bytes"] = static_cast<std::uint64_t>(step.weight_bytes);
  fields["lacks"] = step.lacks;
  return fields;
}

std::string dump(const Json& value, int indent = -1) {
  return value.dump(indent, ' ', false, Json::error_handler_t::replace);
}

std::string csv_cell(const Json& value) {
  if (!value.is_string()) return dump(value) == "null" ? "" : dump(value);
  auto words = value.get<std::string>();
  const bool reads_as_formula = !words.empty() && words.find_first_of("=+-@") == words.find_first_not_of(" \t\r\n");
  if (reads_as_formula) words.insert(words.begin(), '\'');
  if (words.find_first_of(",\"\r\n") == std::string::npos) return words;
  std::string quoted = "\"";
  for (const char letter : words) quoted.append(letter == '"' ? 2 : 1, letter);
  return quoted + '"';
}

}  // namespace

std::string_view name(Status status) {
  return status == Status::ok ? "ok" : status == Status::wrong ? "wrong" : "unsupported";
}

std::string shape_of(const ResultRow& row) {
  if (row.mse || row.n == 0) return text("{}x{}", row.m, row.k);
  return text("{}x{}x{}{}", row.m, row.n, row.k, row.groups == 1 ? "" : text("/{}", row.groups));
}

std::string to_json(const Report& report) {
  Json file;
  file["schema"] = kReportSchema;
  file["version"] = report.version.empty() ? kVersion : report.version;
  file["device"] = report.device;
  file["method"] = fields_of(report.method);
  file["method"]["seed"] = report.seed;
  file["roofline"] = report.roofline;
  if (!report.interrupted.empty()) file["interrupted"] = report.interrupted;
  if (const ModelFacts& model = report.model; !model.name.empty()) {
    file["model"] = {{"name", model.name}, {"tp", model.tp}, {"ep", model.ep}, {"not_derived", model.not_derived}};
    for (const auto& [name, count, n, k, groups] : model.products) {
      file["products"].push_back({{"name", name}, {"count", count}, {"n", n}, {"k", k}, {"groups", groups}});
    }
  }
  for (const ModelStep& step : report.steps) file["steps"].push_back(fields_of(step));
  Json& results = file["results"] = Json::array();
  for (const ResultRow& row : report.results) {
    results.push_back(fields_of(row));
    if (row.chosen && !row.group_rows.empty()) results.back()["group_rows"] = row.group_rows;
  }
  return dump(file, 1) + '\n';
}

std::string to_json(const Comparison& comparison) {
  Json file;
  file["schema"] = "compare/1";
  file["passes"] = comparison.passes();
  file["limit"] = or_null(comparison.limit);
  file["summary"] = comparison.summary();
  file["warnings"] = comparison.warnings;
  for (const Change& change : comparison.changes) {
    const Json row = fields_of(change.row);
    Json fields;
    fields["verdict"] = name(change.verdict);
    for (const char* key : {"suite", "label", "format", "m", "n", "k", "groups", "mode", "backend"})
      fields[key] = row[key];
    fields["before_us"] = or_null(change.before_us);
    fields["after_us"] = or_null(change.after_us);
    fields["change"] = or_null(change.growth());
    fields["noise_us"] = change.noise_us;
    fields["note"] = change.note;
    file["cases"].push_back(fields);
  }
  return dump(file, 1) + '\n';
}

std::string to_html(const Report& report) {
  // Without a "<", no string can end the script element that holds the data.
  std::string data;
  for (const char letter : to_json(report)) data += letter == '<' ? "\\u003c" : std::string_view(&letter, 1);
  constexpr std::string_view kSlot = "RESULTS";
  std::string page = kReportPage;
  return page.replace(page.find(kSlot), kSlot.size(), data);
}

std::string to_csv(const Report& report) {
  std::string file;
  const Json blank = fields_of(ResultRow{});
  for (const auto& field : blank.items()) file += field.key() + ',';
  file.back() = '\n';
  for (const ResultRow& row : report.results) {
    for (const Json& value : fields_of(row)) file += csv_cell(value) + ',';
    file.back() = '\n';
  }
  return file;
}

}  // namespace matmill::report
