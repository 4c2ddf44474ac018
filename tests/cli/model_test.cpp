// From a model's config.json to its products, and to the time of a step.
#include "core/file.hpp"
#include "core/json.hpp"
#include "core/text.hpp"
#include "support/command.hpp"
#include "support/scratch_folder.hpp"
#include "support/shared_data.hpp"

namespace matmill::cli {
namespace {

using testing::HasSubstr;

std::string products(const std::string& path, int tp = 1, int ep = 1) {
  const measure::Model model = measure::read_model(path, {tp, ep});
  std::string list;
  for (const measure::ModelGemm& gemm : model.weights) {
    list +=
        text("{} {} {}x{}{}; ", gemm.count, gemm.name, gemm.n, gemm.k, gemm.experts ? text("/{}", gemm.experts) : "");
  }
  for (const std::string& part : model.not_derived) list += text("no {}; ", part);
  return list;
}

std::string published(const std::string& name) { return shared_path("models/" + name + ".json"); }

TEST(Model, PublishedConfigsGiveTheirShapes) {
  MATMILL_SKIP_WITHOUT_SHARED_DATA("models");
  EXPECT_EQ(products(published("llama-3.1-70b"), 8),
            "80 qkv 1280x8192; 80 o 8192x1024; 80 gate_up 7168x8192; 80 down 8192x3584; 1 head 16032x8192; ");
  EXPECT_THAT(products(published("llama-3.1-70b"), 16), HasSubstr("qkv 768x8192"));
  EXPECT_THAT(products(published("deepseek-r1"), 8, 8),
              HasSubstr("61 qkv_a 2112x7168; 61 q_b 3072x1536; 61 kv_b 4096x512; 61 o 7168x2048; 3 gate_up 4608x7168; "
                        "3 down 7168x2304; 58 router 256x7168; 58 experts.gate_up 4096x7168/32; 58 experts.down "
                        "7168x2048/32; 58 shared.gate_up 512x7168; 58 shared.down 7168x256; 1 head 16160x7168; "
                        "no num_nextn_predict_layers"));
  EXPECT_THAT(products(published("deepseek-r1"), 8), HasSubstr("experts.gate_up 512x7168/256"));
  EXPECT_THAT(products(published("qwen3-235b-a22b"), 8, 4), HasSubstr("94 experts.down 4096x768/32"));
  EXPECT_THAT(products(published("qwen3-vl-32b")), HasSubstr(products(published("qwen3-32b")) + "no vision_config"));
}

TEST(Model, WeightMemoryMatchesThePublishedParameterCounts) {
  MATMILL_SKIP_WITHOUT_SHARED_DATA("models");
  const std::pair<const char*, double> billions[] = {
      {"llama-3.1-8b", 8.03}, {"llama-3.1-70b", 70.6}, {"deepseek-r1", 671},   {"qwen3-235b-a22b", 235},
      {"qwen3-32b", 32.8},    {"mixtral-8x7b", 46.7},  {"gpt-oss-120b", 116.8}};
  for (const auto& [name, count] : billions) {
    Selection selection;
    selection.model = published(name);
    selection.formats = {"bf16"};
    EXPECT_NEAR(selected_model(selection).steps({}).front().weight_bytes / 2e9, count, 0.002 * count) << name;
  }
}

class SmallModel : public testing::Test {
 protected:
  /// A later key replaces an earlier one.
  std::string config(const std::string& more = "", const std::string& start = "") {
    write_file_atomically(folder / "config.json",
                          start + R"({"hidden_size": 128, "num_hidden_layers": 4, "num_attention_heads": 4,
      "num_key_value_heads": 2, "intermediate_size": 256, "hidden_act": "silu", "vocab_size": 99,
      "tie_word_embeddings": true)" +
                              (more.empty() ? "" : ", ") + more + "}\r\n");
    return folder.path();
  }

  const std::string experts = R"("num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64)";
  ScratchFolder folder;
};

