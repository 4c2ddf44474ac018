#include "measure/cases/suites.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include "core/text.hpp"
#include "measure/cases/dice.hpp"
#include "measure/cases/quantizers.hpp"
#include "measure/cases/routing.hpp"

namespace matmill::measure {
namespace {

using enum Format;

struct Shape {
  int64_t m;
  int64_t n;
  int64_t k;
};

struct Projection {
  const char* label;
  int64_t n;
  int64_t k;
  int32_t experts = 1;
};

constexpr std::array<Projection, 4> kDecode = {{{"Llama-70B qkv, TP 8", 1280, 8192},
                                                {"Llama-70B o, TP 8", 8192, 1024},
                                                {"Llama-70B gate_up, TP 8", 7168, 8192},
                                                {"Llama-70B down, TP 8", 8192, 3584}}};
constexpr std::array<Shape, 4> kPrefill = {
    {{4096, 4096, 7168}, {4096, 7168, 2048}, {2048, 8192, 8192}, {8192, 8192, 8192}}};
constexpr std::array<Projection, 6> kSweep = {{{"DeepSeek-R1 q_a and kv_a", 2112, 7168},
                                               {"Qwen3-235B o, TP 4", 4096, 2048},
                                               {"gpt-oss-120B qkv", 5120, 2880},
                                               {"Llama-8B qkv", 6144, 4096},
                                               {"Mixtral down", 4096, 14336},
                                               {"Qwen3-32B gate_up, TP 4", 12800, 5120}}};
constexpr std::array<Projection, 4> kTrain = {{{"Llama-8B qkv", 6144, 4096},
                                               {"Llama-8B o", 4096, 4096},
                                               {"Llama-8B up", 14336, 4096},
                                               {"Llama-8B down", 4096, 14336}}};
constexpr int64_t kTrainBatch = 2;
constexpr int64_t kTrainSequence = 8192;
constexpr std::array<Projection, 6> kMoe = {{{"DeepSeek-R1 gate_up, TP 8", 512, 7168, 256},
                                             {"DeepSeek-R1 down, TP 8", 7168, 256, 256},
                                             {"Qwen3-235B gate_up, TP 4", 768, 4096, 128},
                                             {"Qwen3-235B down, TP 4", 4096, 384, 128},
                                             {"DeepSeek-R1 decode gate_up, EP 8", 4096, 7168, 32},
                                             {"DeepSeek-R1 decode gate_up, EP 16", 4096, 7168, 16}}};

struct SparseModel {
  Projection gate_up;
  int32_t top_k;
  std::vector<Format> formats;
  bool has_recorded_counts = false;
  SwigluParameters swiglu{};
  std::optional<DType> bias_type{};
};

std::vector<SparseModel> sparse_models() {
  return {{{"DeepSeek-R1 layer, TP 8", 512, 7168, 256}, 8, {bf16, fp8_block}, true},
          {{"Qwen3-235B layer, TP 4", 768, 4096, 128}, 8, {bf16, fp8_block}, true},
          {{"Qwen3-30B-A3B layer", 1536, 2048, 128}, 8, {bf16, fp8_block, int4}},
          {{"gpt-oss-20b layer", 5760, 2880, 32}, 4, {mxfp4_a16}, false, kGptOssSwiglu, DType::bf16}};
}

constexpr std::array<Projection, 4> kMoeTrain = {{{"Qwen3-30B-A3B gate_up", 1536, 2048, 128},
                                                  {"Qwen3-30B-A3B down", 2048, 768, 128},
                                                  {"DeepSeek-V3 gate_up, EP 8", 4096, 7168, 32},
                                                  {"DeepSeek-V3 down, EP 8", 7168, 2048, 32}}};

struct DenseLayer {
  const char* label;
  int64_t qkv;
  int64_t attention;
  int64_t hidden;
  int64_t intermediate;
};

constexpr std::array<DenseLayer, 3> kChains = {{{"Llama-8B", 6144, 4096, 4096, 14336},
                                                {"Llama-70B, TP 8", 1280, 1024, 8192, 3584},
                                                {"Qwen3-32B, TP 2", 5120, 4096, 5120, 12800}}};

int64_t log_uniform(Dice& dice, int64_t least, int64_t most) {
  const double share = static_cast<double>(dice.between(0, 1000)) / 1000;
  return std::llround(std::pow(static_cast<double>(least), 1 - share) * std::pow(static_cast<double>(most), share));
}

class Builder {
 public:
  explicit Builder(const SuiteOptions& options) : options_(options) {}

