#include "checkpoint/write/companions.hpp"

#include <algorithm>
#include <filesystem>

#include "core/parse.hpp"
#include "core/text.hpp"
#include "core/text_file.hpp"

namespace matmill::checkpoint {
namespace {

namespace fs = std::filesystem;

/// These may name code of the model's own.
bool is_config(const std::string& name) {
  return is_among(name, {"tokenizer_config.json", "generation_config.json", "audio_tokenizer_config.json"}) ||
         name.ends_with("processor_config.json");
}

bool is_vocabulary(const fs::path& file) {
  return is_among(file.extension().string(), {".model", ".spm", ".tiktoken", ".tokenizer"}) ||
         file.filename().string().starts_with("tokenizer.model.") ||
         is_among(file.filename().string(),
                  {"tokenizer.json", "special_tokens_map.json", "added_tokens.json", "tekken.json", "vocab.json",
                   "vocab.txt", "merges.txt", "bpe.codes", "dict.txt", "normalizer.json", "byte_maps.json",
                   "emoji.json", "entity_vocab.json", "target_vocab.json", "vocab-src.json", "vocab-tgt.json",
                   "word_pronunciation.json", "word_shape.json"});
}

bool is_licence(const fs::path& file) {
  const std::string name = normalized(file.filename().string());
  const bool is_prose = !is_among(file.extension().string(), {".py", ".sh", ".json", ".key"});
  return is_prose && contains_any(name, {"license", "licence", "copying", "notice", "use-policy"});
}

bool is_wanted(const fs::path& file) {
  const std::string name = file.filename();
  return !name.starts_with('.') && (is_config(name) || is_vocabulary(file) || is_licence(file) ||
                                    name == "chat_template.json" || name.ends_with(".jinja"));
}

class Search {
 public:
  explicit Search(const ModelFiles& files) : root_(files.folder) {
    add_folder("");
    add_named_code(files.config);
    add_code("custom_generate/generate.py");
    for (const std::string& name : found.wanted) {
      found.others.erase(name);
      found.others.erase(fs::path(name).parent_path().string() + '/');
    }
    for (const auto& [name, array] : files.arrays) found.others.erase(array.file);
    for (const char* rewritten : {"config.json", kIndexName}) found.others.erase(rewritten);
  }

  Companions found;

 private:
  void add_folder(const fs::path& folder) {
    for (const fs::directory_entry& entry : fs::directory_iterator(root_ / folder)) {
      const std::string name = folder / entry.path().filename();
      std::error_code unreadable;
      if (entry.is_directory(unreadable)) {
        const bool is_the_models = name == "additional_chat_templates" || name.ends_with("tokenizer");
        if (folder.empty() && is_the_models && !name.starts_with('.')) add_folder(name);
        found.others.insert(name + '/');
      } else if (entry.is_regular_file(unreadable) && is_wanted(name)) {
        constexpr std::uintmax_t kMostBytes = 1 << 30;  // each is copied through memory
        require(entry.file_size() <= kMostBytes,
                "{} is larger than 1 GiB, the limit for a file that is copied with a model; move it out of the folder",
                entry.path().string());
        found.wanted.insert(name);
        if (is_config(name)) add_named_code(Json::read(entry.path()));
      } else {
        found.others.insert(name);
      }
    }
  }

  /// Transformers' `auto_map` gives "module.Class", or a list of them, for each of its classes.
  void add_named_code(const Json& config) {
    if (!config.is_object()) return;
    for (const std::string& key : config.keys()) {
      if (key == "auto_map" || key == "impl") add_classes(config[key]);
      add_named_code(config[key]);
    }
  }

  void add_classes(const Json& value) {
    if (value.is_string()) {
      const std::string name = value.string();
      const std::string module = name.substr(0, name.rfind('.'));
      if (!contains_any(module, {"/", "."})) add_code(module + ".py");  // or it lies in another repository
    } else if (value.is_list()) {
      for (const Json& item : value.items()) add_classes(item);
    } else if (value.is_object()) {
      for (const std::string& key : value.keys()) add_classes(value[key]);
    }
  }

  /// With all that it imports from beside itself.
  void add_code(const fs::path& file) {
    std::error_code unreadable;
    if (!fs::is_regular_file(root_ / file, unreadable) || !found.wanted.insert(file).second) return;
    const std::string code = read_text_file(root_ / file, {Json::kMostBytes, "100 MB, the limit for a model's code"});
    for (const std::string_view line : lines_of(code)) {
      const std::vector<std::string> words = split(line, " \t,()");
      if (words.size() < 2 || words[0] != "from" || !words[1].starts_with('.')) continue;
      fs::path module = file.parent_path();
      for (const std::string& part : split(words[1], "./")) module /= part;
      add_code(module.string() + ".py");
      add_code(module / "__init__.py");
      for (const std::string& word : words) {
        if (!contains_any(word, {"/", "."})) add_code(module / (word + ".py"));
      }
    }
  }

  fs::path root_;
};

}  // namespace

Companions find_companions(const ModelFiles& files) { return Search(files).found; }

}  // namespace matmill::checkpoint
