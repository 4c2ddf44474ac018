#include "checkpoint/model_files.hpp"

#include <unistd.h>

#include "checkpoint/safetensors.hpp"
#include "core/text.hpp"

namespace matmill::checkpoint {
namespace {

bool exists(const std::string& path) { return access(path.c_str(), F_OK) == 0; }

Json read_if_present(const std::string& path) { return exists(path) ? Json::read(path) : Json(); }

Arrays open_shards(const std::string& index_path, const std::string& folder) {
  const Json map = Json::read(index_path)["weight_map"];
  map.expect(map.is_object(), "it must give each tensor's file");
  std::map<std::string, Arrays> shards;
  Arrays arrays;
  for (const std::string& name : map.keys()) {
    const std::string shard = map[name].string();
    map[name].expect(shard.find('/') == std::string::npos, "a shard must lie beside its index");
    if (!shards.contains(shard)) shards[shard] = open_safetensors(folder + shard);
    require(shards[shard].contains(name), "{}{} has no tensor named {}", folder, shard, name);
    arrays.insert(shards[shard].extract(name));
  }
  for (auto& [shard, unlisted] : shards) arrays.merge(unlisted);  // Transformers loads these too
  return arrays;
}

Quantization find_quantization(const Json& config, const std::string& folder) {
  for (const Json& place : {config, config["text_config"]}) {
    for (const char* key : Quantization::kConfigKeys) {
      if (!place[key].is_null()) return {place[key], "", folder};
    }
  }
  // Older GPTQ, AWQ and ModelOpt checkpoints keep it in a file of its own.
  for (const auto& [file, method] : {std::pair{"quantize_config.json", "gptq"}, std::pair{"quant_config.json", "awq"},
                                     std::pair{"hf_quant_config.json", "modelopt"}}) {
    if (exists(folder + file)) return {Json::read(folder + file), method, folder};
  }
  return {};
}

}  // namespace

ModelFiles::ModelFiles(const std::string& path) {
  require(!path.empty(), "the checkpoint's path is empty");
  std::string file = path;
  if (exists(path + "/.")) {
    const std::string start = path.ends_with('/') ? path : path + '/';
    file = start + (exists(start + "model.safetensors") ? "model.safetensors" : kIndexName);
    require(exists(file), "{} holds neither model.safetensors nor {}; name the file itself", path, kIndexName);
  }
  const std::size_t name_start = file.rfind('/') + 1;
  folder = name_start == 0 ? "./" : file.substr(0, name_start);
  arrays = file.ends_with(".json") ? open_shards(file, folder) : open_safetensors(file);
  config = read_if_present(folder + "config.json");
  quantization = find_quantization(config, folder);
}

}  // namespace matmill::checkpoint
