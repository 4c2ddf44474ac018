// The flags of every subcommand. CLI11 is slow to compile, so it stays in this file.
#include "cli/command.hpp"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <new>

#include "cli/parse.hpp"
#include "core/file.hpp"
#include "core/text.hpp"
#include "core/version.hpp"
#include "measure/cases/routing.hpp"
#include "measure/cases/routing_file.hpp"
#include "measure/cases/suites.hpp"

namespace matmill::cli {
namespace {

void add_list(CLI::App& app, const std::string& flag, std::vector<std::string>& values, const std::string& form,
              const std::string& help) {
  app.add_option(flag, values, help)->delimiter(',')->type_name(form);
}

/// `target` is a number or an optional one.
template <class Number, class Target>
void add_number(CLI::App& app, const std::string& flag, Target& target, Number least, Number most,
                const std::string& help) {
  const auto store = [&target, flag, least, most](const std::string& word) {
    target = static_cast<Number>(parse_number(flag, word, least, most, std::is_integral_v<Number>));
  };
  app.add_option_function<std::string>(flag, store, help)->type_name(std::is_integral_v<Number> ? "N" : "MS");
}

void add_selection(CLI::App& app, Selection& selection) {
  constexpr int kMost = std::numeric_limits<int>::max();
  add_list(app, "--suite", selection.suites, "NAME,..", join(measure::suite_names()));
  add_list(app, "--shape", selection.shapes, "MxNxK", "A dense product, out[m, n] = x[m, k] * w[n, k]^T");
  add_list(app, "--grouped", selection.grouped_shapes, "NxK", "A grouped product with an n by k weight per expert");
  add_number(app, "--experts", selection.experts, 1, measure::kMostExperts, "Of --grouped (default 32)");
  app.add_option("--routing", selection.routing,
                 text("Of --grouped: a file of rows per expert, or one of {}", join(measure::distribution_names())))
      ->type_name("NAME|FILE");
  add_number(app, "--rows", selection.mean_rows, 0, 1 << 24, "Mean rows per expert of uniform, random and zipf (32)");
  app.add_option("--grouping", selection.grouping, "Of --grouped: offsets, starts, ends, aligned or masked")
      ->type_name("NAME");
  add_number(app, "--batch", selection.batch, 1, kMost, "Of each --shape, or else of the tflops suite (default 1)");
  add_number(app, "--sequence", selection.sequence, 1, kMost, "Of the tflops suite (default 2048)");
  add_number(app, "--hidden", selection.hidden, 1, kMost, "Of the tflops suite (default 8192)");
  app.add_option("--model", selection.model, "Every product of a model: its config.json, folder or hub name")
      ->type_name("MODEL");
  add_number(app, "--tp", selection.tp, 1, 1 << 16, "Of --model: GPUs that share each layer (default 1)");
  add_number(app, "--ep", selection.ep, 1, 1 << 16, "Of --model: GPUs that share the experts (default 1)");
  add_list(app, "--tokens", selection.tokens, "M,..", "Of --model: tokens per step (default 1,16,256)");
  add_list(app, "--format,--dtype", selection.formats, "NAME,..", join(names_of<Format>()) + ", or all");
  add_list(app, "--backend", selection.backends, "NAME,..", join(names_of(Backend::hopper)));
  app.add_option("--config", selection.config, "Only candidates whose config contains this")->type_name("TEXT");
  app.add_option("--device", selection.device, "By default the first GPU, or else the CPU")->type_name("cpu|cuda:N");
  add_number(app, "--seed", selection.seed, 0, kMost, "Of inputs, routing, random cases and broad shapes (default 0)");
  add_list(app, "--epilogue", selection.epilogue, "NAME,..", "Of every product: " + join(epilogue_names()));
  add_number(app, "--group-size", selection.group_size, 0, 128, "Of int4: 32, 64, 128 (default), or 0 for a whole row");
  app.add_flag("--asymmetric", selection.asymmetric, "Of int4: with zero points");
  app.add_flag("--quantize-x", selection.quantize_x, "Take x in 16 bits and quantize it in the call, as --model does");
  add_number(app, "--max-sms", selection.max_sms, 0, kMost, "Use at most this many multiprocessors (default 0: all)");
  app.add_flag("--batch-invariant", selection.batch_invariant, "Ask for results that do not depend on other rows");
  app.add_flag("--fast-accumulation", selection.fast_accumulation, "Let FP8 sums go unpromoted");
}

void add_report_files(CLI::App& app, std::string& csv_path, std::string& html_path) {
  app.add_option("--csv", csv_path, "Write the results as CSV")->type_name("FILE");
  app.add_option("--html", html_path, "Write the results as one page with charts")->type_name("FILE");
}

void add_report_flags(CLI::App& app, ReportOptions& options) {
  app.add_option("results", options.json_path, "A file from bench --json")->type_name("FILE")->required();
  add_report_files(app, options.csv_path, options.html_path);
}

void add_quantize_flags(CLI::App& app, QuantizeModelOptions& options) {
  app.add_option("model", options.model_path, "A plain or FP8 model in safetensors")->type_name("FOLDER")->required();
  app.add_option("-o,--output", options.output_path, "A new or empty folder")->type_name("FOLDER")->required();
  app.add_option("--format", options.format, "fp8-tensor, fp8-row, fp8-block, mxfp8, int4, mxfp4 or nvfp4")
      ->type_name("NAME")
      ->required();
  app.add_option("--scale-rule", options.scale_rule, "Of nvfp4, by default search; mse is Four Over Six")
      ->type_name("NAME");
  add_number(app, "--group-size", options.group_size, 0, 128,
             "Of int4: 32, 64, 128, or 0 for a row; by default the largest that fits");
  app.add_flag("--asymmetric", options.asymmetric, "Of int4: store zero points");
  add_list(app, "--ignore", options.ignored, "PATTERN,..", "More layers to keep as they are; * matches any text");
  add_list(app, "--layer-format", options.layer_formats, "PATTERN=NAME,..", "Another format for some layers");
  app.add_option("--device", options.selection.device, "By default the first GPU, or else the CPU")
      ->type_name("cpu|cuda:N");
  app.add_flag("--quiet", options.quiet, "Print only the summary");
}

void add_compare_flags(CLI::App& app, CompareOptions& options) {
  app.add_option("before", options.before_path, "A file from bench --json")->type_name("FILE")->required();
  app.add_option("after", options.after_path, "A later one")->type_name("FILE")->required();
  app.add_option("--fail-over", options.fail_over, "Exit with 1 if a case is this much slower, or too noisy to tell")
      ->type_name("N%");
  app.add_option("--markdown", options.markdown_path, "Write the comparison as Markdown")->type_name("FILE");
  app.add_option("--json", options.json_path, "Write the comparison as JSON")->type_name("FILE");
}

void add_method(CLI::App& app, report::Method& method) {
  app.add_flag("--sustained", method.sustained, "Run at the power limit; report watts, clock and joules");
  app.add_flag("--eager", method.eager, "Launch without a graph, so that host time counts");
  add_number(app, "--warmup", method.warmup, 0, 1 << 30, "More untimed calls before the first window");
  add_number(app, "--iterations", method.iterations, 1, 1 << 30, "Calls per window, instead of --window-ms");
  add_number(app, "--windows", method.windows, 1, 100000, "Timed windows per candidate (default 9)");
  add_number(app, "--window-ms", method.window_ms, 0.0, 6e5, "Length of a window (default 3; sustained 100)");
  add_number(app, "--rest-ms", method.rest_ms, 0.0, 6e5, "Rest before each window (default 20; sustained 0)");
  app.get_option("--iterations")->excludes("--window-ms");
  app.callback([&app, &method] {
    if (method.sustained && app.count("--window-ms") == 0) method.window_ms = 100;
    if (method.sustained && app.count("--rest-ms") == 0) method.rest_ms = 0;
  });
}

void add_bench_flags(CLI::App& app, BenchOptions& options) {
  add_selection(app, options.selection);
  app.add_flag("--list", options.list, "Of --model: time nothing, and list its products")->needs("--model");
  app.add_flag("--all-candidates", options.all_candidates, "Time every candidate, not only each back end's default");
  app.add_flag("--constant-weights", options.constant_weights, "Also time each case with the constant_weights promise");
  add_method(app, options.method);
  options.tuning_path = environment("MATMILL_TUNING");
  app.add_option("--tuning", options.tuning_path, "Also time what this tuning file picks (default $MATMILL_TUNING)")
      ->type_name("FILE");
  app.add_option("--json", options.json_path, "Write the results as JSON")->type_name("FILE");
  add_report_files(app, options.csv_path, options.html_path);
  app.add_flag("--quiet", options.quiet, "Print only wrong results and the summary");
}

void add_check_flags(CLI::App& app, CheckOptions& options) {
  add_selection(app, options.selection);
  add_list(app, "--kind", options.kinds, "NAME,..", "Only these hard cases: " + join(hazard_kind_names()));
  add_number(app, "--random", options.random_count, 0, 1000000, "Random cases (default 100 if nothing is selected)");
  add_number(app, "--replays", options.replays, 0, 1 << 30, "More replays of each graph, beside a busy second stream");
  app.add_option("--compile-into", options.kernel_folder, "Run nothing; compile the kernels for Hopper, without a GPU")
      ->type_name("FOLDER");
  app.add_flag("--defaults-only", options.defaults_only, "Only each back end's default candidate");
  app.add_flag("--skip-large", options.skip_large, "Leave out the cases with offsets past 2^31");
  app.add_flag("--quiet", options.quiet, "Print only failures and the summary");
  app.add_flag("--verbose", options.verbose, "Name each case and candidate before it runs");
}

void add_tune_flags(CLI::App& app, TuneOptions& options) {
  app.add_option("files", options.files, "Recorded problems, TunableOp files, or tuning files to make anew")
      ->type_name("FILE");
  options.output = environment("MATMILL_TUNING");
  if (options.output.empty()) options.output = "matmill-tuning.jsonl";
  app.add_option("-o,--output", options.output,
                 "The tuning file to add to (default $MATMILL_TUNING or matmill-tuning.jsonl)")
      ->type_name("FILE");
  const auto store = [&options](const std::string& word) { options.budget_seconds = parse_seconds("--budget", word); };
  app.add_option_function<std::string>("--budget", store, "Stop after about this long: 90, 90s, 5m or 1h")
      ->type_name("TIME");
  app.add_flag("--retune", options.retune, "Also tune what the file already has");
  add_selection(app, options.selection);
  app.add_flag("--constant-weights", options.constant_weights, "Also tune each case with the constant_weights promise");
  add_method(app, options.method);
  app.add_flag("--quiet", options.quiet, "Print only wrong results and the summary");
}

void add_warm_flags(CLI::App& app, WarmOptions& options) {
  app.add_option("files", options.files, "Tuning files, recorded problems or TunableOp files")->type_name("FILE");
  add_selection(app, options.selection);
}

void add_fit_flags(CLI::App& app, FitOptions& options) {
  app.add_option("results", options.json_paths, "Files from bench --suite broad --all-candidates --json")
      ->type_name("FILE");
  app.add_option("--timings", options.timings_paths, "Files that --save wrote")->type_name("FILE");
  CLI::Option* output = app.add_option("-o,--output", options.source_path,
                                       "Write the result as a replacement for src/backends/hopper/fitted.cpp")
                            ->type_name("FILE");
  app.add_option("--save", options.saved_path, "Fit nothing, and write the timings in a compact form")
      ->type_name("FILE")
      ->excludes(output);
}

Exit exit_for(ErrorCode code) {
  if (code == ErrorCode::invalid_argument) return Exit::bad_usage;
  return code == ErrorCode::internal ? Exit::wrong_result : Exit::machine_lacks;
}

Exit parse_and_run(std::vector<std::string> arguments, Console& console) {
  CLI::App app("Matrix multiplications for large language models: verified, then timed.", "matmill");
  app.set_version_flag("--version", text("matmill {}", kVersion));
  app.require_subcommand(1);
  app.footer("Exit status: 0 fine; 1 a wrong result; 2 bad usage or input; 3 the machine lacks something.");
  BenchOptions bench;
  CheckOptions check;
  add_bench_flags(*app.add_subcommand("bench", "Verify and time products; by default the quick suite"), bench);
  add_check_flags(*app.add_subcommand("check", "Verify every candidate; by default on the built-in hard cases"), check);
  TuneOptions tune;
  WarmOptions warm;
  add_tune_flags(*app.add_subcommand("tune", "Find each problem's fastest candidate, and keep it in a tuning file"),
                 tune);
  add_warm_flags(*app.add_subcommand("warm", "Compile the kernels of a file or a model ahead of deployment"), warm);
  FitOptions fit;
  add_fit_flags(*app.add_subcommand("fit", "Refit the default choice to saved results, and report its regret"), fit);
  ReportOptions report;
  CompareOptions compare;
  add_report_flags(*app.add_subcommand("report", "Write saved results as a page or as CSV"), report);
  add_compare_flags(*app.add_subcommand("compare", "Compare the saved results of two runs"), compare);
  QuantizeModelOptions quantize;
  add_quantize_flags(*app.add_subcommand("quantize", "Write a model in FP8 or 4 bits, for compressed-tensors"),
                     quantize);
  app.add_subcommand("info", "Show devices, libraries and caches");

  std::vector<std::string_view> commands;
  for (const CLI::App* command : app.get_subcommands({})) commands.emplace_back(command->get_name());
  if (!arguments.empty() && !arguments.front().starts_with('-')) {
    arguments.front() = commands[find_name("command", arguments.front(), commands)];
  }
  std::ranges::reverse(arguments);
  try {
    app.parse(arguments);
  } catch (const CLI::CallForHelp&) {
    console.line(app.help());
    return Exit::fine;
  } catch (const CLI::CallForVersion& version) {
    console.line(version.what());
    return Exit::fine;
  } catch (const CLI::ParseError& error) {
    if (app.get_subcommands().empty())
      fail(ErrorCode::invalid_argument, "name a command: {}; see --help", join(commands));
    fail(ErrorCode::invalid_argument, "{}; see matmill {} --help", error.what(),
         app.get_subcommands().front()->get_name());
  }
  if (app.got_subcommand("bench")) return run_bench(bench, console);
  if (app.got_subcommand("tune")) return run_tune(tune, console);
  if (app.got_subcommand("warm")) return run_warm(warm, console);
  if (app.got_subcommand("fit")) return run_fit(fit, console);
  if (app.got_subcommand("quantize")) return run_quantize(quantize, console);
  if (app.got_subcommand("report")) return run_report(report);
  if (app.got_subcommand("compare")) return run_compare(compare, console);
  return app.got_subcommand("check") ? run_check(check, console) : run_info(console);
}

}  // namespace

Exit run_command(std::vector<std::string> arguments, Console& console) {
  try {
    const Exit status = parse_and_run(std::move(arguments), console);
    if (status == Exit::fine) console.require_written();
    return status;
  } catch (const Error& error) {
    console.error(error.what());
    return exit_for(error.code());
  } catch (const std::bad_alloc&) {
    console.error("the host is out of memory; use a smaller problem");
    return Exit::machine_lacks;
  } catch (const std::exception& error) {
    console.error(error.what());
    return Exit::wrong_result;
  }
}

}  // namespace matmill::cli
