// The `matmill` command.
#pragma once

#include <string>
#include <vector>

#include "cli/console.hpp"
#include "cli/selection.hpp"
#include "report/report.hpp"

namespace matmill::cli {

enum class Exit { fine = 0, wrong_result = 1, bad_usage = 2, machine_lacks = 3, interrupted = 130 };

/// `arguments` are those after the program's name. Reports every failure on the console.
Exit run_command(std::vector<std::string> arguments, Console& console);

struct BenchOptions {
  Selection selection;
  report::Method method;
  bool list = false;
  bool all_candidates = false;
  bool constant_weights = false;
  bool quiet = false;
  std::string json_path;
  std::string csv_path;
  std::string tuning_path;
  std::string html_path;
};

struct ReportOptions {
  std::string json_path;
  std::string csv_path;
  std::string html_path;
};

struct QuantizeModelOptions {
  std::string model_path;
  std::string output_path;
  std::string format;
  std::string scale_rule;
  std::optional<int> group_size;
  bool asymmetric = false;
  std::vector<std::string> ignored;
  std::vector<std::string> layer_formats;
  Selection selection;  ///< only its device
  bool quiet = false;
};

struct CompareOptions {
  std::string before_path;
  std::string after_path;
  std::string fail_over;
  std::string json_path{};
  std::string markdown_path{};
};

struct CheckOptions {
  Selection selection;
  std::vector<std::string> kinds;
  std::optional<int> random_count;
  int replays = 0;
  std::string kernel_folder;
  bool defaults_only = false;
  bool skip_large = false;
  bool quiet = false;
  bool verbose = false;
};

struct TuneOptions {
  Selection selection;
  report::Method method;
  std::vector<std::string> files;
  std::string output;
  std::optional<double> budget_seconds;
  bool constant_weights = false;
  bool retune = false;
  bool quiet = false;
};

struct FitOptions {
  std::vector<std::string> json_paths;
  std::vector<std::string> timings_paths;
  std::string source_path;
  std::string saved_path;
};

struct WarmOptions {
  Selection selection;
  std::vector<std::string> files;
};

Exit run_bench(const BenchOptions& options, Console& console);
Exit run_check(const CheckOptions& options, Console& console);
Exit run_tune(const TuneOptions& options, Console& console);
Exit run_warm(const WarmOptions& options, Console& console);
Exit run_fit(const FitOptions& options, Console& console);
Exit run_quantize(const QuantizeModelOptions& options, Console& console);
Exit run_report(const ReportOptions& options);
Exit run_compare(const CompareOptions& options, Console& console);
Exit run_info(Console& console);

std::vector<std::string_view> hazard_kind_names();

}  // namespace matmill::cli
