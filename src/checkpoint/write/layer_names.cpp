#include "checkpoint/write/layer_names.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "checkpoint/catalog.hpp"
#include "core/text.hpp"
#include "core/text_file.hpp"

namespace matmill::checkpoint {
namespace {

using Parts = std::vector<std::string>;

// Anywhere in a name.
const Words kTowerWords = {
    "vision", "visual",    "image",   "video",     "audio",       "projector",          "connector",
    "merger", "resampler", "qformer", "sam_model", "codec_model", "_tokenizer_encoder", "protein_encoder"};
const Words kSharedWords = {"shared_transf"};
// In its last part.
const Words kNotLinearWords = {"emb", "norm", "head", "bias"};
// A whole part.
const Words kRouterWords = {"gate", "router", "shared_expert_gate", "modality_router"};

std::string any_of(Words words) {
  std::string choice;
  for (const std::string_view word : words) choice += text("{}{}", choice.empty() ? "" : "|", word);
  return '(' + choice + ')';
}

bool is_number(const std::string& part) { return part.find_first_not_of("0123456789") == std::string::npos; }

std::string escaped(const std::string& part) {
  std::string literal;
  for (const char letter : part) {
    if (std::string_view(R"(\^$.|?*+()[]{})").find(letter) != std::string_view::npos) literal += '\\';
    literal += letter;
  }
  return literal;
}

/// Whether the parts of `key` come in this order in `name`, and end it.
bool holds(const Parts& key, const Parts& name) {
  std::size_t found = 0;
  for (std::size_t i = 0; i + 1 < name.size() && found + 1 < key.size(); ++i) found += name[i] == key[found] ? 1 : 0;
  return found + 1 == key.size() && name.back() == key.back();
}

/// From the shortest to the whole name.
std::vector<Parts> keys_for(const Parts& name) {
  const auto number = std::find_if(name.begin(), name.end() - 1, is_number);
  Parts telling;
  std::ranges::copy_if(name, std::back_inserter(telling), [](const std::string& part) {
    return !is_among(part, {"model", "language_model"});
  });
  return {{name.back()}, {*number, name.back()}, {number, name.end()}, telling, name};
}

void add_types(const Json& config, std::vector<std::string>& types) {
  if (config["model_type"].is_string()) types.push_back(config["model_type"].name_or(""));
  for (const std::string& key : config.keys()) {
    if (config[key].is_object() && !contains_any(key, kTowerWords)) add_types(config[key], types);
  }
}

struct PlainLayers {
  Words types;
  Words leaves;  ///< none stands for all
};

/// Their initialisation, which runs at each load, reads these layers' `weight`.
const PlainLayers kNeedingWeights[] = {
    {{"blt", "falcon", "kosmos-2", "longt5", "modernbert", "modernbert-decoder", "mt5", "pi05", "pix2struct",
      "pop2piano", "recurrent_gemma", "rwkv", "switch_transformers", "t5", "udop", "umt5", "xlstm"},
     {}},
    {{"mamba", "falcon_mamba", "mamba2"}, {"dt_proj", "out_proj"}},
    {{"gpt_bigcode"}, {"c_proj"}},
    {{"nanochat", "neomme"}, {"o_proj"}},
    {{"neomme"}, {"down_proj"}}};

const PlainLayers kInFloat32[] = {{{"t5", "mt5", "umt5", "udop", "pop2piano"}, {"wo"}},
                                  {{"deepseek_v32", "glm_moe_dsa"}, {"weights_proj"}}};

}  // namespace

const KeptKind& outside_the_blocks() {
  static const KeptKind kind = {"an embedding, a norm or a head", R"(re:(?!(.*\.)?\d+\.))"};
  return kind;
}

const KeptKind* kept_kind(const std::string& layer) {
  static const KeptKind tower = {"outside the language model", "re:.*" + any_of(kTowerWords)};
  static const KeptKind shared = {"shared between blocks", "re:.*" + any_of(kSharedWords)};
  static const KeptKind not_linear = {outside_the_blocks().reason, "re:.*" + any_of(kNotLinearWords) + "[^.]*$"};
  static const KeptKind router = {"a router", R"(re:.*\.)" + any_of(kRouterWords) + R"((\.|$))"};
  const Parts parts = split(layer, ".");
  if (contains_any(layer, kTowerWords)) return &tower;
  if (parts.empty() || std::none_of(parts.begin(), parts.end() - 1, is_number)) return &outside_the_blocks();
  if (contains_any(parts.back(), kNotLinearWords)) return &not_linear;
  if (std::ranges::any_of(parts, [](const std::string& part) { return is_among(part, kRouterWords); })) return &router;
  return contains_any(layer, kSharedWords) ? &shared : nullptr;
}

std::string experts_module(const std::string& layer) {
  constexpr std::string_view kPart = ".experts.";
  const std::size_t at = layer.find(kPart);
  return at == std::string::npos ? "" : layer.substr(0, at + kPart.size() - 1);
}

std::vector<std::string> fused_with(const std::string& layer) {
  std::vector<std::string> layers = {layer};
  for (const Words group :
       {Words{"q_proj", "k_proj", "v_proj"}, Words{"wq", "wk", "wv"}, Words{"query", "key", "value"},
        Words{"gate_proj", "up_proj"}, Words{"w1", "w3"}, Words{"q_a_proj", "kv_a_proj_with_mqa"},
        Words{"wq_a", "wkv_a"}, Words{"wk", "weights_proj"}, Words{"in_proj_qkv", "in_proj_z"},
        Words{"in_proj_b", "in_proj_a"}}) {
    if (!is_among(leaf_of(layer), group)) continue;
    for (const std::string_view leaf : group) {
      if (leaf != leaf_of(layer)) layers.push_back(prefix_of(layer) + std::string(leaf));
    }
  }
  return layers;
}

std::vector<std::string> patterns_for(const std::vector<std::string>& layers, const std::vector<std::string>& others) {
  std::map<std::string, std::vector<Parts>> others_by_leaf;
  for (const std::string& other : others) others_by_leaf[split(other, ".").back()].push_back(split(other, "."));
  std::set<std::string> patterns;
  for (const std::string& layer : layers) {
    const std::vector<Parts> keys = keys_for(split(layer, "."));
    const auto key = std::ranges::find_if(keys, [&](const Parts& parts) {
      const auto is_held = [&](const Parts& other) { return holds(parts, other); };
      return !parts.empty() && std::ranges::none_of(others_by_leaf[parts.back()], is_held);
    });
    if (key == keys.end()) {
      patterns.insert(layer);
      continue;
    }
    std::string pattern = R"(re:(?!.*\.experts\.))";
    for (const std::string& part : *key)
      pattern += R"((.*\.)?)" + escaped(part) + (&part == &key->back() ? "$" : R"(\.)");
    patterns.insert(pattern);
  }
  return {patterns.begin(), patterns.end()};
}

Architecture::Architecture(const Json& config) {
  add_types(config, types_);
  const auto refuse = [&](Words types, std::string_view why) {
    const std::string type = type_among(types);
    require(type.empty(), "Transformers cannot load a quantized {} model, since {}; use matmill.convert in Python",
            type, why);
  };
  refuse({"gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp"},
         "its layers are Conv1D, not linear layers");
  refuse({"ctrl"}, "it keeps the positions in float32, and 16-bit layers then fail");
  refuse({"ibert"}, "its layers are no linear layers");
  refuse({"llama4", "llama4_text"}, "it would expect the stacked experts one by one");
  refuse({"axk2", "cohere_asr", "cosmos3_edge", "cosmos3_omni", "deepseek_v4", "ergo", "ernie4_5_vl_moe", "gte",
          "hrm_text", "hy_v4", "jina_embeddings_v3", "lara_mini", "minimax_m3_vl", "molmo2", "molmo3", "nemo_speechlm",
          "nomic_bert"},
         "it splits, joins or renames layers as it loads them");
}

std::string Architecture::why_plain(const std::string& layer, bool is_packed) const {
  const auto names_it = [&](const PlainLayers& plain) {
    return !type_among(plain.types).empty() && (plain.leaves.size() == 0 || is_among(leaf_of(layer), plain.leaves));
  };
  if (std::ranges::any_of(kInFloat32, names_it)) return "in float32 in Transformers";
  return is_packed && std::ranges::any_of(kNeedingWeights, names_it) ? "loadable by Transformers only in FP8" : "";
}

void Architecture::require_stable_names(const std::string& layer) const {
  const std::string type =
      type_among({"bailing_hybrid", "cohere_asr_v2", "dory", "hy_v4_vl", "inkling2_loop_text", "inkling2_text",
                  "inkling_mm_model", "minicpm5_moe", "mistral_large4", "vision-encoder-decoder"});
  require(type.empty(), "Transformers renames the layers of a {} model, so {} cannot differ from the rest", type,
          layer);
}

std::string Architecture::type_among(Words types) const {
  const auto found = std::ranges::find_if(types_, [&](const std::string& type) { return is_among(type, types); });
  return found == types_.end() ? "" : *found;
}

}  // namespace matmill::checkpoint
