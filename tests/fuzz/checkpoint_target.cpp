// Checkpoints whose container is always whole, so that the damage reaches the layouts.
#include <cstdlib>
#include <filesystem>
#include <list>
#include <sstream>

#include "checkpoint/model_files.hpp"
#include "checkpoint/safetensors.hpp"
#include "cli/command.hpp"
#include "core/text.hpp"
#include "core/text_file.hpp"
#include "fuzz/targets.hpp"
#include "matmill/checkpoint.hpp"
#include "matmill/quantize.hpp"

namespace matmill::fuzz {
namespace {

constexpr int64_t kMostBytes = 1 << 14;

/// A line is "NAME DTYPE SIZE..", and may end in "=NUMBER..", which are repeated to give the elements' bits.
void add_array(std::string_view line, std::string& header, std::string& data) {
  const std::size_t equals = std::min(line.find('='), line.size());
  const std::vector<std::string> words = split(line.substr(0, equals), " ");
  const std::vector<std::string> values = split(line.substr(equals), "= ");
  require(words.size() >= 2, "an array needs a name and a type");
  const int64_t width = checkpoint::element_bits(words[1]) / 8;
  std::string shape;
  int64_t count = 1;
  for (std::size_t i = 2; i < words.size(); ++i) {
    const int64_t extent = std::strtoll(words[i].c_str(), nullptr, 10);
    require(extent >= 0 && !__builtin_mul_overflow(count, extent, &count) && count <= kMostBytes, "it is too large");
    shape += text("{}{}", shape.empty() ? "" : ",", extent);
  }
  header += text(R"(,{}:{{"dtype":{},"shape":[{}],"data_offsets":[{},{}]}})", json_string(words[0]),
                 json_string(words[1]), shape, data.size(), data.size() + count * width);
  std::string pattern;
  for (const std::string& word : values.empty() ? std::vector<std::string>{"0"} : values) {
    const int64_t bits = std::strtoll(word.c_str(), nullptr, 0);
    pattern.append(reinterpret_cast<const char*>(&bits), width);
  }
  while (std::ssize(pattern) < count * width) pattern += pattern;
  data.append(pattern, 0, count * width);
}

/// The first line is config.json, the second an index or blank, and the others are arrays.
std::string saved_model(std::string_view input) {
  const std::vector<std::string_view> lines = lines_of(input);
  require(lines.size() > 2 && lines.size() < 20, "it has too few or too many lines");
  std::string header = R"({"__metadata__":{})";
  std::string data;
  for (std::size_t i = 2; i < lines.size(); ++i) add_array(lines[i], header, data);
  header += '}';
  const uint64_t size = header.size();
  saved("config.json", lines[0]);
  const std::string shard = saved("shard", std::string(reinterpret_cast<const char*>(&size), 8) + header + data);
  return lines[1].empty() ? shard : saved(checkpoint::kIndexName, lines[1]);
}

void decode_all(const Checkpoint& checkpoint) {
  for (const std::string& name : checkpoint.names()) {
    const LoadedWeight loaded = checkpoint.load(name);
    const Tensor& weight = loaded.tensor;
    Tensor values = describe({.type = DType::f32}, weight.batches, weight.rows, weight.cols);
    std::vector<float> memory(storage_bytes(values) / sizeof(float));
    dequantize(Device::cpu(), weight, place(values, memory.data()));
  }
}

/// As an engine would hand them over.
void decode_from_memory(const Json& config) {
  std::list<std::string> contents;
  std::vector<NamedArray> arrays;
  for (const auto& [name, array] : checkpoint::open_safetensors(scratch("shard")))
    arrays.push_back({name, array.dtype, array.shape, contents.emplace_back(array.bytes()).data()});
  decode_all(Checkpoint(arrays, config["quantization_config"].dump()));
}

/// Beside the model's own settings, the config may have `quantize` and `layers` for the command's flags, and `code` for
/// the text of a file own.py.
void load_and_quantize(std::string_view input) {
  cli::QuantizeModelOptions options;
  options.model_path = saved_model(input);
  const Json config = Json::read(scratch("config.json"));
  if (input.size() % 2 == 0) decode_from_memory(config);
  decode_all(Checkpoint(options.model_path));
  if (config["quantize"].is_null()) return;
  options.format = config["quantize"].string();
  options.layer_formats = split(config["layers"].string_or(""), ",");
  saved("own.py", config["code"].string_or(""));
  saved("tokenizer_config.json", config.dump());
  options.output_path = scratch("quantized");
  options.selection.device = "cpu";
  std::filesystem::remove_all(options.output_path);
  std::ostringstream shown;
  cli::Console console(shown, shown, false);
  cli::run_quantize(options, console);
  decode_all(Checkpoint(options.output_path));
}

std::string plain_seed() {
  return R"({"quantize": "nvfp4"}
            {"weight_map": {"0.q_proj.weight": "shard", "0.k_proj.weight": "shard", "norm": "shard"}}
            0.q_proj.weight BF16 3 32 =16256 0
            0.k_proj.weight F16 1 128 =1
            norm F32 4)";
}

std::string fp8_model_seed() {
  return R"json({"quantize": "int4", "layers": "*up_proj=mxfp8", "quantization_config": {"quant_method": "fp8"},)json"
         R"json( "auto_map": {"A": ["own.B", null]}, "code": "from .own import (a, b)\nfrom . import own"}

            0.up_proj.weight F8_E4M3 2 32 =56
            0.up_proj.weight_scale F32 =0x3F800000
            0.o_proj.weight BF16 2 64 =16256)json";
}

