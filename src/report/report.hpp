// The results of `matmill bench`, and the files that hold them.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace matmill::report {

constexpr int kReportSchema = 1;

/// The baseline of experts, for which cuBLASLt has no product.
constexpr std::string_view kRoofline = "roofline";

struct Method {
  int windows = 9;
  double window_ms = 3;
  double rest_ms = 20;
  std::int64_t warmup = 0;                 ///< untimed calls, beyond those that verify and calibrate
  std::optional<std::int64_t> iterations;  ///< calls per window, instead of window_ms
  bool eager = false;
  bool sustained = false;

  friend bool operator==(const Method&, const Method&) = default;
};

enum class Status { ok, unsupported, wrong };

std::string_view name(Status status);

struct ResultRow {
  std::string suite;
  std::string label;
  std::string format;
  std::int64_t m = 0;
  std::int64_t n = 0;
  std::int64_t k = 0;
  std::int64_t groups = 1;
  std::vector<std::int32_t> group_rows;  ///< of a grouped product; CSV leaves it out
  std::optional<std::int64_t> tokens;    ///< of a layer
  std::string backend;
  std::string config;
  bool chosen = false;
  bool baseline = false;  ///< this row is the case's baseline
  std::string mode = "default";
  Status status = Status::ok;
  std::string reason;
  std::optional<double> time_us;
  std::optional<double> ci95_us;
  std::optional<double> tflops;
  std::optional<double> gbps;
  std::optional<double> roofline_us;
  std::string baseline_name;  ///< what a user would run without matmill, or kRoofline
  std::optional<double> baseline_us;
  std::optional<double> baseline_ci95_us;
  std::optional<double> speedup;  ///< over that
  std::optional<double> error;
  std::optional<double> bound_share;
  std::optional<double> mse;
  std::optional<std::int64_t> weight_copies;
  std::optional<double> watts;
  std::optional<double> clock_mhz;
  std::optional<double> joules;
  bool tuned = false;                   ///< what the API runs with the tuning file
  std::optional<double> tuned_speedup;  ///< of that row over the chosen one
};

/// MxNxK/experts
std::string shape_of(const ResultRow& row);

/// The products of one step of a model on one GPU, summed.
struct ModelStep {
  std::string format;
  std::int64_t tokens = 0;
  bool constant_weights = false;
  std::optional<double> time_us;  ///< empty unless every product was timed
  std::optional<double> baseline_us;
  double weight_bytes = 0;
  std::string lacks;  ///< what was not derived or not timed
  std::string baseline_name{};
};

struct ModelProduct {
  std::string name;
  std::int64_t count = 1;
  std::int64_t n = 0;
  std::int64_t k = 0;
  std::int64_t groups = 1;  ///< experts or batches
};

/// One GPU's share.
struct ModelFacts {
  std::string name;  ///< empty if the run had no model
  std::int64_t tp = 1;
  std::int64_t ep = 1;
  std::vector<ModelProduct> products;
  std::vector<std::string> not_derived;
};

struct Report {
  std::map<std::string, std::string> device;  ///< has at least "name"
  Method method;
  std::uint64_t seed = 0;
  std::map<std::string, double> roofline;
  std::vector<ResultRow> results;
  std::string interrupted;  ///< why the run stopped early, if it did
  std::vector<ModelStep> steps;
  std::string version;  ///< of the matmill that measured it; empty for this one
  ModelFacts model{};
};

std::string to_json(const Report& report);
std::string to_csv(const Report& report);
/// One self-contained page.
std::string to_html(const Report& report);

/// Throws invalid_argument, naming the field.
Report read_report(const std::string& path);

}  // namespace matmill::report
