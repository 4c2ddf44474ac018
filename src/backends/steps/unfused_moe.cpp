#include "backends/steps/unfused_moe.hpp"

#include <algorithm>
#include <array>
#include <memory>
#include <utility>
#include <vector>

#include "backends/steps/moe_steps.hpp"
#include "backends/steps/plain_kernel.hpp"
#include "core/problem.hpp"
#include "kernels/moe/gather.cuh"
#include "quantize/any_device.hpp"
#include "runtime/gpu.hpp"

namespace matmill::unfused_moe {
namespace {

using kernels::GatherSlots;
using kernels::GatherTokens;

const PlainKernel<GatherSlots>& gather_kernel() {
  static const PlainKernel<GatherSlots> instance("kernels/moe/gather.cuh", "GatherSlots");
  return instance;
}

void gather(Device device, const GatherTokens& step, void* stream) {
  if (!device.is_cpu()) return gather_kernel().launch(device, step.slots.rows, step, stream);
  for (int64_t slot = 0; slot < step.slots.rows; ++slot) step.run_slot(slot, 0, 1);
}

/// The layer's intermediate tensors, and its two products in terms of them.
struct Layout {
  Routing routing;
  Tensor tokens;  ///< x as the products take it
  Problem gate_up;
  Problem down;
  std::size_t bytes;

  Layout(const MoeProblem& layer, void* workspace) {
    Arena arena(workspace);
    const int64_t slots = layer.x.rows * layer.top_k;
    const int64_t hidden = layer.x.cols;
    const int64_t intermediate = layer.w_down.cols;
    const Storage plain = {.type = layer.x.values.type};
    const Storage encoded = {.encoding = activation_encoding(layer), .type = plain.type};
    const auto take = [&](const Storage& storage, int64_t rows, int64_t cols) {
      return arena.take(describe(storage, 1, rows, cols));
    };
    const auto product = [&](const Tensor& x, const Tensor& w, const Tensor& out, const View& bias,
                             const Epilogue& epilogue) {
      return Problem{layer.device, x, w, out, bias, {Grouping::offsets, routing.offsets}, layer.options, epilogue};
    };

    routing = Routing::take(arena, layer);
    tokens = encoded.encoding == Encoding::plain ? layer.x : take(encoded, layer.x.rows, hidden);
    const Tensor gathered = take(encoded, slots, hidden);
    const Tensor operand = take(encoded, slots, intermediate);
    const bool needs_whole_rows = encoded.encoding == Encoding::fp8_row || encoded.encoding == Encoding::fp8_tensor;
    const Tensor activated = needs_whole_rows ? take(plain, slots, intermediate) : operand;
    gate_up =
        product(gathered, layer.w_gate_up, activated, layer.gate_up_bias, {layer.activation, false, layer.swiglu});
    if (encoded.encoding == Encoding::fp8_tensor) gate_up.x.scales = tokens.scales;
    down = product(operand, layer.w_down, take(plain, slots, hidden), layer.down_bias, {});
    bytes = arena.used();
  }

  [[nodiscard]] std::array<std::pair<Tensor, Tensor>, 2> quantizations(const MoeProblem& layer) const {
    return {{{layer.x, tokens}, {gate_up.out, down.x}}};
  }
};

/// Both null for a layer without slots, experts or intermediate values.
using Products = std::array<std::shared_ptr<const Candidate>, 2>;

class UnfusedLayer final : public MoeCandidate {
 public:
  UnfusedLayer(Backend backend, const MoeProblem& layer, const Layout& layout, Products products)
      : backend_(backend), on_cpu_(layer.device.is_cpu()), products_(std::move(products)), layout_bytes_(layout.bytes) {
    if (on_cpu_) return;
    kernels_ = moe_step_kernels(layer);
    add_kernels({gather_kernel().spec()});
    for (const auto& product : products_) {
      if (!product) continue;
      scratch_bytes_ = std::max(scratch_bytes_, product->workspace_bytes());
      add_kernels(product->kernels());
    }
    for (const auto& [source, target] : layout.quantizations(layer)) {
      if (source.encoding == target.encoding || is_empty(target)) continue;
      scratch_bytes_ = std::max(scratch_bytes_, quantizing::quantize_workspace_bytes(layer.device, target));
      add_kernels(quantizing::quantize_kernels(source, target));
    }
  }

