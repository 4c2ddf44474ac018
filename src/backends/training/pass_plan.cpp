#include "backends/training/pass_plan.hpp"

#include <algorithm>
#include <functional>
#include <optional>

#include "backends/steps/moe_step_params.hpp"
#include "backends/steps/step_tensor.hpp"
#include "quantize/any_device.hpp"

namespace matmill::training {
namespace {

using kernels::kSlotTile;
using kernels::SlotSource;

bool is_wanted(const View& gradient) { return gradient.data != nullptr; }

template <class T>
T* moved(T* pointer, int64_t bytes) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): operands are null while a problem is only looked at
  return reinterpret_cast<T*>(reinterpret_cast<std::uintptr_t>(pointer) + bytes);
}

View from(View view, int64_t batch, int64_t row, int64_t col) {
  view.data = moved(view.data, element_offset(view, batch, row, col) * bits_of(view.type) / 8);
  return view;
}

Tensor some_experts(Tensor weight, int64_t first, int64_t count) {
  for_each_part(weight, [&](View& view, Extents /*extents*/, std::string_view /*part*/) {
    const bool slabs = weight.packed && &view == &weight.values;
    view.data = slabs ? moved(view.data, packed::slab_offset(weight, first, 0, 0)) : from(view, first, 0, 0).data;
  });
  weight.batches = count;
  return weight;
}

/// What reads a matrix that has a row for each slot.
struct Readers {
  bool rows = false;     ///< a product whose groups divide the rows
  bool columns = false;  ///< one whose groups divide k
  bool step = false;
};

/// Such a matrix in the forms that its readers need. In 16 bits, all are the same memory.
struct SlotMatrix {
  std::optional<Tensor> plain;
  std::optional<Tensor> rows;
  std::optional<Tensor> columns;
  bool has_tokens = false;  ///< so products must gather it

  static SlotMatrix of(const Tensor& plain, bool has_tokens = false) {
    return {plain, plain, transposed(plain), has_tokens};
  }

  /// For a step that writes the columns from `col`.
  [[nodiscard]] kernels::SlotTarget target(int64_t col = 0) const {
    kernels::SlotTarget target = {};
    if (plain) target.plain = from(plain->values, 0, 0, col);
    if (is_cast(rows)) target.rows = {from(rows->values, 0, 0, col), from(rows->scales, 0, 0, col / kSlotTile)};
    if (is_cast(columns)) target.columns = {from(columns->values, 0, col, 0), from(columns->scales, 0, col, 0)};
    return target;
  }

  static bool is_cast(const std::optional<Tensor>& form) { return form && form->encoding != Encoding::plain; }
};

class Planner {
 public:
  Planner(const MoePassProblem& problem, Arena& arena, Gatherer gatherer, std::size_t most_decoded_bytes)
      : problem_(problem),
        arena_(arena),
        gatherer_(gatherer),
        most_decoded_bytes_(most_decoded_bytes),
        routing_(Routing::take(arena, problem)),
        weight_of_slot_(arena.take<float>(slots())),
        tiling_({IndexKind::offsets, routing_.offsets, static_cast<int32_t>(experts()), static_cast<int32_t>(slots())},
                arena) {
    add(kernels::SortStep{route_params(problem, routing_), problem.topk_weights, weight_of_slot_});
    add(tiling_.listing());
  }

  std::vector<Stage> forward() && {
    const SlotMatrix activated = take_matrix(arena_, intermediate(), {.rows = true});
    in_turn({[&](Arena& arena) {
               const SlotMatrix x = gather(arena, problem_.x, input_weights(), {.rows = true});
               multiply_forward(x, problem_.w_gate_up, problem_.gate_up_bias, kept_tensor(problem_), 0);
               add(kernels::ActivateStep{preactivations(), grid(intermediate()), {activated.target()}});
             },
             [&](Arena& arena) {
               const Tensor rows = take_dense_rows(arena);
               multiply_forward(activated, problem_.w_down, problem_.down_bias, rows, 1);
               stages_.emplace_back(CombineStep{problem_, routing_, rows});
             }});
    return std::move(stages_);
  }

