#include "measure/cases/model_config.hpp"

#include <algorithm>

#include "core/json.hpp"
#include "core/text.hpp"

namespace matmill::measure {
namespace {

using std::int64_t;

constexpr int64_t kMostSize = 1 << 24;
constexpr int64_t kMostLayers = 1 << 16;

bool is_off(const Json& value) { return is_among(value.dump(), {"null", "0", "0.0", "false", "[]", "{}", "\"\""}); }

/// Those whose layers the keys below describe whole. Another may have products that no key tells of.
bool is_known_family(std::string_view type) {
  return is_among(type, {"llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "qwen3_vl_text",
                         "deepseek_v2", "deepseek_v3", "gpt_oss", "gemma", "gemma2", "gemma3_text", "phi", "phi3",
                         "gpt_neox", "starcoder2", "nemotron"});
}

class Derivation {
 public:
  Derivation(const Json& root, Parallelism parallelism)
      : root_(root),
        config_(text_config(root)),
        type_(config_["model_type"].name_or("")),
        tp_(parallelism.tp),
        ep_(parallelism.ep),
        hidden_(size("hidden_size")),
        layers_(config_["num_hidden_layers"].integer(1, kMostLayers)) {}

  Model run() && {
    add_attention();
    add_feed_forward();
    add_head();
    understands("layers of their own shape, and further projections",
                {"per_layer", "altup", "laurel", "hc_", "compress_r", "mtp_", "lora_rank", "adapter"},
                {"q_lora_rank", "kv_lora_rank"});
    if (!type_.empty() && !is_known_family(type_)) {
      leave_out(text("any product particular to {:.40}", type_), "only Transformers knows that family's layers");
    }
    return std::move(model_);
  }

 private:
  [[nodiscard]] int64_t size(const std::string& key) const { return config_[key].integer(1, kMostSize); }

  [[nodiscard]] int64_t size_or(const std::string& key, int64_t fallback, int64_t least = 1) const {
    return config_[key].is_null() ? fallback : config_[key].integer(least, kMostSize);
  }

  static int64_t split(int64_t total, int64_t ways, std::string_view what, std::string_view flag = "--tp") {
    require(total % ways == 0, "{} is {}, which {} GPUs cannot share equally; change {}", what, total, ways, flag);
    return total / ways;
  }

  void leave_out(std::string_view part, std::string_view why) {
    model_.not_derived.push_back(text("{}: {}", part, why));
  }

  /// A key that is set, sounds as if it shapes `part`, and is not one that we read, makes any shape a guess.
  bool understands(std::string_view part, Words telltales, Words known) {
    std::string unknown;
    for (const std::string& key : config_.keys()) {
      const bool shapes_nothing = contains_any(key, {"loss", "dropout", "dtype", "jitter", "norm", "scal", "bias"});
      if (shapes_nothing || !contains_any(key, telltales) || is_among(key, known) || is_off(config_[key])) continue;
      unknown += (unknown.empty() ? "" : ", ") + key;
    }
    if (!unknown.empty()) leave_out(part, "matmill does not know the meaning of " + unknown);
    return unknown.empty();
  }

  void add_weight(const ModelGemm& gemm) {
    if (gemm.count > 0) model_.weights.push_back(gemm);
  }

  void add_call(const ModelGemm& gemm) {
    if (gemm.count > 0) model_.calls.push_back(gemm);
  }

  void add(const ModelGemm& gemm) {
    add_weight(gemm);
    add_call(gemm);
  }

  [[nodiscard]] bool has_flag(Words keys, bool usual) const {
    const auto* key =
        std::ranges::find_if(keys, [&](std::string_view one) { return !config_[std::string(one)].is_null(); });
    return key == keys.end() ? usual : !is_off(config_[std::string(*key)]);
  }

  void add_attention() {
    if (!understands("attention",
                     {"mamba", "ssm", "hybrid", "linear_", "kv_heads", "kv_channels", "kv_shared", "multi_query",
                      "cross_attention", "output_gate", "_head_dim", "block_configs", "block_type", "k_eq_v",
                      "global_key_value", "o_groups", "o_lora_rank"},
                     {"qk_nope_head_dim", "qk_rope_head_dim", "qk_head_dim", "v_head_dim", "index_head_dim"})) {
      return;
    }
    if (!is_off(config_["index_head_dim"])) leave_out("the sparse attention's indexer", "index_head_dim is not read");
    int64_t layers = layers_;
    for (const Json& type : config_["layer_types"].items()) {
      if (!is_among(type.string(), {"attention", "full_attention", "sliding_attention", "chunked_attention"})) --layers;
    }
    if (layers != layers_) leave_out(text("attention in {} layers", layers_ - layers), "their layer_types are unknown");
    const int64_t heads = split(size("num_attention_heads"), tp_, "num_attention_heads");
    if (config_["kv_lora_rank"].is_null()) {
      add_grouped_query_attention(layers, heads);
    } else {
      add_latent_attention(layers, heads);
    }
  }

