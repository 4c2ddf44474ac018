// Reading back what to_json() wrote.
#include "core/json.hpp"
#include "report/report.hpp"

namespace matmill::report {
namespace {

std::optional<double> real(const Json& value) {
  if (value.is_null()) return {};
  value.expect(value.number() >= 0, "it cannot be negative");
  return value.number();
}

std::optional<std::int64_t> whole(const Json& value) {
  return value.is_null() ? std::nullopt : std::optional(value.integer());
}

Status status_of(const Json& value) {
  for (const Status status : {Status::ok, Status::unsupported}) {
    if (value.string() == name(status)) return status;
  }
  value.expect(value.string() == name(Status::wrong), "it must be ok, unsupported or wrong");
  return Status::wrong;
}

ResultRow row_of(const Json& fields) {
  ResultRow row;
  row.suite = fields["suite"].string();
  row.label = fields["label"].string();
  row.format = fields["format"].string();
  row.m = fields["m"].integer();
  row.n = fields["n"].integer();
  row.k = fields["k"].integer();
  row.groups = fields["groups"].integer();
  for (const Json& rows : fields["group_rows"].items()) {
    row.group_rows.push_back(static_cast<std::int32_t>(rows.integer(0, INT32_MAX)));
  }
  row.tokens = whole(fields["tokens"]);
  row.backend = fields["backend"].string();
  row.config = fields["config"].string();
  row.chosen = fields["chosen"].flag_or(false);
  row.baseline = fields["baseline"].flag_or(false);
  row.mode = fields["mode"].string();
  row.status = status_of(fields["status"]);
  row.reason = fields["reason"].string_or("");
  row.time_us = real(fields["time_us"]);
  fields["time_us"].expect(row.status == Status::ok ? row.time_us > 0 : !row.time_us,
                           "a row has a positive time if it is ok, and otherwise none");
  row.ci95_us = real(fields["ci95_us"]);
  row.tflops = real(fields["tflops"]);
  row.gbps = real(fields["gbps"]);
  row.roofline_us = real(fields["roofline_us"]);
  row.baseline_name = fields["baseline_name"].string_or("");
  row.baseline_us = real(fields["baseline_us"]);
  row.baseline_ci95_us = real(fields["baseline_ci95_us"]);
  row.speedup = real(fields["speedup"]);
  row.error = real(fields["error"]);
  row.bound_share = real(fields["bound_share"]);
  row.mse = real(fields["mse"]);
  row.weight_copies = whole(fields["weight_copies"]);
  row.watts = real(fields["watts"]);
  row.clock_mhz = real(fields["clock_mhz"]);
  row.joules = real(fields["joules"]);
  row.tuned = fields["tuned"].flag_or(false);
  row.tuned_speedup = real(fields["tuned_speedup"]);
  return row;
}

Method method_of(const Json& fields) {
  return {static_cast<int>(fields["windows"].integer(1, INT32_MAX)),
          fields["window_ms"].number(),
          fields["rest_ms"].number(),
          fields["warmup"].integer(),
          whole(fields["iterations"]),
          fields["eager"].flag_or(false),
          fields["sustained"].flag_or(false)};
}

ModelStep step_of(const Json& fields) {
  return {fields["format"].string(),
          fields["tokens"].integer(),
          fields["constant_weights"].flag_or(false),
          real(fields["time_us"]),
          real(fields["baseline_us"]),
          static_cast<double>(fields["weight_bytes"].integer()),
          fields["lacks"].string_or(""),
          fields["baseline_name"].string_or("cuBLASLt, decoding and looping where it must")};
}

ModelFacts model_of(const Json& file) {
  const Json fields = file["model"];
  if (fields.is_null()) return {};
  ModelFacts model{fields["name"].string(), fields["tp"].integer(1), fields["ep"].integer(1), {}, {}};
  for (const Json& part : fields["not_derived"].items()) model.not_derived.push_back(part.string());
  for (const Json& one : file["products"].items()) {
    model.products.push_back({one["name"].string(), one["count"].integer(), one["n"].integer(), one["k"].integer(),
                              one["groups"].integer()});
  }
  return model;
}

/// Version 0.1 named no baseline. It took cuBLASLt in the case's own format, whatever that needed, and wrote it first.
void name_old_baselines(std::vector<ResultRow>& rows) {
  const ResultRow* baseline = nullptr;
  for (ResultRow& row : rows) {
    if (row.baseline) baseline = &row;
    if (!row.speedup || !row.baseline_name.empty() || baseline == nullptr) continue;
    const char* how = baseline->config.find("per expert") != std::string::npos ? ", once per expert"
                      : baseline->config.find("decode-") != std::string::npos  ? ", decoded first"
                                                                               : "";
    row.baseline_name = "cuBLASLt " + baseline->format + how;
    row.baseline_us = baseline->time_us;
    row.baseline_ci95_us = baseline->ci95_us;
  }
}

}  // namespace

Report read_report(const std::string& path) {
  const Json file = Json::read(path);
  file["results"].expect(file["results"].is_list(), "name a file that matmill bench --json wrote");
  file["schema"].expect(file["schema"].integer() == kReportSchema, "this version reads schema 1, so upgrade matmill");
  Report report;
  report.version = file["version"].string();
  report.device["name"] = file["device"]["name"].string();
  for (const std::string& key : file["device"].keys()) report.device[key] = file["device"][key].string();
  report.method = method_of(file["method"]);
  report.seed = file["method"]["seed"].integer();
  for (const std::string& key : file["roofline"].keys()) report.roofline[key] = file["roofline"][key].number();
  report.interrupted = file["interrupted"].string_or("");
  for (const Json& row : file["results"].items()) report.results.push_back(row_of(row));
  for (const Json& step : file["steps"].items()) report.steps.push_back(step_of(step));
  name_old_baselines(report.results);
  report.model = model_of(file);
  return report;
}

}  // namespace matmill::report