  std::vector<Stage> backward() && {
    const MoeGradients& gradients = problem_.gradients;
    const bool reaches_x = is_wanted(gradients.x) || (is_wanted(gradients.topk_weights) && problem_.weights_on_input);
    const Readers readers = {reaches_x, is_wanted(gradients.w_gate_up), is_wanted(gradients.gate_up_bias)};
    // An FP8 group that holds columns of both gate and up is beyond one tile, so it is cast by a step of its own.
    const bool casts_apart = in_fp8() && reaches_x && is_gated() && intermediate() % kSlotTile != 0;
    const int64_t cols = problem_.w_gate_up.rows;
    SlotMatrix of_kept = take_matrix(arena_, cols, casts_apart ? Readers{false, readers.columns, true} : readers);
    in_turn({[&](Arena& arena) { through_down(arena, of_kept); }, [&](Arena& arena) { of_gate_up(arena, of_kept); },
             [&](Arena& arena) {
               if (casts_apart) of_kept = copy(arena, {of_kept.plain->values, nullptr, nullptr}, cols, {.rows = true});
               if (reaches_x) through_gate_up(arena, of_kept);
             }});
    return std::move(stages_);
  }

 private:
  [[nodiscard]] int64_t slots() const { return problem_.x.rows * problem_.top_k; }
  [[nodiscard]] int64_t experts() const { return problem_.w_gate_up.batches; }
  [[nodiscard]] int64_t hidden() const { return problem_.x.cols; }
  [[nodiscard]] int64_t intermediate() const { return problem_.w_down.cols; }
  [[nodiscard]] DType type() const { return problem_.x.values.type; }
  [[nodiscard]] bool in_fp8() const { return trains_in_fp8(problem_); }
  [[nodiscard]] bool is_gated() const { return kernels::is_gated(problem_.activation); }
  [[nodiscard]] kernels::SlotGrid grid(int64_t cols) const { return tiling_.grid(cols, type()); }
  [[nodiscard]] const float* input_weights() const { return problem_.weights_on_input ? weight_of_slot_ : nullptr; }
  [[nodiscard]] const float* output_weights() const { return problem_.weights_on_input ? nullptr : weight_of_slot_; }

  [[nodiscard]] kernels::Preactivations preactivations() const {
    return {problem_.kept,
            is_gated() ? from(problem_.kept, 0, 0, intermediate()) : View{},
            {problem_.activation, problem_.swiglu}};
  }

  void add(const Step& step) { stages_.emplace_back(step); }

  /// Each part takes its memory from the same place.
  void in_turn(std::initializer_list<std::function<void(Arena&)>> parts) {
    std::size_t most = 0;
    for (const auto& part : parts) {
      Arena own = arena_;
      part(own);
      most = std::max(most, own.used());
    }
    arena_.take(most - arena_.used());
  }

  Tensor take_plain(Arena& arena, int64_t cols) const {
    return arena.take(step_tensor({.type = type()}, {1, slots(), cols}));
  }

  /// As combine() takes them.
  Tensor take_dense_rows(Arena& arena) const { return arena.take(describe({.type = type()}, 1, slots(), hidden())); }

  SlotMatrix take_matrix(Arena& arena, int64_t cols, Readers readers) const {
    if (!in_fp8() && (readers.rows || readers.columns)) return SlotMatrix::of(take_plain(arena, cols));
    SlotMatrix matrix;
    if (readers.step) matrix.plain = take_plain(arena, cols);
    if (readers.rows) matrix.rows = arena.take(step_tensor({.encoding = Encoding::fp8_group}, {1, slots(), cols}));
    if (readers.columns) matrix.columns = tiling_.take_columns(arena, cols);
    return matrix;
  }

  SlotMatrix copy(Arena& arena, const SlotSource& source, int64_t cols, Readers readers) {
    const SlotMatrix matrix = take_matrix(arena, cols, readers);
    if (readers.rows || readers.columns) add(kernels::CopyStep{source, grid(cols), {matrix.target()}});
    return matrix;
  }

  SlotMatrix gather(Arena& arena, const Tensor& tokens, const float* weights, Readers readers) {
    if (gatherer_ == Gatherer::product && weights == nullptr && activation_encoding(problem_) == Encoding::plain) {
      return SlotMatrix::of(tokens, /*has_tokens=*/true);
    }
    return copy(arena, {tokens.values, routing_.token_of_slot, weights}, tokens.cols, readers);
  }