  void add_grouped_query_attention(int64_t layers, int64_t heads) {
    const int64_t all_heads = heads * tp_;
    // Gemma's files leave out what equals its own defaults, which are not the usual ones.
    if (config_["head_dim"].is_null() && (hidden_ % all_heads != 0 || type_.starts_with("gemma"))) {
      return leave_out("attention", "head_dim is missing");
    }
    const int64_t head_dim = size_or("head_dim", hidden_ / all_heads);
    const int64_t value_dim = size_or("v_head_dim", head_dim);
    const int64_t all_kv_heads = size_or("num_key_value_heads", all_heads);
    const int64_t kv_heads = tp_ % all_kv_heads == 0 ? 1 : split(all_kv_heads, tp_, "num_key_value_heads");
    const bool bias =
        has_flag({"attention_bias", "use_bias"}, is_among(type_, {"phi", "gpt_neox", "starcoder2", "gpt_oss"}));
    ModelGemm qkv = {"qkv", layers, (heads + kv_heads) * head_dim + kv_heads * value_dim, hidden_};
    qkv.bias = bias || has_flag({"qkv_bias"}, type_.starts_with("qwen2"));
    if (!is_among(type_, {"phi3", "gpt_neox"}))
      qkv.parts = {heads * head_dim, kv_heads * head_dim, kv_heads * value_dim};
    add(qkv);
    add({.name = "o", .count = layers, .n = hidden_, .k = heads * value_dim, .bias = bias});
  }

  /// Every GPU has the whole of the projections to the latent vectors.
  void add_latent_attention(int64_t layers, int64_t heads) {
    const int64_t q_rank = size_or("q_lora_rank", 0, 0);
    const int64_t kv_rank = size("kv_lora_rank");
    const int64_t rope = size("qk_rope_head_dim");
    const int64_t nope = size("qk_nope_head_dim");
    const int64_t value = size("v_head_dim");
    add_weight({q_rank > 0 ? "qkv_a" : "kv_a", layers, q_rank + kv_rank + rope, hidden_});
    if (q_rank > 0) add_call({"q_a", layers, q_rank, hidden_});
    add_call({"kv_a", layers, kv_rank + rope, hidden_});
    add({q_rank > 0 ? "q_b" : "q", layers, heads * (nope + rope), q_rank > 0 ? q_rank : hidden_});
    add({"kv_b", layers, heads * (nope + value), kv_rank});
    add({"o", layers, hidden_, heads * value});
  }

  [[nodiscard]] int64_t sparse_layers() const {
    const int64_t first = size_or("first_k_dense_replace", 0, 0);
    const int64_t step = size_or("decoder_sparse_step", 1);
    const Json frequency = config_["moe_layer_freq"];
    const std::vector<Json> mask = frequency.is_list() ? frequency.items() : std::vector<Json>{};
    frequency.expect(!frequency.is_list() || std::ssize(mask) == layers_, "a list needs an entry for each layer");
    const int64_t period = frequency.is_list() ? 1 : size_or("moe_layer_freq", 1);
    std::vector<bool> sparse(layers_);
    for (int64_t layer = first; layer < layers_; ++layer) {
      sparse[layer] = layer % period == 0 && (layer + 1) % step == 0 && (mask.empty() || !is_off(mask[layer]));
    }
    for (const Json& layer : config_["mlp_only_layers"].items()) sparse[layer.integer(0, layers_ - 1)] = false;
    return std::count(sparse.begin(), sparse.end(), true);
  }