TEST_F(SmallModel, OtherFamiliesWithTheSameKeys) {
  EXPECT_THAT(products(config(experts + R"(, "decoder_sparse_step": 2, "mlp_only_layers": [3],
                                           "shared_expert_intermediate_size": 96)")),
              HasSubstr("3 down 128x256; 1 router 8x128; 1 experts.gate_up 128x128/8; 1 experts.down 128x64/8; "
                        "1 shared.gate_up 192x128; 1 shared.down 128x96; 1 shared.router 1x128"));
  EXPECT_THAT(products(config(R"("kv_lora_rank": 32, "q_lora_rank": null, "qk_nope_head_dim": 16,
                                 "qk_rope_head_dim": 8, "v_head_dim": 12)")),
              HasSubstr("4 kv_a 40x128; 4 q 96x128; 4 kv_b 112x32; 4 o 128x48"));
  EXPECT_THAT(products(config(R"("hidden_act": "gelu", "model_type": "gpt_neox")")), HasSubstr("4 up 256x128"));
  const std::string clean = products(config());
  EXPECT_EQ(products(config(R"("hidden_act": "SiLU ")")), clean);
  EXPECT_EQ(products(config(R"("limit": [0, Infinity], "note": "\"[NaN", "hidden_size": 128.0)", "\xEF\xBB\xBF")),
            clean);
}

TEST_F(SmallModel, WhatCannotBeDerivedIsNamed) {
  EXPECT_THAT(products(config(R"("hidden_act": "gelu")")), HasSubstr("o 128x128; 1 head 99x128; no the MLPs: hidden_"));
  EXPECT_THAT(products(config(R"("moe_num_experts": 8)")), HasSubstr("o 128x128; 1 head 99x128; no the MLPs"));
  EXPECT_THAT(products(config(R"("mamba_d_state": 8)")), testing::StartsWith("4 gate_up"));
  EXPECT_THAT(products(config(R"("per_layer_config": {"1": {"head_dim": 64}})")),
              HasSubstr("meaning of per_layer_config"));
  EXPECT_THAT(products(config(R"("model_type": "novel")")), HasSubstr("no any product particular to novel"));
  EXPECT_EQ(products(config(R"("per_layer_config": {}, "model_type": "llama")")), products(config()));
  const auto refused = [](const std::string& flags, const std::string& words) {
    expect_refusal("bench --device cpu " + flags, Exit::bad_usage, words);
  };
  refused("--tp 3 --model " + config(), "num_attention_heads is 4, which 3 GPUs");
  refused("--ep 2 --model " + config(), "has no experts");
  refused("--ep 3 --model " + config(experts), "change --ep");
  refused("--model " + config(R"("hidden_size": "wide")"), "hidden_size is \"wide\"; it must be a whole number");
  refused("--model " + config(R"("a": )" + std::string(100, '[')), "levels deep");
  refused("--model " + config("oops"), "line 3");
  refused("--model " + folder / "none.json", "cannot read");
  refused("--tokens 4", "--model");
}

TEST_F(SmallModel, AStepIsTheSumOfItsProducts) {
  const std::string flags = " --device cpu --tp 2 --ep 4 --tokens 1,5 --format bf16,int4 --model " + config(experts);
  EXPECT_EQ(command("check" + flags).status, Exit::fine);
  const Outcome outcome = command("bench" + flags + kBriefly + " --json " + folder / "r.json");
  ASSERT_EQ(outcome.status, Exit::fine) << outcome.err;
  EXPECT_THAT(outcome.out, HasSubstr("GEMM time per step"));
  const Json report = Json::read(folder / "r.json");
  double expected = 0;
  for (const Json& row : report["results"].items()) {
    const std::string label = row["label"].string();
    const bool is_plain = label.starts_with("head") || label.starts_with("router");
    if (!label.ends_with("5 tokens") || row["format"].string() != (is_plain ? "bf16" : "int4")) continue;
    const bool is_k_and_v = label.starts_with("qkv") && row["n"].integer() == 32;  // too few rows to be joined
    expected += row["time_us"].number() * (label.starts_with("head") ? 1 : is_k_and_v ? 8 : 4);
  }
  const std::vector<Json> steps = report["steps"].items();
  ASSERT_EQ(steps.size(), 4);
  EXPECT_NEAR(steps[3]["time_us"].number(), expected, 1e-9 * expected);
  EXPECT_EQ(steps[0]["weight_bytes"].integer(), 2 * 128 * (4 * (128 + 64 + 8 + 2 * 192) + 50));
  EXPECT_LT(steps[1]["weight_bytes"].integer(), steps[0]["weight_bytes"].integer() / 2);
}

TEST_F(SmallModel, AStepRunsWhatAConvertedModelDoes) {
  Selection selection;
  selection.model = config(experts + R"(, "model_type": "qwen2_moe", "mlp_only_layers": [0], "head_dim": 64)");
  selection.formats = {"fp8-row"};
  selection.tokens = {"3"};
  std::vector<std::string> cases;
  for (measure::Case& spec : selected_model(selection).cases()) {
    spec.label.clear();
    cases.push_back(summary(spec));
  }
  EXPECT_THAT(cases, testing::ElementsAre(
                         "fp8-row 3x512x128 bias=bf16 quantize-x", "fp8-row 3x128x256 quantize-x",
                         "fp8-row 3x512x128 quantize-x swiglu", "fp8-row 3x128x256 quantize-x", "bf16 3x8x128",
                         "fp8-row layer tokens=3 hidden=128 intermediate=64 experts=8 top_k=2", "bf16 3x99x128"));
}

TEST_F(SmallModel, AQuantizedCheckpointsOwnFormatIsTheDefault) {
  const auto first_case = [&](const std::string& settings) {
    Selection selection;
    selection.model = config(R"("dtype": "float16", "quantization_config": {)" + settings + "}");
    return summary(selected_model(selection).cases().at(0));
  };
  EXPECT_THAT(first_case(R"("quant_method": "awq", "bits": 4, "group_size": 64)"),
              testing::ContainsRegex("^int4 .* activations=f16 group=64 asymmetric "));
  EXPECT_THAT(first_case(R"("quant_method": "gptq", "bits": 4, "group_size": -1, "sym": true)"),
              HasSubstr("group=0 ("));
  EXPECT_THAT(first_case(R"("quant_method": "fp8", "weight_block_size": [128, 128])"),
              testing::StartsWith("fp8-block"));
  EXPECT_THAT(first_case(R"("quant_method": "modelopt", "quant_algo": "NVFP4")"), testing::StartsWith("nvfp4-a16"));
  EXPECT_THAT(first_case(R"("quant_method": "bitsandbytes")"), testing::StartsWith("fp16"));
}

TEST_F(SmallModel, ItsListTimesNothingAndWarmingTakesIt) {
  ASSERT_EQ(command("bench --list --tp 2 --json " + folder / "list --model " + config(experts)).status, Exit::fine);
  const report::Report listed = report::read_report(folder / "list");
  EXPECT_THAT(listed.results, testing::IsEmpty());
  EXPECT_EQ(listed.model.name, folder.path());
  EXPECT_EQ(listed.model.tp, 2);
  const auto& [name, count, n, k, groups] = listed.model.products.at(3);
  EXPECT_EQ(text("{} {} {}x{}/{}", count, name, n, k, groups), "4 experts.gate_up 64x128/8");
  EXPECT_THAT(command("warm --device cpu --tokens 4 --format bf16 --model " + config()).out,
              HasSubstr("for 21 problems"));  // at 1, 2 and 4 tokens: five calls, a bare gate_up and a padded head
  expect_refusal("bench --model Qwen/Qwen3-8B", Exit::bad_usage, "a name on the hub needs");
}

TEST_F(SmallModel, AStepWithAnUntimedProductHasNoTime) {
  Selection selection;
  selection.model = config();
  const report::ModelStep step = selected_model(selection).steps({}).front();
  EXPECT_FALSE(step.time_us);
  EXPECT_THAT(step.lacks, HasSubstr("a time for qkv"));
}

}  // namespace
}  // namespace matmill::cli
