#include <fnmatch.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <filesystem>

#include "checkpoint/model_files.hpp"
#include "checkpoint/write/compressed_tensors.hpp"
#include "checkpoint/write/pending_folder.hpp"
#include "cli/command.hpp"
#include "cli/interrupt.hpp"
#include "cli/parse.hpp"
#include "core/file.hpp"
#include "core/parts.hpp"
#include "core/text.hpp"

namespace matmill::cli {
namespace {

namespace fs = std::filesystem;
using checkpoint::ModelFiles;
using checkpoint::PendingFolder;
using checkpoint::StoredArray;

constexpr std::string_view kWeightSuffix = ".weight";

checkpoint::CompressedScheme scheme_of(const QuantizeModelOptions& options) {
  using enum Encoding;
  constexpr auto kFormats =
      std::to_array<std::string_view>({"fp8", "fp8-tensor", "fp8-row", "fp8-block", "int4", "mxfp4", "nvfp4"});
  constexpr std::array kEncodings = {fp8_tensor, fp8_tensor, fp8_row, fp8_block, int4, mxfp4, nvfp4};
  checkpoint::CompressedScheme scheme;
  Storage& storage = scheme.storage;
  storage.encoding = kEncodings[find_name("format", options.format, kFormats)];
  require(storage.encoding == int4 || (!options.group_size && !options.asymmetric),
          "--group-size and --asymmetric go with int4, not with {}", options.format);
  storage.group_size = options.group_size.value_or(storage.group_size);
  storage.asymmetric = options.asymmetric;
  if (!options.scale_rule.empty()) {
    std::vector<std::string_view> names;
    for (int rule = 0; rule <= static_cast<int>(ScaleRule::ue8m0); ++rule) names.push_back(name(ScaleRule{rule}));
    scheme.rule = static_cast<ScaleRule>(find_name("scale rule", options.scale_rule, names));
  }
  QuantizeOptions trial;
  trial.scale_rule = scheme.rule;
  const Tensor source = describe({}, 1, 128, 128);
  quantize_workspace_bytes(Device::cpu(), source, describe_quantized(storage, source, trial), trial);  // validates
  return scheme;
}

std::string layer_of(const std::string& name) {
  return name.ends_with(kWeightSuffix) ? name.substr(0, name.size() - kWeightSuffix.size()) : name;
}

/// Servers fuse these layers, and then need one NVFP4 global scale for them.
std::vector<std::string> fused_with(const std::string& layer) {
  const std::string parent = layer.substr(0, layer.rfind('.') + 1);
  std::vector<std::string> layers;
  for (const Words group : {Words{"q_proj", "k_proj", "v_proj"}, Words{"gate_proj", "up_proj"}, Words{"w1", "w3"},
                            Words{"q_a_proj", "kv_a_proj_with_mqa"}}) {
    if (!is_among(layer.substr(parent.size()), group)) continue;
    for (const std::string_view leaf : group) layers.push_back(parent + std::string(leaf));
  }
  return layers;
}

class Conversion {
 public:
  Conversion(const QuantizeModelOptions& options, Console& console)
      : options_(options), console_(console), scheme_(scheme_of(options)), files_(options.model_path) {
    require(files_.config.is_object(), "{} has no config.json, which must record the format", files_.folder);
    require(files_.quantization.is_null(), "{} is quantized already; start from the plain model", options.model_path);
    for (const std::string& pattern : options.ignored) {
      require(std::ranges::any_of(files_.arrays, [&](const auto& entry) { return matches(pattern, entry.first); }),
              "--ignore {} matches no layer; give a whole name, with * for any text", pattern);
    }
    for (const auto& [name, array] : files_.arrays) {
      if (array->shape.size() < 2 || array->bytes.empty()) continue;
      const std::string reason = why_kept(name, *array);
      if (reason.empty()) {
        layers_[layer_of(name)] = array;
        continue;
      }
      if (name.ends_with(kWeightSuffix) && name != "lm_head.weight") ignored_.push_back(layer_of(name));
      if (!options.quiet) console.line(printable(text("kept      {}: {}", name, reason)));
    }
    require(!layers_.empty(), "{} has no linear layer that {} can hold", options.model_path, options.format);
  }

  Exit run() {
    const InterruptWatch watch;
    PendingFolder folder(options_.output_path);
    for (const auto& [name, shard] : files_.shards) {
      const bool alone = files_.shards.size() == 1;
      if (write_shard(shard, alone ? "model.safetensors" : name, folder, watch)) continue;
      console_.error("interrupted; nothing was written");
      return Exit::interrupted;
    }
    copy_companions(folder);
    if (files_.shards.size() > 1) {
      const std::string index =
          text(R"({{"metadata": {{"total_size": {}}}, "weight_map": {{{}}}}})", bytes_, weight_map_);
      write_file_atomically(folder / checkpoint::kIndexName, index + '\n');
    }
    const Json config = files_.config.with("quantization_config", scheme_.quantization_config(ignored_));
    write_file_atomically(folder / "config.json", config.dump(2) + '\n');
    folder.commit("config.json");
    console_.end_progress();
    console_.line(printable(text("Wrote {}: {:.3f} GB, {} layers in {}; the largest error is {:.2f}%, in {}",
                                 options_.output_path, static_cast<double>(bytes_) / 1e9, layers_.size(),
                                 name(scheme_.storage.encoding), 100 * worst_.first, worst_.second)));
    return Exit::fine;
  }

 private:
  static bool matches(const std::string& pattern, const std::string& name) {
    return fnmatch(pattern.c_str(), layer_of(name).c_str(), 0) == 0 || fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
  }