  void add_mlp(const std::string& prefix, int64_t count, int64_t width, int32_t experts = 0, int32_t top_k = 0) {
    const bool is_gpt_oss = type_ == "gpt_oss";
    const bool bias =
        has_flag({"mlp_bias", "use_bias"}, is_gpt_oss || is_among(type_, {"phi", "gpt_neox", "starcoder2"}));
    ModelGemm up = {
        prefix + (gated_ ? "gate_up" : "up"), count, gated_ ? 2 * width : width, hidden_, experts, true, top_k};
    ModelGemm down = {prefix + "down", count, hidden_, width, experts, true, top_k};
    up.bias = down.bias = bias;
    if (gated_ && experts == 0 && type_ != "phi3") up.parts = {width, width};
    add_weight(up);
    add_weight(down);
    if (is_among(config_["hidden_act"].name_or(""), {"silu", "swish", "swiglu"})) up.activation = Activation::swiglu;
    if (experts > 0) {
      up.name = "experts";
      up.down_k = width;
      up.swiglu_parameters = is_gpt_oss;
    }
    add_call(up);
    if (experts == 0) add_call(down);
  }

  void add_feed_forward() {
    if (!understands(
            "the MLPs",
            {"expert", "moe", "intermediate", "ffn", "dense", "mlp_layer", "hybrid", "block_configs", "wide_mlp"},
            {"intermediate_size", "moe_intermediate_size", "n_routed_experts", "num_local_experts", "num_experts",
             "num_experts_per_tok", "experts_per_token", "n_shared_experts", "shared_expert_intermediate_size",
             "first_k_dense_replace", "moe_layer_freq"})) {
      return;
    }
    const std::string activation = config_["hidden_act"].name_or("missing");
    gated_ = is_among(activation, {"silu", "swish", "swiglu", "geglu"}) || type_.starts_with("gemma");
    if (!gated_ && !is_among(type_, {"gpt_neox", "phi", "starcoder2", "nemotron"})) {
      return leave_out("the MLPs", text("hidden_act is {}, which does not say whether they have a gate", activation));
    }
    const int64_t experts =
        size_or("n_routed_experts", size_or("num_local_experts", size_or("num_experts", 0, 0), 0), 0);
    require(experts > 0 || ep_ == 1, "--ep is {}, but the model has no experts; leave it out", ep_);
    const int64_t sparse = experts > 0 ? sparse_layers() : 0;
    if (sparse < layers_) add_mlp("", layers_ - sparse, split(size("intermediate_size"), tp_, "intermediate_size"));
    if (sparse > 0) add_experts(sparse, experts);
  }

  void add_experts(int64_t layers, int64_t experts) {
    require(tp_ % ep_ == 0 || ep_ % tp_ == 0, "--tp is {} and --ep is {}; one must be a multiple of the other", tp_,
            ep_);
    const bool has_other_spelling = config_["num_experts_per_tok"].is_null() && !config_["experts_per_token"].is_null();
    const Json top_k = config_[has_other_spelling ? "experts_per_token" : "num_experts_per_tok"];
    const int64_t width =
        size(config_["moe_intermediate_size"].is_null() ? "intermediate_size" : "moe_intermediate_size");
    add({.name = "router",
         .count = layers,
         .n = experts,
         .k = hidden_,
         .quantized = false,
         .bias = type_ == "gpt_oss"});
    add_mlp("experts.", layers, split(width, std::max<int64_t>(tp_ / ep_, 1), "an expert's width"),
            static_cast<int32_t>(split(experts, ep_, "the number of experts", "--ep")),
            static_cast<int32_t>(top_k.integer(1, experts)));
    const int64_t gated_width = size_or("shared_expert_intermediate_size", 0, 0);
    const int64_t shared_width = gated_width > 0 ? gated_width : size_or("n_shared_experts", 0, 0) * width;
    if (shared_width > 0) add_mlp("shared.", layers, split(shared_width, tp_, "the shared experts' width"));
    if (gated_width > 0) add({"shared.router", layers, 1, hidden_, 0, false});
  }

  void add_head() {
    if (config_["vocab_size"].is_null()) return leave_out("the head and the embedding", "vocab_size is missing");
    const int64_t rows = (size("vocab_size") + tp_ - 1) / tp_;
    add({.name = "head", .n = rows, .k = hidden_, .quantized = false, .bias = type_ == "phi"});
    const Json tied = (config_["tie_word_embeddings"].is_null() ? root_ : config_)["tie_word_embeddings"];
    if (tied.is_null()) leave_out("the embedding's memory", "tie_word_embeddings is missing");
    if (!tied.flag_or(true)) model_.embedding_elements = rows * hidden_;
  }

  Json root_;
  Json config_;
  std::string type_;
  int64_t tp_;
  int64_t ep_;
  int64_t hidden_;
  int64_t layers_;
  bool gated_ = true;
  Model model_;
};

}  // namespace

Model parse_model_config(const Json& config, Parallelism parallelism) { return Derivation(config, parallelism).run(); }

}  // namespace matmill::measure