  std::vector<Case> take() { return std::move(cases_); }

  void quick() {
    for (const Format format : formats({bf16, fp8_block, int4})) {
      decode_cases("quick", format, std::span(kDecode).first(3), {1, 16});
      if (!is_weight_only(format)) add("quick", "prefill", dense(format, kPrefill[1]));
    }
    for (const Format format : formats({fp8_block})) add("quick", kMoe[2].label, grouped(format, kMoe[2], 0));
  }

  void decode() {
    for (const Format format :
         formats({bf16, fp16, fp8_tensor, fp8_row, fp8_block, fp8_a16, int4, nvfp4_a16, mxfp4_a16, mxfp8_a16})) {
      decode_cases("decode", format, kDecode, {1, 16, 64, 256});
    }
  }

  void chain() {
    for (const Format format : formats({bf16, fp8_block, fp8_row, int4, nvfp4_a16})) {
      for (const DenseLayer& layer : std::span(kChains).first(options_.small ? 1 : kChains.size())) {
        for (const int64_t m : {1, 16, 48, 100, 200}) {
          Case spec = dense_case(format, m, 2 * width(layer.intermediate), width(layer.hidden));
          spec.task = Task::chain;
          spec.quantizes_x = true;
          spec.qkv_width = width(layer.qkv);
          spec.attention_width = width(layer.attention);
          add("chain", layer.label, spec);
        }
      }
    }
  }

  void prefill() {
    for (const Format format : formats({bf16, fp8_tensor, fp8_row, fp8_block, fp8_a16, int4, nvfp4_a16, mxfp4_a16})) {
      for (const Shape shape : kPrefill) add("prefill", "", dense(format, shape));
    }
  }

  void sweep() {
    for (const Format format : formats({bf16, fp8_tensor, fp8_row, fp8_block, int4, nvfp4_a16, mxfp4_a16})) {
      if (options_.small) {
        decode_cases("sweep", format, std::span(kSweep).first(2), {1, 17, 64});
      } else {
        decode_cases("sweep", format, kSweep,
                     {1, 3, 8, 17, 32, 47, 64, 100, 128, 199, 256, 384, 513, 1024, 2047, 4096});
      }
    }
  }

  /// Random weights, other ones for each format, with one m from each range that the kernels treat alike.
  void broad() {
    constexpr int kWeights = 8;
    constexpr uint64_t kSeedStride = 13;  // fixed, so that a new format leaves the others' shapes as they were
    constexpr int64_t kMostProducts = int64_t{1} << 37;
    constexpr auto kRowLimits = std::to_array<int64_t>({0, 8, 16, 32, 64, 128, 256, 1024, 8192});
    for (const Format format :
         formats({bf16, fp16, fp8_tensor, fp8_row, fp8_block, fp8_a16, int4, nvfp4_a16, mxfp4_a16, nvfp4, mxfp4})) {
      Dice dice(options_.seed * kSeedStride + static_cast<uint64_t>(format));
      for (int weight = 0; weight < (options_.small ? 1 : kWeights); ++weight) {
        const int64_t n = round_up(log_uniform(dice, 512, 32768), 64);
        const int64_t k = round_up(log_uniform(dice, 512, std::min<int64_t>(16384, (1 << 27) / n)), 128);
        for (std::size_t range = 1; range < kRowLimits.size(); ++range) {
          const int64_t least = kRowLimits.at(range - 1) + 1;
          const int64_t most = std::clamp(kMostProducts / n / k, least, kRowLimits.at(range));
          add("broad", "", dense(format, {log_uniform(dice, least, most), n, k}));
        }
      }
    }
  }