  [[nodiscard]] Problem by_rows(const SlotMatrix& x, const Tensor& w, const Tensor& out) const {
    return {problem_.device, x.rows.value(), w, out, {}, {Grouping::offsets, routing_.offsets}, problem_.options};
  }

  void add(const Problem& product, bool gathers_x, bool gathers_w = false) {
    if (is_empty(product.out)) return;
    const auto gathered = gathers_x ? &Problem::x : gathers_w ? &Problem::w : nullptr;
    stages_.emplace_back(SlotProduct{product, gathered, routing_.token_of_slot});
  }

  void multiply_forward(const SlotMatrix& x, const Tensor& w, const View& bias, const Tensor& out, int number) {
    Problem product = by_rows(x, w, out);
    product.bias = bias;
    const float* amax = problem_.activation_amax;
    if (!in_fp8()) product.quantize_x = {activation_encoding(problem_), amax == nullptr ? nullptr : amax + number};
    add(product, x.has_tokens);
  }

  /// out = gradient * w, without transposing w.
  void multiply_backward(Arena& arena, const SlotMatrix& gradient, const Tensor& w, const Tensor& out) {
    if (w.encoding == Encoding::plain || in_fp8())
      return add(by_rows(gradient, transposed(w), out), gradient.has_tokens);
    const std::size_t each = storage_bytes(step_tensor({.type = type()}, {1, w.rows, w.cols}));
    const auto at_once = std::clamp<int64_t>(static_cast<int64_t>(most_decoded_bytes_ / (each + 1)), 1, experts());
    Tensor decoded = arena.take(step_tensor({.type = type()}, {at_once, w.rows, w.cols}));
    for (int64_t first = 0; first < experts() && !is_empty(out); first += at_once) {
      decoded.batches = std::min(at_once, experts() - first);
      if (!is_empty(w)) stages_.emplace_back(DecodeStep{some_experts(w, first, decoded.batches), decoded});
      Problem product = by_rows(gradient, transposed(decoded), out);
      product.groups.index = moved(routing_.offsets, first * int64_t{sizeof(int32_t)});
      product.options.constant_weights = false;
      add(product, gradient.has_tokens);
    }
  }

  /// For each expert, the transposed gradient of a product's output times its input.
  void multiply_slots(const SlotMatrix& gradient, const SlotMatrix& input, const View& out, const Tensor& w) {
    const Groups groups = {.grouping = Grouping::offsets, .index = routing_.offsets, .divides_k = true};
    Problem product = {problem_.device,
                       gradient.columns.value(),
                       input.columns.value(),
                       plain_tensor(out, extents_of(w)),
                       {},
                       in_fp8() ? tiling_.padded_groups() : groups,
                       problem_.options};
    product.options.constant_weights = product.options.batch_invariant = false;
    add(product, gradient.has_tokens, input.has_tokens);
  }

  void sum_slots(const SlotSource& source, const View& out, int64_t cols) {
    if (is_wanted(out))
      add(kernels::BiasGradientStep{source, routing_.offsets, plain_tensor(out, {experts(), 1, cols})});
  }

  [[nodiscard]] kernels::RouterGradientStep router_step(const View& by_token, const View& other) const {
    const bool on_input = problem_.weights_on_input;
    return {.choices = route_params(problem_, routing_).choices,
            .slot_of_pair = routing_.slot_of_pair,
            .dots = nullptr,
            .dot_count = 0,
            .by_token = by_token,
            .other = other,
            .other_has_slots = on_input,
            .cols = on_input || other.data != nullptr ? hidden() : 0,
            .out = problem_.gradients.topk_weights};
  }

