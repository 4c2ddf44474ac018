// Calls through the C ABI with bad fields, pointers and indices. Whatever is described is allocated, since the library
// cannot know where a caller's memory ends.
#include <algorithm>
#include <array>
#include <cstring>
#include <list>
#include <tuple>

#include "fuzz/targets.hpp"
#include "matmill/error.hpp"
#include "matmill/matmill.h"

namespace matmill::fuzz {
namespace {

constexpr int64_t kMostBytes = 1 << 16;
constexpr int64_t kMostSize = 300;
constexpr auto kEdges = std::to_array<int64_t>({-1, -2, 16, 32, 64, 127, 128, 129, 256, INT32_MAX, INT32_MIN,
                                                int64_t{1} << 32, int64_t{1} << 48, INT64_MAX, INT64_MIN});

/// The input's bytes, and then zeros, each of which makes the valid choice.
class Caller {
 public:
  explicit Caller(std::string_view input) : input_(input) {}

  int below(int count) {
    if (input_.empty()) return 0;
    const auto byte = static_cast<unsigned char>(input_.front());
    input_.remove_prefix(1);
    return byte % count;
  }

  /// Mostly small.
  int64_t number() {
    const int choice = below(2 * kEdges.size());
    return choice < std::ssize(kEdges) ? choice : kEdges[choice - kEdges.size()];
  }

  template <class... Fields>
  void spoil(Fields&... fields) {
    ((fields = below(256) < 248 ? fields : static_cast<Fields>(number())), ...);
  }

  template <class T>
  T* or_null(T* pointer) {
    return below(256) < 252 ? pointer : nullptr;
  }

  /// Its address is sometimes null or odd.
  template <class T = void>
  T* memory(int64_t bytes) {
    const int shift = below(256) < 252 ? 0 : 1 + below(15);
    std::vector<char>& block = blocks_.emplace_back(bytes + shift, static_cast<char>(below(256)));
    void* address = or_null(block.data() + shift);
    return static_cast<T*>(address);
  }

  int32_t* indices(int64_t count) {
    std::vector<int32_t> values(count + 1);
    for (int32_t& value : values) value = static_cast<int32_t>(number());
    void* address = memory(4 * count);
    if (address != nullptr) std::memcpy(address, values.data(), 4 * count);
    return static_cast<int32_t*>(address);
  }

  matmill_view view(matmill_dtype type, int64_t batches, int64_t rows, int64_t cols) {
    matmill_view result = {nullptr, type, 0, 0, 1, 1};
    spoil(result.type, result.reserved, result.batch_stride, result.row_stride, result.col_stride);
    const auto fits = [](int64_t size) { return size >= 0 && size <= kMostSize; };
    is_allocated_ &= std::ranges::all_of(
        std::array{batches, rows, cols, result.batch_stride, result.row_stride, result.col_stride}, fits);
    if (!is_allocated_) return result;
    result.data = memory(8 * (batches * result.batch_stride + rows * result.row_stride + cols * result.col_stride + 1));
    return result;
  }

  matmill_tensor tensor(matmill_storage storage, int64_t batches, int64_t rows, int64_t cols, bool packed = false) {
    matmill_tensor made = {};
    spoil(storage.encoding, storage.type, storage.fp8_type, storage.group_size, batches, rows, cols);
    check(matmill_describe(or_null(&storage), batches, rows, cols, or_null(&made)));
    if (packed) check(matmill_describe_packed(or_null(&made), &made));
    if (below(256) < 192) return placed(made);
    if (below(4) == 1) check(matmill_transposed(or_null(&made), &made));
    spoil(made.encoding, made.group_size, made.batches, made.rows, made.cols, made.tensor_divisor, made.asymmetric,
          made.packed, made.reserved[3]);
    for (matmill_view* part : {&made.values, &made.scales, &made.zero_points, &made.tensor_scale}) {
      spoil(part->type, part->batch_stride, part->row_stride, part->col_stride);
    }
    return placed(made);
  }

  matmill_context context(size_t bytes) {
    is_allocated_ &= bytes < 64 * kMostBytes;
    if (below(256) >= 248) bytes /= 2;
    return {nullptr, is_allocated_ ? memory(static_cast<int64_t>(bytes)) : nullptr, bytes, {}};
  }

  /// No GPU could read this memory.
  matmill_device device() { return std::array{MATMILL_CPU + 0, -2, INT32_MAX}[std::max(below(256) - 253, 0)]; }

  /// Otherwise the problem is too large to run, and can only be asked about.
  [[nodiscard]] bool is_allocated() const { return is_allocated_; }

  bool check(matmill_status status) {
    if (status == MATMILL_OK) return true;
    refusal_ = matmill_last_error();
    ensure(status > MATMILL_OK && status < MATMILL_INTERNAL, "a bad argument is called so: " + refusal_);
    ensure(!refusal_.empty() && refusal_.find('\n') == std::string::npos, "a failure has a one-line message");
    return false;
  }

