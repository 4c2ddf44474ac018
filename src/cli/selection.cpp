#include "cli/selection.hpp"

#include <unistd.h>

#include <algorithm>
#include <limits>

#include "cli/parse.hpp"
#include "core/json.hpp"
#include "core/text.hpp"
#include "kernels/activations.cuh"
#include "measure/cases/routing.hpp"
#include "measure/cases/routing_file.hpp"
#include "measure/cases/suites.hpp"
#include "runtime/gpu.hpp"

namespace matmill::cli {
namespace {

using measure::Case;

constexpr int kDefaultExperts = 32;
constexpr int kDefaultMeanRows = 32;

template <class T>
void add_once(std::vector<T>& items, T item) {
  if (std::ranges::count(items, item) == 0) items.push_back(item);
}

void add_grouped_cases(const Selection& selection, const std::vector<Format>& formats, std::vector<Case>& cases) {
  if (selection.grouped_shapes.empty()) {
    require(
        !selection.experts && !selection.mean_rows && selection.routing.empty() && selection.grouping.empty(),
        "--experts, --routing, --rows and --grouping describe a grouped product; give its shape with --grouped NxK");
    return;
  }
  const std::string fallback = selection.mean_rows ? "uniform" : "recorded";
  const std::string& routing = selection.routing.empty() ? fallback : selection.routing;
  const std::vector<int32_t> rows = selected_rows(selection, routing);
  const Grouping grouping = selection.grouping.empty() ? Grouping::offsets : parse_grouping(selection.grouping);
  for (const Format format : formats.empty() ? std::vector{Format::fp8_block} : formats) {
    for (const std::string& word : selection.grouped_shapes) {
      const std::vector<int64_t> shape = parse_shape(word, "NxK");
      cases.push_back(measure::grouped_case(format, grouping, rows, shape[0], shape[1]));
      cases.back().suite = "grouped";
      cases.back().label = text("routing {}, {}", routing, name(grouping));
      require(total_rows(cases.back()) > 0, "routing {} gives no expert a row; there is nothing to multiply", routing);
    }
  }
}

/// Replaces the product's own epilogue.
void apply_epilogue(const std::vector<std::string>& words, Case& spec) {
  const std::vector<std::string_view> names = epilogue_names();
  Activation& activation = spec.epilogue.activation;
  spec.epilogue = {};
  spec.quantized_out = false;
  for (const std::string& word : words) {
    const std::string_view part = names[find_name("epilogue", word, names)];
    if (part == "bias" && !spec.bias_type) spec.bias_type = out_type(spec);
    spec.epilogue.accumulate |= part == "accumulate";
    spec.quantized_out |= part == "fp8-group";
    if (is_among(part, {"bias", "accumulate", "fp8-group", name(activation)})) continue;
    require(activation == Activation::none, "--epilogue names {} and {}; choose one activation", name(activation),
            part);
    activation = parse_name<Activation>("activation", part);
  }
  require(!spec.epilogue.accumulate || !spec.quantized_out,
          "--epilogue names accumulate and fp8-group; only a plain output can be accumulated into, so choose one");
  if (kernels::is_gated(activation) && spec.n % 2 != 0) {
    require(spec.suite != "shape" && spec.suite != "grouped",
            "N is {}; {} needs an even N, the gate's rows and as many more", spec.n, name(activation));
    ++spec.n;
  }
  // Neither an exact result nor the same one after any number of calls can be expected now.
  if (spec.data == measure::Data::ones) spec.data = measure::Data::normal;
  if (spec.epilogue.accumulate) spec.concurrent = false;
}

}  // namespace

std::vector<std::string_view> epilogue_names() {
  std::vector<std::string_view> names = names_of(Activation::gelu);
  names.insert(names.end(), {"bias", "accumulate", "fp8-group"});
  return names;
}

std::vector<Format> selected_formats(const Selection& selection) {
  std::vector<Format> formats;
  for (const std::string& word : selection.formats) {
    if (word != "all") {
      add_once(formats, parse_format(word));
      continue;
    }
    for (const Format format : measure::all_formats()) add_once(formats, format);
  }
  return formats;
}

std::vector<Backend> selected_backends(const Selection& selection) {
  std::vector<Backend> backends;
  for (const std::string& word : selection.backends) add_once(backends, parse_backend(word));
  return backends;
}

Device selected_device(const Selection& selection) {
  const std::vector<Backend> backends = selected_backends(selection);
  const bool wants_cpu = backends.empty() ? selection.device.empty() && gpu_count() == 0 : backends[0] == Backend::cpu;
  const Device fallback = wants_cpu ? Device::cpu() : Device::cuda();
  const Device device = selection.device.empty() ? fallback : parse_device(selection.device);
  for (const Backend backend : backends) {
    require((backend == Backend::cpu) == device.is_cpu(),
            "the {} back end does not run on {}; a run has one device, so change --backend or --device", name(backend),
            device.is_cpu() ? "the CPU" : "a GPU");
  }
  return device;
}

std::vector<int32_t> selected_rows(const Selection& selection, const std::string& routing) {
  const std::span<const std::string_view> names = measure::distribution_names();
  const bool is_file = std::ranges::count(names, routing) == 0 &&
                       (routing.find_first_of("./") != std::string::npos || access(routing.c_str(), F_OK) == 0);
  if (is_file) {
    require(!selection.mean_rows, "--rows does not apply to the counts in {}; leave it out", routing);
    std::vector<int32_t> rows = measure::read_routing_file(routing);
    const int experts = selection.experts.value_or(static_cast<int>(rows.size()));
    require(experts <= std::ssize(rows), "--experts is {}, but {} holds only {} counts", experts, routing, rows.size());
    rows.resize(experts);
    return rows;
  }
  const std::string_view distribution = names[find_name("routing", routing, names)];
  require(!selection.mean_rows || (distribution != "recorded" && distribution != "unbalanced"),
          "--rows does not apply to {} routing; use it with uniform, random or zipf", distribution);
  return measure::draw_rows(distribution, selection.experts.value_or(kDefaultExperts),
                            selection.mean_rows.value_or(kDefaultMeanRows), selection.seed);
}

std::vector<Case> selected_cases(const Selection& selection, Device device) {
  const std::vector<Format> formats = selected_formats(selection);
  const std::span<const std::string_view> names = measure::suite_names();
  std::vector<std::string_view> suites;
  for (const std::string& word : selection.suites) add_once(suites, names[find_name("suite", word, names)]);
  if (selection.sizes_tflops()) add_once<std::string_view>(suites, "tflops");
  const int64_t tokens = selection.batch.value_or(1) * selection.sequence.value_or(1);
  require(tokens <= std::numeric_limits<int32_t>::max(), "--batch times --sequence is {}; keep it under 2^31", tokens);

  std::vector<Case> cases;
  const measure::SuiteOptions options{formats,          device.is_cpu(), selection.batch, selection.sequence,
                                      selection.hidden, selection.seed};
  for (const std::string_view suite : suites) {
    std::ranges::move(measure::suite_cases(suite, options), std::back_inserter(cases));
  }
  for (const Format format : formats.empty() ? std::vector{Format::bf16} : formats) {
    for (const std::string& word : selection.shapes) {
      const std::vector<int64_t> shape = parse_shape(word, "MxNxK");
      cases.push_back(measure::dense_case(format, shape[0], shape[1], shape[2]));
      cases.back().suite = "shape";
      cases.back().batches = selection.batch.value_or(1);
    }
  }
  add_grouped_cases(selection, formats, cases);
  return cases;
}

measure::ModelPlan selected_model(const Selection& selection) {
  constexpr int kMostTokens = 1 << 20;
  if (selection.model.empty()) {
    require(!selection.tp && !selection.ep && selection.tokens.empty(),
            "--tp, --ep and --tokens describe how a model runs; name its config.json with --model");
    return {};
  }
  measure::ModelPlan plan{selection.model, {selection.tp.value_or(1), selection.ep.value_or(1)}, {}, {}, {},
                          selection.seed};
  for (const std::string& word : selection.tokens)
    add_once<int64_t>(plan.tokens, parse_size("--tokens", word, 1, kMostTokens));
  if (plan.tokens.empty()) plan.tokens = {1, 16, 256};
  for (const Format format : selected_formats(selection)) plan.formats.push_back({format});
  plan.model = measure::read_model(selection.model, plan.parallelism);
  if (plan.formats.empty() && plan.model.own_format) plan.formats = {*plan.model.own_format};
  if (plan.formats.empty()) {
    plan.formats = {{plan.model.type == DType::f16 ? Format::fp16 : Format::bf16}, {Format::fp8_block}, {Format::int4}};
  }
  for (measure::ModelFormat& format : plan.formats) {
    format.group_size = selection.group_size.value_or(format.group_size);
    format.asymmetric |= selection.asymmetric;
  }
  return plan;
}

void apply_modes(const Selection& selection, std::vector<Case>& cases) {
  const int group_size = selection.group_size.value_or(0);
  require(group_size % 32 == 0 && group_size != 96, "--group-size is {}; give 32, 64, 128, or 0 for a whole row",
          group_size);
  for (Case& spec : cases) {
    spec.seed = selection.seed;
    if (spec.task == measure::Task::quantize) continue;
    if (spec.task == measure::Task::product && !selection.epilogue.empty()) apply_epilogue(selection.epilogue, spec);
    spec.group_size = selection.group_size.value_or(spec.group_size);
    spec.asymmetric |= selection.asymmetric;
    spec.quantizes_x |= selection.quantize_x && spec.task != measure::Task::weight_gradient;
    if (selection.max_sms != 0) spec.options.max_sms = selection.max_sms;
    spec.options.batch_invariant |= selection.batch_invariant;
    spec.options.fast_accumulation |= selection.fast_accumulation && multiplies_in_fp8(spec.format);
  }
}

std::string device_line(const Selection& selection, Device device) {
  if (!device.is_cpu()) return text("{} (cuda:{})", gpu_info(device).name, device.index);
  const bool was_asked_for = !selection.device.empty() || !selection.backends.empty();
  return text("CPU back end, with small shapes in place of the built-in ones{}",
              was_asked_for ? "" : text(" (no GPU: {})", why_no_gpu()));
}

}  // namespace matmill::cli