  /// From the output's gradient to that of the kept values, and to those of the second product's parameters.
  void through_down(Arena& arena, const SlotMatrix& of_kept) {
    const MoeGradients& gradients = problem_.gradients;
    const bool wants_dots = is_wanted(gradients.topk_weights) && !problem_.weights_on_input;
    const bool wants_d = wants_dots || of_kept.plain || of_kept.rows || of_kept.columns;
    const bool wants_w = is_wanted(gradients.w_down);
    sum_slots({problem_.out.values, routing_.token_of_slot, output_weights()}, gradients.down_bias, hidden());
    if (!wants_d && !wants_w) return;

    const SlotMatrix of_out = gather(arena, problem_.out, nullptr, {wants_d, wants_w});
    const Tensor d = take_plain(arena, intermediate());
    if (wants_d) multiply_backward(arena, of_out, problem_.w_down, d);
    const SlotMatrix weighted =
        wants_w && !in_fp8() ? SlotMatrix::of(d) : take_matrix(arena, intermediate(), {.columns = wants_w});
    const int64_t dot_count = grid(intermediate()).across();
    auto* dots = arena.take<float>(slots() * dot_count);
    add(kernels::DifferentiateStep{
        preactivations(),
        {wants_d ? d.values : View{}, nullptr, output_weights()},
        dots,
        grid(intermediate()),
        {of_kept.target(), is_gated() ? of_kept.target(intermediate()) : kernels::SlotTarget{}, weighted.target()}});
    if (wants_w) multiply_slots(of_out, weighted, gradients.w_down, problem_.w_down);
    if (!wants_dots) return;
    kernels::RouterGradientStep router = router_step(problem_.out.values, problem_.down_bias);
    router.dots = dots;
    router.dot_count = dot_count;
    add(router);
  }

  /// The gradients of the first product's parameters.
  void of_gate_up(Arena& arena, const SlotMatrix& of_kept) {
    const MoeGradients& gradients = problem_.gradients;
    if (of_kept.plain)
      sum_slots({of_kept.plain->values, nullptr, nullptr}, gradients.gate_up_bias, of_kept.plain->cols);
    if (!is_wanted(gradients.w_gate_up)) return;
    const SlotMatrix x = gather(arena, problem_.x, input_weights(), {.columns = true});
    multiply_slots(of_kept, x, gradients.w_gate_up, problem_.w_gate_up);
  }

  /// On to x, and to weights that multiplied it.
  void through_gate_up(Arena& arena, const SlotMatrix& of_kept) {
    const MoeGradients& gradients = problem_.gradients;
    const Tensor rows = take_dense_rows(arena);
    multiply_backward(arena, of_kept, problem_.w_gate_up, rows);
    if (is_wanted(gradients.topk_weights) && problem_.weights_on_input)
      add(router_step(problem_.x.values, rows.values));
    if (!is_wanted(gradients.x)) return;
    CombineStep sum = {problem_, routing_, rows};
    sum.layer.out.values = gradients.x;
    sum.layer.weights_on_input = !problem_.weights_on_input;  // combine() then multiplies by just those on the input
    stages_.emplace_back(sum);
  }

  const MoePassProblem& problem_;
  Arena& arena_;
  Gatherer gatherer_;
  std::size_t most_decoded_bytes_;
  Routing routing_;
  float* weight_of_slot_;
  Tiling tiling_;
  std::vector<Stage> stages_;
};

}  // namespace

std::vector<Stage> plan_pass(const MoePassProblem& problem, Arena& arena, Gatherer gatherer,
                             std::size_t most_decoded_bytes) {
  Planner planner(problem, arena, gatherer, most_decoded_bytes);
  return problem.pass == Pass::forward ? std::move(planner).forward() : std::move(planner).backward();
}

void launch(Device device, const Stage& stage, void* stream) {
  if (const auto* decode = std::get_if<DecodeStep>(&stage)) {
    return quantizing::dequantize(device, decode->source, decode->target, quantizing::Scales::all, stream);
  }
  if (const auto* sum = std::get_if<CombineStep>(&stage)) return combine(sum->layer, sum->routing, sum->rows, stream);
  launch(device, std::get<Step>(stage), stream);
}

std::vector<KernelSpec> kernels_of(const Stage& stage) {
  if (const auto* decode = std::get_if<DecodeStep>(&stage)) {
    return quantizing::dequantize_kernels(decode->source, decode->target, quantizing::Scales::all);
  }
  if (const auto* sum = std::get_if<CombineStep>(&stage)) return {moe_step_kernels(sum->layer).back()};
  return {kernel_of(std::get<Step>(stage))};
}

}  // namespace matmill::training
