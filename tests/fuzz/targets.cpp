#include "fuzz/targets.hpp"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <sstream>

#include "checkpoint/safetensors.hpp"
#include "cli/command.hpp"
#include "cli/parse.hpp"
#include "core/file.hpp"
#include "core/json.hpp"
#include "core/text.hpp"
#include "measure/cases/routing.hpp"
#include "measure/cases/routing_file.hpp"
#include "measure/fit/samples.hpp"
#include "measure/tune/jobs.hpp"
#include "measure/tune/problem_file.hpp"
#include "runtime/kernel_cache.hpp"
#include "support/scratch_folder.hpp"
#include "tuning/table.hpp"

namespace matmill::fuzz {
namespace {

using namespace std::string_literals;

void read_json(std::string_view input) {
  const std::string dumped = Json::parse(input, "the input").dump();
  try {
    ensure(Json::parse(dumped, "its dump").dump() == dumped, "a dump reads back as itself");
  } catch (const Error& error) {
    ensure(false, error.what());
  }
}

void read_safetensors(std::string_view input) {
  std::string data;
  for (const auto& [name, array] : checkpoint::open_safetensors(saved("one.safetensors", input))) data += array.bytes();
  ensure(std::is_permutation(data.begin(), data.end(), input.end() - std::ssize(data)),
         "the arrays are the file's end");
}

std::string safetensors_seed() {
  const std::string header = R"({"__metadata__":{"format":"pt"},"a":{"dtype":"BF16","shape":[2,1],)"
                             R"("data_offsets":[1,5]},"b":{"dtype":"U8","shape":[],"data_offsets":[0,1]}})";
  return static_cast<char>(header.size()) + std::string(7, '\0') + header + "12345";
}

void read_model(std::string_view input) {
  cli::Selection selection;
  selection.model = saved("model.json", input);
  selection.tokens = {"1"};
  selection.tp = 1 << input.size() % 2;
  const measure::ModelPlan plan = cli::selected_model(selection);
  for (const measure::Case& spec : plan.cases()) ensure(std::min({spec.m, spec.n, spec.k}) > 0, "sizes are positive");
  for (const report::ModelStep& step : plan.steps({})) ensure(step.weight_bytes > 0, "a model has weights");
}

std::string model_seed(const char* more) {
  return R"({"model_type": "x", "hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 99,)"
         R"( "intermediate_size": 256, "hidden_act": "silu", "tie_word_embeddings": false, )"s +
         more + "}";
}

void read_problems(std::string_view input) {
  const measure::ProblemFile file = measure::parse_problem_file(input, measure::recorded_rows);
  for (const measure::Job& job : measure::plan_jobs(file.problems)) {
    ensure(job.worth > 0 && !summary(job.spec).empty(), "a problem that was read can be planned");
  }
  require(file.bad_lines.empty(), "a line was skipped");
}

std::string recorded_seed(const char* words) {
  return text(R"({{"matmill_problem":1,"problem":"{}","m":16,"calls":3}})", words);
}

void read_routing(std::string_view input) {
  const std::vector<int32_t> rows = measure::read_routing_file(saved("rows.txt", input));
  ensure(!rows.empty() && std::ranges::min(rows) >= 0, "no count is negative");
}

void read_tuning(std::string_view input) {
  const std::string path = saved("tuning.jsonl", input);
  const tuning::Contents before = tuning::parse(tuning::read_text(path));
  const tuning::Table table(path, [](const std::string& /*warning*/) {});
  for (const tuning::Entry& entry : before.entries) (void)table.find(Device::cpu(), entry.problem);
  if (before.entries.empty()) fail(ErrorCode::invalid_argument, "it has no entry");
  tuning::merge_into(path, std::span(&before.entries.back(), 1));
  const tuning::Contents after = tuning::parse(tuning::read_text(path));
  ensure(after.bad_lines.size() == before.bad_lines.size(), "merging neither makes nor drops a damaged line");
  for (const tuning::Entry& entry : before.entries) {
    const auto serves_it = [&](const tuning::Entry& kept) { return kept.problem.bucket() == entry.problem.bucket(); };
    ensure(std::ranges::any_of(after.entries, serves_it), "merging loses no bucket");
  }
}

constexpr const char* kEntrySeed =
    R"({"matmill_tuning":1,"problem":"bf16 n=8 k=8 x=bf16 w=bf16 out=bf16","m":9,"card":"cpu","library":"0.1.0",)"
    R"("kernels":"0","cublaslt":"13","backend":"cpu","config":"eigen","beats_default":true,"default_us":2.0,)"
    R"("tuned_us":1.0,"partial":true})";

void read_report(std::string_view input) {
  const std::string path = saved("report.json", input);
  const report::Report report = report::read_report(path);
  const std::string again = saved("again.json", to_json(report));
  ensure(to_csv(report::read_report(again)) == to_csv(report), "a report survives saving");
  std::ostringstream shown;
  cli::Console console(shown, shown, false);
  cli::run_compare({path, again, "3%", scratch("changes.json"), scratch("changes.md")}, console);
  const std::string page = to_html(report);
  ensure(page.find("<x>") == std::string::npos, "text stays text on the page");
}

std::string report_seed() {
  report::Report report;
  report.device["name"] = "CPU";
  report.roofline["bytes"] = 1e9;
  report.steps.push_back({"bf16", 1, false, 2.0, 3.0, 4096, "a head"});
  report::ResultRow& row = report.results.emplace_back();
  row.label = "<x>";
  row.m = row.n = row.k = 8;
  row.group_rows = {3, 5};
  row.chosen = true;
  row.time_us = 2.5;
  return Json::parse(to_json(report), "the seed").dump();
}

void read_timings(std::string_view input) {
  const std::vector<measure::TimedCase> cases = measure::read_timings(saved("timings.txt", input));
  const std::string written = to_text(cases);
  ensure(to_text(measure::read_timings(saved("again.txt", written))) == written, "timings survive saving");
  const measure::Samples samples(cases);
  for (const measure::Sample& sample : samples.fitted) {
    const double ns = sample.choice(hopper::shipped_costs()).expected_ns(hopper::shipped_costs());
    ensure(ns > 0 && std::isfinite(ns), "every case has an expected time");
  }
}

constexpr const char* kTimingsSeed =
    "matmill-timings 1\r\ncard 132 3352 NVIDIA H100\n# note\nfit bf16 direct 1 2000 512 640 256t=9.5 lt=9 other=8\n"
    "keep int4 gated 2 2000 512 640 128t=1e2\ntest fp8-row rows 1 3 64 128 8x128k1d1s1r1=2\n";

void read_kernel(std::string_view input) {
  saved("key.kernel", input);
  const std::optional<Cubin> cubin = KernelStore(scratch("")).read("key");
  require(cubin.has_value(), "the entry is damaged");
  // The fuzzer can learn a checksum from the comparison, so other bytes than the seed's may be whole too.
  KernelStore(scratch("")).write("key", *cubin);
  ensure(read_whole_file(scratch("key.kernel")) == input, "only an entry that is as it was written is loaded");
}

std::string kernel_seed() {
  const ScratchFolder folder;
  KernelStore(folder.path()).write("key", {'E', 'L', 'F', '\n', '\0', '1'});
  return read_whole_file(folder / "key.kernel").value();
}

/// The first letter picks the flag.
void read_value(std::string_view input) {
  const std::string_view word = input.substr(std::min<std::size_t>(1, input.size()));
  switch (input.empty() ? 0 : input[0]) {
    case 's': return ensure(std::ranges::min(cli::parse_shape(word, "MxNxK")) > 0, "sizes are positive");
    case 'f': return ensure(name(parse_format(word)) != "unknown", "a format has a name");
    case 'b': return ensure(parse_backend(word) != Backend::automatic, "a back end is named");
    case 'g': return ensure(parse_grouping(word) != Grouping::none, "a grouping is named");
    case 'd': return ensure(cli::parse_device(word).index >= -1, "a device can exist");
    case 't': return ensure(cli::parse_seconds("--budget", word) > 0, "a time is positive");
    default: return ensure(static_cast<int>(parse_number("--n", word, 1, INT32_MAX, true)) > 0, "it is in range");
  }
}

std::vector<Target> all_targets() {
  return {
      {"json",
       read_json,
       {"\xEF\xBB\xBF// c\r\n{\"a\": [1, -2.5e3, NaN, -Infinity, \"\\u00e9\\\"\"], /**/ \"b\": {}}"}},
      {"safetensors", read_safetensors, {safetensors_seed()}},
      checkpoint_target(),
      {"model",
       read_model,
       {model_seed(R"("head_dim": 32, "num_key_value_heads": 2, "layer_types": ["attention", "mamba"])"),
        model_seed(R"("kv_lora_rank": 64, "q_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16,)"
                   R"( "v_head_dim": 16, "n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2,)"
                   R"( "first_k_dense_replace": 1, "moe_layer_freq": [0, 1], "mlp_only_layers": [0])"),
        model_seed(
            R"("quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": true})"),
        model_seed(R"("quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]})"),
        R"({"vision_config": {}, "text_config": )" +
            model_seed(R"("num_experts": 4, "experts_per_token": 2, "shared_expert_intermediate_size": 64)") + "}"}},
      {"problems",
       read_problems,
       {"Validator,PT_VERSION,2.9\r\nGemmAndBiasTunableOp_Half_NN,nn_24_8_16_ld_32_20_40,Default,0.1\r\n",
        "GemmStridedBatchedTunableOp_tf32_NT;nt_24_8_16_B_3_ld_24_10_24",
        "ScaledGemmTunableOp_Float8_e4m3fn_Float8_e5m2_Half_TN,tn_32_8_16_ld_16_16_32_rw_1_bias_BFloat16", kEntrySeed,
        recorded_seed("bf16 n=64 k=64 x=bf16 w=bf16 out=bf16 grouping=offsets experts=4 bias=f32 activation=swiglu"),
        recorded_seed("bf16 n=64 k=64 x=bf16 w=bf16 out=bf16 layer experts=4 top-k=2 global-experts=8"),
        recorded_seed("fp8-row n=64 k=64 x=bf16 w=e4m3 w.encoding=fp8-row out=bf16 quantize-x static-scales"),
        recorded_seed("bf16 n=64 k=64 x=bf16 w=bf16 out=bf16 weight-gradient grouping=ends experts=4 accumulate"),
        recorded_seed("bf16 n=64 k=64 x=bf16 w=bf16 out=bf16 layer experts=4 top-k=2 bias=bf16 swiglu-parameters "
                      "weights-on-input"),
        recorded_seed("bf16 n=64 k=64 x=bf16 w=bf16 out=bf16 layer experts=4 top-k=2 backward-pass"),
        recorded_seed("int4 n=8 k=64 x=f16 x.transposed x.padding=2 x.alignment=4 w=u4 w.encoding=int4 group=32 "
                      "asymmetric w.packed out=f32 max-sms=8 batches=2 w.broadcast accumulate")}},
      {"routing", read_routing, {"# rows\r\n3\r\n0\r\n1.2e+01\r\n", "[3, 0,\n 12]", "\"3\";\"0\";"}},
      {"tuning", read_tuning, {text("# note\n{}\r\n{}\n{}", kEntrySeed, recorded_seed("bf16 n=8"), kEntrySeed)}},
      {"report", read_report, {report_seed()}},
      {"timings", read_timings, {kTimingsSeed}},
      {"kernel", read_kernel, {kernel_seed()}},
      {"values", read_value, {"s16 x 8\u00D732", "ftorch.bfloat16", "bCPU", "gmasked", "dcuda:1", "t1.5min", "n1e3"}},
      c_abi_target()};
}

}  // namespace

std::span<const Target> targets() {
  static const std::vector<Target> all = all_targets();
  return all;
}

bool accepts(const Target& target, std::string_view input) {
  try {
    target.run(input);
    return true;
  } catch (const Error& error) {
    ensure(error.code() != ErrorCode::internal && *error.what() != '\0', "bad input is called so: "s + error.what());
    return false;
  }
}

std::string scratch(const std::string& name) {
  static const ScratchFolder folder;
  return folder / name;
}

std::string saved(const std::string& name, std::string_view contents) {
  std::string path = scratch(name);
  std::remove(path.c_str());  // replacing a file would wait for the disk
  std::FILE* file = std::fopen(path.c_str(), "wb");
  ensure(file != nullptr, "the scratch folder can be written");
  if (!contents.empty()) std::fwrite(contents.data(), 1, contents.size(), file);
  std::fclose(file);
  return path;
}

}  // namespace matmill::fuzz