  /// The weight is stored [k, n], and every step reads its operands where the others left them.
  void train() {
    constexpr int64_t kTokens = kTrainBatch * kTrainSequence;
    for (const Format format : formats({bf16})) {
      for (const auto& [label, n, k, experts] : kTrain) {
        add("train-fw", label, transposing(dense(format, {kTokens, n, k}), false, true));
        Case batched = dense(format, {kTrainSequence, k, n});
        batched.batches = kTrainBatch;
        batched.broadcast_w = true;
        add("train-dx", text("{}, batched", label), batched);
        add("train-dx", text("{}, flattened", label), dense(format, {kTokens, k, n}));
        add("train-dw", label, transposing(dense(format, {n, k, kTokens}), true, true));
      }
    }
  }

  void tflops() {
    const int64_t batch = options_.batch.value_or(1);
    const int64_t sequence = options_.sequence.value_or(rows(2048));
    const int64_t hidden = options_.hidden.value_or(width(8192));
    for (const Format format : formats({all_formats().begin(), all_formats().end()})) {
      add("tflops", text("batch {}, sequence {}, hidden {}", batch, sequence, hidden),
          transposing(dense_case(format, batch * sequence, hidden, hidden), false, true));
    }
  }

  void fp4() {
    for (const Format format : formats({bf16, nvfp4, mxfp4})) {
      for (const int64_t side : {1024, 4096, 8192}) add("fp4", "", dense(format, {side, side, side}));
    }
  }

  void moe() { moe_cases("moe", 0, {bf16, fp8_row, fp8_block, fp8_a16, int4, nvfp4_a16, mxfp4_a16}); }
  void moe_4() { moe_cases("moe-4", 4, {bf16, fp8_row, fp8_block, fp8_a16, int4, nvfp4_a16, mxfp4_a16}); }
  void moe_uniform128() { moe_cases("moe-uniform128", 128, {bf16, fp8_row, fp8_block}); }

  void moe_layer() {
    for (const SparseModel& model : sparse_models()) {
      for (const Format format : formats(model.formats)) {
        if (has_layers(format)) layer_cases(model, format);
      }
    }
  }

  /// The two products of a grouped product's backward pass. An FP8 weight is cast for each of its uses.
  void moe_train() {
    for (const Format format : formats({bf16, fp8_block})) {
      for (const Projection& shape : kMoeTrain) {
        const auto mean = static_cast<int32_t>(rows(shape.experts > 32 ? 512 : 1024));
        const std::vector<int32_t> counts = draw_rows("random", experts(shape), mean, 0);
        const int64_t n = width(shape.n);
        const int64_t k = width(shape.k);
        add("moe-train-dx", shape.label,
            transposing(grouped_case(format, Grouping::offsets, counts, k, n), false, true));
        if (has_weight_gradients(format)) {
          add("moe-train-dw", shape.label, weight_gradient_case(format, Grouping::offsets, counts, n, k));
        }
      }
    }
  }

  void moe_passes() {
    for (const Format format : formats({bf16, fp8_block})) {
      for (const auto& [shape, top_k] : {std::pair{kMoeTrain[0], 8}, std::pair{kMoeTrain[2], 4}}) {
        const Case layer = layer_case(format, experts(shape), width(shape.k), width(shape.n / 2),
                                      random_routing(options_.small ? 16 : 8192, top_k, experts(shape), 0));
        for (const Pass pass : {Pass::forward, Pass::backward}) {
          if (has_layers(format)) add("moe-passes", text("{} and down", shape.label), pass_case(layer, pass));
        }
      }
    }
  }

  void quantize() {
    const std::vector<Format> wanted = formats({all_formats().begin(), all_formats().end()});
    for (const Quantizer& quantizer : quantizers()) {
      if (std::ranges::count(wanted, quantizer.format) == 0) continue;
      for (const int64_t side : {4096, 8192}) {
        Case spec = dense_case(quantizer.format, width(side), 0, width(side));
        spec.task = Task::quantize;
        spec.quantizer = quantizer.name;
        add("quantize", "from bf16", spec);
      }
    }
  }

 private:
  [[nodiscard]] std::vector<Format> formats(const std::vector<Format>& own) const {
    return options_.formats.empty() ? own : options_.formats;
  }
  [[nodiscard]] int64_t rows(int64_t m) const { return options_.small && m > 256 ? m / 32 : m; }
  [[nodiscard]] int64_t width(int64_t size) const { return options_.small ? round_up(size / 16, 128) : size; }
  [[nodiscard]] int32_t experts(const Projection& shape) const {
    return options_.small ? std::min(shape.experts / 4, 12) : shape.experts;
  }