  [[nodiscard]] Backend backend() const override { return backend_; }

  [[nodiscard]] std::string config() const override {
    const auto of = [](const auto& product) { return product ? product->config() : "empty"; };
    return text("unfused ({}; {})", of(products_[0]), of(products_[1]));
  }

  [[nodiscard]] std::size_t workspace_bytes() const override { return on_cpu_ ? 0 : layout_bytes_ + scratch_bytes_; }
  [[nodiscard]] std::vector<KernelSpec> kernels() const override { return kernels_; }

  void launch(const MoeProblem& layer, const Context& context) const override {
    const Device device = layer.device;
    const Buffer own_memory = on_cpu_ ? Buffer(device, layout_bytes_) : Buffer();
    auto* const memory = static_cast<std::byte*>(on_cpu_ ? own_memory.data() : context.workspace);
    const Layout layout(layer, memory);
    const Context scratch = {context.stream, memory + layout_bytes_, scratch_bytes_};
    const Tensor& activated = layout.gate_up.out;
    const int32_t* used_slots = layout.routing.offsets + layer.w_gate_up.batches;
    const auto quantize = [&](const Tensor& source, const Tensor& target) {
      if (source.encoding != target.encoding) quantizing::quantize(device, source, target, {}, scratch);
    };

    route(layer, layout.routing, context.stream);
    if (products_[0]) {
      quantize(layer.x, layout.tokens);
      gather(device, {layout.tokens, layout.gate_up.x, layout.routing.token_of_slot, used_slots}, context.stream);
      if (layout.down.x.encoding == Encoding::fp8_tensor) {  // unused slots must not reach the amax
        fill_bytes(device, activated.values.data, 0, storage_bytes(activated), context.stream);
      }
      products_[0]->launch(layout.gate_up, scratch);
      quantize(activated, layout.down.x);
      products_[1]->launch(layout.down, scratch);
    } else {
      fill_bytes(device, layout.down.out.values.data, 0, storage_bytes(layout.down.out), context.stream);
    }
    combine(layer, layout.routing, layout.down.out, context.stream);
  }

 private:
  void add_kernels(const std::vector<KernelSpec>& more) { kernels_.insert(kernels_.end(), more.begin(), more.end()); }

  Backend backend_;
  bool on_cpu_;
  Products products_;
  std::size_t layout_bytes_;
  std::size_t scratch_bytes_ = 0;  ///< shared by the quantizers and the products, which run one after another
  std::vector<KernelSpec> kernels_;
};

}  // namespace

MoeOffer offer(Backend backend, const MoeProblem& problem, const std::function<Offer(const Problem&)>& offer_product) {
  const Layout layout(problem, nullptr);
  Products products;
  if (!is_empty(layout.gate_up.out) && !is_empty(problem.w_gate_up)) {
    for (std::size_t i = 0; i < products.size(); ++i) {
      Offer offered = offer_product(i == 0 ? layout.gate_up : layout.down);
      if (offered.candidates.empty()) return {{}, std::move(offered.refusal)};
      products[i] = offered.candidates.front();
    }
  }
  return {{std::make_shared<UnfusedLayer>(backend, problem, layout, std::move(products))}, {}};
}

std::vector<KernelSpec> default_kernels() {
  std::vector<KernelSpec> specs = {gather_kernel().spec()};
  for (const auto& [type, id_type] : {std::pair{DType::bf16, DType::i32}, std::pair{DType::f16, DType::i64}}) {
    MoeProblem layer;
    layer.x.values.type = type;
    layer.topk_ids.type = id_type;
    const std::vector<KernelSpec> steps = moe_step_kernels(layer);
    specs.insert(specs.end(), steps.begin(), steps.end());
  }
  return specs;
}

}  // namespace matmill::unfused_moe
