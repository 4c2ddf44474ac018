#pragma once

#include "measure/verify/workload.hpp"

namespace matmill::measure {

/// A whole mixture-of-experts layer.
class LayerWorkload final : public Workload {
 public:
  LayerWorkload(const Case& spec, Memory& memory, int weight_copies = 1);

  [[nodiscard]] Lineup lineup(Backend backend, Breadth breadth) const override;
  [[nodiscard]] std::vector<KernelSpec> kernels() const override;
  void prepare() override;
  Verdict verify() override;

  [[nodiscard]] const MoeProblem& problem() const { return problems_.front(); }

 private:
  /// Of the first product's input, or the second's.
  [[nodiscard]] InputQuantization quantization(int product) const;
  [[nodiscard]] Tensor unquantized_input() const;
  [[nodiscard]] Tensor unquantized_intermediate() const;
  void compute_reference() const;

  const Case& spec_;
  Memory& memory_;
  Operand x_;
  Weights gate_up_;
  Weights down_;
  std::optional<Operand> gate_up_bias_;
  std::optional<Operand> down_bias_;
  GuardedOutput out_;
  std::vector<float> topk_weights_;
  std::vector<MoeProblem> problems_;
  kernels::Expected expected_{};
};

}  // namespace matmill::measure