  /// A checkpoint does not say which modules are linear layers, so this goes by Transformers' names.
  [[nodiscard]] std::string why_kept(const std::string& name, const StoredArray& array) const {
    const std::string layer = layer_of(name);
    const std::string leaf = layer.substr(layer.rfind('.') + 1);
    if (!is_plain(checkpoint::float_type(array.dtype).value_or(DType::u8))) return "its type is " + array.dtype;
    if (array.shape.size() != 2 || layer == name) return "not a linear layer's matrix";
    if (contains_any(layer, {"vision", "visual", "audio", "projector"})) return "outside the language model";
    if (layer.find_first_of("0123456789") == std::string::npos ||
        contains_any(leaf, {"embed", "norm", "head", "bias"})) {
      return "an embedding, a norm or a head";
    }
    if (is_among(leaf, {"gate", "router", "shared_expert_gate"})) return "a router";
    if (is_among(files_.config["model_type"].name_or(""), {"gpt2", "openai-gpt"})) return "a transposed Conv1D";
    if (std::ranges::any_of(options_.ignored, [&](const std::string& pattern) { return matches(pattern, name); })) {
      return "--ignore";
    }
    if (array.shape[1] % scheme_.column_multiple() == 0) return "";
    return text("its {} columns are no multiple of {}", array.shape[1], scheme_.column_multiple());
  }

  float amax_of(const std::string& layer) {
    const auto [known, is_new] = amaxes_.try_emplace(layer);
    if (!is_new) return known->second;
    known->second = checkpoint::finite_amax(layer, *layers_.at(layer));
    files_.release_pages(layer + ".weight");
    return known->second;
  }

  void quantize_layer(const std::string& layer, checkpoint::SafetensorsWriter& writer) {
    console_.progress(done_++, layers_.size(), printable(layer));
    float amax = amax_of(layer);
    const bool is_nvfp4 = scheme_.storage.encoding == Encoding::nvfp4;
    for (const std::string& other : fused_with(layer)) {
      if (is_nvfp4 && layers_.contains(other)) amax = std::max(amax, amax_of(other));
    }
    const StoredArray& weight = *layers_.at(layer);
    const double error = scheme_.write(layer, weight, amax, writer);
    worst_ = std::max(worst_, {error, layer});
    if (options_.quiet) return;
    console_.line(printable(text("{:>6.2f}%   {} {}x{}", 100 * error, layer, weight.shape[0], weight.shape[1])));
  }

  /// False if it was interrupted.
  bool write_shard(const checkpoint::Safetensors& shard, const std::string& file_name, const PendingFolder& folder,
                   const InterruptWatch& watch) {
    const auto is_quantized = [&](const std::string& name) {
      return name.ends_with(kWeightSuffix) && layers_.contains(layer_of(name));
    };
    std::vector<checkpoint::PlannedArray> plan;
    for (const auto& [name, array] : shard.arrays()) {
      if (files_.find(name) != &array) continue;  // the index does not list it
      if (!is_quantized(name)) plan.push_back({name, array.dtype, array.shape});
      if (is_quantized(name)) std::ranges::move(scheme_.arrays(layer_of(name), array), std::back_inserter(plan));
    }
    for (const checkpoint::PlannedArray& array : plan) {
      bytes_ += array.bytes();
      weight_map_ +=
          text("{}\n  {}: {}", weight_map_.empty() ? "" : ",", json_string(array.name), json_string(file_name));
    }
    checkpoint::SafetensorsWriter writer(folder / file_name, plan);
    for (const auto& [name, array] : shard.arrays()) {
      if (watch.seen()) return false;
      if (files_.find(name) != &array) continue;
      if (is_quantized(name)) quantize_layer(layer_of(name), writer);
      if (!is_quantized(name)) writer.write({name, array.dtype, array.shape}, array.bytes.data());
      shard.release_pages();
    }
    writer.finish();
    return true;
  }

  /// The tokenizer, the model's code and its licence, but no other copy of the weights.
  void copy_companions(const PendingFolder& folder) const {
    for (const fs::directory_entry& entry : fs::directory_iterator(files_.folder)) {
      const std::string name = entry.path().filename();
      const std::string extension = entry.path().extension();
      const bool is_wanted = is_among(extension, {".json", ".txt", ".model", ".tiktoken", ".jinja", ".py"}) ||
                             name.starts_with("LICENSE") || name.starts_with("NOTICE");
      if (!is_wanted || !entry.is_regular_file() || name == "config.json" || name.ends_with(".index.json")) continue;
      const std::optional<std::string> contents = read_whole_file(entry.path());
      if (!contents) fail_to_read(entry.path(), errno);
      write_file_atomically(folder / name, *contents);  // fs::copy_file would report a full disk as an I/O error
    }
  }

  const QuantizeModelOptions& options_;
  Console& console_;
  checkpoint::CompressedScheme scheme_;
  ModelFiles files_;
  std::map<std::string, const StoredArray*> layers_;  ///< those to quantize
  std::vector<std::string> ignored_ = {"lm_head"};    ///< a tied head has no tensor of its own
  std::map<std::string, float> amaxes_;
  std::string weight_map_;
  std::size_t done_ = 0;
  std::int64_t bytes_ = 0;
  std::pair<double, std::string> worst_;
};

}  // namespace

Exit run_quantize(const QuantizeModelOptions& options, Console& console) {
  require(!options.output_path.empty(), "-o is empty; name a folder to create");
  try {
    return Conversion(options, console).run();
  } catch (const fs::filesystem_error& error) {
    fail_to_write(text("{}: {}", options.output_path, error.path1().string()), error.code().value());
  }
}

}  // namespace matmill::cli