std::string seed(const char* quantization, const char* arrays) {
  return text("{{\"quantization_config\": {{{}}}}}\n\n{}", quantization, arrays);
}

}  // namespace

Target checkpoint_target() {
  return {
      "checkpoint",
      load_and_quantize,
      {plain_seed(), fp8_model_seed(),
       seed(R"("quant_method": "mxfp8")", "a.weight F8_E4M3 2 64 =56\na.weight_scale U8 2 2 =127"),
       seed(R"("quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "FP8"}})",
            "a.weight F8_E4M3 2 16 =56\na.weight_scale F32 =0x3F800000\na.input_scale F32 =0x3F800000"),
       seed(R"("quant_method": "gptq", "bits": 4, "group_size": 64, "dynamic": {"+:a": {"group_size": 32}, "-:b": {}})",
            "a.qweight I32 8 8 =99\na.scales F16 2 8 =15360\na.qzeros I32 2 1 =0x77777777\na.g_idx I32 64 =0 1"),
       seed(R"("quant_method": "fp8", "weight_block_size": [128, 128])",
            "a.weight F8_E4M3 2 130 =56\na.weight_scale_inv F32 1 2\nb.weight F8_E5M2 2 3\nb.weight_scale BF16 2 1"),
       seed(R"("quant_algo": "NVFP4")", "a.weight U8 2 8 =33\na.weight_scale F8_E4M3 2 1 =56\na.weight_scale_2 F32"),
       seed(R"("quant_method": "mxfp4")", "a_blocks U8 2 1 2 16 =7\na_scales U8 2 1 2 =127"),
       seed(R"("quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized")",
            "a.weight_packed U8 2 8\na.weight_scale F8_E4M3 2 1\na.weight_global_scale F32 1 =0x3F800000"),
       seed(R"("quant_method": "compressed-tensors", "config_groups": {"g": {"weights": {"num_bits": 4,)"
            R"( "group_size": 32, "symmetric": false, "actorder": "group"}}})",
            "a.weight_packed I32 3 8 =99\na.weight_shape I64 2 =3 64\na.weight_scale F32 3 2 =0x3F800000\n"
            "a.weight_zero_point I32 1 2 =5\na.weight_g_idx I32 64 =1 0"),
       seed(R"("quant_method": "gptq", "bits": 4, "group_size": 32, "checkpoint_format": "gptq", "desc_act": false)",
            "a.qweight I32 8 3 =99\na.scales F16 2 3 =15360\na.qzeros I32 2 1"),
       seed(R"("quant_method": "awq", "w_bit": 4, "q_group_size": 32, "version": "gemm")",
            "a.qweight I32 64 1 =99\na.scales F16 2 8 =15360\na.qzeros I32 2 1")}};
}

}  // namespace matmill::fuzz
