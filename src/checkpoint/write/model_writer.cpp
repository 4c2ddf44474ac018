#include "checkpoint/write/model_writer.hpp"

#include <algorithm>
#include <cerrno>
#include <cmath>

#include "checkpoint/catalog.hpp"
#include "checkpoint/write/compressed_tensors.hpp"
#include "core/text.hpp"
#include "kernels/elements.cuh"

namespace matmill::checkpoint {
namespace {

namespace fs = std::filesystem;

/// An array whose values are those of the weight that `load` gives.
StoredArray decoded_as(const std::string& dtype, StoredArray array, std::function<LoadedWeight()> load) {
  array.dtype = dtype;
  array.size = array_bytes(dtype, array.shape, array.file);
  array.copy_to = [type = float_type(dtype).value(), load = std::move(load)](void* destination) {
    const LoadedWeight weight = load();
    const Tensor& source = weight.tensor;
    Tensor values = describe({.type = type}, source.batches, source.rows, source.cols);
    values.values.data = destination;
    dequantize(Device::cpu(), source, values);
  };
  return array;
}

/// Makes each FP8 weight read as plain values of the model's type, and drops its scales.
void decode_fp8(ModelFiles& files) {
  const auto catalog = std::make_shared<const Catalog>(files.arrays, files.quantization, files.folder);
  const bool is_f16 = declared_type(files.config) == "float16";
  std::set<std::string> decoded;
  for (const std::string& name : catalog->names()) {
    const auto found = files.arrays.find(name);
    if (found != files.arrays.end() && holds_plain_values(found->second.dtype)) continue;
    require(found != files.arrays.end() && found->second.dtype.starts_with("F8_"),
            "{} is quantized already, and not in FP8; start from the plain model", files.folder);
    found->second = decoded_as(is_f16 ? "F16" : "BF16", found->second, [=] { return catalog->load(name); });
    decoded.insert(name);
  }
  std::erase_if(files.arrays, [&](const auto& entry) {
    return !decoded.contains(entry.first) &&
           (catalog->is_part(entry.first) || is_activation_scale(leaf_of(entry.first)));
  });
}

ModelFiles plain_model(const std::string& path) {
  ModelFiles files(path);
  require(files.config.is_object(), "{} has no config.json, which must record the format", files.folder);
  const auto holds_fp8 = [](const auto& entry) { return entry.second.dtype.starts_with("F8_"); };
  if (!files.quantization.config.is_null() || std::ranges::any_of(files.arrays, holds_fp8)) decode_fp8(files);
  return files;
}

Json without_quantization(Json config) {
  for (const char* key : Quantization::kConfigKeys) config = config.without(key);
  return config["text_config"].is_object() ? config.with("text_config", without_quantization(config["text_config"]))
                                           : config;
}

}  // namespace

ModelWriter::ModelWriter(const std::string& path, const Request& request)
    : files_(plain_model(path)), plan_(files_.arrays, files_.config, request) {
  require(std::ranges::any_of(plan_.matrices, [](const auto& entry) { return entry.second.recipe.has_value(); }),
          "{} has no linear layer that {} can hold ({})", path, name(request.recipe.storage.encoding),
          reasons_for_keeping(plan_));
  config_ = without_quantization(files_.config).with("quantization_config", compressed_config(plan_));
  companions_ = find_companions(files_);
  if (!plan_.replaced_dtype.empty()) change_to_bfloat16();
}

/// The config alone would not do, since Transformers leaves the tensors that it renames in the file's type.
void ModelWriter::change_to_bfloat16() {
  config_ = config_.without("torch_dtype").with("dtype", "bfloat16");
  for (auto& [name, array] : files_.arrays) {
    const bool is_fp4 = recipe_of(name) != nullptr && is_e2m1(recipe_of(name)->storage.encoding);
    if (is_fp4 || array.dtype != plan_.replaced_dtype) continue;
    array = decoded_as("BF16", array, [source = array] { return load_plain(source); });
  }
}

std::optional<int64_t> ModelWriter::write(const std::string& path, Device device, const Progress& progress) {
  std::map<std::string, std::vector<std::string>> shards;
  for (const auto& [name, array] : files_.arrays) shards[array.file].push_back(name);
  PendingFolder folder(path, files_.folder);
  Json::Members weight_map;
  int64_t bytes = 0;
  for (const auto& [source, names] : shards) {
    const std::string file = shards.size() == 1 ? "model.safetensors" : source;
    std::vector<PlannedArray> planned;
    for (const std::string& name : names) std::ranges::move(arrays_for(name), std::back_inserter(planned));
    for (const PlannedArray& array : planned) {
      weight_map.emplace_back(array.name, file);
      bytes += array.bytes();
    }
    SafetensorsWriter writer(folder / file, planned);
    for (const std::string& name : names) {
      if (progress.must_stop()) return std::nullopt;
      write_array(name, device, progress, writer);
    }
    writer.finish();
    folder.inherit_mode(file, source);
  }
  write_companions(folder);
  const auto write_json = [&](const char* name, const Json& contents) {
    write_file_atomically(folder / name, contents.dump(2) + '\n');
    folder.inherit_mode(name, "config.json");
  };
  if (shards.size() > 1) {
    write_json(kIndexName, Json::object({{"metadata", Json::object({{"total_size", bytes}})},
                                         {"weight_map", Json::object(weight_map)}}));
  }
  write_json("config.json", config_);
  folder.commit("config.json");
  return bytes;
}

const Recipe* ModelWriter::recipe_of(const std::string& name) const {
  const auto found = plan_.matrices.find(name);
  return found != plan_.matrices.end() && found->second.recipe ? &*found->second.recipe : nullptr;
}

std::vector<PlannedArray> ModelWriter::arrays_for(const std::string& name) const {
  const StoredArray& array = files_.arrays.at(name);
  if (const Recipe* recipe = recipe_of(name)) return compressed_arrays(layer_of(name), array, recipe->storage);
  return {{name, array.dtype, array.shape}};
}

void ModelWriter::write_array(const std::string& name, Device device, const Progress& progress,
                              SafetensorsWriter& writer) {
  const StoredArray& array = files_.arrays.at(name);
  const Recipe* recipe = recipe_of(name);
  if (recipe == nullptr) return writer.write(arrays_for(name)[0], array.bytes().data());
  progress.starting(name);
  const LoadedWeight source = load_plain(array);
  const Encoded encoded = encode(device, *recipe, source.tensor, shared_amax(name, source.tensor));
  write_compressed(arrays_for(name), encoded, writer);
  progress.done(name, array.shape, encoded.error);
}

/// Engines keep one tensor scale for the layers that they fuse.
float ModelWriter::shared_amax(const std::string& name, const Tensor& source) {
  float largest = 0;
  for (const std::string& layer : fused_with(layer_of(name))) {
    const std::string other = layer + ".weight";
    if (other != name && (recipe_of(other) == nullptr || !has_batch_scale(recipe_of(name)->storage.encoding))) continue;
    const auto [known, is_new] = amaxes_.try_emplace(other);
    if (is_new) known->second = other == name ? amax_of(source) : amax_of(load_plain(files_.arrays.at(other)).tensor);
    require(std::isfinite(known->second), "{} holds NaN or infinity; repair it, or keep it with --ignore", other);
    largest = std::max(largest, known->second);
  }
  return largest;
}

void ModelWriter::write_companions(const PendingFolder& folder) const {
  for (const std::string& name : companions_.wanted) {
    const std::optional<std::string> contents = read_whole_file(files_.folder + name);
    if (!contents) fail_to_read(files_.folder + name, errno);
    fs::create_directories(fs::path(folder / name).parent_path());
    write_file_atomically(folder / name, *contents);  // fs::copy_file would report a full disk as an I/O error
    folder.inherit_mode(name, name);
  }
}

std::string reasons_for_keeping(const ModelPlan& plan) {
  std::map<std::string, int64_t> counts;
  for (const auto& [name, matrix] : plan.matrices) {
    if (!matrix.recipe) ++counts[matrix.reason];
  }
  std::string words;
  for (const auto& [reason, count] : counts) words += text("{}{}: {}", words.empty() ? "" : "; ", reason, count);
  return words;
}

}  // namespace matmill::checkpoint
