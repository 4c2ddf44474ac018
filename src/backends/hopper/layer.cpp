// The fused mixture-of-experts layer. The first product gathers its tokens as it fetches them and applies the
// activation, and for fp8-block quantizes the result too, so neither the gathered tokens nor gate and up reach device
// memory. Both products follow one list of work.
#include "backends/hopper/layer.hpp"

#include <optional>
#include <utility>

#include "backends/hopper/grouped.hpp"
#include "backends/steps/layer_plan.hpp"
#include "backends/steps/moe_step_params.hpp"
#include "backends/steps/unfused_epilogue.hpp"
#include "core/text.hpp"

namespace matmill::hopper {
namespace {

/// The kernel's own gathering copies whole chunks of 16 bytes.
Gatherer gatherer_for(const MoeProblem& layer) {
  const bool reads_given_x = activation_encoding(layer) == Encoding::plain;
  const View& x = layer.x.values;
  const bool has_chunks = !reads_given_x || (x.col_stride == 1 && x.row_stride >= layer.x.cols &&
                                             x.row_stride % 8 == 0 && is_aligned(x.data, 16));
  const bool spans_under_64_gib = layer.x.rows * (reads_given_x ? x.row_stride : layer.x.cols) < int64_t{1} << 35;
  return has_chunks && layer.x.cols % 16 == 0 && spans_under_64_gib ? Gatherer::product : Gatherer::step;
}

/// A layer's plan in a workspace, with what only these kernels need.
struct Steps {
  LayerPlan layer;
  /// The activation, if the product cannot fuse it.
  std::optional<unfused_epilogue::Steps> activation;
  kernels::Plan work;

  Steps(const MoeProblem& problem, Arena& arena)
      : layer(problem, arena, gatherer_for(problem)), work(take_plan(layer.down(), arena)) {
    if (is_w4a8(format_of(problem))) layer.interleave_inputs();
    if (!fuses_gate(layer.gate_up())) activation.emplace(layer.gate_up(), arena);
  }

  [[nodiscard]] const Problem& gate_up() const { return activation ? activation->product : layer.gate_up(); }
};

kernels::CombineParams sum_of(const MoeProblem& problem, const LayerPlan& layer) {
  return combine_params(problem, layer.routing(), layer.down().out.values.data);
}

std::vector<GroupedConfig> down_configs(const MoeProblem& problem, const LayerPlan& layer, const GpuInfo& gpu,
                                        Breadth breadth) {
  const Problem& down = layer.down();
  GroupedConfig plain = default_grouped_config(down, gpu);
  // An output that fits L2 is best kept there for the weighted sum.
  plain.evict_first |= std::cmp_less_equal(storage_bytes(down.out), gpu.l2_bytes);
  std::vector<GroupedConfig> configs = grouped_variations(plain, breadth);
  const bool can_sum = plain.shape.finish == kernels::Finish::direct && sum_of(problem, layer).has_vector_rows() &&
                       problem.out.values.type == down.out.values.type && down.out.cols % 64 == 0;
  if (can_sum && breadth == Breadth::all) configs.push_back(with_sum(plain, down, gpu));
  return configs;
}

/// Whether the second product can fill the SMs that the first one's last tiles leave idle.
bool can_overlap(const Steps& steps, const GroupedConfig& gate_up, const GroupedConfig& down) {
  return gate_up.shape.reports_progress() && down.shape.may_await_progress() && !steps.activation &&
         !steps.layer.has_steps_before_down();
}

class FusedLayer final : public MoeCandidate {
 public:
  FusedLayer(const Steps& steps, std::size_t workspace_bytes, const GpuInfo& gpu, const GroupedConfig& gate_up,
             const GroupedConfig& down)
      : gate_up_(steps.gate_up(), gpu, gate_up),
        down_(steps.layer.down(), gpu, down),
        sums_(down.shape.sums),
        awaited_tiles_(can_overlap(steps, gate_up, down) ? tiles_along_n(steps.gate_up(), gate_up) : 0),
        config_(text("fused layer; gate_up: {}{}; down: {}", gate_up_.config(),
                     steps.activation ? "; unfused epilogue" : "", down_.config())),
        workspace_bytes_(workspace_bytes),
        kernels_(steps.layer.kernels()) {
    append(kernels_, gate_up_.kernels());
    append(kernels_, down_.kernels());
    if (steps.activation) append(kernels_, unfused_epilogue::Steps::kernels());
  }

  [[nodiscard]] Backend backend() const override { return Backend::hopper; }
  [[nodiscard]] std::string config() const override { return config_; }
  [[nodiscard]] std::size_t workspace_bytes() const override { return workspace_bytes_; }
  [[nodiscard]] std::vector<KernelSpec> kernels() const override { return kernels_; }

  void launch(const MoeProblem& problem, const Context& context) const override {
    Arena arena(context.workspace);
    const Steps steps(problem, arena);
    const LayerPlan& layer = steps.layer;
    const int32_t* gather = layer.product_gathers() ? layer.routing().token_of_slot : nullptr;
    void* const stream = context.stream;
    layer.before_gate_up(stream);
    gate_up_.write_plan(steps.gate_up(), steps.work, stream);
    gate_up_.launch(steps.gate_up(), steps.gate_up().x, steps.work, {.gather = gather}, stream);
    if (steps.activation) steps.activation->after(stream);
    layer.before_down(stream);
    down_.launch(layer.down(), layer.down().x, steps.work,
                 {.counter = 1, .awaited_tiles = awaited_tiles_, .sum = sum_of(problem, layer)}, stream);
    if (!sums_) layer.after_down(stream);
  }

 private:
  GroupedProduct gate_up_;
  GroupedProduct down_;
  bool sums_;
  int32_t awaited_tiles_;
  std::string config_;
  std::size_t workspace_bytes_;
  std::vector<KernelSpec> kernels_;
};

}  // namespace

MoeOffer offer_layer(const MoeProblem& problem, const GpuInfo& gpu, Breadth breadth) {
  if (is_microscaled(activation_encoding(problem))) return {{}, "the fused layer does not decode its activations"};
  Arena arena;
  const Steps steps(problem, arena);
  for (const Problem* product : {&steps.gate_up(), &steps.layer.down()}) {
    std::string reason = grouped_refusal(*product);
    if (!reason.empty()) return {{}, reason};
    if (has_raw_w4a8_tokens(*product)) return {{}, "the fused layer needs aligned rows in whole runs of 16 columns"};
  }
  const GroupedConfig gate_up = default_grouped_config(steps.gate_up(), gpu, steps.layer.product_gathers());
  MoeOffer layers;
  for_each_variation(
      grouped_variations(gate_up, breadth), down_configs(problem, steps.layer, gpu, breadth),
      [&](const GroupedConfig& first, const GroupedConfig& second) {
        layers.candidates.push_back(std::make_shared<FusedLayer>(steps, arena.used(), gpu, first, second));
      });
  return layers;
}

}  // namespace matmill::hopper
