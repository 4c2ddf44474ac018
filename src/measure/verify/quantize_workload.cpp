#include "measure/verify/quantize_workload.hpp"

#include <cmath>

#include "core/text.hpp"
#include "measure/cases/dice.hpp"
#include "measure/cases/quantizers.hpp"
#include "quantize/any_device.hpp"

namespace matmill::measure {
namespace {

/// The radius is the element's scale. FP8 errs by half a step and 4-bit codes by one unit; twice that where a rule
/// clips.
Bound element_bound(const Quantizer& quantizer) {
  constexpr double kSlack = 1.001;  // for the float32 arithmetic of encoding and decoding
  if (quantizer.rule == ScaleRule::search) return {.radial = 18};  // a quarter of the scale that maps the amax to 6
  const bool clips = quantizer.rule == ScaleRule::ocp_floor;
  if (is_fp8(quantizer.encoding)) return {.relative = (clips ? 0x1p-3 : 0x1p-4) * kSlack, .radial = 0x1p-10 * kSlack};
  return {.radial = (clips ? 2 : 1) * kSlack};
}

/// Scales that are too large would pass element_bound(). On normal data right ones give 0.027 for FP8, or 0.029 where
/// they clip, and 0.08 to 0.145 for 4 bits.
double most_relative_error(const Quantizer& quantizer) {
  if (!is_fp8(quantizer.encoding)) return 0.16;
  return quantizer.rule == ScaleRule::ocp_floor ? 0.033 : 0.03;
}

/// Powers of four, whose roots are exact.
std::vector<float> draw_importance(const Case& spec) {
  Dice dice(spec.seed);
  std::vector<float> importance(spec.k);
  for (float& weight : importance) weight = dice.pick({1.0F, 1.0F, 1.0F, 4.0F, 4.0F, 16.0F, 256.0F});
  return importance;
}

class QuantizeWorkload final : public Workload {
 public:
  QuantizeWorkload(const Case& spec, Memory& memory, int copies)
      : quantizer_(quantizer_of(spec)),
        options_(options_of(spec, memory)),
        device_(memory.device()),
        seed_(spec.seed),
        source_(memory, lay_out({.type = DType::bf16}, {1, spec.m, spec.k}), {}, copies),
        target_(memory, describe_quantized({.encoding = quantizer_.encoding}, source_.tensor(), options_)),
        tally_(device_) {}

  [[nodiscard]] Lineup lineup(Backend backend, Breadth /*breadth*/) const override {
    if (backend != (device_.is_cpu() ? Backend::cpu : Backend::generic)) return {};
    const auto call = [this](int copy, const Context& context) {
      quantize(device_, source_.tensor(copy), target_.tensor(), options_, context);
    };
    return {{{backend, text("quantizer, rule {}", name(quantizer_.rule)), true, true,
              quantize_workspace_bytes(device_, source_.tensor(), target_.tensor(), options_),
              quantizing::quantize_kernels(source_.tensor(), target_.tensor(), options_), call}},
            {}};
  }

  [[nodiscard]] std::vector<KernelSpec> kernels() const override { return {}; }

  void prepare() override {
    source_.fill({Data::normal, seed_});
    source_.replicate();
    error_limit_ =
        quantizer_.rule == ScaleRule::search ? std::nextafter(error_to_beat(), 0.0) : most_relative_error(quantizer_);
    target_.poison();
  }

  Verdict verify() override {
    Verdict verdict = compare();
    if (verdict.ok() && verdict.relative_error > error_limit_) {
      verdict.fault = text("the error is {:.4f}; this rule stays under {:.4f} on normal data", verdict.relative_error,
                           error_limit_);
    }
    target_.poison();
    return verdict;
  }

 private:
  static QuantizeOptions options_of(const Case& spec, Memory& memory) {
    QuantizeOptions options;
    options.scale_rule = quantizer_of(spec).rule;
    if (quantizer_of(spec).weighted) options.importance = memory.upload(draw_importance(spec));
    return options;
  }

  Verdict compare() {
    const Tensor source = source_.tensor();
    const kernels::CompareQuantized step{source, target_.tensor(), element_bound(quantizer_), options_.importance};
    return verdict_of(tally_(element_count(source), step), source);
  }

  /// A search must beat the default rule, and a weighted one the search that knows no weights.
  double error_to_beat() {
    QuantizeOptions simpler;
    if (quantizer_.weighted) simpler.scale_rule = ScaleRule::search;
    target_.quantize_from(source_.tensor(), simpler);
    return compare().relative_error;
  }

  const Quantizer& quantizer_;
  QuantizeOptions options_;
  Device device_;
  uint64_t seed_;
  Operand source_;
  Operand target_;
  Tallier tally_;
  double error_limit_ = 0;
};

}  // namespace

std::unique_ptr<Workload> make_quantize_workload(const Case& spec, Memory& memory, int source_copies) {
  return std::make_unique<QuantizeWorkload>(spec, memory, source_copies);
}

}  // namespace matmill::measure