  /// The latest.
  [[nodiscard]] const std::string& refusal() const { return refusal_; }

  /// A call that fails writes nothing.
  template <class Call>
  void run(const Call& call) {
    if (!is_allocated_) return;
    const std::list<std::vector<char>> before = blocks_;
    if (!check(call())) ensure(blocks_ == before, "a refused call changes no memory: " + refusal_);
  }

 private:
  matmill_tensor placed(matmill_tensor tensor) {
    size_t bytes = 0;
    if (!check(matmill_storage_bytes(&tensor, &bytes))) return tensor;
    is_allocated_ &= bytes <= kMostBytes && std::max({tensor.batches, tensor.rows, tensor.cols}) <= kMostSize;
    if (!is_allocated_) return tensor;
    // A tensor of several parts that is placed at null would have wild pointers, not null ones.
    if (void* storage = memory(static_cast<int64_t>(bytes))) check(matmill_place(&tensor, storage));
    for (matmill_view* part : {&tensor.values, &tensor.scales, &tensor.zero_points, &tensor.tensor_scale}) {
      part->data = or_null(part->data);
    }
    return tensor;
  }

  std::string_view input_;
  std::list<std::vector<char>> blocks_;
  std::string refusal_;
  bool is_allocated_ = true;
};

matmill_storage stored(matmill_encoding encoding) { return {encoding, MATMILL_BF16, MATMILL_E4M3, 32, 1, {}}; }

matmill_options options_of(Caller& caller) {
  matmill_options options = {};
  caller.spoil(options.backend, options.batch_invariant, options.max_sms, options.reserved[9]);
  return options;
}

void ask_and_run(Caller& caller, const auto& problem, auto explain, auto workspace_bytes, auto launch) {
  size_t bytes = 0;
  matmill_explanation explanation = {};
  caller.check(explain(caller.or_null(&problem), caller.or_null(&explanation)));
  caller.check(workspace_bytes(caller.or_null(&problem), caller.or_null(&bytes)));
  const matmill_context context = caller.context(bytes);
  caller.run([&] { return launch(caller.or_null(&problem), caller.or_null(&context)); });
}

void multiply(Caller& caller, matmill_encoding weights, int64_t m, int64_t n, int64_t k) {
  matmill_problem problem = {};
  problem.device = caller.device();
  problem.grouping = caller.below(MATMILL_GROUPING_MASKED + 1);
  problem.activation = caller.below(MATMILL_ACTIVATION_SWIGLU + 1);
  const int64_t batches = problem.grouping % MATMILL_GROUPING_MASKED == 0 ? 2 : 1;
  problem.x = caller.tensor(stored(caller.below(4) == 3 ? weights : 0), batches, m, k);
  problem.w = caller.tensor(stored(weights), 2, 2 * n, k, caller.below(2) == 1);
  problem.out = caller.tensor(stored(caller.below(4) == 3 ? MATMILL_ENCODING_FP8_GROUP : 0), batches, m,
                              problem.activation == MATMILL_ACTIVATION_SWIGLU ? n : 2 * n);
  problem.options = options_of(caller);
  if (caller.below(4) == 3) problem.quantize_x = weights;
  caller.spoil(problem.grouping, problem.activation, problem.accumulate, problem.quantize_x, problem.zero_unowned_rows,
               problem.reserved[0]);
  const int64_t experts = std::clamp<int64_t>(std::max(problem.w.batches, problem.out.batches), 0, kMostSize);
  if (caller.below(2) == 1) problem.bias = caller.view(MATMILL_F32, experts, 1, problem.w.rows);
  problem.group_index = caller.indices(problem.grouping == MATMILL_GROUPING_ALIGNED
                                           ? std::clamp<int64_t>(problem.x.rows, 0, kMostSize)
                                           : experts + (problem.grouping == MATMILL_GROUPING_OFFSETS ? 1 : 0));
  ask_and_run(caller, problem, matmill_explain, matmill_workspace_bytes, matmill_matmul);
}

void run_layer(Caller& caller, matmill_encoding weights, int64_t m, int64_t n, int64_t k) {
  matmill_moe_problem layer = {};
  layer.device = caller.device();
  layer.top_k = 2;
  layer.global_experts = caller.below(4);
  const bool packed = caller.below(2) == 1;
  layer.x = caller.tensor(stored(0), 1, m, k);
  layer.w_gate_up = caller.tensor(stored(weights), 2, 2 * n, k, packed);
  layer.w_down = caller.tensor(stored(weights), 2, k, n, packed);
  layer.out = caller.tensor(stored(0), 1, m, k);
  layer.options = options_of(caller);
  caller.spoil(layer.top_k, layer.global_experts, layer.weight_only, layer.activation, layer.weights_on_input,
               layer.reserved[0]);
  for (const auto& [w, bias, order] : {std::tie(layer.w_gate_up, layer.gate_up_bias, layer.gate_up_order),
                                       std::tie(layer.w_down, layer.down_bias, layer.down_order)}) {
    if (caller.below(2) == 1) bias = caller.view(MATMILL_F32, w.batches, 1, w.rows);
    if (caller.below(2) == 1 && w.batches == 2 && w.cols == std::clamp<int64_t>(w.cols, 0, kMostSize))
      order = caller.indices(2 * w.cols);
  }
  layer.topk_ids = caller.view(MATMILL_I32, 1, layer.x.rows, layer.top_k);
  layer.topk_weights = caller.view(MATMILL_F32, 1, layer.x.rows, layer.top_k);
  if (layer.global_experts > 0 && layer.global_experts <= kMostSize) {
    layer.expert_map = caller.indices(layer.global_experts);
  }
  ask_and_run(caller, layer, matmill_moe_explain, matmill_moe_workspace_bytes, matmill_moe);
}

void quantize(Caller& caller, matmill_encoding encoding, int64_t rows, int64_t cols) {
  const matmill_device device = caller.device();
  const matmill_storage storage = stored(encoding);
  const matmill_tensor source = caller.tensor(stored(0), 2, rows, cols);
  matmill_tensor target = caller.tensor(storage, 2, rows, cols);
  matmill_quantize_options options = {};
  caller.spoil(options.scale_rule, options.rounding, options.transpose, options.hadamard, options.square_blocks,
               options.delayed.history_length, options.delayed.margin, options.least_amax, options.reserved[0]);
  const int64_t floats = std::clamp<int64_t>(target.batches, 1, kMostSize);
  if (caller.below(8) == 7) options.amax = caller.memory<float>(4 * floats);
  if (const int64_t length = options.delayed.history_length; length > 0 && length <= kMostSize) {
    options.delayed.scale = caller.memory<float>(4 * floats);
    options.delayed.amax_history = caller.memory<float>(4 * floats * length);
  }
  matmill_tensor described = {};
  size_t bytes = 0;
  caller.check(matmill_describe_quantized(caller.or_null(&storage), &source, &options, caller.or_null(&described)));
  target.tensor_divisor = described.tensor_divisor;
  caller.check(matmill_quantize_workspace_bytes(device, caller.or_null(&source), &target, &options, &bytes));
  const matmill_context context = caller.context(bytes);
  caller.run([&] { return matmill_quantize(device, &source, caller.or_null(&target), &options, &context); });
  caller.run([&] { return matmill_dequantize(device, &target, caller.or_null(&source), nullptr); });
}

void rearrange(Caller& caller, matmill_encoding encoding, int64_t rows, int64_t cols) {
  const matmill_device device = caller.device();
  const matmill_tensor canonical = caller.tensor(stored(encoding), 2, rows, cols);
  const matmill_tensor packed = caller.tensor(stored(encoding), 2, rows, cols, true);
  caller.run([&] { return matmill_pack(device, caller.or_null(&canonical), &packed, nullptr); });
  caller.run([&] { return matmill_unpack(device, &packed, caller.or_null(&canonical), nullptr); });
  const matmill_tensor& scaled = caller.below(2) == 0 ? canonical : packed;
  size_t bytes = 0;
  if (!caller.check(matmill_swizzled_scale_bytes(caller.or_null(&scaled), &bytes)) || bytes > 64 * kMostBytes) return;
  void* swizzled = caller.memory(static_cast<int64_t>(bytes));
  caller.run([&] { return matmill_swizzle_scales(device, &scaled, swizzled, nullptr); });
  caller.run([&] { return matmill_unswizzle_scales(device, swizzled, &scaled, nullptr); });
}

void call_badly(std::string_view input) {
  Caller caller(input);
  const int function = caller.below(4);
  const matmill_encoding encoding = caller.below(MATMILL_ENCODING_MXFP4 + 1);
  const int64_t m = caller.below(6);
  const int64_t n = caller.below(6);
  const int64_t k = caller.below(140);
  if (function == 0) multiply(caller, encoding, m, n, k);
  if (function == 1) run_layer(caller, encoding, m, n, k);
  if (function == 2) quantize(caller, encoding, m, k);
  if (function == 3) rearrange(caller, encoding, m, k);
  if (!caller.refusal().empty()) throw Error(ErrorCode::invalid_argument, caller.refusal());
}

}  // namespace

Target c_abi_target() {
  Target target{"c_abi", call_badly, {}};
  for (const char function : {0, 1, 2, 3}) {
    for (const char encoding : {MATMILL_ENCODING_NVFP4, MATMILL_ENCODING_MXFP4}) {
      target.seeds.push_back(std::string{function, encoding, 3, 2, 32} + std::string(120, '\0'));
    }
  }
  return target;
}

}  // namespace matmill::fuzz
