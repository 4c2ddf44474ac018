#include "matmill/checkpoint.hpp"

#include "checkpoint/catalog.hpp"
#include "checkpoint/model_files.hpp"
#include "core/text.hpp"

namespace matmill {

using namespace checkpoint;

struct Checkpoint::Contents {
  Catalog catalog;
};

Checkpoint::Checkpoint(const std::string& path) {
  ModelFiles files(path);
  contents_.reset(new Contents{{std::move(files.arrays), files.quantization, files.folder}});
}

Checkpoint::Checkpoint(const std::vector<NamedArray>& arrays, const std::string& quantization_config) {
  Arrays stored;
  for (const NamedArray& array : arrays) {
    const std::int64_t size = array_bytes(array.dtype, array.shape, array.name);
    require(array.data != nullptr || size == 0, "{} has {} bytes, but its data is null", array.name, size);
    const auto copy_to = [data = array.data, size](void* destination) {
      if (size > 0) std::memcpy(destination, data, size);
    };
    require(stored.emplace(array.name, StoredArray{array.dtype, array.shape, size, copy_to, ""}).second,
            "two arrays are named {}", array.name);
  }
  require(quantization_config.size() <= Json::kMostBytes, "the quantization config has {} bytes; the limit is 100 MB",
          quantization_config.size());
  const std::string origin = "the checkpoint in memory";
  const Json config =
      quantization_config.empty() ? Json() : Json::parse(quantization_config, "the quantization config");
  contents_.reset(new Contents{{std::move(stored), Quantization(config, "", origin), origin}});
}

const std::vector<std::string>& Checkpoint::names() const { return contents_->catalog.names(); }

LoadedWeight Checkpoint::load(const std::string& name) const { return contents_->catalog.load(name); }

}  // namespace matmill
