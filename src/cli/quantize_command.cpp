#include <algorithm>
#include <array>

#include "checkpoint/write/model_writer.hpp"
#include "cli/command.hpp"
#include "cli/interrupt.hpp"
#include "core/parse.hpp"
#include "core/text.hpp"

namespace matmill::cli {
namespace {

using checkpoint::layer_of;
using checkpoint::ModelPlan;
using checkpoint::Recipe;

Recipe recipe_named(const std::string& format) {
  using enum Encoding;
  constexpr std::array kEncodings = {fp8_tensor, fp8_row, fp8_block, mxfp8, int4, mxfp4, nvfp4};
  std::vector<std::string_view> names;
  for (const Encoding encoding : kEncodings) names.push_back(name(encoding));
  return {{.encoding = normalized(format) == "fp8" ? fp8_tensor : kEncodings[find_name("format", format, names)]}};
}

/// --group-size and --asymmetric apply to every int4 layer, and --scale-rule to those of --format.
checkpoint::Request request_of(const QuantizeModelOptions& options) {
  checkpoint::Request request = {recipe_named(options.format), !options.group_size, {}, options.ignored};
  if (!options.scale_rule.empty()) request.recipe.rule = parse_name<ScaleRule>("scale rule", options.scale_rule);
  for (const std::string& entry : options.layer_formats) {
    const std::size_t equals = entry.rfind('=');
    require(equals != std::string::npos, "--layer-format {} needs a pattern and a format, as in '*.down_proj=fp8-row'",
            entry);
    const Recipe recipe = recipe_named(entry.substr(equals + 1));
    const bool is_the_main_one = recipe.storage.encoding == request.recipe.storage.encoding;
    request.exceptions.emplace_back(entry.substr(0, equals), is_the_main_one ? request.recipe : recipe);
  }
  bool has_groups = false;
  const auto complete = [&](Recipe& recipe) {
    if (recipe.storage.encoding == Encoding::int4) {
      has_groups = true;
      recipe.storage.group_size = options.group_size.value_or(recipe.storage.group_size);
      recipe.storage.asymmetric = options.asymmetric;
    }
    recipe.validate();
  };
  complete(request.recipe);
  for (auto& [pattern, recipe] : request.exceptions) complete(recipe);
  require(has_groups || (!options.group_size && !options.asymmetric),
          "--group-size and --asymmetric go with int4, not with {}", options.format);
  return request;
}

/// Prints a line for each layer, and the closing ones.
class Report {
 public:
  Report(const ModelPlan& plan, bool is_quiet, Console& console) : plan_(plan), is_quiet_(is_quiet), console_(console) {
    for (const auto& [name, matrix] : plan.matrices) {
      if (matrix.recipe) ++counts_[matrix.recipe->name()];
      if (matrix.recipe) ++quantized_;
      if (!matrix.recipe) detail(text("kept      {}: {}", name, matrix.reason));
    }
  }

  void starting(const std::string& name) { console_.progress(started_++, quantized_, printable(layer_of(name))); }

  void done(const std::string& name, const checkpoint::Shape& shape, double error) {
    worst_ = std::max(worst_, {error, layer_of(name)});
    detail(text("{:>6.2f}%   {} {}x{}{}", 100 * error, layer_of(name), shape[0], shape[1],
                counts_.size() > 1 ? ", " + plan_.matrices.at(name).recipe->name() : ""));
  }

  void close(const std::string& path, std::int64_t bytes, const checkpoint::Companions& companions) {
    console_.end_progress();
    for (const std::string& note : plan_.notes) console_.line(note);
    const std::vector<std::string_view> others(companions.others.begin(), companions.others.end());
    if (!others.empty()) console_.line(printable("Not copied: " + join(others)));
    std::string formats;
    for (const auto& [recipe, count] : counts_) formats += text(", {} layers in {}", count, recipe);
    const std::size_t kept = plan_.matrices.size() - quantized_;
    console_.line(printable(text("Wrote {}: {:.3f} GB{}; the largest error is {:.2f}%, in {}; kept {}", path,
                                 static_cast<double>(bytes) / 1e9, formats, 100 * worst_.first, worst_.second,
                                 kept == 0 ? "none" : text("{} ({})", kept, reasons_for_keeping(plan_)))));
  }

 private:
  void detail(const std::string& line) {
    if (!is_quiet_) console_.line(printable(line));
  }

  const ModelPlan& plan_;
  bool is_quiet_;
  Console& console_;
  std::map<std::string, std::size_t> counts_;
  std::size_t quantized_ = 0;
  std::size_t started_ = 0;
  std::pair<double, std::string> worst_;
};

Exit write_model(const QuantizeModelOptions& options, Console& console) {
  const checkpoint::Request request = request_of(options);
  const Device device = selected_device(options.selection);
  checkpoint::ModelWriter writer(options.model_path, request);
  Report report(writer.plan(), options.quiet, console);
  const InterruptWatch watch;
  const std::optional<std::int64_t> bytes =
      writer.write(options.output_path, device,
                   {[&] { return watch.seen(); }, std::bind_front(&Report::starting, &report),
                    std::bind_front(&Report::done, &report)});
  if (!bytes) {
    console.error("interrupted; nothing was written");
    return Exit::interrupted;
  }
  report.close(options.output_path, *bytes, writer.companions());
  return Exit::fine;
}

}  // namespace

Exit run_quantize(const QuantizeModelOptions& options, Console& console) {
  require(!options.output_path.empty(), "-o is empty; name a folder to create");
  try {
    return write_model(options, console);
  } catch (const std::filesystem::filesystem_error& error) {
    fail_to_write(text("{}: {}", options.output_path, error.path1().string()), error.code().value());
  }
}

}  // namespace matmill::cli