  [[nodiscard]] Case dense(Format format, Shape shape) const {
    return dense_case(format, rows(shape.m), width(shape.n), width(shape.k));
  }

  /// 0 rows per expert stands for the recorded counts.
  [[nodiscard]] Case grouped(Format format, const Projection& shape, int32_t rows_per_expert) const {
    const std::vector<int32_t> counts =
        rows_per_expert == 0 ? recorded_rows(experts(shape)) : std::vector<int32_t>(experts(shape), rows_per_expert);
    return grouped_case(format, Grouping::offsets, counts, width(shape.n), width(shape.k));
  }

  /// Quantized operands are made for the product at hand, so they stay as they are.
  static Case transposing(Case spec, bool x, bool w) {
    const bool is_plain = w_storage(spec).encoding == Encoding::plain;
    spec.x.transposed = x && is_plain;
    spec.w.transposed = w && is_plain;
    return spec;
  }

  void decode_cases(const char* suite, Format format, std::span<const Projection> shapes,
                    std::initializer_list<int64_t> heights) {
    for (const Projection& shape : shapes) {
      for (const int64_t m : heights) add(suite, shape.label, dense(format, {m, shape.n, shape.k}));
    }
  }

  void moe_cases(const char* suite, int32_t rows_per_expert, const std::vector<Format>& own) {
    for (const Format format : formats(own)) {
      for (const Projection& shape : kMoe) add(suite, shape.label, grouped(format, shape, rows_per_expert));
    }
  }

  void layer_cases(const SparseModel& model, Format format) {
    const Projection& shape = model.gate_up;
    const auto add_layer = [&](LayerRouting routing, const char* note) {
      Case spec = layer_case(format, experts(shape), width(shape.k), width(shape.n / 2), std::move(routing));
      spec.epilogue.swiglu = model.swiglu;
      spec.bias_type = model.bias_type;
      add("moe-layer", text("{}, {} token{}{}", shape.label, spec.m, spec.m == 1 ? "" : "s", note), spec);
    };
    if (model.has_recorded_counts) {
      add_layer(routing_with_rows(recorded_rows(experts(shape)), model.top_k), " (moe counts)");
    }
    for (const int64_t tokens : {1, 4, 16, 64, 256, 1024, 4096}) {
      if (!options_.small || tokens <= 64) add_layer(random_routing(tokens, model.top_k, experts(shape), 0), "");
    }
  }

  void add(const char* suite, const std::string& label, const Case& spec) {
    cases_.push_back(spec);
    cases_.back().suite = suite;
    cases_.back().label = label;
  }

  const SuiteOptions& options_;
  std::vector<Case> cases_;
};

struct Suite {
  std::string_view name;
  void (Builder::*build)();
};

constexpr auto kSuites = std::to_array<Suite>({{"quick", &Builder::quick},
                                               {"decode", &Builder::decode},
                                               {"chain", &Builder::chain},
                                               {"prefill", &Builder::prefill},
                                               {"sweep", &Builder::sweep},
                                               {"broad", &Builder::broad},
                                               {"train", &Builder::train},
                                               {"tflops", &Builder::tflops},
                                               {"moe", &Builder::moe},
                                               {"moe-4", &Builder::moe_4},
                                               {"moe-uniform128", &Builder::moe_uniform128},
                                               {"moe-layer", &Builder::moe_layer},
                                               {"moe-train", &Builder::moe_train},
                                               {"moe-passes", &Builder::moe_passes},
                                               {"fp4", &Builder::fp4},
                                               {"quantize", &Builder::quantize}});

}  // namespace

std::span<const std::string_view> suite_names() {
  static constexpr auto kNames = [] {
    std::array<std::string_view, kSuites.size()> names;
    std::ranges::transform(kSuites, names.begin(), &Suite::name);
    return names;
  }();
  return kNames;
}

std::vector<Case> suite_cases(std::string_view suite, const SuiteOptions& options) {
  const auto* found = std::ranges::find(kSuites, suite, &Suite::name);
  require(found != kSuites.end(), "unknown suite '{}'", suite);
  Builder builder(options);
  (builder.*found->build)();
  return builder.take();
}

}  // namespace matmill::measure
