#include "measure/cases/model.hpp"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>

#include "core/file.hpp"
#include "core/parse.hpp"
#include "core/text.hpp"
#include "measure/cases/model_config.hpp"
#include "measure/cases/model_format.hpp"
#include "measure/cases/routing_file.hpp"

namespace matmill::measure {
namespace {

namespace fs = std::filesystem;

constexpr std::int64_t kMostSize = 1 << 24;

/// Without its output, which would be other libraries' warnings.
bool runs_well(std::vector<std::string> words) {
  std::vector<char*> arguments(words.size() + 1);
  std::ranges::transform(words, arguments.begin(), [](std::string& word) { return word.data(); });
  posix_spawn_file_actions_t streams;
  posix_spawn_file_actions_init(&streams);
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    posix_spawn_file_actions_addopen(&streams, stream, "/dev/null", O_RDWR, 0);
  }
  pid_t child = 0;
  const bool started = posix_spawnp(&child, arguments[0], &streams, nullptr, arguments.data(), environ) == 0;
  posix_spawn_file_actions_destroy(&streams);
  int status = -1;
  return started && waitpid(child, &status, 0) == child && status == 0;
}

/// What python/matmill/_describe.py answers, or else an object with a "failure".
Json ask_transformers(const std::string& python, const std::string& source, Parallelism parallelism) {
  // The current folder leaves the path, since it may be a model's, with code of its own.
  constexpr const char* kProgram =
      "import sys; sys.path[:] = filter(None, sys.path); from matmill._describe import main; main()";
  const std::string path = write_private_file(fs::temp_directory_path() / "matmill-model-", ".json", "");
  const bool answered =
      runs_well({python, "-c", kProgram, source, text("{}", parallelism.tp), text("{}", parallelism.ep), path});
  const std::string answer = answered
                                 ? read_whole_file(path).value_or("")
                                 : text(R"({{"failure":{}}})", json_string(python + " cannot import it and matmill"));
  unlink(path.c_str());
  return Json::parse(answer, "the model's description");
}

ModelGemm gemm_of(const Json& fields) {
  const auto small = [&](const char* key) { return static_cast<std::int32_t>(fields[key].integer(0, INT32_MAX)); };
  const auto flag = [&](const char* key) { return fields[key].flag_or(false); };
  std::vector<std::int64_t> parts;
  for (const Json& rows : fields["parts"].items()) parts.push_back(rows.integer(1));
  return {fields["name"].string(),
          small("count"),
          small("n"),
          small("k"),
          small("experts"),
          flag("quantized"),
          small("top_k"),
          small("batches"),
          flag("stored_plain"),
          flag("bias"),
          parse_name<Activation>("activation", fields["activation"].string()),
          parts,
          small("down_k"),
          flag("swiglu_parameters"),
          flag("weights_on_input"),
          static_cast<std::int32_t>(fields["empty_experts"].integer(0, kMostExperts))};
}

Model model_of(const Json& answer) {
  Model model;
  for (const Json& fields : answer["weights"].items()) model.weights.push_back(gemm_of(fields));
  for (const Json& fields : answer["calls"].items()) model.calls.push_back(gemm_of(fields));
  for (const Json& part : answer["not_derived"].items()) model.not_derived.push_back(part.string());
  model.embedding_elements = answer["embedding_elements"].integer();
  return model;
}

void require_measurable(const Model& model, const std::string& source, Parallelism parallelism) {
  require(!model.weights.empty(), "nothing can be derived from {} ({}); give its shapes with --shape", source,
          model.not_derived.empty() ? "it has no matrix" : model.not_derived.front());
  for (const ModelGemm& gemm : model.weights) {
    require(std::min(gemm.n, gemm.k) > 0 && std::max(gemm.n, gemm.k) <= kMostSize,
            "the model's {} would be {}x{}; each side must be from 1 to {}", gemm.name, gemm.n, gemm.k, kMostSize);
    const std::int64_t experts = gemm.experts * parallelism.ep;
    require(experts <= kMostExperts, "the model has {} experts; at most {} are supported", experts, kMostExperts);
    require(gemm.top_k <= experts + gemm.empty_experts && (gemm.top_k > 0 || experts == 0),
            "each token would pick {} of {} experts", gemm.top_k, experts);
  }
}

/// What holds for either source.
void complete(Model& model, const Json& config) {
  const Json inner = text_config(config);
  for (const std::string& key : config.keys()) {
    if (key.ends_with("_config") && contains_any(key, {"vision", "audio", "encoder"}) && config[key].is_object()) {
      model.not_derived.push_back(key + ": only the language model is read");
    }
  }
  for (const char* key : {"num_nextn_predict_layers", "mtp_num_hidden_layers"}) {
    if (!is_among(inner[key].dump(), {"null", "0"}))
      model.not_derived.push_back(text("{}: they run only under speculative decoding", key));
  }
  for (const Json& part : {config, inner}) {
    if (part["dtype"].dump() == R"("float16")" || part["torch_dtype"].dump() == R"("float16")") model.type = DType::f16;
  }
  model.own_format = own_format(config);
}

}  // namespace

Model read_model(const std::string& source, Parallelism parallelism) {
  const std::string python = environment("MATMILL_PYTHON");
  std::error_code error;
  const bool is_hub_name =
      !fs::exists(source, error) && !source.ends_with(".json") && !source.starts_with('/') && !source.starts_with('.');
  require(!is_hub_name || !python.empty(),
          "cannot read {}: there is no such file or folder, and a name on the hub needs the command of `pip install "
          "'matmill[models]'`",
          source);
  const std::string file = fs::is_directory(source, error) ? source + "/config.json" : source;
  Json config = is_hub_name ? Json() : Json::read(file);
  const bool can_be_built = !python.empty() && (is_hub_name || !config["model_type"].is_null());
  const Json answer = can_be_built ? ask_transformers(python, file, parallelism) : Json();
  require(answer["refusal"].is_null(), "{}", answer["refusal"].string_or(""));
  const std::string failure = answer["failure"].string_or("");
  require(failure.empty() || !is_hub_name,
          "{} is no file or folder, and Transformers cannot build a model of that name: {}", source, failure);

  if (is_hub_name) config = answer["config"];
  Model model = answer["weights"].is_null() ? parse_model_config(config, parallelism) : model_of(answer);
  if (!failure.empty() && !model.not_derived.empty())
    model.not_derived.push_back(text("what Transformers would add: {:.200}", failure));
  require_measurable(model, source, parallelism);
  complete(model, config);
  return model;
}

}  // namespace matmill::measure
